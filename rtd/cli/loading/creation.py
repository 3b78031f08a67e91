"""The table that `--create` asks for."""

from collections import deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from rtd.cli.loading.inputs import Input
from rtd.cli.terminal import remark
from rtd.codecs.casting.names import NameMatchError, match_names
from rtd.codecs.decoding import Part, Survey
from rtd.errors import ConflictError, InvalidInputError
from rtd.format.definition import TableDefinition
from rtd.format.schema import TableSchema
from rtd.format.types import Field, parse_type


@dataclass(frozen=True)
class Creation:
    key: Sequence[str]
    partition_by: Sequence[str]
    options: Mapping[str, str]
    types: Mapping[str, str]

    def infer(self, inputs: Sequence[Input], use: Callable[[Input, Part, TableSchema], None]) -> TableDefinition:
        """Meanwhile `use` gets each part, with the schema that the first one suggested, if it suggested any."""
        fixed = {name: parse_type(spelling) for name, spelling in self.types.items()}
        exact = [*self.key, *self.partition_by]
        survey = Survey(fixed, exact)
        guess = None
        for source in inputs:
            with source.parts("Reading", survey) as parts:
                for part in parts:
                    if guess := guess or self._guess(survey):
                        use(source, part, guess)
        if not survey.is_conclusive:
            survey = Survey(fixed, exact, reads_digits=True)
            for source in inputs:
                with source.parts("Looking at", survey) as parts:
                    deque(parts, maxlen=0)
        try:
            definition = self.definition(survey.fields())
        except NameMatchError as error:
            raise InvalidInputError(f"--key, --partition-by or --type: {error}") from None
        for note in survey.notes:
            remark(f"note: {note} (--type and --null can change that)")
        return definition

    def _guess(self, survey: Survey) -> TableSchema | None:
        try:
            return self.definition(survey.first_fields).to_schema("", 0) if survey.first_fields else None
        except InvalidInputError:  # A later part may mend it. If none does, the final definition fails too.
            return None

    def check_against(self, existing: TableSchema, table: str) -> None:
        """An existing table is used as it is, unless it contradicts what was asked for."""
        chosen = list(self.types.values())
        types = {name: parse_type(chosen[at]) for name, at in match_names(list(self.types), existing.by_name).items()}
        asked = self.definition(existing.fields)
        for what, wanted, found in (
            ("primary key", asked.primary_key, existing.primary_keys),
            ("partition columns", asked.partition_by, existing.partition_keys),
            *((key, (value,), (existing.raw_options.get(key, "unset"),)) for key, value in self.options.items()),
            *((name, (_bare(kind),), (_bare(existing.by_name[name].type),)) for name, kind in types.items()),
        ):
            if wanted and wanted != found:
                raise ConflictError(f"{table} exists with {what} ({', '.join(found)}), not ({', '.join(wanted)})")

    def definition(self, fields: tuple[Field, ...]) -> TableDefinition:
        names = [field.name for field in fields]
        key, partition_by = (tuple(match_names(given, names)) for given in (self.key, self.partition_by))
        return TableDefinition(fields, key, partition_by, self.options)


def _bare(kind: object) -> str:
    return str(kind).removesuffix(" NOT NULL")
