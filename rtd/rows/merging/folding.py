"""The engines that build a key's row column by column from all of its versions.

Other engines fold stored rows too, so whatever rtd stores must fold to the same answer wherever a flush falls. Inserts
alone always do. For retractions, `runs` writes each key's new versions as up to three rows, in separate runs:

1. The last delete that removes the row, with its values blanked. What came before it is dropped.
2. A retraction of the values that must become null.
3. An insert that holds the net effect of the rest.

A retraction of a key that does not exist is dropped, since a compaction would drop it at a time of its own choosing.
Only in a sequence group does its sequence stay, as a tombstone that outranks late rows.
"""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from rtd.format.kinds import SEQUENCE_NUMBER, VALUE_KIND, RowKind
from rtd.format.schema import TableSchema
from rtd.format.support import RETRACTING_FUNCTIONS, column_functions
from rtd.format.words import as_arrow, flags, integers
from rtd.rows.batches import concat, keep, retractions
from rtd.rows.keys import SortedKeys, index_keys
from rtd.rows.merging.engine import MergeEngine
from rtd.rows.merging.history import FUNCTIONS, History, has_text, last_non_null_value, listagg
from rtd.rows.order import Mask, groups, rank

INCLUDES_OLDER = np.int8(4)
"""Where `repeats_older_levels`, a reader sets this bit in the kinds of the rows above level 0. It is never stored."""


class Aggregation(MergeEngine):
    """Each value column is folded by its aggregate function."""

    folds_retractions = False

    def __init__(self, schema: TableSchema) -> None:
        super().__init__(schema)
        self._options = schema.options
        self._functions = column_functions(schema)
        self._ignoring = {name for name, ignores in self._options.ignore_retract.items() if ignores}
        self._carried = {SEQUENCE_NUMBER, VALUE_KIND, *schema.primary_keys}
        """These columns are not folded."""

    def merge(self, rows: pa.RecordBatch) -> pa.RecordBatch:
        # As in Java, ignore-delete keeps retractions from being stored, but those that are stored already count.
        return self._fold(self._since_removal(self._without_repeats(rows)))

    def check(self, rows: pa.RecordBatch, kinds: NDArray[np.int8]) -> None:
        retracts = self._retracts(kinds)
        for field in self.schema.fields:
            if field.name in self._carried:
                continue
            name = field.name
            function = self._functions.get(name)
            if not field.type.nullable:
                self._refuse(kinds, kinds & 1 == 1, f"column {name!r} is NOT NULL, and a retraction could empty it")
            if function is None or name in self._ignoring:
                continue
            if function not in RETRACTING_FUNCTIONS:
                fix = f"create the table with fields.{name}.ignore-retract=true to skip that column"
                self._refuse(kinds, retracts, f"column {name!r} uses {function}, which cannot retract; {fix}")
            if function == "product":
                zeros = flags(pc.equal(rows.column(name), 0))
                self._refuse(kinds, retracts & zeros, f"the product in column {name!r} cannot be divided by zero")

    def rows_needing_lookup(self, rows: pa.RecordBatch) -> pa.RecordBatch | None:
        rows = self.without_ignored(rows)
        retracts = self._retracts(integers(rows.column(VALUE_KIND)))
        return keep(rows, retracts) if retracts.any() else None

    def runs(self, rows: pa.RecordBatch, existing: pa.RecordBatch | None = None) -> list[pa.RecordBatch]:
        rows = self._with_null_for_blank(self.without_ignored(rows))
        history = self._since_removal(rows)
        idle = self._idle_retractions(history, existing)
        removals = self._removes(history.kinds)
        rest = history.only(~removals & ~idle)
        runs = [self._blanked(history.rows.take(history.order[removals]), {})]
        if idle.any():
            runs.append(self._left_by_idle(history.only(idle)))
        if not self._retracts(rest.kinds).any():
            runs.append(self._fold(rest))
        elif self._has_net_effect():
            runs += [self._emptying_run(rest), self._fold(rest)]
        else:
            runs += self._step_by_step(rest)
        return [run for run in runs if run.num_rows]

    def _removes(self, kinds: NDArray[np.int8]) -> Mask:
        """The deletes that remove the whole row."""
        return np.asarray((kinds == RowKind.DELETE) & self._options.remove_on_delete)

    def _retracts(self, kinds: NDArray[np.int8]) -> Mask:
        """The retractions that change values, and leave the row."""
        return np.asarray((kinds & 1 == 1) & ~self._removes(kinds))

    def _without_repeats(self, rows: pa.RecordBatch) -> pa.RecordBatch:
        """Of a key's versions that include their older ones, keep only the latest."""
        if not self._options.repeats_older_levels:
            return rows
        history = History.of(rows, self.schema.key_names)
        includes = history.kinds & INCLUDES_OLDER != 0
        kept = ~includes | (history.versions == history.last_where(includes)[history.key_numbers])
        kinds = as_arrow(history.kinds[kept] & ~INCLUDES_OLDER)
        return _with_column(rows.take(history.order[kept]), VALUE_KIND, kinds)

    def _with_null_for_blank(self, rows: pa.RecordBatch) -> pa.RecordBatch:
        """`listagg` skips blank text, but Java before 2.0 does not. If none is stored, all engines agree."""
        for name in rows.schema.names:
            if self._functions.get(name) == "listagg" and self.schema.field(name).type.nullable:
                column = rows.column(name)
                rows = _with_column(rows, name, pc.if_else(has_text(column), column, None))
        return rows

    def _since_removal(self, rows: pa.RecordBatch) -> History:
        """Each key's versions from its last removal on, or all of them if it has none."""
        history = History.of(rows, self.schema.key_names)
        removals = self._removes(history.kinds)
        if not removals.any():
            return history
        return history.only(history.versions >= history.last_where(removals)[history.key_numbers])

    def _idle_retractions(self, history: History, existing: pa.RecordBatch | None) -> Mask:
        """The retractions that come while their key is absent."""
        retracts = self._retracts(history.kinds)
        if not retracts.any():
            return retracts
        exists = np.zeros(len(history.starts), np.bool_)
        if existing is not None and existing.num_rows:
            keys = SortedKeys([history.values(name, history.starts) for name in self.schema.key_names])
            index = index_keys(SortedKeys.of(existing, self.schema.key_names))
            exists[index.find(keys, slice(0, len(keys)))[0]] = True
        exists &= ~self._removes(history.kinds[history.starts])
        first_insert = history.first_where(history.kinds & 1 == 0)[history.key_numbers]
        after_insert = (first_insert >= 0) & (history.versions > first_insert)
        return np.asarray(retracts & ~exists[history.key_numbers] & ~after_insert)

    def _left_by_idle(self, history: History) -> pa.RecordBatch:
        """What is stored of retractions that came while their keys were absent."""
        return history.rows.slice(0, 0)

    def _fold(self, history: History) -> pa.RecordBatch:
        """One row for each key. As in Java, a key with one version keeps that version as it is."""
        if len(history.starts) == len(history.order):
            return history.rows.take(history.order)
        retracts = self._retracts(history.kinds) & ~history.is_alone
        kinds = history.kinds[history.lasts]
        kinds = np.where(self._removes(kinds) | history.is_alone[history.lasts], kinds, np.int8(RowKind.INSERT))
        everything = np.ones(len(history.order), np.bool_)

        def column(name: str) -> pa.Array:
            if name == VALUE_KIND:
                return pa.array(kinds, pa.int8())
            if name in self._carried:
                return history.values(name, history.lasts)
            return self._column(history, name, ~retracts if name in self._ignoring else everything, retracts)

        schema = history.rows.schema
        return pa.RecordBatch.from_arrays([column(name) for name in schema.names], schema=schema)

    def _column(self, history: History, name: str, used: Mask, retracts: Mask) -> pa.Array:
        """Fold one value column."""
        function = self._functions[name]
        if function.startswith("first_"):  # A removal seeds the other functions, but is nobody's first value.
            used = used & (history.is_alone | ~self._removes(history.kinds))
        if function == "listagg":
            fold = listagg(self._options.delimiters.get(name, ","), is_nullable=self.schema.field(name).type.nullable)
            return fold(history, name, used, retracts)
        return FUNCTIONS[function](history, name, used, retracts)

    def _has_net_effect(self) -> bool:
        """Whether one retraction and one insert can stand for any series of them."""
        return not any(
            function == ("last_value" if name in self._ignoring else "product")
            for name, function in self._functions.items()
        )

    def _emptying_run(self, history: History) -> pa.RecordBatch:
        """A retraction for each key whose versions end by emptying a `last_non_null_value` column."""
        retracts = self._retracts(history.kinds) & ~history.is_alone
        needed = np.zeros(len(history.starts), np.bool_)
        columns = {VALUE_KIND: pa.array(np.full(len(needed), RowKind.UPDATE_BEFORE, np.int8))}
        for name in history.rows.schema.names:
            if self._functions.get(name) == "last_non_null_value" and name not in self._ignoring:
                last = history.last_where(history.is_valid(name))
                emptied = (last >= 0) & retracts[last]
                columns[name] = history.values(name, np.where(emptied, last, -1))
                needed |= emptied
        return keep(self._blanked(history.rows.take(history.order[history.starts]), columns), needed)

    def _step_by_step(self, history: History) -> list[pa.RecordBatch]:
        """Run N holds each key's Nth step, which is one retraction or a stretch of inserts."""
        retracts = self._retracts(history.kinds)
        steps = History(history.rows, history.order, history.is_first | retracts | np.roll(retracts, 1))
        # Each step counts as a key of `steps`, so there the key numbers count the steps.
        first_steps = steps.key_numbers[history.starts]
        ordinals = steps.key_numbers[steps.starts] - first_steps[history.key_numbers[steps.starts]]
        folded = self._fold(steps)
        order, starts = groups([pa.array(ordinals)])
        return [folded.take(rows) for rows in np.split(order, starts[1:])]

    def _blanked(self, rows: pa.RecordBatch, columns: dict[str, pa.Array]) -> pa.RecordBatch:
        """The rows with these columns, and null in every other value column that may be null."""
        kept = self._carried | {field.name for field in self.schema.fields if not field.type.nullable}
        arrays = [
            columns.get(name, column if name in kept else pa.nulls(len(column), column.type))
            for name, column in zip(rows.schema.names, rows.columns, strict=True)
        ]
        return pa.RecordBatch.from_arrays(arrays, schema=rows.schema)


class PartialUpdate(Aggregation):
    """Each column takes its last value that is not null, unless it is in a sequence group.

    There it takes the value of the version with the group's greatest sequence, or is folded if it has a function.
    """

    def __init__(self, schema: TableSchema) -> None:
        super().__init__(schema)
        groups = self._options.sequence_groups
        self._ordered_by = {name: by for by, members in groups.items() for name in (*by, *members)}
        self._sequences = tuple(name for by in groups for name in by)
        self.columns += self._sequences

    def without_ignored(self, rows: pa.RecordBatch) -> pa.RecordBatch:
        if self._options.remove_on_delete:
            return keep(rows, integers(rows.column(VALUE_KIND)) != RowKind.UPDATE_BEFORE)
        return super().without_ignored(rows)

    def merge(self, rows: pa.RecordBatch) -> pa.RecordBatch:
        history = self._since_removal(self.without_ignored(self._without_repeats(rows)))
        merged = self._fold(self._seeded(history))
        # Retractions alone make no row, so such keys get a tombstone in place of what they fold to.
        hollow = ~retractions(merged) & (history.last_where(history.kinds & 1 == 0) < 0)
        if not hollow.any():
            return merged
        tombstones = self._tombstones(history.only(hollow[history.key_numbers]))
        order = np.where(hollow, len(hollow) + np.cumsum(hollow) - 1, np.arange(len(hollow)))
        return concat([merged, tombstones]).take(order)

    def check(self, rows: pa.RecordBatch, kinds: NDArray[np.int8]) -> None:
        if not self._options.remove_on_delete and not self._ordered_by:
            fixes = "ignore-delete=true, partial-update.remove-record-on-delete=true or a sequence-group"
            self._refuse(kinds, kinds & 1 == 1, f"a partial-update table takes none unless it is created with {fixes}")
        super().check(rows, kinds)

    def _seeded(self, history: History) -> History:
        """As in Java, a key whose first version is a retraction starts out with that version's values."""
        firsts = np.flatnonzero(history.is_first & self._retracts(history.kinds) & ~history.is_alone)
        if not len(firsts):
            return history
        inserts = as_arrow(np.full(len(firsts), RowKind.INSERT, np.int8))
        seeds = _with_column(history.rows.take(history.order[firsts]), VALUE_KIND, inserts)
        order = np.insert(history.order, firsts, history.rows.num_rows + np.arange(len(firsts)))
        return History(concat([history.rows, seeds]), order, np.insert(history.is_first, firsts + 1, False))

    def _left_by_idle(self, history: History) -> pa.RecordBatch:
        sequenced = np.zeros(len(history.order), np.bool_)
        for name in self._sequences:
            sequenced |= history.is_valid(name)
        return self._tombstones(history.only(sequenced)) if sequenced.any() else super()._left_by_idle(history)

    def _tombstones(self, history: History) -> pa.RecordBatch:
        """For keys that have only retractions, one each that holds nothing but the greatest sequences."""
        everything = np.ones(len(history.order), np.bool_)
        sequences = {name: self._column(history, name, everything, everything) for name in self._sequences}
        return self._blanked(history.rows.take(history.order[history.lasts]), sequences)

    def _column(self, history: History, name: str, used: Mask, retracts: Mask) -> pa.Array:
        by = self._ordered_by.get(name)
        if by is None:
            return last_non_null_value(history, name, ~retracts, retracts)
        sequenced = np.logical_or.reduce([history.is_alone, *map(history.is_valid, by)])
        if name in self._functions:
            return super()._column(history, name, used & sequenced, retracts)
        winners = history.greatest_where(sequenced, rank([history.rows.column(column) for column in by]))
        return history.values(name, winners if name in by else np.where(retracts[winners], -1, winners))


def _with_column(rows: pa.RecordBatch, name: str, column: pa.Array) -> pa.RecordBatch:
    at = rows.schema.get_field_index(name)
    return rows.set_column(at, rows.schema.field(at), column)
