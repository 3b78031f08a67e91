import random
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.daemon import eventually
from tests.support.postgres import mirrored

DOCS = """
    CREATE TABLE docs (id int, part text, n int, doc text, blob bytea, PRIMARY KEY (part, id));
    ALTER TABLE docs ALTER doc SET STORAGE EXTERNAL, ALTER blob SET STORAGE EXTERNAL
"""


@pytest.mark.parametrize("identity", ["DEFAULT", "FULL"])
def test_random_changes_keep_the_mirror_equal(mirror, identity):
    chance, fresh = random.Random(3), iter(range(100, 10_000))
    mirror.sql(f"{DOCS}, REPLICA IDENTITY {identity}")
    mirror.sql("INSERT INTO docs SELECT i, 'p', 0, repeat(i::text, 4000), NULL FROM generate_series(0, 30) i")
    mirror.start("docs")
    for _ in range(8):
        with mirror.connection.transaction():
            for _ in range(chance.randint(1, 40)):
                some, new = f"WHERE id % 7 = {chance.randrange(7)}", next(fresh)
                one = f"WHERE id = (SELECT min(id) FROM docs {some})"
                statements = [
                    f"INSERT INTO docs VALUES ({new}, 'q', 0, repeat('{new}', 3000), repeat('ab', 3000)::bytea)",
                    f"UPDATE docs SET n = n + 1 {some}",
                    f"UPDATE docs SET id = {new} {one}",
                    f"UPDATE docs SET part = part || 'é' {some}",
                    f"UPDATE docs SET doc = {chance.choice(['NULL', repr(''), 'repeat(n::text, 5000)'])} {one}",
                    f"DELETE FROM docs {one}",
                ]
                mirror.sql(chance.choice(statements))
        assert mirror.check("public.docs").num_rows


def test_an_unchanged_value_is_kept_after_a_commit_and_is_not_null(mirror):
    mirror.sql(DOCS)
    mirror.start("docs")
    # A key that is stored apart is itself sent as unchanged.
    mirror.sql("ALTER TABLE docs ALTER part SET STORAGE EXTERNAL")
    mirror.sql("INSERT INTO docs VALUES (1, repeat('k', 2500), 0, repeat('x', 100000))")
    mirror.catch_up()
    mirror.http.post("/v1/tables/public.docs/commit").ok()
    mirror.sql("UPDATE docs SET n = 1")
    assert mirror.check("public.docs")["doc"].to_pylist() == ["x" * 100_000]
    # Small changes that add up to more than one write once their values are filled in.
    mirror.sql("; ".join(["UPDATE docs SET n = n + 1"] * 100))
    assert mirror.check("public.docs")["n"].to_pylist() == [101]
    mirror.sql("UPDATE docs SET doc = NULL")
    assert mirror.check("public.docs")["doc"].to_pylist() == [None]


def test_a_transaction_is_seen_whole_and_a_larger_one_exactly_once(mirror):
    mirror.sql("CREATE TABLE log (n int, note text)")
    mirror.start("log")
    seen = set()

    def insert():
        for _ in range(8):
            mirror.sql("INSERT INTO log SELECT i, repeat('x', 100) FROM generate_series(1, 3000) i")

    with ThreadPoolExecutor() as pool:
        inserting = pool.submit(insert)
        eventually(lambda: seen.add(mirror.http.get("/v1/tables/public.log/count").ok()["count"]) or 24_000 in seen)
        inserting.result()
    assert {count % 3000 for count in seen} == {0}

    mirror.sql("INSERT INTO log SELECT i, repeat('y', 100) FROM generate_series(1, 60000) i")
    eventually(lambda: mirror.http.get("/v1/tables/public.log/count").ok()["count"] > 24_000)
    mirror.restart()
    assert mirror.check("public.log").num_rows == 84_000


def test_truncates_and_partitions(mirror):
    mirror.sql("""
        CREATE TABLE t (id int PRIMARY KEY, v int, twice int GENERATED ALWAYS AS (2 * v) STORED)
            PARTITION BY RANGE (id);
        CREATE TABLE low PARTITION OF t FOR VALUES FROM (0) TO (10);
        CREATE TABLE high PARTITION OF t FOR VALUES FROM (10) TO (99);
        CREATE TABLE log (n int); CREATE TABLE heir () INHERITS (log);
        INSERT INTO t VALUES (1, 1), (11, 1); INSERT INTO log VALUES (NULL), (1), (NULL); INSERT INTO heir VALUES (7)
    """)
    mirror.start("t", "log")
    assert mirror.check("public.log")["n"].to_pylist() == [1, 7, None, None]
    mirror.sql("UPDATE t SET id = 12 WHERE id = 1; INSERT INTO heir VALUES (8)")
    assert mirror.check("public.log").num_rows == 5
    assert "public.t.twice is generated, so it is left out" in mirror.settle()["warnings"]
    assert mirrored(mirror.http, "public.t").sort_by("id").to_pydict() == {"id": [11, 12], "v": [1, 1]}
    mirror.sql("INSERT INTO log VALUES (2); TRUNCATE t, log; INSERT INTO log VALUES (3)")
    assert mirror.check("public.log").to_pydict() == {"n": [3]}
    mirror.settle()
    assert mirrored(mirror.http, "public.t").num_rows == 0


def test_added_columns_arrive_with_the_values_of_old_rows(mirror):
    mirror.sql("CREATE TABLE t (id int PRIMARY KEY); INSERT INTO t VALUES (1), (2); CREATE TABLE log (n int)")
    mirror.start("t", "log")
    mirror.sql("INSERT INTO t VALUES (3); ALTER TABLE t ADD note text; UPDATE t SET note = 'a' WHERE id = 1")
    mirror.check("public.t")
    assert mirror.describe()["rows"] == 4  # Nothing was copied again.
    for column in (
        "kind int DEFAULT 7",
        "stamp bigint DEFAULT (random() * 1e9); ALTER TABLE t ALTER stamp DROP DEFAULT",
    ):
        mirror.sql(f"INSERT INTO log VALUES (1); ALTER TABLE t ADD {column}; UPDATE t SET note = 'b' WHERE id = 1")
        assert mirror.check("public.t").columns[-1].null_count == 0
    assert mirror.check("public.log").num_rows == 2
    eventually(lambda: len(mirror.slots()) == 1)


def test_a_renamed_column_keeps_its_values(mirror):
    mirror.sql("CREATE TABLE t (id int PRIMARY KEY, a text); INSERT INTO t VALUES (1, 'x'), (2, 'y')")
    mirror.start("t")
    mirror.sql("INSERT INTO t VALUES (3, 'z'); ALTER TABLE t RENAME a TO b; DELETE FROM t WHERE id = 1")
    assert mirror.check("public.t")["b"].to_pylist() == ["y", "z"]
    assert mirror.describe()["rows"] == 4  # Nothing was copied again.


@pytest.mark.parametrize(
    ("identity", "edit"), [("DEFAULT", "UPDATE log SET n = 2"), ("FULL", "DELETE FROM log WHERE n = 1")]
)
def test_editing_a_table_with_no_key_works_in_postgres_and_has_it_copied(mirror, postgres, database, identity, edit):
    mirror.sql(f"CREATE TABLE log (n int); ALTER TABLE log REPLICA IDENTITY {identity}; INSERT INTO log VALUES (1)")
    mirror.sql("CREATE TABLE other (id int PRIMARY KEY)")
    (warning,) = mirror.start("log", "other")["warnings"]
    assert warning == "public.log has no primary key, so it is copied again after each update or delete"
    with postgres.connect(database) as other:  # A session reports its statistics when it ends.
        assert other.execute(edit).rowcount == 1
    eventually(lambda: mirror.copies("public.log") == 2)
    mirror.check("public.log")
    assert mirror.copies("public.other") == 1


def test_a_reset_of_the_statistics_hides_no_edit(mirror, postgres, database):
    mirror.sql("CREATE TABLE log (n int); INSERT INTO log VALUES (1)")
    mirror.start("log")
    with postgres.connect(database) as other:
        # The count is 0 both before the update and after the reset.
        other.execute("UPDATE log SET n = 2; SELECT pg_stat_reset_single_table_counters('log'::regclass)")
        eventually(lambda: mirror.copies("public.log") > 1)
        assert mirror.check("public.log")["n"].to_pylist() == [2]


def test_the_slot_advances_while_the_tables_are_idle_and_nothing_is_committed(mirror):
    mirror.sql("CREATE TABLE idle (id int PRIMARY KEY); CREATE TABLE busy (n int)")
    mirror.start("idle")
    snapshot = mirror.http.post("/v1/tables/public.idle/commit").ok()
    mirror.sql("INSERT INTO busy SELECT generate_series(1, 10000)")
    (end,) = mirror.sql("SELECT pg_current_wal_flush_lsn()::text").fetchone()
    passed = "SELECT 1 FROM pg_replication_slots WHERE database = current_database() AND confirmed_flush_lsn >= %s"
    eventually(lambda: mirror.sql(passed, [end]).fetchall())
    assert mirror.http.post("/v1/tables/public.idle/commit").ok() == snapshot


def test_names_stay_text(mirror):
    odd = """a"; DROP TABLE victim; --'%s{}\\"""
    quoted = '"' + odd.replace('"', '""') + '"'
    mirror.sql(f"""
        CREATE TABLE victim (); CREATE SCHEMA {quoted}; CREATE TABLE {quoted}.{quoted} ({quoted} int PRIMARY KEY);
        INSERT INTO {quoted}.{quoted} VALUES (1)
    """)
    assert "=database.name" in mirror.put(f"{odd}.{odd}").error(400)
    mirror.start(f"{odd}.{odd}=shop.odd")
    mirror.sql(f"INSERT INTO {quoted}.{quoted} VALUES (2)")
    assert mirror.check(f"{odd}.{odd}", "shop.odd").to_pydict() == {odd: [1, 2]}
    mirror.sql("SELECT FROM victim")
