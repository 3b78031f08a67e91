"""One run of `rtd write`."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from hashlib import sha256

from rtd.cli.loading.checking import Checker, EarlyCheck
from rtd.cli.loading.creation import Creation
from rtd.cli.loading.inputs import Input, open_inputs
from rtd.cli.loading.sending import Bookmark, Write, send
from rtd.cli.loading.spool import Spool, open_spool
from rtd.cli.terminal import counted, printable, remark
from rtd.client.blocking import BlockingDatabase, BlockingTable
from rtd.codecs.decoding import ReadOptions
from rtd.errors import NotFoundError, TooLargeError
from rtd.format.definition import TableDefinition
from rtd.format.schema import TableSchema
from rtd.format.types import parse_field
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
        with open_inputs(paths, self.options, self.media_type) as inputs, ExitStack() as spools:
            bookmark = Bookmark.for_input(self._fingerprint(inputs), resume)
            if schema is not None:
                spool = self._check(inputs, schema, spools)
            elif self.creation is None or resume:
                raise NotFoundError(f"there is no table {self.table}{'' if resume else '; --create makes it'}")
            else:
                definition, spool = self._infer_and_check(self.creation, inputs, spools)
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
        print(printable(done.format(counted(spool.rows - earlier, "row"), self.table) + resumed))

    def _infer_and_check(
        self, creation: Creation, inputs: Sequence[Input], spools: ExitStack
    ) -> tuple[TableDefinition, Spool]:
        """Rows are checked under the types that the first part suggests. If those hold, one reading is enough."""
        early = EarlyCheck(lambda schema: self._checker(schema, spools))
        definition = creation.infer(inputs, early.check)
        schema = definition.to_schema("", 0)
        if checker := early.checker_for(schema):
            return definition, _finished(checker)
        spools.close()
        return definition, self._check(inputs, schema, spools)

    def _check(self, inputs: Sequence[Input], schema: TableSchema, spools: ExitStack) -> Spool:
        checker = self._checker(schema, spools)
        for source in inputs:
            with source.parts("Checking", schema) as parts:
                for part in parts:
                    checker.check(source, part)
        return _finished(checker)

    def _checker(self, schema: TableSchema, spools: ExitStack) -> Checker:
        return Checker(schema, spools.enter_context(open_spool(schema.arrow)), delete=self.delete)

    def _writer(self, table: BlockingTable) -> Write:
        return table.write

    def _existing_schema(self, table: BlockingTable) -> TableSchema | None:
        try:
            found = table.describe()
        except NotFoundError:
            return None
        fields = tuple(map(parse_field, found["columns"]))
        keys = tuple(found["primary_key"])
        schema = TableSchema(found["schema_id"], fields, -1, tuple(found["partition_by"]), keys, found["options"])
        if self.creation is not None:
            self.creation.check_against(schema, self.table)
        return schema

    def _fingerprint(self, inputs: Sequence[Input], *more: object) -> str:
        if self.options.time_unit or self.options.cut_digits:
            more = *more, self.options.time_unit, self.options.cut_digits
        reading = repr((self.options, self.media_type, self.delete, *more)).encode()
        return sha256(b"".join((reading, *(source.digest() for source in inputs)))).hexdigest()[:12]

    def _create(self, db: BlockingDatabase, definition: TableDefinition) -> None:
        db.create_table(
            self.table,
            definition.to_json()["columns"],
            primary_key=definition.primary_key,
            partition_by=definition.partition_by,
            options=definition.options,
        )
        remark(f"created {self.table} ({', '.join(f'{field.name} {field.type}' for field in definition.fields)})")


def _finished(checker: Checker) -> Spool:
    for note in checker.notes:
        remark(f"note: {note}")
    return checker.spool
