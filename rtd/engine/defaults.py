"""The option that an engine gives to new tables which do not state it: `rtd.iceberg`.

The default must not break a program that worked without it. So a table that cannot have the option is created without
it and gets a warning, and repeating the creation of an existing table does not require the option.
"""

from dataclasses import replace

from rtd.engine.settings import EngineSettings
from rtd.format.definition import TableDefinition
from rtd.format.iceberg_rules import location_obstacles, table_obstacles
from rtd.format.options import ICEBERG
from rtd.format.schema import TableSchema


def with_defaults(definition: TableDefinition, settings: EngineSettings) -> tuple[TableDefinition, list[str]]:
    """Return the definition to create, and the reasons why it goes without the default, if it must."""
    if settings.iceberg == "off":
        return definition, []
    if warnings := default_warnings(definition.to_schema("", 0), settings):
        return definition, warnings
    return replace(definition, defaults={ICEBERG: settings.iceberg}), []


def default_warnings(schema: TableSchema, settings: EngineSettings) -> list[str]:
    """Return the reasons why a table of this schema cannot have the default, unless it states the option itself."""
    if settings.iceberg == "off" or ICEBERG in schema.raw_options:
        return []
    published = replace(schema, raw_options={**schema.raw_options, ICEBERG: settings.iceberg})
    obstacles = (*table_obstacles(published), *location_obstacles(settings.warehouse))
    return [f"this is no Iceberg table, despite the default for new tables: {obstacle}" for obstacle in obstacles]
