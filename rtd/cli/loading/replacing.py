"""`rtd write --replace`.

The checked rows are staged beside the table, and swapped in at once. A staging ends with its command, so there is
nothing to resume, and its parts count within the job and never among the table's producers.
"""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial

from rtd.cli.loading.inputs import open_inputs
from rtd.cli.loading.load import Checked, Load, Rules
from rtd.cli.loading.sending import Spool
from rtd.cli.progress import Show
from rtd.cli.terminal import confirm, count_to_ask, counted, remark, rows_in_words, say, will_ask
from rtd.cli.watching import run_job
from rtd.client.blocking import BlockingDatabase, BlockingTable
from rtd.codecs.decoding import Part
from rtd.errors import InvalidInputError
from rtd.format.schema import TableSchema
from rtd.format.words import flags
from rtd.rows.batches import Changes


@dataclass(frozen=True)
class ReplacingLoad(Load):
    """A load whose rows take the place of all rows, or of those that meet a condition."""

    where: str | None
    allows_empty: bool
    yes: bool
    url: str | None

    def run(self, db: BlockingDatabase, paths: Sequence[str], resume: str | None) -> None:
        table = db.table(self.table)
        schema = self._existing_schema(db, table)
        with open_inputs(paths, self.options, self.media_type) as inputs, ExitStack() as spools:
            checked = self._check_all(inputs, schema, spools)
            if schema is not None:
                self._confirm(table, checked)
            self._prepare(db, checked)
            try:
                run_job(self.url, self.table, "Replacing", partial(self._swap, checked.spool))
            except BaseException:
                if checked.definition or checked.changes:
                    remark(f"note: {'the new table stays' if checked.definition else 'the changes of columns stay'}")
                raise
        which = "all rows" if self.where is None else "the matching rows"
        say(f"replaced {which} of {self.table} with {counted(checked.spool.rows, 'row')}")

    def _confirm(self, table: BlockingTable, checked: Checked) -> None:
        rows = checked.spool.rows
        if not rows and not self.allows_empty:
            loss = "empty" if self.where is None else "only delete the matching rows of"
            raise InvalidInputError(
                f"the input has no rows, so --replace would {loss} {self.table}; if that is meant, add --allow-empty"
            )
        if will_ask(yes=self.yes) and (count := self._count_old_rows(table, checked)) != 0:
            confirm(f"Replace {rows_in_words(count)} of {self.table} with {counted(rows, 'row')}?", yes=self.yes)

    def _count_old_rows(self, table: BlockingTable, checked: Checked) -> int | None:
        try:
            return count_to_ask(table, self.where)
        except InvalidInputError:
            if not checked.changes:
                raise
            return None  # The condition holds only for the columns that the table has yet to gain.

    def _swap(self, spool: Spool, table: BlockingTable, show: Show) -> None:
        sent = 0
        with table.replacing(self.where) as staged:
            for part in spool.parts():
                staged.write(part)
                sent += part.num_rows
                show(sent, spool.rows)

    def _rules(self, schema: TableSchema) -> Rules:
        return _OnlyNewRows(schema, self.where)


class _OnlyNewRows:
    """Refuses what the daemon would refuse in a replace, but by its file and line, and before anything is sent."""

    def __init__(self, schema: TableSchema, where: str | None) -> None:
        self._predicate = None
        if where is not None:
            from rtd.filters import parse_filter  # It is slow to import.

            self._predicate = parse_filter(where, schema)

    def __call__(self, changes: Changes, part: Part) -> None:
        if changes.kinds is not None and (retracts := changes.kinds % 2).any():
            raise InvalidInputError(f"{part.place(int(retracts.argmax()))} deletes a row, which --replace cannot do")
        if self._predicate and not (meets := flags(self._predicate.mask(changes.rows))).all():
            raise InvalidInputError(f"{part.place(int(meets.argmin()))} does not meet the condition of --where")
