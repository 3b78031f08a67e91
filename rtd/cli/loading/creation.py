"""The table that `--create` asks for, and the columns that `--evolve` does."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from rtd.cli.terminal import remark
from rtd.client.blocking import BlockingDatabase, BlockingTable
from rtd.client.schemas import schema_described_by
from rtd.codecs.casting.names import NameMatchError, fold, match_names
from rtd.codecs.decoding import Inference
from rtd.errors import ConflictError, InvalidInputError
from rtd.format.alteration import widens
from rtd.format.definition import TableDefinition, stated_option
from rtd.format.iceberg_rules import allowed_type
from rtd.format.options import TableOptions
from rtd.format.schema import TableSchema
from rtd.format.types import DataType, Field, parse_field, parse_type


@dataclass(frozen=True)
class Creation:
    key: Sequence[str]
    partition_by: Sequence[str]
    options: Mapping[str, str]
    types: Mapping[str, str]
    evolving: bool = False
    """Whether later input may change the table's columns."""
    makes_table: bool = True
    """If not, it only chooses the types of the columns that a table gains."""

    def chosen_types(self) -> dict[str, DataType]:
        return {name: parse_type(spelling) for name, spelling in self.types.items()}

    def new_inference(self, *, reads_digits: bool = False) -> Inference:
        return Inference(
            self.chosen_types(), [*self.key, *self.partition_by], reads_digits=reads_digits, evolving=self.evolving
        )

    def inferred(self, inference: Inference) -> TableDefinition:
        try:
            return self.guessed(inference.fields())
        except NameMatchError as error:
            raise InvalidInputError(f"--key, --partition-by or --type: {error}") from None

    def guessed(self, fields: tuple[Field, ...]) -> TableDefinition:
        """An Iceberg table gets types that it allows, in the columns for which the user has chosen none."""
        if TableOptions(self.options).iceberg:
            chosen = set(map(fold, self.types))
            fields = tuple(
                field if fold(field.name) in chosen else replace(field, type=allowed_type(field.type))
                for field in fields
            )
        return self.definition(fields)

    def check_against(self, existing: TableSchema, db: BlockingDatabase, table: str) -> None:
        """An existing table is used as it is, unless it contradicts what was asked for and no alter explains that."""
        is_altered = existing.id > 0
        asked = self.definition(existing.fields)
        comparisons = [
            ("primary key", asked.primary_key, existing.primary_keys),
            ("partition columns", asked.partition_by, existing.partition_keys),
        ]
        options = [(key, (value,), (stated_option(existing, key, "unset"),)) for key, value in self.options.items()]
        if not is_altered:
            comparisons += options
        chosen = list(self.chosen_types().values())
        positions = match_names(list(self.types), existing.by_name, ignore_unknown=is_altered or self.evolving)
        for name, position in positions.items():
            kind = existing.by_name[name].type
            if not (is_altered and widens(chosen[position], replace(kind, nullable=True))):
                comparisons.append((name, (_bare(chosen[position]),), (_bare(kind),)))
        for what, wanted, found in comparisons:
            if wanted and wanted != found:
                raise ConflictError(f"{table} exists with {what} ({', '.join(found)}), not ({', '.join(wanted)})")
        if any(wanted != found for _, wanted, found in options):
            # Only the daemon knows the options that the table was created with. It refuses any others.
            create_table(
                db,
                table,
                TableDefinition(existing.fields, existing.primary_keys, existing.partition_keys, self.options),
            )

    def definition(self, fields: tuple[Field, ...]) -> TableDefinition:
        names = [field.name for field in fields]
        key = tuple(match_names(self.key, names))
        partition_by = tuple(match_names(self.partition_by, names))
        return TableDefinition(fields, key, partition_by, self.options)


def create_table(db: BlockingDatabase, table: str, definition: TableDefinition) -> None:
    db.create_table(
        table,
        definition.to_json()["columns"],
        primary_key=definition.primary_key,
        partition_by=definition.partition_by,
        options=definition.options,
    )


def change_columns(table: BlockingTable, changes: Sequence[Mapping[str, Any]]) -> None:
    """Add and widen columns by an alter, since the rows' Arrow types could not tell VARCHAR(5) from STRING.

    What another writer has added or changed since the rows were checked is left as it is. The daemon still refuses
    rows that do not fit it.
    """
    schema = schema_described_by(table.describe())
    while needed := [change for change in changes if _is_needed(change, schema)]:
        try:
            table.alter(needed)
        except (InvalidInputError, ConflictError):
            earlier_id = schema.id
            schema = schema_described_by(table.describe())
            if schema.id == earlier_id:
                raise
        else:
            for change in needed:
                column = _column_of(change)
                remark(("adding {} {}" if "add" in change else "widening {} to {}").format(column.name, column.type))
            return


def _is_needed(change: Mapping[str, Any], schema: TableSchema) -> bool:
    column = _column_of(change)
    present = next((field.type for field in schema.fields if fold(field.name) == fold(column.name)), None)
    if "add" in change:
        return present is None
    return present is not None and present != column.type and widens(present, column.type)


def _column_of(change: Mapping[str, Any]) -> Field:
    return parse_field(change.get("add") or change["retype"])


def _bare(kind: DataType) -> str:
    return str(kind).removesuffix(" NOT NULL")
