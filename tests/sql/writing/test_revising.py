import asyncio
import math

import pytest

from rtd.engine.conflicts import Basis, OvertakenError
from rtd.engine.edits import TableEdits
from rtd.errors import InvalidInputError, TooLargeError
from rtd.realtime import TableView
from rtd.sql import Statement
from rtd.sql.query import Queries
from rtd.sql.writing.source import TARGET_ROWS_MIN
from tests.support.statements import WRITER

ROWS = [(1, 10, "a"), (2, 20, "b"), (3, 30, "c")]
MERGE = "MERGE INTO t USING (VALUES (1, 5), (2, 0), (4, 7)) AS s (id, m) ON t.id = s.id"


async def fill(run, key):
    await run(f"CREATE TABLE t (id INT {key}, n INT, s TEXT)")
    await run("INSERT INTO t VALUES (1, 10, 'a'), (2, 20, 'b'), (3, 30, 'c')")


@pytest.fixture
async def keyed(run):
    await fill(run, "PRIMARY KEY")


@pytest.fixture(params=["PRIMARY KEY", ""], ids=["keyed", "keyless"])
async def t(run, request):
    await fill(run, request.param)


async def test_update_sets_columns_from_the_old_row_and_from_subqueries(run, t):
    assert (await run("UPDATE t SET (n, s) = (id, n) WHERE n IS DISTINCT FROM 20"))[:2] == ("UPDATE", 2)
    await run("UPDATE t AS x SET (n, s) = (SELECT sum(n), min(s) FROM t WHERE id < x.id) WHERE x.id >= ?", [2])
    await run("UPDATE default.t SET s = DEFAULT, n=? WHERE default.t.id=?", [0, 1])
    assert await run.rows("t") == [(1, 0, None), (2, 1, "10"), (3, 21, "10")]
    with pytest.raises(InvalidInputError, match="number of"):
        await run("UPDATE t SET (n, s) = (SELECT 1, 2, 3)")
    await run.fails("UPDATE t SET n = 1, N = 2", "42601")
    await run.fails("UPDATE t SET nothing = 1", "42703")


async def test_a_row_with_several_partners_is_changed_once(run, t):
    source = "(VALUES (1, 5), (1, 5), (2, 6)) AS s (id, m)"
    updated = await run(f"UPDATE t SET n = n + m FROM {source} WHERE t.id = s.id RETURNING *, n - m AS was")
    assert updated.count == 2
    assert sorted(updated.rows) == [(1, 15, "a", 1, 5, 10), (2, 26, "b", 2, 6, 20)]
    deleted = await run(f"DELETE FROM t USING {source} JOIN range(9) r ON m = range WHERE t.id = s.id RETURNING n, r.*")
    assert sorted(deleted.rows) == [(15, 5), (26, 6)]
    assert await run.rows("t") == ROWS[2:]


async def test_merge_takes_the_first_arm_that_fits(run, t):
    merged = await run(f"""{MERGE}
        WHEN MATCHED AND CASE WHEN m = 0 THEN true END THEN DELETE
        WHEN MATCHED THEN UPDATE SET n = CASE WHEN m > 0 THEN n + m END
        WHEN NOT MATCHED AND m < 0 THEN DO NOTHING
        WHEN NOT MATCHED THEN INSERT VALUES (id, m)
        WHEN NOT MATCHED BY SOURCE THEN UPDATE SET s = s || id
        RETURNING merge_action(), m, t.*""")
    assert merged[:2] == ("MERGE", 4)
    assert merged.table.column_names == ["merge_action", "m", "id", "n", "s"]
    assert sorted(merged.rows, key=lambda row: row[2]) == [
        ("UPDATE", 5, 1, 15, "a"),
        ("DELETE", 0, 2, 20, "b"),
        ("UPDATE", None, 3, 30, "c3"),
        ("INSERT", 7, 4, 7, None),
    ]
    assert await run.rows("t") == [(1, 15, "a"), (3, 30, "c3"), (4, 7, None)]


async def test_merge_refuses_to_change_a_row_twice(run, t):
    merge = "MERGE INTO t USING range(2) ON id = 1 WHEN MATCHED"
    await run.fails(f"{merge} THEN DELETE", "21000")
    await run.fails(f"{merge} THEN DELETE WHEN MATCHED THEN DO NOTHING", "42601")
    assert (await run(f"{merge} THEN DO NOTHING")).count == 0
    assert (await run(f"{merge} AND range = 1 THEN DELETE")).count == 1


async def test_merge_evaluates_an_arm_only_for_the_rows_that_take_it(run, t):
    arm = "WHEN MATCHED AND n > 10 THEN UPDATE SET n = n * 100000000"
    assert (await run(f"{MERGE} {arm}")).count == 1


async def test_keys_move_unless_they_collide_at_the_end(run, keyed):
    await run.fails("UPDATE t SET id = 2 WHERE id = 1", "23505", r"\(id\)=\(2\)")
    await run.fails("UPDATE t SET id = 9", "23505")
    await run.fails("UPDATE t SET id = NULL WHERE id = 1", "23502")
    await run.fails(f"{MERGE} WHEN NOT MATCHED THEN INSERT VALUES (3)", "23505")
    await run.fails("INSERT INTO t VALUES (1) ON CONFLICT (id) DO UPDATE SET id = 2", "23505")
    assert await run.rows("t") == ROWS
    assert (await run("UPDATE t SET id = id + 1")).count == 3
    assert await run.rows("t") == [(2, 10, "a"), (3, 20, "b"), (4, 30, "c")]


async def test_on_conflict_is_postgresqls(run, keyed):
    ignored = await run("INSERT INTO t VALUES (5, 1), (1, 1), (4, 2), (5, 3) ON CONFLICT DO NOTHING RETURNING id, n")
    assert (ignored.count, ignored.rows) == (2, [(5, 1), (4, 2)])
    upsert = "ON CONFLICT ON CONSTRAINT t_pkey DO UPDATE SET n = x.n + excluded.n WHERE excluded.n > 0"
    assert (await run(f"INSERT INTO t AS x VALUES (1, 0), (1, 1), (2, 0), (6, 0) {upsert}")).count == 2
    assert (await run(f"INSERT INTO t AS x SELECT id, n FROM t WHERE id = 3 {upsert}")).count == 1
    for twice in ("(1, 1), (1, 0)", "(7, 0), (7, 0)"):
        await run.fails(f"INSERT INTO t AS x VALUES {twice} {upsert}", "21000")
    assert [row[:2] for row in await run.rows("t")] == [(1, 11), (2, 20), (3, 60), (4, 2), (5, 1), (6, 0)]
    await run.fails("INSERT INTO t VALUES (1) ON CONFLICT (n) DO NOTHING", "42P10")
    await run.fails("INSERT INTO t VALUES (1) ON CONFLICT ON CONSTRAINT other DO NOTHING", "42704")
    await run.fails("INSERT INTO t VALUES (1) ON CONFLICT DO UPDATE SET n = 1", "42601")


async def test_nothing_conflicts_in_a_table_without_a_key(run):
    await fill(run, "")
    assert (await run("INSERT INTO t VALUES (1), (1) ON CONFLICT DO NOTHING")).count == 2
    await run.fails("INSERT INTO t VALUES (1) ON CONFLICT (id) DO NOTHING", "42P10")


async def test_volatile_expressions_are_evaluated_once(run, t):
    await run("INSERT INTO t SELECT range, 0 FROM range(4, 200)")
    pair = "SELECT r, r FROM (SELECT (random() * 1e9)::INT + t.id AS r)"
    updated = await run(f"UPDATE t SET id = id, (n, s) = ({pair}) WHERE random() < 0.5 RETURNING *")
    rows = await run.rows("t")
    assert len(rows) == 199
    assert 50 < updated.count < 150
    assert sorted(updated.rows) == [row for row in rows if str(row[1]) == row[2]]


@pytest.mark.parametrize("key", ["PRIMARY KEY", ""])
async def test_untouched_columns_survive_exactly(run, engine, key):
    nested = "STRUCT(a TIMESTAMPTZ(3), b MAP(TEXT, DOUBLE[]), c TIME)[]"
    await run(f"CREATE TABLE t (id INT {key}, n INT, f DOUBLE, d DECIMAL(38, 10), x {nested}, m MULTISET<INT>)")
    await run(f"""INSERT INTO t VALUES
        (1, 0, '-0.0', {"9" * 28}.{"9" * 10},
         [NULL, ('1900-01-01 00:00:00.001Z', MAP {{'k': [NULL, 1]}}, '01:02:03.4')], MAP {{1: 2}}),
        (2, 0, 'NaN', NULL, [], NULL)""")
    before = await run.rows("t")
    await run("UPDATE t SET n = 1 WHERE f = 0", time_zone="Asia/Kolkata")
    await run("MERGE INTO t USING range(9) ON id = range WHEN MATCHED THEN UPDATE SET n = 0")
    after = await run.rows("t")
    assert repr(after) == repr(before)
    assert math.copysign(1, after[0][2]) == -1


async def test_a_statement_by_key_scans_nothing(run, keyed, monkeypatch):
    with monkeypatch.context() as patch:
        patch.delattr(TableView, "scan")
        assert (await run("UPDATE t SET n = n + 1 WHERE id = CAST($1 AS BIGINT) AND n > 0", [1])).count == 1
        assert (await run("DELETE FROM t WHERE (t.id IN (2, 9))")).count == 1
        assert (await run("INSERT INTO t VALUES (1 + 2) ON CONFLICT (id) DO UPDATE SET n = 0")).count == 1
    assert await run.rows("t") == [(1, 11, "a"), (3, 0, "c")]


async def test_plain_changes_of_one_row_take_no_query(run, keyed, monkeypatch):
    upsert = "ON CONFLICT (id) DO UPDATE SET id = excluded.id, n = CAST(excluded.n AS INT)"
    with monkeypatch.context() as patch:
        patch.delattr(Queries, "open")
        for text, parameters, count in (
            ("UPDATE t SET n = ?, s = DEFAULT WHERE id = ?", [11, 1], 1),
            ("UPDATE t SET n = 0 WHERE id = 9", [], 0),
            ("DELETE FROM t WHERE (t.id = 2)", [], 1),
            ("DELETE FROM t WHERE id = 2", [], 0),
            (f"INSERT INTO t VALUES (3, 33, 'x') {upsert}", [], 1),
            (f"INSERT INTO t VALUES (4, 44, 'x') {upsert}", [], 1),
            ("INSERT INTO t VALUES (4, 0) ON CONFLICT DO NOTHING", [], 0),
        ):
            assert (await run(text, parameters)).count == count, text
    assert await run.rows("t") == [(1, 11, None), (3, 33, "c"), (4, 44, "x")]


async def test_one_row_must_meet_the_rest_of_its_condition(run, keyed):
    for rest in ("n = 0", "(n = 0 OR n = 1)", "id = 2", "id > 1", "NULL", "(SELECT false)"):
        assert (await run(f"DELETE FROM t WHERE {rest} AND id = 1")).count == 0, rest
    upsert = "INSERT INTO t VALUES (1, ?, 'a') ON CONFLICT (id) DO UPDATE SET n = n + excluded.n WHERE t <> excluded"
    assert (await run(upsert, [10])).count == 0
    assert (await run(f"{upsert} RETURNING n", [5])).rows == [(15,)]
    await run.fails("INSERT INTO t VALUES (9) ON CONFLICT (id) DO UPDATE SET n = nothing", "42703")


async def test_a_key_that_no_row_can_have_finds_none(run):
    await run("CREATE TABLE t (id TEXT PRIMARY KEY)")
    assert (await run("DELETE FROM t WHERE id = ?", ["x" * 20_000])).count == 0
    await run.fails("DELETE FROM t WHERE id = ?", "22021", parameters=["\ud800"])


async def test_a_small_source_has_only_its_keys_read(run, monkeypatch):
    await run(f"CREATE TABLE t (PRIMARY KEY (id)) AS SELECT range AS id, 0 AS n FROM range({TARGET_ROWS_MIN})")
    await run("CREATE TABLE few (PRIMARY KEY (id)) AS SELECT 3 AS id, 1 AS m")
    arms = "ON t.id = s.id WHEN MATCHED THEN UPDATE SET n = n + m WHEN NOT MATCHED THEN INSERT VALUES (id, m)"
    scan = TableView.scan

    def only_of_few(view, *arguments):
        assert "m" in view.schema.by_name
        return scan(view, *arguments)

    with monkeypatch.context() as patch:
        patch.setattr(TableView, "scan", only_of_few)
        await run(f"MERGE INTO t USING (VALUES (1, ?), (-1, 7)) AS s (id, m) {arms}", [5])
        await run(f"WITH s AS (SELECT 2 AS id, 6 AS m) MERGE INTO t USING s {arms}")
        await run(f"MERGE INTO t USING few s {arms}")
        updated = await run("UPDATE t SET n = n + m FROM (FROM few) AS s WHERE t.id = s.id RETURNING *")
        await run("DELETE FROM t USING unnest([0, 4]) AS s (id) WHERE t.id = s.id")
    assert updated.rows == [(3, 2, 3, 1)]
    assert (await run.rows("t"))[:5] == [(-1, 7), (1, 5), (2, 6), (3, 2), (5, 0)]
    # These cannot be run by themselves, would change their type, or have too many rows.
    for source, count in (("SELECT t.id WHERE t.id = 5", 1), ("SELECT 5::HUGEINT", 1), ("FROM range(5, 2005)", 2000)):
        condition = "t.id = s.id AND typeof(s.id) LIKE '%INT'"
        assert (await run(f"UPDATE t SET n = 1 FROM ({source}) AS s (id) WHERE {condition}")).count == count


async def test_what_only_a_select_may_have_is_refused(run, t):
    for text, sqlstate in (
        ("UPDATE t SET n = 1 + row_number() OVER ()", "42P20"),
        ("UPDATE t SET n = count(*) WHERE id = 1", "42803"),
        ("UPDATE t SET n = (unnest([1, 2])) WHERE id = 1", "0A000"),
        ("UPDATE t SET n = COLUMNS('id|n') WHERE id = 1", "0A000"),
        (f"{MERGE} WHEN MATCHED AND rank() OVER () = 1 THEN DELETE", "42P20"),
        (f"{MERGE} WHEN NOT MATCHED THEN INSERT VALUES (unnest([8, 9]))", "0A000"),
        ("MERGE INTO t USING t AS s WHERE s.id = 1 ON t.id = s.id WHEN MATCHED THEN DELETE", "42601"),
        ("DELETE FROM t RETURNING sum(n)", "42803"),
        ("DELETE FROM t RETURNING DISTINCT n", "42601"),
        ("DELETE FROM t RETURNING 1 FROM t UNION SELECT 2", "42601"),
    ):
        await run.fails(text, sqlstate)
    assert await run.rows("t") == ROWS
    assert (await run("UPDATE t SET n = (SELECT max(unnest) OVER () FROM unnest([1]))")).count == 3


@pytest.mark.parametrize("name", ["excluded", '"rtd place"', '"rtd first"', '"rtd row 0"'])
async def test_names_that_the_generated_query_uses_are_free(run, name):
    await run.all(f"CREATE TABLE t (id INT PRIMARY KEY, {name} INT)", f"CREATE TABLE u (id INT, {name} INT)")
    upsert = f"ON CONFLICT (id) DO UPDATE SET {name} = t.{name} + excluded.{name} WHERE excluded.id > 0"
    await run.all(f"INSERT INTO t VALUES (1, 5), (2, 5) {upsert}", f"INSERT INTO t VALUES (1, 2) {upsert}")
    assert await run.rows("t") == [(1, 7), (2, 5)]
    await run.all("INSERT INTO u VALUES (1, 5), (2, 5)", "DELETE FROM u WHERE id + 0 = 1")
    assert await run.rows("u") == [(2, 5)]


async def test_a_table_may_be_called_excluded(run, keyed):
    assert (await run("INSERT INTO t AS excluded VALUES (1), (4) ON CONFLICT DO NOTHING")).count == 1
    await run.fails("INSERT INTO t AS excluded VALUES (1) ON CONFLICT (id) DO UPDATE SET n = excluded.n", "42712")


async def test_a_statement_that_is_always_overtaken_fails_as_one_to_repeat(run, keyed, monkeypatch):
    async def overtaken(*_):
        raise OvertakenError("it was altered")

    monkeypatch.setattr(Basis, "check", overtaken)
    await run.fails("DELETE FROM t WHERE id = 1", "40001", "overtaken 10 times")


async def test_a_table_without_a_key_has_only_the_range_of_the_condition_replaced(run, monkeypatch):
    await fill(run, "")
    removed = []
    revise = TableEdits.revise

    async def watching(edits, revising):
        async with edits._table.view() as view, revising(view) as revision:
            removed.append(revision.removes)
        await revise(edits, revising)

    monkeypatch.setattr(TableEdits, "revise", watching)
    for condition, expected, count in (
        ("id BETWEEN 1 AND 2 AND n % 20 = 0", '"id" BETWEEN 1 AND 2', 1),
        ("id BETWEEN 2 AND 3 IS NOT TRUE", "true", 1),
        (
            "(2 < id AND s IN ('c', 'it''s')) AND n IS NOT NULL",
            "\"id\" > 2 AND \"s\" IN ('c', 'it''s') AND \"n\" IS NOT NULL",
            1,
        ),
        ("id = 1 AND n = 10 OR id = 2", "true", 2),
        ("id NOT BETWEEN 2 AND 2 AND id > 0.5", "true", 2),
        ("(SELECT true WHERE true AND id = 1)", "true", 1),
        ("id = 1 IS NOT TRUE", "true", 2),
        ("n % 7 = 0", None, 0),
    ):
        assert (await run(f"UPDATE t SET n = n WHERE {condition}")).count == count, condition
        assert removed.pop() == expected
    assert await run.rows("t") == ROWS


async def test_concurrent_statements_lose_no_write(run, t):
    await asyncio.gather(*(run("UPDATE t SET n = n + 1 WHERE id = 1") for _ in range(8)))
    assert await run.rows("t") == [(1, 18, "a"), *ROWS[1:]]


async def test_concurrent_upserts_insert_once(run, keyed):
    upsert = "INSERT INTO t VALUES (4, 1) ON CONFLICT (id) DO UPDATE SET n = t.n + 1 RETURNING n"
    outcomes = await asyncio.gather(*(run(upsert) for _ in range(8)))
    assert sorted(outcome.rows[0][0] for outcome in outcomes) == list(range(1, 9))


async def test_subqueries_read_the_target_at_the_statements_moment(run, engine, keyed, monkeypatch):
    table = await engine.table("t")
    await run("FROM t")
    views = []
    view = table.view
    monkeypatch.setattr(table, "view", lambda *args, **options: views.append(1) or view(*args, **options))
    await run("UPDATE t SET n = 0 WHERE id = 9")
    alone = len(views)
    await run("UPDATE t SET n = (SELECT max(n) FROM default.t) WHERE id = 9 RETURNING (SELECT min(n) FROM T)")
    assert len(views) == 2 * alone


async def test_returning_that_fails_or_is_too_large_changes_nothing(run, engine, t):
    with pytest.raises(InvalidInputError, match="nothing"):
        await run("DELETE FROM t RETURNING nothing")
    with pytest.raises(InvalidInputError, match="stop"):
        await run("INSERT INTO t VALUES (4) RETURNING error('stop')")
    with pytest.raises(TooLargeError, match="RETURNING"):
        await run(f"UPDATE t SET n = 0 RETURNING repeat('x', {engine.budget.request_bytes_max // 2})")
    assert await run.rows("t") == ROWS
    assert engine.budget.requests.used == 0


async def test_describing_gives_the_columns_of_returning_and_writes_nothing(run, sql, keyed):
    for text in (
        "INSERT INTO t VALUES (CAST($1 AS INT)) RETURNING *, n / 2 AS half",
        "UPDATE t SET n = CAST($1 AS INT) FROM range(1) RETURNING range, s",
        f"{MERGE} WHEN NOT MATCHED BY SOURCE AND n = CAST($1 AS INT) THEN DELETE RETURNING *, merge_action()",
    ):
        before = await run.rows("t")
        described = await sql.describe(Statement(text, [None]), WRITER)
        assert await run.rows("t") == before
        assert described == (await run(text, [9])).table.schema
    assert await sql.describe(Statement("DROP TABLE t"), WRITER) is None
