"""`rtd mirror --verify` finds what differs, and nothing else."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pyarrow as pa
import pytest

from rtd.engine import Table
from rtd.sources.postgres import checksums, verifying
from tests.sources.postgres.commands import command_for


@pytest.fixture
def rtd(mirror, monkeypatch, capsys):
    return command_for(mirror.http, monkeypatch, capsys)


@contextmanager
def garbling(mirror, edits):
    """A fault that the mirror cannot notice: each row that it writes with one of these ids gets other values."""
    write = Table.write

    async def garbled(table, rows, **options):
        edited = [row | edits.get(row["id"], {}) for row in rows.to_pylist()]
        return await write(table, pa.RecordBatch.from_pylist(edited, rows.schema), **options)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Table, "write", garbled)
        yield
        mirror.catch_up()


def verify(mirror, table):
    return mirror.http.post(f"/v1/sources/m/tables/{table}/verify").ok()


def test_every_type_is_equal_whether_copied_or_followed(mirror, rtd):
    rows = r"""
        (true, 1, 1, 'NaN', '-0', 1.5, 1e30, 'é', '\x00ff', '2024-01-31', '2024-01-31 12:00:00.000001', now(),
            '{"a": 1}', '{1,NULL}', '{"",NULL,"a b"}', '{NaN}', '{"\\x00"}', '{1.25}', repeat('long', 50000)),
        (false, -1, -1, '-Infinity', 'NaN', -1.5, 0, '', '', '0001-01-01', '9999-12-31', '1970-01-01', 'null',
            '{}', '{}', '{}', '{}', '{}', ''),
        (NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL,
            NULL, NULL, NULL, NULL, NULL, NULL)
    """
    mirror.sql("""
        CREATE TABLE plain (a bool, b int2, c int8, d real, e float8, f numeric(38, 2), g numeric, h text, i bytea,
            j date, k timestamp, l timestamptz, m jsonb, n int[], o text[], p float8[], q bytea[], r numeric(5, 2)[],
            s text);
        CREATE TABLE keyed (LIKE plain, id serial PRIMARY KEY, twice int GENERATED ALWAYS AS (2 * b) STORED);
        CREATE TABLE empty (id int PRIMARY KEY)
    """)
    inserts = f"INSERT INTO plain VALUES {rows}; INSERT INTO keyed VALUES {rows}"
    mirror.sql(inserts)
    mirror.start("plain", "keyed", "empty", exclude=["keyed.m"])
    mirror.sql(inserts)
    lines = rtd("mirror", "--verify", "m").ok().splitlines()
    assert [(line.split()[0], line.partition(": ")[2]) for line in lines] == [
        ("public.empty", "0 rows"),
        ("public.keyed", "6 rows"),
        ("public.plain", "6 rows"),
    ]


def test_tables_are_equal_while_they_are_being_written(mirror, rtd, postgres, database):
    mirror.sql("""
        CREATE TABLE t (id int PRIMARY KEY, n int); INSERT INTO t SELECT id, 0 FROM generate_series(1, 2000) id;
        CREATE TABLE log (n int)
    """)
    mirror.start("t", "log")
    done = threading.Event()

    def write():
        number = 0
        with postgres.connect(database) as connection:
            while not done.is_set():
                number += 1
                connection.execute(f"""
                    UPDATE t SET n = n + 1 WHERE id = {number + 1}; DELETE FROM t WHERE id = {number};
                    INSERT INTO t VALUES ({number + 2000}, 0); INSERT INTO log VALUES ({number % 3})
                """)

    with ThreadPoolExecutor(1) as pool:
        writer = pool.submit(write)
        try:
            reports = {rtd("mirror", "--verify", "m", "--table", "t", "--table", "log").ok() for _ in range(3)}
        finally:
            done.set()
        writer.result()
    assert len({report.rpartition(": ")[2] for report in reports}) > 1  # The log grew meanwhile.
    mirror.check("public.t")
    mirror.check("public.log")


def test_differences_are_named_and_a_new_copy_mends_them(mirror, rtd):
    mirror.sql("""
        CREATE TABLE t (id int, day date DEFAULT '2024-01-31', a text, b int, PRIMARY KEY (id, day));
        INSERT INTO t SELECT id, '2024-01-31', '', id FROM generate_series(1, 1000) id
    """)
    mirror.start("t=shop.t")
    with garbling(mirror, {7: {"b": 8}, 8: {"b": 7}}):
        mirror.sql("UPDATE t SET a = a WHERE id < 10")
    found = verify(mirror, "public.t")
    changed = [{"id": "7", "day": "2024-01-31"}, {"id": "8", "day": "2024-01-31"}]
    assert (found["equal"], found["columns"], found["changed"], found["missing"]) == (False, ["b"], changed, [])

    with garbling(mirror, {9: {"a": None}, 1001: {"id": -1}, 1002: {"id": -1}}):
        mirror.sql("UPDATE t SET b = b WHERE id = 9; INSERT INTO t (id) VALUES (1001), (1002)")
    ran = rtd("mirror", "--verify", "shop.t")
    assert ran.failure().startswith("rtd: found differences in shop.t; `rtd mirror --recopy")
    head, *details = ran.out.replace(", day=2024-01-31", "").splitlines()
    assert head.endswith(": 1,001 rows in rtd and 1,002 in PostgreSQL")
    assert details == [
        "  columns that differ: a, b",
        "  some keys that rtd lacks: id=1001; id=1002",
        "  some keys that only rtd has: id=-1",
        "  some keys of changed rows: id=7; id=8; id=9",
    ]
    rtd("mirror", "--recopy", "shop.t").ok()
    rtd("mirror", "--verify", "m").ok()


def test_a_table_without_a_key_differs_by_its_duplicates(mirror):
    mirror.sql("CREATE TABLE log (id int, note text)")
    mirror.start("log")
    with garbling(mirror, {1: {"id": 2}}):
        mirror.sql("INSERT INTO log VALUES (1, 'x'), (1, 'x'), (2, 'x')")
    found = verify(mirror, "log")
    assert (found["equal"], found["rows"], found["upstream_rows"], found["columns"]) == (False, 3, 3, ["id"])


def test_a_key_is_found_in_a_table_whose_buckets_are_too_large_to_sample(mirror, monkeypatch):
    mirror.sql("CREATE TABLE t (id int PRIMARY KEY, n int); INSERT INTO t SELECT generate_series(1, 2000), 0")
    mirror.start("t")
    with garbling(mirror, {123: {"n": 2}}):
        mirror.sql("UPDATE t SET n = 1 WHERE id = 123")
    passes = []
    read_both = verifying._read_both
    monkeypatch.setattr(verifying, "_SAMPLE_ROWS_MAX", 50)
    monkeypatch.setattr(checksums, "BUCKET_BITS", 4)
    monkeypatch.setattr(verifying, "_read_both", lambda *given: passes.append(given) or read_both(*given))
    assert (verify(mirror, "t")["changed"], len(passes)) == ([{"id": "123"}], 3)
