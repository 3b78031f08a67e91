"""From events to the upserts and deletes that they stand for."""

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from typing import Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from rtd.codecs.casting.faults import BadValueError, Place, show
from rtd.codecs.casting.names import NameMatchError, UnknownNameError, match_names
from rtd.codecs.casting.spelling import Spelling
from rtd.errors import InvalidInputError
from rtd.format.kinds import KIND_COLUMN, KIND_SPELLINGS, RowKind
from rtd.format.schema import TableSchema
from rtd.rows.order import Indices, Mask
from rtd.sources.debezium.documents import as_document_key, differing
from rtd.sources.debezium.events import (
    DELETE,
    NO_LSN,
    ROW,
    TOMBSTONE,
    UPDATE,
    UPSERTS,
    Images,
    Run,
)
from rtd.sources.debezium.fillers import suspect_cells
from rtd.sources.debezium.flattening import ADDED_PREFIX, DOCUMENT_ID, KEY_ID
from rtd.sources.debezium.options import EventOptions
from rtd.sources.debezium.placeholders import lacks_placeholder, without_placeholders
from rtd.sources.debezium.schemas import member
from rtd.sources.debezium.values import ColumnDecoder


@dataclass(frozen=True)
class EventRows:
    """Decoded events, which can be written once the cells that are marked here have been filled in or checked."""

    rows: pa.RecordBatch
    """The table's columns, and then `_kind`."""
    unchanged: Mapping[str, Mask]
    """The cells that held a placeholder or were dropped from their event, and now hold null."""
    events: Indices
    """The number of the event that each row came from."""
    lsns: NDArray[np.int64]
    place: Place
    """Names an event by its number."""
    dropped: Mapping[str, Mask] = dataclasses.field(default_factory=dict)
    """The unchanged cells that their event left out. They stay null if there is no earlier row."""
    suspects: Mapping[str, Mask] = dataclasses.field(default_factory=dict)
    """The cells of deletes that may hold a filler in place of the row's value."""
    blanks: Mapping[str, Mask] = dataclasses.field(default_factory=dict)
    """The nulls that may stand for a large value that did not change, since its type has no placeholder."""
    caveat: str = ""
    """The first reason why the table may differ from its source once these rows are written, if there is any."""

    @property
    def need_earlier_rows(self) -> bool:
        return bool(self.unchanged or self.suspects or self.blanks)

    def place_of_row(self, row: int) -> str:
        return self.place(int(self.events[row]))

    def get_total_buffer_size(self) -> int:
        return int(self.rows.get_total_buffer_size())

    @classmethod
    def joined(cls, parts: Sequence[Self], schema: TableSchema, place: Place) -> Self:
        """Join the parts in the order of their events. Of one event's rows, those of an earlier part come first."""
        if not parts:
            nothing = pa.RecordBatch.from_pylist([], _layout(schema))
            return cls(nothing, {}, np.zeros(0, np.intp), np.zeros(0, np.int64), place)
        if len(parts) == 1:
            return parts[0]
        events = np.concatenate([part.events for part in parts])
        order = np.argsort(events, kind="stable")

        def marks_in_order(cells: Sequence[Mapping[str, Mask]]) -> dict[str, Mask]:
            def padded(name: str) -> list[Mask]:
                pairs = zip(cells, parts, strict=True)
                return [marks.get(name, np.zeros(len(part.events), np.bool_)) for marks, part in pairs]

            names = dict.fromkeys(name for marks in cells for name in marks)
            return {name: np.concatenate(padded(name))[order] for name in names}

        rows = pa.concat_batches([part.rows for part in parts])
        return cls(
            rows if (events[order] == events).all() else rows.take(order),
            marks_in_order([part.unchanged for part in parts]),
            events[order],
            np.concatenate([part.lsns for part in parts])[order],
            place,
            marks_in_order([part.dropped for part in parts]),
            marks_in_order([part.suspects for part in parts]),
            marks_in_order([part.blanks for part in parts]),
        )

    def old_keys(self, key: Sequence[str]) -> pa.RecordBatch | None:
        """Each row's key before its change, if a row with a placeholder has changed its key.

        The delete of the old key is in the same event, or in one with the same log position.
        """
        if not self.unchanged:
            return None
        keys = self.rows.select(key)
        origins = np.arange(self.rows.num_rows)
        is_delete = np.asarray(pc.equal(self.rows[KIND_COLUMN], KIND_SPELLINGS[RowKind.DELETE]))
        # An event without a log position gets a negative number of its own.
        changes = np.where(self.lsns == NO_LSN, -2 - self.events, self.lsns)
        deletes = dict(zip(changes[is_delete].tolist(), np.flatnonzero(is_delete).tolist(), strict=True))
        moved = np.flatnonzero(np.logical_or.reduce(list(self.unchanged.values())) & np.isin(changes, list(deletes)))
        for row in moved.tolist():
            old = deletes[changes[row]]
            # Partitions interleave freely. If the old key is written between the halves, the row found would be wrong.
            between = slice(min(row, old) + 1, max(row, old))
            same = reduce(pc.and_, (pc.equal(column[between], column[old]) for column in keys.columns))
            if not (np.asarray(same) & ~is_delete[between]).any():
                origins[row] = old
        return keys.take(origins) if len(moved) else None


class RunReader:
    """Works out the rows of one run. `start` is the number of the run's first event, as `place` counts them."""

    def __init__(
        self, run: Run, schema: TableSchema, options: EventOptions, spelling: Spelling, start: int, place: Place
    ) -> None:
        self._run = run
        self._schema = schema
        self._options = options
        self._spelling = spelling
        self._start = start
        self._place = place
        self._before = self._named(run.before)
        self._after = self._named(run.after)
        has_envelopes = not run.is_flattened and (run.before.present | run.after.present).any()
        key = run.key if has_envelopes else as_document_key(run.key, schema.primary_keys)
        self._key = self._named(key, is_key=True)
        # Keys and values have separate converters, and often only the values' converter sends schemas.
        if key.declared is None:
            self._key = replace(self._key, declared=self._after.declared)

    def read(self) -> EventRows:
        ops = self._run.ops
        key = self._schema.primary_keys
        is_upsert = np.isin(ops, UPSERTS)
        is_delete = np.isin(ops, (DELETE, TOMBSTONE))
        self._refuse(is_upsert & ~self._after.present, "the event has no row in after")
        if not key:
            self._refuse(is_delete | (ops == UPDATE), "a table without a primary key takes no updates or deletes")
        self._check_document_ids()
        self._check_document_paths()
        has_before = self._has_all(self._before, key)
        has_key = self._has_all(self._key, key)
        may_have_moved = np.isin(ops, (UPDATE, ROW)) & ~has_before & ~has_key
        self._refuse(
            may_have_moved & (self._key.present | bool(key and self._schema.partition_keys)),
            f"the event may have changed the table's key ({', '.join(key)}), which would leave the old row behind; "
            "send a key that has all of these columns, or a whole before image (REPLICA IDENTITY FULL)",
        )
        self._refuse(
            is_delete & ~has_before & ~has_key,
            f"the delete does not say which row: its before image or JSON key must have {', '.join(key)}",
        )
        upserts = self._rows(self._after, is_upsert, list(self._schema.by_name), RowKind.INSERT)
        deleted = (is_delete & has_before) | self._key_changes((ops == UPDATE) & has_before, upserts)
        needed = [*key, *self._schema.options.sequence_fields]
        parts = [
            self._with_suspects(self._rows(self._before, deleted, needed, RowKind.DELETE)),
            self._rows(self._key, is_delete & ~has_before, needed, RowKind.DELETE),
            self._with_dropped(self._with_blanks(upserts)),
        ]
        return EventRows.joined([part for part in parts if part], self._schema, self._place)

    def _check_document_ids(self) -> None:
        """A document's deletes name it by its `_id`, so they would miss a row that has another key."""
        run = self._run
        if run.is_flattened and DOCUMENT_ID in run.after.columns and run.key.columns.keys() == {KEY_ID}:
            for name in self._key.columns.keys() & self._after.columns.keys() & set(self._schema.primary_keys):
                self._refuse(
                    differing(self._key.columns[name], self._after.columns[name]),
                    f"the event's key is not the row's {name}; documents need {DOCUMENT_ID} as their primary key",
                )

    def _check_document_paths(self) -> None:
        """A partial document names a nested field by its path, which `ignore-unknown` would take for another column."""
        after = self._run.after
        if not self._run.omits_unchanged or DOCUMENT_ID not in after.columns:
            return
        for name in after.columns:
            if name not in self._schema.by_name and "." in name and name.partition(".")[0] in self._schema.by_name:
                problem = (
                    f"the update sets only {show(name)} of its column; set capture.mode=change_streams_update_full"
                )
                self._refuse(after.present, problem)

    def _with_suspects(self, deletes: EventRows | None) -> EventRows | None:
        if deletes is None or self._schema.options.ignore_delete:
            return deletes
        run = self._run
        events = deletes.events - self._start
        may_be_filled = ~run.is_whole[events]
        if not may_be_filled.any():
            return deletes
        cells = suspect_cells(self._before, run.before, self._key, events, run.ops[events] == UPDATE, self._schema)
        return replace(deletes, suspects={name: marks & may_be_filled for name, marks in cells.items()})

    def _with_dropped(self, upserts: EventRows | None) -> EventRows | None:
        """Mark the columns that flattened updates leave out because they did not change."""
        if upserts is None or not (names := self._dropped_names()):
            return upserts
        may_be_update = np.isin(self._run.ops[upserts.events - self._start], (UPDATE, ROW))
        dropped = dict.fromkeys(names, may_be_update) if may_be_update.any() else {}
        return replace(upserts, unchanged={**upserts.unchanged, **dropped}, dropped=dropped)

    def _with_blanks(self, upserts: EventRows | None) -> EventRows | None:
        """Debezium takes a large value from `before` if that is whole, so only an event without one can lack it.

        An envelope shows that it has none. A flattened row or a change of key shows it only by a placeholder.
        """
        if upserts is None:
            return None
        is_blind = (self._run.ops == UPDATE) & ~self._before.present & (not self._run.is_flattened)
        is_blind = reduce(np.logical_or, upserts.unchanged.values(), is_blind[upserts.events - self._start])
        if not is_blind.any():
            return upserts
        blanks = {}
        for name in self._after.columns:
            if lacks_placeholder(self._schema.by_name[name].type, member(self._after.declared, name), self._options):
                is_null = np.asarray(upserts.rows[name].is_null()) & ~np.asarray(upserts.unchanged.get(name, False))
                blanks[name] = is_blind & is_null
        return replace(upserts, blanks={name: marks for name, marks in blanks.items() if marks.any()})

    def _dropped_names(self) -> list[str]:
        """The columns that the rows lack, if that means no change. A whole document lacks those that have no value."""
        declared = self._after.declared
        key = self._schema.primary_keys
        has_table_schema = declared is not None and declared.is_table_row
        if not (key and self._run.is_flattened and (has_table_schema or self._run.omits_unchanged)):
            return []
        present = {*key, *(declared.members if declared else ()), *self._after.columns}
        return [name for name in self._schema.by_name if name not in present and not name.startswith(ADDED_PREFIX)]

    def _key_changes(self, updates: Mask, upserts: EventRows | None) -> Mask:
        """Which of the updates change the key."""
        moved = np.zeros_like(updates)
        key = self._schema.primary_keys
        if upserts and (old := self._rows(self._before, updates, key, RowKind.UPDATE_BEFORE)):
            new = upserts.rows.select(key).take(upserts.events.searchsorted(old.events))
            moved[updates] = np.asarray(reduce(pc.or_, (pc.not_equal(old.rows[name], new[name]) for name in key)))
        return moved

    def _rows(self, images: Images, chosen: Mask, names: Sequence[str], kind: RowKind) -> EventRows | None:
        """A row for each chosen event, if there is any. Only the columns in `names` are read, and the rest are null."""
        events = np.flatnonzero(chosen)
        if not len(events):
            return None
        columns = []
        unchanged = {}
        for field in self._schema.fields:
            name = field.name
            column = pa.nulls(len(events), field.type.arrow)
            marks = np.zeros(len(events), np.bool_)
            try:
                if name in names and name in images.columns:
                    values, marks = without_placeholders(images.take(name, events), self._options)
                    decoder = ColumnDecoder(self._options, self._spelling, name)
                    column = decoder.decode(values, field.type, member(images.declared, name))
                if name in names and column.null_count:
                    self._check_nulls(name, np.asarray(column.is_null()), marks, kind)
            except BadValueError as fault:
                raise fault.located(name, lambda row: self._at(events[row])) from None
            columns.append(column)
            if marks.any():
                unchanged[name] = marks
        rows = pa.record_batch([*columns, pa.repeat(KIND_SPELLINGS[kind], len(events))], _layout(self._schema))
        return EventRows(rows, unchanged, self._start + events, self._run.lsns[events], self._place)

    def _check_nulls(self, name: str, is_null: Mask, is_unchanged: Mask, kind: RowKind) -> None:
        schema = self._schema
        if is_unchanged.any() and (name in schema.primary_keys or not schema.primary_keys):
            raise BadValueError(int(is_unchanged.argmax()), "the value is unavailable, and no key tells where it is")
        if name in schema.primary_keys:
            problem = "null or missing, but it is part of the primary key"
        elif kind is RowKind.DELETE:
            problem = "a delete needs it, since sequence.field orders rows by it (set tombstones.on.delete=false)"
        elif schema.by_name[name].type.nullable or name in self._dropped_names():
            return
        else:
            problem = "null or missing, but it is NOT NULL"
            is_null = is_null & ~is_unchanged
        if is_null.any():
            raise BadValueError(int(is_null.argmax()), problem)

    def _named(self, images: Images, *, is_key: bool = False) -> Images:
        """The images under the table's names. The `__` fields that flattening adds count only if they are columns."""
        known = self._schema.by_name
        is_flattened = self._run.is_flattened
        names = [
            name for name in images.columns if name in known or not (is_flattened and name.startswith(ADDED_PREFIX))
        ]
        try:
            positions = match_names(names, known, ignore_unknown=is_key or self._options.ignore_unknown)
        except NameMatchError as error:
            # Blame the first event that has a value there, or else the first that has such an image.
            event = (images.has(error.name) + 2 * images.present).argmax()
            hint = " (add it to the table, or set ignore-unknown)" if isinstance(error, UnknownNameError) else ""
            raise InvalidInputError(f"{self._at(event)}: {error}{hint}") from None
        if not positions and not is_key:
            # A document's delete may hold nothing but `__deleted`, and leave the rest to its key.
            is_keyed_delete = (self._run.ops == DELETE) & self._run.key.present & is_flattened
            self._refuse(
                images.present & ~is_keyed_delete, f"none of the table's columns is among {show(list(images.columns))}"
            )
        given = {name: names[at] for name, at in positions.items()}
        declared = images.declared
        if declared is not None:
            renamed = {name: declared.members[old] for name, old in given.items() if old in declared.members}
            declared = replace(declared, members={**declared.members, **renamed})
        return Images({name: images.columns[old] for name, old in given.items()}, images.present, declared)

    def _has_all(self, images: Images, names: Sequence[str]) -> Mask:
        if not set(names) <= images.columns.keys():
            return np.zeros_like(images.present)
        return reduce(np.logical_and, map(images.has, names), images.present)

    def _refuse(self, events: Mask, problem: str) -> None:
        if events.any():
            raise InvalidInputError(f"{self._at(events.argmax())}: {problem}")

    def _at(self, event: np.intp) -> str:
        return self._place(self._start + int(event))


def _layout(schema: TableSchema) -> pa.Schema:
    return pa.schema([*((field.name, field.type.arrow) for field in schema.fields), (KIND_COLUMN, pa.string())])
