"""One run of `rtd write`."""

import re
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, field, replace
from functools import partial
from hashlib import sha256
from typing import Any, NamedTuple

from rtd.cli.loading.creation import Creation, change_columns, create_table
from rtd.cli.loading.inputs import Input, open_inputs
from rtd.cli.loading.sending import Bookmark, Spool, WritePart, send
from rtd.cli.terminal import counted, remark, say, warn_of
from rtd.client.blocking import BlockingDatabase, BlockingTable
from rtd.client.schemas import schema_described_by
from rtd.codecs.casting import conform
from rtd.codecs.decoding import Caster, Evolution, Inference, Part, ReadOptions
from rtd.errors import InvalidInputError, NotFoundError, TooLargeError
from rtd.format.definition import TableDefinition
from rtd.format.schema import TableSchema
from rtd.rows.batches import Changes
from rtd.rows.merging import merge_engine
from rtd.units import format_size

Rules = Callable[[Changes, Part], None]
"""Raises for a row that fits the table, but not this kind of load."""


class Checked(NamedTuple):
    """The rows of a load, and what the table needs before it can take them."""

    spool: Spool
    definition: TableDefinition | None = None
    """The table to create, if it is missing."""
    changes: Sequence[dict[str, Any]] = ()
    """The columns to add and to widen, as an alter takes them."""


@dataclass(frozen=True)
class Load:
    """What the command asks for. `run` checks every row into a spool, makes the table if need be, and sends."""

    table: str
    options: ReadOptions
    media_type: str | None
    delete: bool
    creation: Creation | None
    evolve: bool = field(default=False, kw_only=True)

    def run(self, db: BlockingDatabase, paths: Sequence[str], resume: str | None) -> None:
        table = db.table(self.table)
        schema = self._existing_schema(db, table)
        with open_inputs(paths, self.options, self.media_type) as inputs, ExitStack() as spools:
            bookmark = Bookmark.for_input(self._fingerprint(inputs), resume)
            if resume and schema is None:
                raise NotFoundError(f"there is no table {self.table}")
            checked = self._check_all(inputs, schema, spools)
            if resume:
                bookmark.catch_up(table)
            self._prepare(db, checked)
            earlier = bookmark.rows
            send(checked.spool, self._writer(table), bookmark)
        done = "deleted the keys of {} from {}" if self.delete else "wrote {} to {}"
        resumed = f", after {earlier:,} before" if resume else ""
        say(done.format(counted(checked.spool.rows - earlier, "row"), self.table) + resumed)

    def _check_all(self, inputs: Sequence[Input], schema: TableSchema | None, spools: ExitStack) -> Checked:
        """Check every row, and change nothing. Without a `schema`, the table is missing."""
        if schema is not None and self.evolve:
            return self._evolve_and_check(inputs, schema, spools)
        if schema is not None:
            return Checked(self._check(inputs, schema, spools))
        if self.creation is None or not self.creation.makes_table:
            raise NotFoundError(f"there is no table {self.table}; --create makes it")
        definition, spool = self._infer_and_check(self.creation, inputs, spools)
        return Checked(spool, definition)

    def _prepare(self, db: BlockingDatabase, checked: Checked) -> None:
        """Create or alter the table to fit the rows."""
        table = db.table(self.table)
        if checked.definition:
            self._create(db, checked.definition)
        if checked.spool.largest_row_bytes > (limit := table.describe()["request_bytes_max"]):
            size = format_size(checked.spool.largest_row_bytes)
            raise TooLargeError(f"a row of {size} passes the limit of {format_size(limit)} for one request")
        if checked.changes:
            change_columns(table, checked.changes)

    def _evolve_and_check(self, inputs: Sequence[Input], schema: TableSchema, spools: ExitStack) -> Checked:
        """Check the rows under the columns that all of the files need."""
        evolution = Evolution(schema, self.options, self.creation.chosen_types() if self.creation else None)
        for source in inputs:
            with source.parts("Looking at", schema) as parts:
                for part in parts:
                    evolution.see(part)
        inputs = [replace(source, options=evolution.options) for source in inputs]
        spool = self._check(inputs, evolution.evolved(), spools)
        return Checked(spool, changes=evolution.changes() if spool.rows else ())

    def _infer_and_check(
        self, creation: Creation, inputs: Sequence[Input], spools: ExitStack
    ) -> tuple[TableDefinition, Spool]:
        inference = creation.new_inference()
        checker = self._infer_with_guess(creation, inference, inputs, spools)
        if not inference.is_conclusive:
            inference = creation.new_inference(reads_digits=True)
            for source in inputs:
                with source.parts("Looking at", inference) as parts:
                    for _ in parts:
                        pass
        definition = creation.inferred(inference)
        for note in inference.notes:
            remark(f"note: {note} (--type and --null can change that)")
        schema = definition.to_schema("", 0)
        if checker and checker.schema.fields == schema.fields:
            return definition, checker.finish()
        spools.close()
        return definition, self._check(inputs, schema, spools)

    def _infer_with_guess(
        self, creation: Creation, inference: Inference, inputs: Sequence[Input], spools: ExitStack
    ) -> "_Checker | None":
        """Show all rows to the inference, and meanwhile check them under the types that the first part suggests.

        If those types hold, one reading is enough. Returns the checker, unless a row failed.
        """
        checker = None
        has_failed = False
        for source in inputs:
            with source.parts("Reading", inference) as parts:
                for part in parts:
                    if has_failed or not inference.first_fields:
                        continue
                    try:
                        if checker is None:
                            guess = creation.guessed(inference.first_fields).to_schema("", 0)
                            checker = _Checker(guess, spools, self._rules(guess), delete=False)
                        checker.check(source, part)
                    except InvalidInputError:  # The guess may be at fault. If not, a later step raises this again.
                        has_failed = True
        return None if has_failed else checker

    def _check(self, inputs: Sequence[Input], schema: TableSchema, spools: ExitStack) -> Spool:
        checker = _Checker(schema, spools, self._rules(schema), delete=self.delete)
        for source in inputs:
            with source.parts("Checking", schema) as parts:
                for part in parts:
                    checker.check(source, part)
        return checker.finish()

    def _rules(self, schema: TableSchema) -> Rules:
        return partial(_check_retractions, schema)

    def _writer(self, table: BlockingTable) -> WritePart:
        return lambda part, producer, sequence: table.write(
            part, producer=producer, sequence=sequence, evolve=self.evolve
        )

    def _existing_schema(self, db: BlockingDatabase, table: BlockingTable) -> TableSchema | None:
        try:
            schema = schema_described_by(table.describe())
        except NotFoundError:
            return None
        if self.creation is not None:
            self.creation.check_against(schema, db, self.table)
        return schema

    def _fingerprint(self, inputs: Sequence[Input], *more: object) -> str:
        """It must stay the same from release to release, so the newer options count only if they are set."""
        if self.options.time_unit or self.options.cut_digits:
            more = *more, self.options.time_unit, self.options.cut_digits
        reading = repr((self.options, self.media_type, self.delete, *more)).encode()
        return sha256(b"".join((reading, *(source.digest() for source in inputs)))).hexdigest()[:12]

    def _create(self, db: BlockingDatabase, definition: TableDefinition) -> None:
        create_table(db, self.table, definition)
        remark(f"created {self.table} ({', '.join(f'{field.name} {field.type}' for field in definition.fields)})")
        warn_of(db.table(self.table).describe())


class _Checker:
    """Casts and checks rows as the daemon would, and spools them. One thread gives it all parts, in order."""

    def __init__(self, schema: TableSchema, spools: ExitStack, rules: Rules, *, delete: bool) -> None:
        self.schema = schema
        self._rules = rules
        self._spool = spools.enter_context(closing(Spool(schema.arrow)))
        self._delete = delete
        self._notes: list[str] = []
        self._source: Input | None = None
        self._caster: Caster

    def check(self, source: Input, part: Part) -> None:
        if source is not self._source:  # Each file has its own way to spell numbers and dates.
            self._source = source
            self._caster = Caster(self.schema, source.options)
            if (part.header_line or 1) > 1 and source.options.skip_rows is None:
                self._notes.append(
                    f"{source.name}: the header is on line {part.header_line}; what is above is left out"
                )
        changes = conform(self._caster.cast(part), self.schema, delete=self._delete, place=part.place)
        self._rules(changes, part)
        self._spool.add(changes)

    def finish(self) -> Spool:
        """The notes wait until now, since a checker under a wrong guess is thrown away."""
        for note in self._notes:
            remark(f"note: {note}")
        return self._spool


def _check_retractions(schema: TableSchema, changes: Changes, part: Part) -> None:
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
