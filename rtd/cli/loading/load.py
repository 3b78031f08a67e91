"""One run of `rtd write`."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from hashlib import sha256

import pyarrow as pa

from rtd.cli.loading.creation import Creation
from rtd.cli.loading.display import count_rows, remark
from rtd.cli.loading.inputs import Input, open_inputs
from rtd.cli.loading.sending import Bookmark, Write, send
from rtd.cli.loading.spool import Spool, open_spool
from rtd.cli.terminal import printable
from rtd.client.blocking import BlockingDatabase, BlockingTable
from rtd.codecs.casting import conform
from rtd.codecs.decoding import Caster, Part, ReadOptions
from rtd.errors import InvalidInputError, NotFoundError, TooLargeError
from rtd.format.definition import TableDefinition
from rtd.format.schema import TableSchema
from rtd.format.types import parse_field
from rtd.rows.changes import Changes
from rtd.rows.merging import merge_engine
from rtd.units import format_size


@dataclass(frozen=True)
class Load:
    table: str
    options: ReadOptions
    media_type: str | None
    delete: bool
    creation: Creation | None

    def run(self, db: BlockingDatabase, paths: Sequence[str], resume: str | None) -> None:
        table = db.table(self.table)
        schema = self._existing_schema(table)
        with open_inputs(paths, self.options, self.media_type) as inputs:
            bookmark = Bookmark.for_input(self._fingerprint(inputs), resume)
            definition = None
            if schema is None:
                if self.creation is None or resume:
                    raise NotFoundError(f"there is no table {self.table}{'' if resume else '; --create makes it'}")
                definition = self._infer(self.creation, inputs)
                schema = definition.to_schema("", 0)
            with open_spool(self._layout(schema)) as spool:
                for source in inputs:
                    self._check(source, schema, spool)
                if definition is not None:
                    self._create(db, definition)
                if spool.largest_row_bytes > (limit := table.describe()["request_bytes_max"]):
                    size = format_size(spool.largest_row_bytes)
                    raise TooLargeError(f"a row of {size} passes the limit of {format_size(limit)} for one request")
                if resume:
                    bookmark.catch_up(table)
                earlier = bookmark.rows
                send(spool, self._writer(table), bookmark)
        done = "deleted the keys of {} from {}" if self.delete else "wrote {} to {}"
        resumed = f", after {earlier:,} before" if resume else ""
        print(printable(done.format(count_rows(spool.rows - earlier), self.table) + resumed))

    def _infer(self, creation: Creation, inputs: Sequence[Input]) -> TableDefinition:
        return creation.infer(inputs)

    def _layout(self, schema: TableSchema) -> pa.Schema:
        return schema.arrow

    def _writer(self, table: BlockingTable) -> Write:
        return table.write

    def _existing_schema(self, table: BlockingTable) -> TableSchema | None:
        try:
            found = table.describe()
        except NotFoundError:
            return None
        fields, keys = tuple(map(parse_field, found["columns"])), tuple(found["primary_key"])
        schema = TableSchema(found["schema_id"], fields, -1, tuple(found["partition_by"]), keys, found["options"])
        if self.creation is not None:
            self.creation.check_against(schema, self.table)
        return schema

    def _fingerprint(self, inputs: Sequence[Input], *more: object) -> str:
        if self.options.time_unit or self.options.cut_digits:
            more = *more, self.options.time_unit, self.options.cut_digits
        reading = repr((self.options, self.media_type, self.delete, *more)).encode()
        return sha256(b"".join((reading, *(source.digest() for source in inputs)))).hexdigest()[:12]

    def _check(self, source: Input, schema: TableSchema, spool: Spool) -> None:
        caster, rows_before = Caster(schema, self.options), spool.rows

        def check(part: Part) -> None:
            changes = conform(caster.cast(part), schema, delete=self.delete, place=part.place)
            _check_retractions(changes, schema, part)
            if spool.rows == rows_before and (part.header_line or 1) > 1 and self.options.skip_rows is None:
                remark(f"note: {source.name}: the header is on line {part.header_line}; what is above is left out")
            spool.add(changes)

        source.read("Checking", schema, check)

    def _create(self, db: BlockingDatabase, definition: TableDefinition) -> None:
        db.create_table(
            self.table,
            definition.to_json()["columns"],
            primary_key=definition.primary_key,
            partition_by=definition.partition_by,
            options=definition.options,
        )
        remark(f"created {self.table} ({', '.join(f'{field.name} {field.type}' for field in definition.fields)})")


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
