"""The seeded writes, and what a table must hold after them."""

from collections.abc import AsyncIterable, Iterable, Iterator
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from benchmarks.orders import AMOUNT_ABOVE, Key, Numbers, amounts, make_rows, serials_of

BATCH_ROWS = 10_000
_CHUNK_ROWS = 100_000
_SEED = 20240607


class WrongResultError(Exception):
    """A system's answer is not the model's."""


@dataclass
class Tally:
    """Cheap enough to take of every repeat of a scan. A lost, doubled or stale row changes it."""

    rows: int = 0
    serials: int = 0

    def add(self, batch: pa.RecordBatch) -> None:
        self.rows += batch.num_rows
        self.serials += int(serials_of(batch).sum())


class Model:
    """Keys are numbered from 0 without gaps. It keeps four bytes for each: the serial of its latest row.

    A batch counts as written from the moment that it is made.
    """

    def __init__(self, key: Key = Key.INTEGER) -> None:
        self.key = key
        self.size = 0
        self._written = 0
        self._serials = np.zeros(0, np.int32)
        self._random = np.random.default_rng(_SEED)

    def inserts(self, count: int, batch_rows: int = _CHUNK_ROWS) -> Iterator[pa.RecordBatch]:
        """New keys, in random order."""
        numbers = self._new_keys(count)
        self._random.shuffle(numbers)
        for start in range(0, count, batch_rows):
            yield self._write(numbers[start : start + batch_rows].astype(np.int64))

    def upserts(self, batches: int) -> Iterator[pa.RecordBatch]:
        for _ in range(batches):
            yield self.upsert(BATCH_ROWS)

    def upsert(self, count: int) -> pa.RecordBatch:
        """A batch in which four keys of five exist. No key is twice in it, since SQL's MERGE refuses that."""
        new = count // 5
        numbers = np.concatenate([self.pick(count - new), self._new_keys(new)])
        self._random.shuffle(numbers)
        return self._write(numbers)

    def updates(self, count: int) -> pa.RecordBatch:
        return self._write(self.pick(count))

    def pick(self, count: int) -> Numbers:
        """Different keys that exist."""
        return self._random.choice(self.size, count, replace=False)

    def rows(self, numbers: Numbers) -> pa.RecordBatch:
        return make_rows(self.key, numbers, self._serials[numbers].astype(np.int64))

    def tally(self, *, filtered: bool = False) -> Tally:
        wanted = self._wanted(filtered)
        return Tally(int(wanted.sum()), int(self._serials[: self.size].sum(where=wanted, dtype=np.int64)))

    def check(self, batches: Iterable[pa.RecordBatch], *, filtered: bool = False) -> None:
        """Every value of every row, and each row exactly once."""
        missing = self._wanted(filtered)
        for batch in batches:
            self._strike_off(batch, missing)
        _require_none(missing)

    async def check_stream(self, batches: AsyncIterable[pa.RecordBatch]) -> None:
        missing = self._wanted(filtered=False)
        async for batch in batches:
            self._strike_off(batch, missing)
        _require_none(missing)

    def _wanted(self, filtered: bool) -> NDArray[np.bool_]:
        if filtered:
            return amounts(self._serials[: self.size].astype(np.int64)) > AMOUNT_ABOVE
        return np.ones(self.size, np.bool_)

    def _strike_off(self, batch: pa.RecordBatch, missing: NDArray[np.bool_]) -> None:
        for start in range(0, batch.num_rows, _CHUNK_ROWS):
            rows = batch.slice(start, _CHUNK_ROWS).cast(self.key.schema)
            numbers = self.key.numbers(rows)
            ordered = np.sort(numbers)
            if ordered[0] < 0 or ordered[-1] >= self.size:
                raise WrongResultError("a key was never written")
            if not (missing[numbers].all() and np.diff(ordered).all()):
                raise WrongResultError("a row came twice, or does not pass the filter")
            missing[numbers] = False
            _require_equal(rows, self.rows(numbers))

    def _new_keys(self, count: int) -> NDArray[np.int32]:
        self.size += count
        if self.size > len(self._serials):
            self._serials = np.pad(self._serials, (0, self.size * 5 // 4 - len(self._serials)))
        return np.arange(self.size - count, self.size, dtype=np.int32)

    def _write(self, numbers: Numbers) -> pa.RecordBatch:
        self._serials[numbers] = np.arange(self._written, self._written + len(numbers))
        self._written += len(numbers)
        return self.rows(numbers)


def check_lookup(found: pa.Table, expected: pa.RecordBatch) -> None:
    _require_equal(found.cast(expected.schema).sort_by("id"), pa.table(expected).sort_by("id"))


def check_tally(found: Tally, expected: Tally) -> None:
    if found != expected:
        raise WrongResultError(f"a scan gave {found}, and not {expected}")


def single_rows(batch: pa.RecordBatch) -> list[pa.RecordBatch]:
    """Copies, as a slice would carry the buffers of the whole batch."""
    return [batch.take([index]) for index in range(batch.num_rows)]


def _require_none(missing: NDArray[np.bool_]) -> None:
    if missing.any():
        raise WrongResultError(f"{missing.sum():,} rows are missing, first that of key number {missing.argmax()}")


def _require_equal(found: pa.RecordBatch | pa.Table, expected: pa.RecordBatch | pa.Table) -> None:
    if found.num_rows != expected.num_rows:
        raise WrongResultError(f"found {found.num_rows:,} rows, and not {expected.num_rows:,}")
    if not found.equals(expected):
        pairs = zip(found.to_pylist(), expected.to_pylist(), strict=True)
        got, wanted = next(((a, b) for a, b in pairs if a != b), (found.schema, expected.schema))
        raise WrongResultError(f"found {got}, and not {wanted}")
