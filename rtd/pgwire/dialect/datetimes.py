"""Functions and operators of dates, times and intervals. DuckDB reads a `timestamptz` in the session's zone."""

import re
from functools import partial

from rtd.pgwire import types
from rtd.pgwire.dialect import formats, numeric
from rtd.pgwire.dialect.overloads import Rule
from rtd.pgwire.dialect.typed import Value, fill, string, unsupported
from rtd.pgwire.values.time_syntax import ABBREVIATIONS
from rtd.sql.statement import StatementError

_UNIT_SPELLINGS = {
    "microsecond": "us usec usecs useconds microseconds",
    "millisecond": "ms msec msecs mseconds milliseconds",
    "second": "s sec secs seconds",
    "minute": "m min mins minutes",
    "hour": "h hr hrs hours",
    "day": "d days",
    "week": "w weeks",
    "month": "mon mons months",
    "quarter": "qtr",
    "year": "y yr yrs years",
    "decade": "dec decs decades",
    "century": "c cent centuries",
    "millennium": "mil mils millennia",
}
_UNITS = {spelling: unit for unit, others in _UNIT_SPELLINGS.items() for spelling in (unit, *others.split())}
_CLOCK_FIELDS = ("microsecond", "millisecond", "second", "minute", "hour")
_CALENDAR_FIELDS = ("dow", "isodow", "doy", "isoyear")
_ZONE_FIELDS = ("timezone", "timezone_hour", "timezone_minute")
_FRACTION_DIGITS = {"epoch": 6, "second": 6, "millisecond": 3}
_YEARS = {"century": 100, "millennium": 1000}
# A year of an interval has 365.25 days, but DuckDB counts twelve months of 30.
_INTERVAL_EPOCH = "(epoch_us({0}) + date_part('year', {0}) * 453600000000)"
_OFFSET = re.compile(r"(?:[A-Za-z]{3,})?([-+]?)(\d{1,2})(?::(\d\d))?")
_CLOCK_MICROS = dict(zip(_CLOCK_FIELDS, (1, 10**3, 10**6, 60 * 10**6, 3600 * 10**6), strict=True))
_INTERVAL_PARTS = ("years", "months", "weeks", "days", "hours", "mins", "secs")

NAMED_PARAMETERS = {"make_interval": _INTERVAL_PARTS}
"""Functions that take arguments by name. Those that are left out are 0."""


def _unknown_unit(unit: Value, value: Value, is_known: bool) -> StatementError:
    verb, state = ("supported", "0A000") if is_known else ("recognized", "22023")
    return StatementError(f'unit "{unit.text}" not {verb} for type {value.type.sql_name}', state)


def _field(unit: Value, value: Value) -> tuple[str, int]:
    """A field as a whole number, and how many of its digits are a fraction."""
    name = _UNITS.get(unit.text.lower(), unit.text.lower())
    calendar = [other for other in _UNIT_SPELLINGS if other not in _CLOCK_FIELDS]
    fields = {
        types.DATE: (*calendar, *_CALENDAR_FIELDS),
        types.TIME: _CLOCK_FIELDS,
        types.INTERVAL: (*_UNIT_SPELLINGS,),
        types.TIMESTAMP: (*_UNIT_SPELLINGS, *_CALENDAR_FIELDS),
    }.get(value.type, (*_UNIT_SPELLINGS, *_CALENDAR_FIELDS, *_ZONE_FIELDS))
    if name == "epoch" and value.type is types.DATE:
        return f"(epoch_us({value.sql}) // 1000000)", 0
    if name == "epoch":
        return fill(_INTERVAL_EPOCH if value.type is types.INTERVAL else "epoch_us({0})", value.sql), 6
    if name not in fields:
        raise _unknown_unit(unit, value, name in (*_UNITS, *_CALENDAR_FIELDS, *_ZONE_FIELDS, "julian"))
    digits = _FRACTION_DIGITS.get(name, 0)
    return f"date_part('{'microsecond' if digits else name}', {value.sql})", digits


def _extract(unit: Value, value: Value) -> Value:
    sql, digits = _field(unit, value)
    if not digits:
        return numeric.resized(sql, 12, 0)
    return numeric.numeric(f"(CAST({sql} AS DECIMAL(19, 0)) * {10**-digits:.{digits}f})", 19 + digits + 1, digits)


def _date_part(unit: Value, value: Value) -> Value:
    sql, digits = _field(unit, value)
    return Value(f"(CAST({sql} AS DOUBLE) / {10**digits})", types.FLOAT8)


def _truncated(unit: Value, value: Value) -> str:
    if (name := _UNITS.get(unit.text.lower())) is None:
        raise _unknown_unit(unit, value, is_known=False)
    if name in _YEARS and value.type is not types.INTERVAL:
        # The 21st century began in 2001.
        return f"make_date((year({{1}}) - 1) // {_YEARS[name]} * {_YEARS[name]} + 1, 1, 1)"
    if name == "hour" and value.type is types.TIMESTAMPTZ:
        return _less_the_rest("{1}", "CAST({1} AS TIMESTAMP)", name)
    return f"date_trunc('{name}', {{1}})"


def _less_the_rest(moment: str, local: str, unit: str) -> str:
    """By way of the local time, the two hours of one name at the end of summer time would become one."""
    return f"({moment} - to_microseconds(epoch_us(CAST({local} AS TIME)) % {_CLOCK_MICROS[unit]}))"


def _in_zone(zone: Value, value: Value) -> Value:
    """AT TIME ZONE. In a zone such as `UTC+2`, PostgreSQL counts hours to the west, as POSIX does."""
    name = zone.text.strip()
    east = None
    if zone.type is types.INTERVAL:
        east = zone.sql
    elif offset := _OFFSET.fullmatch(name):
        minutes = int(offset[2]) * 60 + int(offset[3] or 0)
        east = f"to_minutes({minutes if offset[1] == '-' else -minutes})"
    elif name.lower() in ABBREVIATIONS:
        east = f"to_hours({ABBREVIATIONS[name.lower()]})"
    place = fill("postgres_zone({0})", zone.sql)
    if value.type is types.TIMESTAMPTZ:
        sql = f"(timezone('UTC', {value.sql}) + {east})" if east else f"timezone({place}, {value.sql})"
        return Value(sql, types.TIMESTAMP)
    sql = f"timezone('UTC', {value.sql} - {east})" if east else f"timezone({place}, {value.sql})"
    return Value(sql, types.TIMESTAMPTZ)


def _truncated_in_zone(unit: Value, value: Value, zone: Value) -> Value:
    local = _in_zone(zone, value)
    if (name := _UNITS.get(unit.text.lower(), "")) in _CLOCK_MICROS:
        return value.as_sql(fill(_less_the_rest("{0}", "{1}", name), value.sql, local.sql))
    return _in_zone(zone, local.as_sql(f"CAST({fill(_truncated(unit, local), '', local.sql)} AS TIMESTAMP)"))


def _now(kind: types.PgType, precision: Value) -> Value:
    if not precision.text.isdigit():
        raise unsupported(f"the precision {string(precision.text)}")
    unit = 10 ** max(6 - int(precision.text), 0)
    now = f"(now() + to_microseconds({unit // 2} - (microsecond(now()) + {unit // 2}) % {unit}))"
    return Value(now if kind is types.TIMESTAMPTZ else f"CAST(CAST({now} AS TIMESTAMP) AS {kind.duckdb})", kind)


def _shifted(moment: str, interval: str) -> str:
    calendar = f"date_trunc('day', {interval})"
    return f"postgres_shifted({moment}, {calendar}, {interval} - {calendar})"


def _overlaps(first_end: str, second_end: str) -> str:
    """A period with one null has a start, and an end that is not known."""
    periods = (("{0}", first_end), ("{2}", second_end))
    start, other_start = (f"least({a}, {b})" for a, b in periods)
    end, other_end = (f"CASE WHEN {a} <= {b} THEN {b} WHEN {a} > {b} THEN {a} END" for a, b in periods)
    are_known = f"CASE WHEN ({end}) IS NOT NULL AND ({other_end}) IS NOT NULL THEN {start} = {other_start} END"
    return f"""
        CASE WHEN {start} < {other_start} AND {other_start} < {end} THEN true
        WHEN {other_start} < {start} AND {start} < {other_end} THEN true ELSE {are_known} END"""


_SECONDS = "to_microseconds(CAST({} * 1000000 AS BIGINT))"
_MOMENT = "(make_date({0}, {1}, {2}) + make_time({3}, {4}, {5}))"
_BIN = """
    CASE WHEN postgres_months({0}) <> 0
    THEN error('0A000: timestamps cannot be binned into intervals containing months or years')
    ELSE make_timestamp(
        epoch_us({1}) - ((epoch_us({1}) - epoch_us({2})) % epoch_us({0}) + epoch_us({0})) % epoch_us({0}))
    END"""
_STAMPS = ("timestamptz", "timestamp")
_FIELDED = (*_STAMPS, "time", "interval")
_CLOCKS = {"current_timestamp": types.TIMESTAMPTZ, "localtimestamp": types.TIMESTAMP, "localtime": types.TIME}

RULES: dict[str, Rule] = {
    "-(date, date) int4": "({0} - {1})",
    "-(time, time) interval": "to_microseconds(epoch_us({0}) - epoch_us({1}))",
    **{f"-({kind}, {kind}) interval": "postgres_span(epoch_us({0}) - epoch_us({1}))" for kind in _STAMPS},
    **{f"{sign}(date, int4) date": f"({{0}} {sign} {{1}})" for sign in "+-"},
    **{f"{sign}(date, interval) timestamp": f"({{0}} {sign} {{1}})" for sign in "+-"},
    "+(timestamptz, interval) same": _shifted("{0}", "{1}"),
    "-(timestamptz, interval) same": _shifted("{0}", "(- {1})"),
    "+(interval, timestamptz) timestamptz": _shifted("{1}", "{0}"),
    **{f"{sign}({kind}, interval) same": f"({{0}} {sign} {{1}})" for sign in "+-" for kind in _FIELDED[1:]},
    **{f"+(interval, {kind}) {kind}": "({1} + {0})" for kind in ("timestamp", "time")},
    "+(int4, date) date": "({1} + {0})",
    "+(interval, date) timestamp": "({1} + {0})",
    "+(date, time) timestamp": "({0} + {1})",
    "+(time, date) timestamp": "({1} + {0})",
    "*(interval, float8) interval": "({0} * {1})",
    "*(float8, interval) interval": "({1} * {0})",
    "/(interval, float8) interval": '"/"({0}, {1})',
    "now current_timestamp transaction_timestamp statement_timestamp clock_timestamp() timestamptz": "now()",
    "current_date() date": "now()",
    "localtimestamp() timestamp": "now()",
    "localtime() time": "CAST(CAST(now() AS TIMESTAMP) AS TIME)",
    "current_time() timetz": "CAST(now() AS TIMETZ)",
    **{f"{name}(int4!) {kind.name}": partial(_now, kind) for name, kind in _CLOCKS.items()},
    **{f"extract(text!, {kind}) numeric": _extract for kind in (*_FIELDED, "date")},
    **{f"date_part(text!, {kind}) float8": _date_part for kind in _FIELDED},
    "date_part(text!, date) float8": lambda unit, day: _date_part(
        unit, Value(f"CAST({day.sql} AS TIMESTAMP)", types.TIMESTAMP)
    ),
    **{f"date_trunc(text!, {kind}) {kind}": _truncated for kind in (*_STAMPS, "interval")},
    "date_trunc(text!, timestamptz, text) timestamptz": _truncated_in_zone,
    "date_bin(interval, timestamptz, timestamptz) timestamptz": f"timezone('UTC', {_BIN})",
    "date_bin(interval, timestamp, timestamp) timestamp": _BIN,
    **{f"timezone({zone}, {kind})": _in_zone for zone in ("text", "interval") for kind in _STAMPS},
    **{f"age({kind}, {kind}) interval": "age(CAST({0} AS TIMESTAMP), CAST({1} AS TIMESTAMP))" for kind in _STAMPS},
    **{
        f"age({kind}) interval": "age(CAST(CAST(now() AS DATE) AS TIMESTAMP), CAST({0} AS TIMESTAMP))"
        for kind in _STAMPS
    },
    **{f"isfinite({kind}) bool": "isfinite({0})" for kind in (*_STAMPS, "date")},
    **{f"overlaps({kind}, {kind}, {kind}, {kind}) bool": _overlaps("{1}", "{3}") for kind in (*_STAMPS, "time")},
    **{
        f"overlaps({kind}, interval, {kind}, interval) bool": _overlaps("({0} + {1})", "({2} + {3})")
        for kind in (*_STAMPS, "time")
    },
    "justify_interval(interval) interval": """
        (to_months(CAST(epoch_us({0}) // 2592000000000 AS INTEGER)) + postgres_span(epoch_us({0}) % 2592000000000))""",
    "justify_days(interval) interval": """
        ({0} - date_trunc('day', {0}) + to_months(CAST(epoch_us(date_trunc('day', {0})) // 2592000000000 AS INTEGER))
        + postgres_span(epoch_us(date_trunc('day', {0})) % 2592000000000))""",
    "justify_hours(interval) interval": """
        (to_months(CAST(postgres_months({0}) AS INTEGER))
        + postgres_span(epoch_us({0}) - postgres_months({0}) * 2592000000000))""",
    "make_date(int4, int4, int4) date": "make_date({0}, {1}, {2})",
    "make_time(int4, int4, float8) time": "make_time({0}, {1}, {2})",
    **{f"make_{kind}(int4, int4, int4, int4, int4, float8) {kind}": _MOMENT for kind in _STAMPS},
    "make_interval(int4, int4, int4, int4, int4, int4, float8) interval": (
        "(to_months(12 * {0} + {1}) + to_days(7 * {2} + {3}) + to_hours({4}) + to_minutes({5}) + "
        f"{_SECONDS.format('{6}')})"
    ),
    "to_timestamp(float8) timestamptz": "to_timestamp({0})",
    "to_timestamp(text, text!) timestamptz": formats.read_moment,
    "to_date(text, text!) date": formats.read_moment,
    **{f"to_char({kind}, text!) text": formats.write_moment for kind in _FIELDED},
    **{f"to_char({kind}, text!) text": formats.write_number for kind in ("float8", "numeric", "int8", "int4")},
}
