"""The option that an engine gives to new tables which do not state it: `rtd.iceberg`.

A default must fail no program that worked without it. So a table that cannot take it goes without and has a warning,
and a table that exists is not held to it when its creation is repeated.
"""

from dataclasses import replace

from rtd.engine.settings import EngineSettings
from rtd.format.definition import TableDefinition
from rtd.format.iceberg_rules import location_obstacles, table_obstacles
from rtd.format.options import ICEBERG
from rtd.format.schema import TableSchema


def with_defaults(definition: TableDefinition, settings: EngineSettings) -> TableDefinition:
    if settings.iceberg == "off" or default_warnings(definition.to_schema("", 0), settings):
        return definition
    return replace(definition, defaults={ICEBERG: settings.iceberg})


def default_warnings(schema: TableSchema, settings: EngineSettings) -> list[str]:
    """Why a table of this schema goes without the default, if it cannot take it and has not opted out."""
    if settings.iceberg == "off" or ICEBERG in schema.raw_options:
        return []
    published = replace(schema, raw_options={**schema.raw_options, ICEBERG: settings.iceberg})
    obstacles = (*table_obstacles(published), *location_obstacles(settings.warehouse))
    return [f"this is no Iceberg table, despite the default for new tables: {obstacle}" for obstacle in obstacles]
