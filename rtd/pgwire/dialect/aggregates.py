"""Aggregates and window functions."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

from rtd.pgwire import types
from rtd.pgwire.dialect import numeric
from rtd.pgwire.dialect.casts import convert, printed, unify
from rtd.pgwire.dialect.containers import as_json, json_value
from rtd.pgwire.dialect.operators import ordered
from rtd.pgwire.dialect.overloads import Overloads
from rtd.pgwire.dialect.typed import DIGITS_MAX, JSONS, LOOSE_SCALE, Value, fill, unsupported
from rtd.pgwire.types import FLOAT8, INT8, PgType


@dataclass(frozen=True)
class Clauses:
    """What a call has besides its arguments. `condition` is that of its FILTER, and `within` its WITHIN GROUP."""

    distinct: str = ""
    order: str = ""
    condition: str = ""
    window: str = ""
    within: Value | None = None
    is_descending: bool = False

    @property
    def after(self) -> str:
        return (self.condition and f" FILTER (WHERE {self.condition})") + (self.window and f" OVER {self.window}")

    def call(self, name: str, *arguments: str) -> str:
        guarded = list(map(self._guarded, arguments))
        order = self.order
        if self.distinct and arguments:  # The order must then be by the very argument.
            order = order.replace(f" ORDER BY {arguments[0]} ", f" ORDER BY {guarded[0]} ", 1)
        return f"{name}({self.distinct}{', '.join(guarded)}{order}){self.after}"

    def _guarded(self, argument: str) -> str:
        """DuckDB computes an argument also for the rows that the filter drops, for which it may fail."""
        may_fail = "(" in argument and '"."' in argument
        if self.condition and may_fail and "random" not in self.condition:
            return f"CASE WHEN {self.condition} THEN {argument} END"
        return argument


def _sum(clauses: Clauses, value: Value) -> Value:
    return numeric.resized(clauses.call("sum", value.sql), DIGITS_MAX, value.scale)


def _average(clauses: Clauses, value: Value) -> Value:
    count = numeric.resized(f"nullif({clauses.call('count', value.sql)}, 0)", numeric.SHORT_DIVISOR_DIGITS, 0)
    # The mean of bigints needs 19 digits ahead of the point.
    is_wide = value.type is INT8 or (value.type is types.NUMERIC and value.precision - value.scale > 18)
    return numeric.divide(_sum(clauses, value), count, LOOSE_SCALE if is_wide else numeric.QUOTIENT_SCALE)


def _interval_sum(clauses: Clauses, value: Value) -> str:
    if clauses.distinct:
        raise unsupported("a sum of distinct intervals")
    parts = ("postgres_months({0})", "date_part('day', {0})", "postgres_clock({0})")
    months, days, clock = (clauses.call("sum", fill(part, value.sql)) for part in parts)
    return (
        f"(to_months(CAST({months} AS INT)) + to_days(CAST({days} AS INT)) + to_microseconds(CAST({clock} AS BIGINT)))"
    )


def _interval_average(clauses: Clauses, value: Value) -> str:
    count = f"CAST(nullif({clauses.call('count', value.sql)}, 0) AS DOUBLE)"
    return f'"/"({_interval_sum(clauses, value)}, {count})'


def _paired(name: str, clauses: Clauses, first: Value, second: Value) -> str:
    """Where there is no spread, DuckDB gives NaN."""
    return f"nullif({clauses.call(name, first.sql, second.sql)}, CAST('NaN' AS DOUBLE))"


def _extreme(name: str, clauses: Clauses, value: Value) -> Value:
    kept = convert(value, types.TEXT) if value.type in (types.VARCHAR, types.NAME) else ordered(value)
    return kept.as_sql(clauses.call(name, kept.sql))


def _spread(name: str, clauses: Clauses, value: Value) -> Value:
    return numeric.from_float(clauses.call(name, value.sql))


def _string_agg(clauses: Clauses, value: Value, separator: Value) -> str:
    if separator.constant:
        return clauses.call("string_agg", value.sql, f"coalesce({separator.sql}, '')")
    # DuckDB takes only a constant separator. Here each is put ahead of its text, and the first is cut off.
    pairs = clauses.call("list", f"[coalesce({separator.sql}, ''), {value.sql}]")
    kept = "list_filter({0}, lambda _pair: _pair[2] IS NOT NULL)"
    return fill(f"list_aggregate(list_slice(flatten({kept}), 2, -1), 'string_agg', '')", pairs)


def _json_agg(kind: PgType, clauses: Clauses, value: Value) -> Value:
    items = f"list_transform({clauses.call('list', value.sql)}, lambda _row: {as_json(value.as_sql('_row'))})"
    return json_value(kind, f"to_json({items})")


def _json_object_agg(kind: PgType, clauses: Clauses, key: Value, value: Value) -> Value:
    member = f"CAST(json_object({printed(key)}, {as_json(value)}) AS VARCHAR)"
    members = clauses.call("string_agg", f"left(substr({member}, 2), -1)", "','")
    return json_value(kind, f"CAST('{{' || {members} || '}}' AS JSON)")


def _ordered_set(name: str, clauses: Clauses, *fractions: Value) -> Value:
    if (value := clauses.within) is None:
        raise unsupported(f"{name} without WITHIN GROUP")
    if name == "mode":
        # Of values that are equally common, DuckDB gives the first that it sees.
        return value.as_sql(clauses.call(name, value.sql))
    is_continuous = name == "percentile_cont"
    is_span = is_continuous and value.type is types.INTERVAL
    if is_span:  # DuckDB interpolates no intervals.
        key = f"CAST(epoch_us({value.sql}) AS DOUBLE)"
    else:
        value = convert(value, FLOAT8) if is_continuous else value
        key = value.sql
    sql = f"{name}({fractions[0].sql}) WITHIN GROUP (ORDER BY {key}{' DESC' * clauses.is_descending}){clauses.after}"
    if is_span:
        span = "postgres_span(CAST({} AS BIGINT))".format
        sql = f"list_transform({sql}, lambda _item: {span('_item')})" if fractions[0].type.element else span(sql)
    return replace(value.as_sql(sql), type=value.type.array if fractions[0].type.element else value.type)


def _neighbour(name: str, clauses: Clauses, value: Value, offset: Value, default: Value) -> Value:
    value, default = unify([value, default], name)
    return value.as_sql(clauses.call(name, value.sql, offset.sql, default.sql))


_SPREADS = ("stddev", "stddev_samp", "stddev_pop", "variance", "var_samp", "var_pop")
_PAIRED = "corr covar_pop covar_samp regr_slope regr_intercept regr_r2 regr_avgx regr_avgy regr_sxx regr_syy regr_sxy"
_COLLECTORS = ("array_agg", "string_agg", "json_agg", "jsonb_agg")
_EXACT = ("int4", "int2", "int8", "numeric")

AGGREGATES = Overloads[str | Callable[..., str | Value]](
    {
        "count(any) int8": "count",
        **{f"sum({kind}) {total}": "sum" for kind, total in (("int4", "int8"), ("int2", "int8"))},
        **{f"sum({kind}) {kind}": "sum" for kind in ("float8", "float4")},
        **{f"sum({kind})": _sum for kind in ("int8", "numeric")},
        "sum(interval) interval": _interval_sum,
        **{f"avg({kind})": _average for kind in _EXACT},
        "avg(float8) float8": "avg",
        "avg(interval) interval": _interval_average,
        **{f"{name}(any)": partial(_extreme, name) for name in ("min", "max")},
        "any_value(any) same": "any_value",
        "bool_and every(bool) bool": "bool_and",
        "bool_or(bool) bool": "bool_or",
        **{f"bit_{name}({kind}) same": f"bit_{name}" for name in ("and", "or", "xor") for kind in _EXACT[:3]},
        **{f"{name}(float8) float8": name for name in _SPREADS},
        **{f"{name}({kind})": partial(_spread, name) for name in _SPREADS for kind in _EXACT},
        **{f"{name}(float8, float8) float8": partial(_paired, name) for name in _PAIRED.split()},
        "regr_count(float8, float8) int8": "regr_count",
        "string_agg(text, text) text": _string_agg,
        "array_agg(any) list": "list",
        **{f"{kind.name}_agg(any)": partial(_json_agg, kind) for kind in JSONS},
        **{f"{kind.name}_object_agg(any, any)": partial(_json_object_agg, kind) for kind in JSONS},
        **{
            f"percentile_{name}({kind})": partial(_ordered_set, f"percentile_{name}")
            for name in ("cont", "disc")
            for kind in ("float8", "_float8")
        },
        "mode()": partial(_ordered_set, "mode"),
        **{f"{name}() int8": name for name in ("row_number", "rank", "dense_rank")},
        **{f"{name}() float8": name for name in ("percent_rank", "cume_dist")},
        "ntile(int4) int4": "ntile",
        **{f"{name}(any) same": name for name in ("lag", "lead", "first_value", "last_value")},
        **{f"{name}(any, int4) same": name for name in ("lag", "lead", "nth_value")},
        **{f"{name}(element, int4, element)": partial(_neighbour, name) for name in ("lag", "lead")},
        "grouping(any, any...) int4": "grouping",
    }
)


def aggregate(name: str, given: list[Value], clauses: Clauses) -> Value:
    form, arguments = AGGREGATES.choose(name, given)
    if clauses.distinct and not clauses.order and name in _COLLECTORS:
        # PostgreSQL sorts to find the distinct values, and queries rely on that.
        clauses = replace(clauses, order=f" ORDER BY {arguments[0].sql} NULLS LAST")
    if isinstance(form.rule, str):
        return form.value(clauses.call(form.rule, *(value.sql for value in arguments)), arguments)
    outcome = form.rule(clauses, *arguments)
    return outcome if isinstance(outcome, Value) else form.value(outcome, arguments)
