"""Walking several sorted runs side by side, one range of keys at a time."""

from collections.abc import Awaitable, Callable, Sequence

import pyarrow as pa

from rtd.rows.keys import Key, SortedKeys
from rtd.tasks import map_concurrently

RunPart = Callable[[], Awaitable[pa.RecordBatch]]
"""A part reads some rows of a run, in key order and with each key once. It gives the same rows every time."""

Place = tuple[tuple[int, int], ...]
"""A place gives, for each run, the number of a part and how many of its rows have been taken."""


class KeyRanges:
    """A walk that holds one part of each run. One task at a time may call `read`, at `start` or a place that it gave.

    The same place always gives the same rows, so the parts may be dropped between two calls.
    """

    def __init__(self, runs: Sequence[Sequence[RunPart]], key_names: Sequence[str], step: int) -> None:
        """A range has at most about twice `step` rows, however many runs there are."""
        self.start: Place = tuple((0, 0) for _ in runs)
        self._cursors = [_Cursor(parts, key_names) for parts in runs]
        self._step = step

    async def read(self, place: Place) -> tuple[list[pa.RecordBatch], Place | None]:
        """Each run's rows in the range that begins here, and where the next range begins, if there may be one."""
        for cursor, (part, taken) in zip(self._cursors, place, strict=True):
            cursor.seek(part, taken)
        await map_concurrently(_Cursor.fill, [cursor for cursor in self._cursors if cursor.needs_rows])
        cursors = [cursor for cursor in self._cursors if not cursor.is_spent]
        if not cursors:
            return [], None
        bound = _bound(cursors, self._step)
        taken_rows = [cursor.take_through(bound) for cursor in cursors]
        parts = [rows for rows in taken_rows if rows.num_rows]
        if all(cursor.is_spent for cursor in cursors):
            return parts, None
        return parts, tuple((cursor.part, cursor.taken) for cursor in self._cursors)

    def drop_parts(self) -> None:
        for cursor in self._cursors:
            cursor.held = None


class _Cursor:
    """A place in one run, and the rows of that part while they are held."""

    def __init__(self, parts: Sequence[RunPart], key_names: Sequence[str]) -> None:
        self.part = 0
        self.taken = 0
        self.held: tuple[pa.RecordBatch, SortedKeys] | None = None
        self._parts = parts
        self._key_names = key_names

    @property
    def is_spent(self) -> bool:
        return self.part == len(self._parts)

    @property
    def needs_rows(self) -> bool:
        return self.held is None and not self.is_spent

    def seek(self, part: int, taken: int) -> None:
        if part != self.part:
            self.held = None
        self.part = part
        self.taken = taken

    async def fill(self) -> None:
        while self.needs_rows:
            rows = await self._parts[self.part]()
            if rows.num_rows:
                self.held = rows, SortedKeys.of(rows, self._key_names)
            else:
                self.seek(self.part + 1, 0)

    def key_after(self, rows: int) -> Key:
        """The last key of the next so many rows, or of the part if it ends sooner."""
        assert self.held
        keys = self.held[1]
        return keys[min(self.taken + rows, len(keys)) - 1]

    def rows_through(self, bound: Key) -> int:
        assert self.held
        return max(0, self.held[1].search(bound, "right") - self.taken)

    def take_through(self, bound: Key) -> pa.RecordBatch:
        assert self.held
        whole = self.held[0]
        rows = whole.slice(self.taken, self.rows_through(bound))
        self.taken += rows.num_rows
        if self.taken == whole.num_rows:
            self.seek(self.part + 1, 0)
        return rows


def _bound(cursors: Sequence[_Cursor], step: int) -> Key:
    """A key up to which every run has all of its rows at hand: about two steps' worth, however many runs."""
    bound = min(cursor.key_after(step) for cursor in cursors)
    counts = [cursor.rows_through(bound) for cursor in cursors] if len(cursors) > 2 else []
    if sum(counts) <= 2 * step:
        return bound
    return min(cursor.key_after(max(1, max(counts) * 2 * step // sum(counts))) for cursor in cursors)
