"""Seeded values of each type, with the extremes among them, and texts that people and drivers send."""

from decimal import Decimal

import numpy as np
import pyarrow as pa

from rtd.pgwire.values.calendar import DAY_US, FIRST_DAY, INFINITE_DATE, INFINITE_TIMESTAMP, LAST_DAY
from rtd.pgwire.values.time_syntax import DATES, TIMESTAMPS

WORDS = ["", "NULL", "null", "\\N", "\\.", "a b", "é€😀", *"ab ,;|\"'\\{}\n\r\t\b\f\v\x01.N"]


def sample_rows(seed, count, *, storable=False):
    """A column of each type, sliced and with nulls. `storable` keeps to the types and values that a table has."""
    rng = np.random.default_rng(seed)

    def column(values, arrow, *extremes):
        chosen = [*extremes, *(values.tolist() if isinstance(values, np.ndarray) else values)][:count]
        values = [None if rng.random() < 0.1 and at >= len(extremes) else value for at, value in enumerate(chosen)]
        return pa.array([values[-1], *values], arrow)[1:]

    def spread(low, high):
        """Numbers of every size."""
        return rng.integers(low, high, count) // 10 ** rng.integers(0, len(str(high)), count)

    def floats(dtype):
        raw = rng.integers(0, 256, count * dtype().itemsize, np.uint8).view(dtype)
        usual = rng.standard_normal(count) * 10.0 ** rng.integers(-12, 25, count)
        short = [float(f"{value:.{rng.integers(3)}e}") for value in usual]
        kinds = [np.where(np.isnan(raw), dtype(0), raw), usual.astype(dtype), np.array(short, dtype)]
        return np.choose(rng.integers(3, size=count), kinds)

    def decimals(precision, scale):
        digits = ("".join(rng.choice(list("00000123456789"), rng.integers(1, precision + 1))) for _ in range(count))
        values = [Decimal(f"{rng.choice(['', '-'])}{number}e-{scale}") for number in digits]
        return column(values, pa.decimal128(precision, scale), 0, Decimal(f"-{'9' * precision}e-{scale}"))

    def moments(zone):
        if storable:
            return column(spread((FIRST_DAY + 1) * DAY_US, LAST_DAY * DAY_US), pa.timestamp("us", zone))
        ends = (TIMESTAMPS[0] + DAY_US, TIMESTAMPS[-1] - DAY_US)
        near = rng.integers(-(4 * 10**15), 4 * 10**15, count) // 1000 * 1000
        values = np.where(rng.random(count) < 0.5, near, spread(*ends))
        extremes = (INFINITE_TIMESTAMP, -INFINITE_TIMESTAMP, FIRST_DAY * DAY_US, (LAST_DAY + 1) * DAY_US - 1, *ends)
        return column(values, pa.timestamp("us", zone), *extremes)

    odd = (float("nan"), float("inf"), -float("inf"), -0.0, 1e23, 1e15, 1e6, 1e-4, 1e-5, 1e10, 123456789012345.6)
    far_days = () if storable else (INFINITE_DATE, -INFINITE_DATE, DATES[0], DATES[-1], FIRST_DAY - 1, LAST_DAY + 1)
    columns = {
        "bool": column(rng.random(count) < 0.5, pa.bool_()),
        "int8": column(spread(-128, 127), pa.int8(), -128, 127),
        "int16": column(spread(-(2**15), 2**15), pa.int16()),
        "int32": column(spread(-(2**31), 2**31), pa.int32()),
        "int64": column(spread(-(2**63), 2**63 - 1), pa.int64(), -(2**63), 2**63 - 1),
        "float32": column(floats(np.float32), pa.float32(), *odd),
        "float64": column(floats(np.float64), pa.float64(), *odd, 5e-324),
        **{f"decimal_{p}_{s}": decimals(p, s) for p, s in ((38, 0), (38, 38), (38, 17), (10, 2), (9, 8))},
        "text": column(["".join(rng.choice(WORDS, rng.integers(1, 4))) for _ in range(count)], pa.string(), *WORDS),
        "bytes": column([rng.bytes(rng.integers(6)) for _ in range(count)], pa.binary()),
        "date": column(spread(FIRST_DAY, LAST_DAY), pa.date32(), FIRST_DAY, LAST_DAY, *far_days),
        "time_ms": column(spread(0, 86_400_000), pa.time32("ms")),
        "timestamp": moments(None),
        "instant": moments("UTC"),
        "timestamp_ms": column(spread(-(10**13), 10**13), pa.timestamp("ms")),
    }
    if not storable:
        micros = spread(-(10**15), 10**15) * rng.integers(2, size=count)
        intervals = zip(spread(-30, 30).tolist(), spread(-30, 30).tolist(), (micros * 1000).tolist(), strict=True)
        columns |= {
            "uint32": column(spread(0, 2**32), pa.uint32(), 2**32 - 1),
            "uint64": column(spread(0, 2**63 - 1), pa.uint64(), 2**64 - 1),
            "time_us": column(spread(0, DAY_US), pa.time64("us"), DAY_US),
            "instant_s": column(spread(-(10**11), 10**11), pa.timestamp("s", "UTC"), INFINITE_TIMESTAMP),
            "interval": column(intervals, pa.month_day_nano_interval(), (0, 0, 0), (-(2**31), 2**31 - 1, 0)),
            "duration": column(spread(-(10**12), 10**12), pa.duration("ms")),
            "uuid": pa.ExtensionArray.from_storage(
                pa.uuid(), column([rng.bytes(16) for _ in range(count)], pa.binary(16))
            ),
            "enum": columns["text"].dictionary_encode(),
            "nothing": pa.nulls(count),
        }
    for name, elements in list(columns.items()):
        offsets = np.sort(rng.integers(0, count + 1, count + 2)).astype(np.int32)
        is_null = pa.array(rng.random(count + 1) < 0.1)
        columns[f"{name}_list"] = pa.ListArray.from_arrays(pa.array(offsets), elements, mask=is_null)[1:]
    return pa.record_batch(columns)


def _split(texts):
    return texts.strip("\n").replace("\n", "|").split("|")


_NUMBERS = "|0|-0|+7| 12 |007|1.5|2.5|-2.5|.5|5.|1e5|1E-2|1e|.|-|1 2|1,5|\u0661|NaN|nan|inf|-Infinity|+inf|abc"
_DAYS = """
2024-02-29|2023-02-29|2024-13-01|0000-01-01|0001-01-01|9999-12-31|2024-1-5| 2024-01-05 |20240105|2024/01/05|1/5/2024
January 5, 2024|5 Jan 2024|2024-Jan-05|Fri Jan 5 2024|2020-01-01 +01|2020-01-01 -03:30|epoch|EPOCH||nonsense|2024-01
2024-01-05 10:20|2024-01-05T10:20:30|2024-01-05t10:20:30z|2024-01-05 10:20:30.5|2024-01-05 10:20:30.1234565
2024-01-05 10:20:30.9999999|2024-01-05 10:20:30+01|2024-01-05 10:20:30 -0330|2024-01-05 10:20:30+05:45:10
2024-01-05 10:20:30+16|2024-01-05 10:20:30 UTC|2024-07-05 10:20:30 CET|2024-07-05 10:20:30 America/New_York
2024-07-05 10:20:30 Mars/Olympus|2024-07-05 10:20:30 PST|2024-01-05 24:00:00|2024-01-05 24:00:01|2024-01-05 23:59:60
2024-01-05 10:60:00|2024-01-05 12:30 AM|2024-01-05 01:30:00 pm|2024-01-05 13:30 pm|20240105T102030|2024-01-05 25:00:00
2024-03-31 02:30:00|2024-10-27 02:30:00|2090-07-01 12:00:00|1800-01-01 00:00:00|1999-12-31 23:59:58.5
2000-01-01 00:00:00.5|1960-01-01 00:00:00.0005|2024-01-05 10:20:30.4996|2024-01-05 10:20:30 GMT+2
"""
TEXTS = {
    "bool": _split("t|f|TRUE|False| yes |no|on|off|of|o|y|N|1|0|2|tr|truee||10"),
    "integer": _split(f"{_NUMBERS}|127|32767|32768|-32768|2147483648|-9223372036854775808|9223372036854775808|0xZ"),
    "float": _split(f"{_NUMBERS}|1e38|1e39|1e-46|1e-45|1e308|1e309|1e-400|0e999|1.0000000596046448|0.1|16777217"),
    "numeric": _split(f"{_NUMBERS}|0.005|-0.005|0.00499999|999.994|999.995|1000|0.10|1e-30|{'9' * 38}|1.{'0' * 30}"),
    "bytea": _split("|\\x|\\x00ff|\\xDEad|\\x de ad|\\xd|\\xzz|abc|é|a\\\\b|\\001\\377|\\400|\\9|a\\"),
    "day": _split(_DAYS),
    "far day": _split(
        "infinity|-Infinity|0044-03-15 BC|0044-03-15 BC +01|0044-03-15 12:00:00+01 BC|0001-12-31 23:30:00-05 BC|"
        "4714-11-24 12:00 BC|4714-11-23 BC|10000-01-01|294246-12-30 01:02:03.5|5874897-12-31|5874898-01-01"
    ),
    "time": _split(
        "00:00:00|23:59:59.4|10:20|1:2:3|10:20:30.1234565|10:20:30.0005|10:20:30.5|10:20:30+01|10:20:30 -03:30|102030|"
        "1:20 PM|12:00 am|25:00:00|10:61:00|allballs||x|2024-01-05 10:20:30|10:20:60"
    ),
    "interval": _split(
        "1 day|1 year 2 mons 3 days 04:05:06.5|-1 years -2 mons +3 days -04:05:06|@ 3 hours 2 min ago|1.5 months|90|"
        "1.55 years|2.5 weeks|0.1 day|1-2|-1-2|3 4:05:06|100:00:00|1:30|1:30.5|P1Y2M3DT4H5M6.5S|PT36H|P-1W|P|1d2h|"
        "1 days 0.000000 seconds|0 years 0 mons 1 days 2 hours 3 mins 4.5 secs|1 fortnight||1 day 2 days|"
        "3000000 hours|5 ms 7 us|2 centuries|3000000000 days|1:60|1 day, 2 hours|- 1 day"
    ),
    "uuid": _split(
        "a0eebc99-9c0b-4ef8-bb6d-6bb9bd380a11|A0EEBC999C0B4EF8BB6D6BB9BD380A11|{a0eebc99-9c0b4ef8-bb6d6bb9-bd380a11}|"
        "a0eebc99|{a0eebc99-9c0b-4ef8-bb6d-6bb9bd380a11||a0eebc99-9c0b-4ef8-bb6d-6bb9bd380a11-"
    ),
    "json": _split('{"a": [1, 2.50, null]}|12345678901234567890123| "x" |NaN|{a:1}||[1,]|1 2|1e999'),
    "array": _split(
        '{}| { } |{1}|{1,2,NULL,null}|{ 1 , 2 }|{"1","NULL"}|{"a,b","c\\"d","e\\\\"}|{a b, c\\,d }|{"",x}|{\\NULL}|'
        '{1,}|{,1}|{1|1|{1}}|{1} x|{"1"2}|{1"2"}|[1:2]={1,2}|[1:3]={1,2}|[2]={1,2}||{"{}"}|{é}'
    ),
    "deep array": _split("{{1,2},{3,NULL}}|{{1},{2,3}}|{{1},2}|[1:1][1:2]={{1,2}}|{{{{{{{1}}}}}}}"),
}
