"""Nothing that a mirror publishes keeps the application from writing."""

import psycopg
import pytest

from tests.support.daemon import eventually

TABLE = "CREATE TABLE {0} (id int PRIMARY KEY, n int NOT NULL); INSERT INTO {0} VALUES (1, 1)"
PARTITIONED = """
    CREATE TABLE {0} (id int PRIMARY KEY, n int) PARTITION BY RANGE (id);
    CREATE TABLE {0}_all PARTITION OF {0} DEFAULT; INSERT INTO {0} VALUES (1, 1)
"""
GENERATED = "twice int GENERATED ALWAYS AS (2 * n)"


@pytest.fixture
def update(postgres, database):
    """Updates a table in a session of its own, whose statistics are reported as it ends. Returns whether it could."""

    def run(table):
        with postgres.connect(database) as connection:
            try:
                return connection.execute(f"UPDATE {table} SET n = n + 1").rowcount > 0
            except (psycopg.errors.ObjectNotInPrerequisiteState, psycopg.errors.InvalidColumnReference):
                return False

    return run


def has_values(mirror, table):
    """Whether the copy has PostgreSQL's values in `n`. Updates that only the statistics show may come late."""
    ours = [row["n"] for row in mirror.http.get(f"/v1/tables/public.{table}/rows").rows]
    return sorted(ours) == [n for (n,) in mirror.sql(f"SELECT n FROM {table} ORDER BY n")]


def test_a_table_that_loses_its_identity_takes_updates_again_and_stays_equal(mirror, postgres, update):
    full = "ALTER TABLE {0} REPLICA IDENTITY FULL"
    cases = {
        "no_key": (TABLE, "ALTER TABLE {0} DROP CONSTRAINT {0}_pkey"),
        "no_identity": (TABLE, "ALTER TABLE {0} REPLICA IDENTITY NOTHING"),
        "no_index": (
            TABLE + "; CREATE UNIQUE INDEX i ON {0} (n); ALTER TABLE {0} REPLICA IDENTITY USING INDEX i",
            "DROP INDEX i",
        ),
        "late_key": (TABLE, "ALTER TABLE {0} DROP CONSTRAINT {0}_pkey, ADD PRIMARY KEY (id) DEFERRABLE"),
        "parted": (PARTITIONED, "ALTER TABLE {0}_all REPLICA IDENTITY NOTHING"),
        "parent": (TABLE, "CREATE TABLE {0}_child () INHERITS ({0}); INSERT INTO {0}_child VALUES (1, 1)"),
        "stored": (f"{TABLE}; {full}", f"ALTER TABLE {{0}} ADD {GENERATED} STORED"),
    }
    if postgres.version >= 18:
        cases["virtual"] = (f"{TABLE}; ALTER TABLE {{0}} ADD {GENERATED} VIRTUAL", full)
    for table, (setup, _) in cases.items():
        mirror.sql(setup.format(table))
    # This partition is also mirrored alone.
    mirror.start(*cases, "parted_all")
    for table, (_, migration) in cases.items():
        mirror.sql(migration.format(table))
    for table in cases:
        eventually(lambda table=table: update(table), 15)
    for table in (*cases, "parted_all"):
        eventually(lambda table=table: has_values(mirror, table))
    advice = 'ALTER TABLE "public"."no_identity" REPLICA IDENTITY DEFAULT'
    assert advice in " ".join(mirror.settle()["warnings"])

    mirror.sql(advice)
    published = "SELECT FROM pg_publication_tables WHERE tablename = 'no_identity' AND pubname NOT LIKE '%appends'"
    eventually(lambda: mirror.sql(published).rowcount)
    assert advice not in " ".join(mirror.settle()["warnings"])
    copies = mirror.copies("public.no_identity")
    assert update("no_identity")
    mirror.check("public.no_identity")
    assert mirror.copies("public.no_identity") == copies


def test_no_table_of_a_schema_refuses_updates_at_any_time(mirror, update):
    tables = {
        "keyless": "CREATE TABLE {0} AS SELECT 1 n",
        "no_identity": TABLE + "; ALTER TABLE {0} REPLICA IDENTITY NOTHING",
        "stored": TABLE + f"; ALTER TABLE {{0}} ADD {GENERATED} STORED, REPLICA IDENTITY FULL",
        "generated_key": f"CREATE TABLE {{0}} (n int, {GENERATED} STORED PRIMARY KEY); INSERT INTO {{0}} VALUES (1)",
        "parted": PARTITIONED + "; ALTER TABLE {0}_all REPLICA IDENTITY NOTHING",
    }
    for table, setup in tables.items():
        mirror.sql(setup.format(table))
    mirror.put(schemas=["public"]).ok()

    def is_following():
        state = mirror.describe()["state"]
        for table in tables:
            mirror.sql(f"UPDATE {table} SET n = n WHERE false")
        return state == "following"

    eventually(is_following)
    assert all(map(update, tables))
    for table in tables:
        eventually(lambda table=table: has_values(mirror, table))


def test_a_full_identity_with_a_generated_column_is_refused_where_it_would_fail(mirror, postgres, update):
    mirror.sql(TABLE.format("t") + f"; ALTER TABLE t ADD {GENERATED} STORED, REPLICA IDENTITY FULL")
    if postgres.version >= 18:
        assert "would refuse its updates" in mirror.put("t").error(400)
        assert mirror.sql("SELECT FROM pg_publication").fetchall() == []
        assert update("t")
        mirror.sql("ALTER TABLE t REPLICA IDENTITY DEFAULT")
    mirror.start("t")
    assert update("t")
    mirror.settle()
    assert has_values(mirror, "t")


@pytest.mark.parametrize(("lock", "do_writes_go_on"), [("SHARE UPDATE EXCLUSIVE", True), ("SHARE", False)])
def test_a_locked_table_without_an_identity_costs_the_others_only_if_its_updates_fail(
    mirror, postgres, database, update, lock, do_writes_go_on
):
    """The first lock is that of CREATE INDEX CONCURRENTLY, and the second that of CREATE INDEX."""
    mirror.sql(f"{TABLE.format('t')}; {TABLE.format('other')}")
    mirror.start("t", "other")
    with postgres.connect(database) as migration:
        migration.execute(f"BEGIN; ALTER TABLE t DROP CONSTRAINT t_pkey; COMMIT; BEGIN; LOCK t IN {lock} MODE")
        mirror.trouble("public.t", "lock timeout")
        assert update("other")
        if do_writes_go_on:
            eventually(lambda: update("t"), 15)
            mirror.trouble("public.other", "no update is published until")
        else:
            mirror.check("public.other")
        migration.execute("COMMIT")
    assert update("t") or not do_writes_go_on
    mirror.settle()
    mirror.check("public.other")
    assert (mirror.copies("public.other") > 1) == do_writes_go_on
    eventually(lambda: has_values(mirror, "t"))


def test_a_publication_that_is_not_ours_is_reported_with_what_to_run(mirror, postgres, database, update):
    user = f"owner_{database}"
    mirror.sql(f"CREATE ROLE {user} LOGIN REPLICATION PASSWORD 'open'; GRANT CREATE ON DATABASE {database} TO {user}")
    for table in ("t", "other"):
        mirror.sql(f"{TABLE.format(table)}; ALTER TABLE {table} OWNER TO {user}")
    mirror.url = postgres.url(database, user, "open")
    mirror.start("t", "other")
    mirror.sql("ALTER TABLE t OWNER TO postgres; ALTER TABLE t DROP CONSTRAINT t_pkey")
    mirror.sql(f"GRANT SELECT ON t TO {user}")
    # Taking a table out of our own publication needs no right to the table.
    eventually(lambda: update("t"), 15)
    cause = mirror.trouble("public.t", "an administrator run: ")
    assert update("other")
    mirror.check("public.other")
    mirror.sql(cause.partition("run: ")[2].partition(". To stop")[0])
    mirror.check("public.t")


def test_changes_that_were_made_while_a_table_was_not_published_are_not_missed(mirror):
    mirror.sql("; ".join(TABLE.format(table) for table in ("t", "other")))
    mirror.start("t", "other")
    (name,) = mirror.sql("SELECT pubname FROM pg_publication WHERE pubupdate").fetchone()
    mirror.sql(f"ALTER PUBLICATION {name} DROP TABLE t; UPDATE t SET n = 2; ALTER PUBLICATION {name} ADD TABLE t")
    mirror.check("public.t")
    assert mirror.copies("public.other") == 1
    mirror.sql(f"ALTER PUBLICATION {name} SET (publish = 'insert'); UPDATE other SET n = 2")
    mirror.check("public.other")
