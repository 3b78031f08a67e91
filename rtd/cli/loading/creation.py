"""The table that `--create` asks for."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from rtd.codecs.casting.names import NameMatchError, match_names
from rtd.codecs.decoding import Inference
from rtd.errors import ConflictError, InvalidInputError
from rtd.format.definition import TableDefinition
from rtd.format.schema import TableSchema
from rtd.format.types import DataType, Field, parse_type


@dataclass(frozen=True)
class Creation:
    key: Sequence[str]
    partition_by: Sequence[str]
    options: Mapping[str, str]
    types: Mapping[str, str]

    def chosen_types(self) -> dict[str, DataType]:
        return {name: parse_type(spelling) for name, spelling in self.types.items()}

    def new_inference(self, *, reads_digits: bool = False) -> Inference:
        return Inference(self.chosen_types(), [*self.key, *self.partition_by], reads_digits=reads_digits)

    def inferred(self, inference: Inference) -> TableDefinition:
        try:
            return self.definition(inference.fields())
        except NameMatchError as error:
            raise InvalidInputError(f"--key, --partition-by or --type: {error}") from None

    def check_against(self, existing: TableSchema, table: str) -> None:
        """An existing table is used as it is, unless it contradicts what was asked for."""
        asked = self.definition(existing.fields)
        comparisons = [
            ("primary key", asked.primary_key, existing.primary_keys),
            ("partition columns", asked.partition_by, existing.partition_keys),
        ]
        for key, value in self.options.items():
            comparisons.append((key, (value,), (existing.raw_options.get(key, "unset"),)))
        names = match_names(list(self.types), existing.by_name)
        for name, kind in zip(names, self.chosen_types().values(), strict=True):
            comparisons.append((name, (_bare(kind),), (_bare(existing.by_name[name].type),)))
        for what, wanted, found in comparisons:
            if wanted and wanted != found:
                raise ConflictError(f"{table} exists with {what} ({', '.join(found)}), not ({', '.join(wanted)})")

    def definition(self, fields: tuple[Field, ...]) -> TableDefinition:
        names = [field.name for field in fields]
        key = tuple(match_names(self.key, names))
        partition_by = tuple(match_names(self.partition_by, names))
        return TableDefinition(fields, key, partition_by, self.options)


def _bare(kind: DataType) -> str:
    return str(kind).removesuffix(" NOT NULL")
