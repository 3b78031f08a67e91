"""Casting and checking a load's rows as the daemon would, before any is sent."""

import re
from collections.abc import Callable

from rtd.cli.loading.inputs import Input
from rtd.cli.loading.spool import Spool
from rtd.codecs.casting import conform
from rtd.codecs.decoding import Caster, Part
from rtd.errors import InvalidInputError
from rtd.format.schema import TableSchema
from rtd.rows.changes import Changes
from rtd.rows.merging import merge_engine


class Checker:
    """One thread gives it the parts of all inputs in order, and it adds their rows to the spool."""

    def __init__(self, schema: TableSchema, spool: Spool, *, delete: bool) -> None:
        self.schema = schema
        self.spool = spool
        self.notes: list[str] = []
        self._delete = delete
        self._source: Input | None = None
        self._caster: Caster

    def check(self, source: Input, part: Part) -> None:
        if source is not self._source:  # Each file has its own way to spell numbers and dates.
            self._source = source
            self._caster = Caster(self.schema, source.options)
            if (part.header_line or 1) > 1 and source.options.skip_rows is None:
                self.notes.append(f"{source.name}: the header is on line {part.header_line}; what is above is left out")
        changes = conform(self._caster.cast(part), self.schema, delete=self._delete, place=part.place)
        _check_retractions(changes, self.schema, part)
        self.spool.add(changes)


class EarlyCheck:
    """Checks rows under a guessed schema while the true one is still being inferred. It gives up at the first error."""

    def __init__(self, open_checker: Callable[[TableSchema], Checker]) -> None:
        self._open_checker = open_checker
        self._checker: Checker | None = None
        self._has_failed = False

    def check(self, source: Input, part: Part, guess: TableSchema) -> None:
        if self._has_failed:
            return
        self._checker = self._checker or self._open_checker(guess)
        try:
            self._checker.check(source, part)
        except InvalidInputError:  # The guess may be at fault. If it is not, the second reading raises this again.
            self._has_failed = True

    def checker_for(self, schema: TableSchema) -> Checker | None:
        """The checker that has seen all rows, if the guess was right."""
        checker = None if self._has_failed else self._checker
        return checker if checker and checker.schema.fields == schema.fields else None


def _check_retractions(changes: Changes, schema: TableSchema, part: Part) -> None:
    """The daemon would refuse these too, but only after it had taken the parts before them."""
    if changes.kinds is None:
        return
    if schema.primary_keys:
        try:
            merge_engine(schema).check(changes.rows, changes.kinds)
        except InvalidInputError as error:
            raise type(error)(re.sub(r"^row (\d+)", lambda row: part.place(int(row[1]) - 1), str(error))) from None
    elif (retracts := changes.kinds % 2).any():
        raise InvalidInputError(f"{part.place(int(retracts.argmax()))} deletes a row, but the table has no primary key")
