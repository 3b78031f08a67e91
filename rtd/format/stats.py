"""Column statistics in manifests. Bounds may be loose or unknown, but never tight on the wrong side."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import msgspec
import pyarrow as pa
import pyarrow.compute as pc

from rtd.format.binary_row import decode_field, encode_row, field_count
from rtd.format.types import BINARIES, FLOATS, TIMESTAMPS, DataType, Stored, stored_type
from rtd.format.words import integers

KEY_STATS_MODE = "truncate(128)"
_MACHINE_NUMBERS = {"TINYINT", "SMALLINT", "INT", "BIGINT", "DATE", "TIME", *TIMESTAMPS, *FLOATS}
_SURROGATES = range(0xD800, 0xE000)


@dataclass(frozen=True, slots=True)
class Bounds:
    """Stored values that enclose a column's non-null values, perhaps loosely. `None` means unknown.

    NaN is the highest float, so a known `high` rules it out. Neither bound is ever NaN.
    """

    low: Stored
    high: Stored
    nulls: int | None
    rows: int


class Stats(msgspec.Struct, frozen=True):
    """The bounds of several columns, as a manifest holds them. `lows` and `highs` are binary rows."""

    lows: bytes = msgspec.field(name="_MIN_VALUES")
    highs: bytes = msgspec.field(name="_MAX_VALUES")
    nulls: tuple[int | None, ...] | None = msgspec.field(name="_NULL_COUNTS")

    @classmethod
    def of(cls, columns: Sequence[Bounds], types: Sequence[DataType]) -> "Stats":
        return cls(
            encode_row([bounds.low for bounds in columns], types),
            encode_row([bounds.high for bounds in columns], types),
            tuple(bounds.nulls for bounds in columns),
        )

    def bounds(self, index: int, kind: DataType, rows: int) -> Bounds:
        nulls = self.nulls[index] if self.nulls and index < len(self.nulls) else None
        if index >= field_count(self.lows):
            return Bounds(None, None, nulls, rows)
        low = decode_field(self.lows, index, kind)
        high = decode_field(self.highs, index, kind)
        if any(isinstance(bound, float) and math.isnan(bound) for bound in (low, high)):
            return Bounds(None, None, nulls, rows)
        return Bounds(low, high, nulls, rows)


def measure(column: pa.Array | pa.ChunkedArray, kind: DataType) -> Bounds:
    """A column's exact bounds. Nested columns, and floats that include NaN, have none."""
    if kind.root in _MACHINE_NUMBERS and len(column) and not column.null_count:
        low, high = _extremes(column.chunks if isinstance(column, pa.ChunkedArray) else [column], kind)
    elif kind.is_nested or (kind.root in FLOATS and pc.any(pc.is_nan(column)).as_py()):
        return Bounds(None, None, column.null_count, len(column))
    else:
        extremes = pc.min_max(column.cast(stored_type(column.type)))
        low = extremes["min"].as_py()
        high = extremes["max"].as_py()
    if kind.root in FLOATS:  # Java puts -0.0 below 0.0, and Arrow may return either.
        low = -0.0 if low == 0 else low
        high = 0.0 if high == 0 else high
    return Bounds(low, high, column.null_count, len(column))


def _extremes(chunks: Sequence[pa.Array], kind: DataType) -> tuple[Stored, Stored]:
    """A call of NumPy costs a fraction of one of Arrow, which counts where a commit has a thousand small files."""
    parts = [integers(chunk) for chunk in chunks if len(chunk)]
    if kind.root in FLOATS:
        parts = [part.view(f"<f{part.itemsize}") for part in parts]
    lows = [part.min().item() for part in parts]
    if any(map(math.isnan, lows)):
        return None, None
    return min(lows), max(part.max().item() for part in parts)


def loosen(bounds: Bounds, kind: DataType, mode: str) -> Bounds:
    """What a `metadata.stats-mode` keeps. Binary bounds are left out, since Java's versions order them differently."""
    if mode in ("none", "counts") or kind.root in BINARIES:
        return Bounds(None, None, None if mode == "none" else bounds.nulls, bounds.rows)
    if mode == "full" or not isinstance(bounds.low, str) or not isinstance(bounds.high, str):
        return bounds
    length = int(mode.removeprefix("truncate(").removesuffix(")"))
    high = _ceiling(bounds.high, length)
    return Bounds(None if high is None else bounds.low[:length], high, bounds.nulls, bounds.rows)


def _ceiling(text: str, length: int) -> Stored:
    """A string of at most `length` characters that is not below `text`, if there is one."""
    if len(text) <= length:
        return text
    prefix = text[:length].rstrip("\U0010ffff")
    if not prefix:
        return None
    raised = ord(prefix[-1]) + 1
    return prefix[:-1] + chr(_SURROGATES.stop if raised in _SURROGATES else raised)
