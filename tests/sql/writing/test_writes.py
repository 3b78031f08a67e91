import random

import pytest

from rtd.access import Grant, Rule, Scope
from rtd.errors import ConflictError, ForbiddenError, InvalidInputError, NotFoundError, TooLargeError
from rtd.sql import open_sql
from rtd.sql.writing.writes import LENGTH_MAX, _parse
from tests.support.statements import Runner

ROW_STATEMENTS = [
    "INSERT INTO t (id, n) VALUES (1, 2), (3, DEFAULT) ON CONFLICT (id) DO UPDATE SET n = excluded.n WHERE true",
    "WITH x AS (SELECT 1 AS a) UPDATE t SET (n) = (SELECT 1) FROM x WHERE id = a RETURNING *",
    "DELETE FROM t AS x WHERE id BETWEEN 1 AND 2",
    "MERGE INTO t USING range(1) AS s (a) ON id = a WHEN MATCHED THEN DELETE WHEN NOT MATCHED THEN INSERT VALUES (a)",
    "TRUNCATE t",
]
TABLE_STATEMENTS = [
    "CREATE TABLE u (a MAP<INT, INT[]> NOT NULL, b DECIMAL(4, 2), PRIMARY KEY (b)) WITH (bucket = 1)",
    "ALTER TABLE t ADD m INT, RENAME m TO k, SET ('num-levels' = 30)",
    "CREATE INDEX ON t (n)",
    "DROP TABLE t",
]


def grant(scope, table=None):
    return Grant((Rule(scope, "default", table),))


@pytest.fixture
async def t(run):
    await run("CREATE TABLE t (id INT PRIMARY KEY, n INT)")


async def test_a_caller_who_did_not_ask_to_write_is_told_how(run, t):
    for text in ROW_STATEMENTS + TABLE_STATEMENTS:
        await run.fails(text, "25006", '"write": true.*db.execute.*--write', may_write=False)


async def test_rows_take_the_write_scope_and_tables_the_admin_scope(run, t):
    for texts, scope in ((ROW_STATEMENTS, Scope.WRITE), (TABLE_STATEMENTS, Scope.ADMIN)):
        for text in texts:
            with pytest.raises(ForbiddenError, match=scope.name.lower()):
                await run(text, grant=grant(Scope(scope - 1)))
            await run(text, grant=grant(scope))


async def test_a_hidden_table_is_as_one_that_does_not_exist(run, engine, t):
    await run("CREATE TABLE mine (id INT)")
    limited = grant(Scope.ADMIN, "mine")
    reading = ["INSERT INTO mine SELECT id FROM t", "UPDATE mine SET id = 1 RETURNING (SELECT max(id) FROM t)"]
    for text in ROW_STATEMENTS + TABLE_STATEMENTS[1:] + reading:
        with pytest.raises(NotFoundError, match=r"there is no table default\.t$"):
            await run(text, grant=limited)
    assert (await run("DROP TABLE IF EXISTS t", grant=limited)).notice == "there is no table default.t"
    for text in ("CREATE TABLE IF NOT EXISTS t (a INT)", "CREATE TABLE other (a INT)", "CREATE SCHEMA default"):
        with pytest.raises(ForbiddenError):
            await run(text, grant=limited)
    assert await engine.list_tables() == ["default.mine", "default.t"]


async def test_the_guard_is_asked_before_a_change(engine, t):
    class Guard:
        def check_rows(self, table, grant):
            raise ConflictError(f"rows of {table}")

        def check_alter(self, table, changes, grant):
            raise ConflictError(f"columns of {table}: {changes}")

    async with open_sql(engine, Guard()) as sql:
        for text in ROW_STATEMENTS:
            with pytest.raises(ConflictError, match=r"rows of default\.t"):
                await Runner(sql)(text)
        with pytest.raises(ConflictError, match=r"columns of default\.t: \[\{'drop': 'n'"):
            await Runner(sql)("ALTER TABLE t DROP N")


async def test_parameters_are_bound_by_position_or_name(run):
    await run("CREATE TABLE t (a TEXT, b TEXT)")
    text = "'); DROP TABLE t; --"
    await run("INSERT INTO t VALUES ($2, $2 || $1)", ["!", text])
    assert (await run("UPDATE t SET a = $New WHERE a=$old RETURNING b", {"old": text, "new": "x"})).rows == [
        (f"{text}!",)
    ]
    assert (await run("DELETE FROM t WHERE a<>?AND b IS NOT NULL RETURNING ?", ["y", 7])).rows == [(7,)]
    await run.fails("INSERT INTO t VALUES (?, ?)", "42P02", r"\$2", ["a"])
    await run.fails("INSERT INTO t VALUES (?)", "42P02", r"\$2", ["a", "b"])


async def test_expressions_mean_what_they_do_in_a_select(run):
    await run("CREATE TABLE t (a TEXT)")
    for expression in (
        "7 // 2 + (256 >> 2) + 1_000",
        "[x * 2 FOR x IN [1, 2] IF x > 1]",
        r"E'a\'b\n' || $q$ ) WHERE $1 $q$",
        "'abc'.upper()[2:]",
        "{'from': 1}.from",
        "'a'\n'b'",
        "list_transform([1], lambda x: x - -1)",
    ):
        (expected,) = (await run(f"SELECT ({expression})::TEXT")).rows
        assert (await run(f"INSERT INTO t VALUES ({expression}) RETURNING a")).rows == [expected]
        assert (await run(f"UPDATE t SET a = {expression} RETURNING a")).rows[0] == expected


async def test_a_write_has_the_guards_of_a_query(run, t):
    for text in (
        "INSERT INTO t SELECT 1 FROM read_text('rows.txt')",
        "UPDATE t SET n = length(current_setting('threads'))",
        "WITH gone AS (DELETE FROM t RETURNING id) INSERT INTO t FROM gone",
    ):
        with pytest.raises(InvalidInputError, match=r"cannot use|one SELECT"):
            await run(text)


async def test_texts_past_the_limits_are_refused(run):
    with pytest.raises(TooLargeError, match="longer than"):
        await run("INSERT INTO t VALUES " + "(1)," * (LENGTH_MAX // 4))
    with pytest.raises(TooLargeError, match="nests deeper"):
        await run("DELETE FROM t WHERE " + "(" * 1000)
    await run.fails("INSERT INTO t VALUES ('\0')", "22021")
    for unclosed in ("WHERE (id = 1", "/* WHERE id = 1", 'AS "x WHERE id = 1'):
        await run.fails(f"DELETE FROM t {unclosed}", "42601", "never closed")


def test_damaged_statements_are_parsed_or_refused():
    rng = random.Random(1)
    texts = [
        text.replace("(", " ( ").replace(")", " ) ").replace(",", " , ") for text in ROW_STATEMENTS + TABLE_STATEMENTS
    ]
    pieces = [*" ".join(texts).split(), "$", "?", "$0", "'", '"', ".", ";", "[", "é", "--"]
    refused = 0
    for _ in range(4000):
        parts = rng.choice(texts).split()
        at = rng.randrange(1, len(parts))
        parts[at : at + rng.choice([0, 1, 2, 99])] = rng.choices(pieces, k=rng.randrange(3))
        try:
            _parse(" ".join(parts))
        except InvalidInputError:
            refused += 1
    assert 1000 < refused < 4000
