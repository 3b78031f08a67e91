"""Prepared statements and kept translations, while tables, settings and rights change."""

import random
import re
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
