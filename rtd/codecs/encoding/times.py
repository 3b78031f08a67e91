"""Dates, times and intervals as ISO 8601 text."""

import pyarrow as pa
import pyarrow.compute as pc

from rtd.codecs.casting.spelling import text_bytes
from rtd.errors import UnsupportedError

_types = pa.types
_NANOS_PER_S = 10**9
_DAY_US = 86_400 * 10**6
_PAST_THE_END = 64


def time_text(array: pa.Array) -> pa.Array:
    """Dates, times of day or timestamps. Those with a zone are given in UTC."""
    arrow = array.type
    is_timestamp = _types.is_timestamp(arrow)
    texts = (array.view(pa.timestamp(arrow.unit)) if is_timestamp else array).cast(pa.string())
    # Arrow does not fail on a value beyond its calendar, but writes `<value out of range: ...>`.
    beyond = pc.starts_with(texts, "<") if b"<" in text_bytes(texts).to_pybytes() else None
    if not _types.is_date(arrow) and arrow.unit != "s":
        texts = pc.ascii_rtrim(pc.ascii_rtrim(texts, "0"), ".")
    if is_timestamp:
        texts = pc.replace_substring(texts, " ", "T", max_replacements=1)
        if arrow.tz:
            texts = pc.binary_replace_slice(texts, _PAST_THE_END, _PAST_THE_END, "Z")
    return texts if beyond is None else pc.if_else(beyond, _extremes(array, beyond), texts)


def _extremes(array: pa.Array, beyond: pa.Array) -> pa.Array:
    """Text for the values that DuckDB gives a meaning to. Any other that is `beyond` is refused."""
    arrow = array.type
    greatest = 2 ** (arrow.bit_width - 1) - 1
    names = {_DAY_US: "24:00:00"} if _types.is_time(arrow) else {greatest: "infinity", -greatest: "-infinity"}
    ticks = array.view(pa.int32() if arrow.bit_width == 32 else pa.int64())
    texts = pa.array(names.values()).take(pc.index_in(ticks, pa.array(names, ticks.type)))
    if pc.and_(beyond, texts.is_null()).true_count:
        raise UnsupportedError(
            f"a {arrow} value is too far off to be written as text; ask for Arrow, or cast it to VARCHAR in SQL"
        )
    return texts


def interval_text(interval: pa.MonthDayNano) -> str:
    """Such as `P1Y2M3DT4H5M6.5S`. Months, days and time each have their own sign, as in PostgreSQL."""
    years, months = _divide(interval.months, 12)
    hours, nanos = _divide(interval.nanoseconds, 3600 * _NANOS_PER_S)
    minutes, nanos = _divide(nanos, 60 * _NANOS_PER_S)
    days = "".join(f"{count}{unit}" for count, unit in zip((years, months, interval.days), "YMD", strict=True) if count)
    clock = "".join(f"{count}{unit}" for count, unit in zip((hours, minutes), "HM", strict=True) if count)
    if nanos or not (days or clock):
        clock += f"{nanos / _NANOS_PER_S:.9f}".rstrip("0").rstrip(".") + "S"
    return f"P{days}T{clock}" if clock else f"P{days}"


def _divide(count: int, size: int) -> tuple[int, int]:
    """Both the quotient and the rest take the sign of `count`."""
    whole, rest = divmod(abs(count), size)
    return (whole, rest) if count >= 0 else (-whole, -rest)
