"""Prepared statements and kept translations, while tables, settings and rights change."""

import random
import re
import time
from contextlib import suppress
from dataclasses import replace
from decimal import Decimal

import pytest

import rtd
from rtd.access import EVERYTHING, Grant, Rule, Scope
from rtd.errors import NotFoundError, RtdError
from rtd.pgwire.context import Context
from rtd.pgwire.dialect import execute, prepare
from rtd.pgwire.dialect.translation import STATEMENT_LENGTH_MAX
from rtd.sql.sources import ViewSource
from rtd.sql.statement import StatementError
from tests.pgwire.dialect.conftest import TABLES
from tests.pgwire.dialect.test_corpus import CORPUS, cases


@pytest.fixture
async def context(tmp_path):
    async with rtd.open(tmp_path, commit_interval="1h") as database:
        context = Context(database._session.transport._sql, EVERYTHING, "ann", "rtd", 1, {})
        await run("create table t (id int primary key, n int)", context)
        await run("insert into t values (1, 7)", context)
        yield context


async def run(statement, context, *values):
    prepared = await prepare(statement, (), context) if isinstance(statement, str) else statement
    async with execute(prepared, values, context) as result:
        if result.rows is None:
            return result.count
        return [tuple(row.values()) async for batch in result.rows for row in batch.to_pylist()]


async def test_a_statement_outlives_an_alter_unless_its_result_changes(context):
    named, starred = [await prepare(f"select {what} from t", (), context) for what in ("n / 2", "*")]
    await run("alter table t add note text", context)
    assert await run(named, context) == [(3,)]
    with pytest.raises(StatementError, match="cached plan must not change result type"):
        await run(starred, context)
    assert await run("select * from t", context) == [(1, 7, None)]


async def test_a_kept_translation_is_not_used_for_another_table_of_the_name(context):
    assert await run("select n / 2 from t", context) == [(3,)]
    await run("drop table t", context)
    await run("create table t as select 7::float8 as n", context)
    assert await run("select n / 2 from t", context) == [(3.5,)]


async def test_rights_are_checked_at_each_use(context):
    prepared = await prepare("select n from t", (), context)
    limited = replace(context, grant=Grant((Rule(Scope.READ, "other"),)))
    for statement in (prepared, prepared.text):
        with pytest.raises(NotFoundError):
            await run(statement, limited)


async def test_a_literal_is_read_in_the_zone_of_the_moment(context):
    prepared = await prepare("select extract(epoch from timestamptz '1970-01-02')", (), context)
    assert await run(prepared, context) == [(86400,)]
    assert await run(prepared, replace(context, time_zone="Asia/Tokyo")) == [(54000,)]


async def test_a_kept_translation_holds_no_other_runs_parameter(context):
    prepared = await prepare(
        "select extract(epoch from date_trunc($1, timestamptz '1970-01-02 12:00', $2))", (), context
    )
    for zone, hours in (("PST", 8), ("EST", 5), ("PST", 8)):
        assert await run(prepared, context, "day", zone) == [(86400 + hours * 3600,)]


async def test_a_time_of_today_is_read_anew_each_day(context, monkeypatch):
    prepared = await prepare("select timestamp 'today 09:00'", (), context)
    [(today,)] = await run(prepared, context)
    later = time.time() + 3 * 86400
    monkeypatch.setattr(time, "time", lambda: later)
    monkeypatch.setattr(time, "time_ns", lambda: int(later * 1e9))
    for statement in (prepared, prepared.text):
        [(then,)] = await run(statement, context)
        assert (then - today).days >= 3


@pytest.mark.parametrize(
    ("condition", "values"),
    [
        ("id = any($1::bigint[])", [[1, 2**40]]),
        ("id = $1::numeric", [Decimal(1)]),
        ("price > 1.234", []),
        ("day > now() - interval '1 day'", []),
        ("at between now() - interval '1 hour' and now()", []),
        ("moment > now() - interval '1 month'", []),
        ("moment >= $1::text::timestamptz", ["2020-01-05T10:00:00Z"]),
        ("at >= to_timestamp('2020-01-05 10:00:00.000000', 'YYYY-MM-DD HH24:MI:SS.US')", []),
        ("price > 10 / 4.0", []),
    ],
)
async def test_a_filter_reaches_the_scan(context, monkeypatch, condition, values):
    await run("create table f (id int, price numeric(10, 2), day date, at timestamp, moment timestamptz)", context)
    await run("insert into f (id) values (1), (2)", context)
    offered = []
    read = ViewSource.read

    def noted(source, columns, filters):
        offered.extend(filters.terms)
        return read(source, columns, filters)

    monkeypatch.setattr(ViewSource, "read", noted)
    await run(f"select * from f where {condition}", context, *values)
    assert offered


async def test_each_numeric_keeps_its_own_digits(context):
    prepared = await prepare("select $1::numeric + n from t", (), context)
    for text in ("0.5", "0.00000000000000000001", "1E+20", "0.25"):
        assert await run(prepared, context, Decimal(text)) == [(Decimal(text) + 7,)]


async def test_parameters_may_be_unused_or_repeated(context):
    prepared = await prepare("select $3::int + $3 from t", (0, 20, 0, 16), context)
    assert [kind.name for kind in prepared.parameters] == ["text", "int8", "int4", "bool"]
    assert await run(prepared, context, "a", 1, 4, True) == [(8,)]


async def test_many_rows_go_into_one_insert(context):
    rows = ", ".join(f"({number}, {number}.5)" for number in range(2, 3002))
    assert await run(f"insert into t values {rows}", context) == 3000
    assert await run("select n from t where id = 3001", context) == [(3002,)]


async def test_a_statement_past_the_limit_is_refused(context):
    with pytest.raises(StatementError, match="longer than the limit"):
        await prepare("select 1" + " " * STATEMENT_LENGTH_MAX, (), context)


@pytest.mark.sql
async def test_a_damaged_statement_is_translated_or_refused_but_never_crashes(context):
    changes = [text for _, text, _ in cases(CORPUS / "changes.sql")]
    for definition in ["drop table t", *(text for text in TABLES.split(";") if "create" in text), changes[0]]:
        await run(definition, context)
    texts = [text for path in sorted(CORPUS.glob("*.sql")) for _, text, _ in cases(path)] + changes * 4
    statements = [re.findall(r"'[^']*'|[$\w.]+|::|\S", text) for text in texts]
    chance = random.Random(1)
    for _ in range(1500):
        words = list(chance.choice(statements))
        at = chance.randrange(len(words))
        words[at : at + chance.randrange(3)] = chance.sample(chance.choice(statements), chance.randrange(2))
        with suppress(RtdError):
            await prepare(" ".join(words), (), context)
