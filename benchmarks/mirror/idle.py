"""What a mirror costs while nothing changes: the CPU time of the daemon and of all the server's processes."""

import time

from benchmarks.mirror.rig import Options, Rig, rigged
from benchmarks.run import Figures, of_system
from tests.support.postgres import assert_mirrored

TABLES = 200
PARTITIONS = 1000
_COLUMNS = "id int PRIMARY KEY, name text, amount numeric(12, 2), is_open boolean, updated timestamptz, note text"
_ROWS = "SELECT n, 'name ' || n, n / 100.0, n % 2 = 0, now(), md5(n::text) FROM generate_series(0, {last}) n"
_ROWS_EACH = 100
# This lets the daemon finish the upkeep that follows the copies.
_SETTLE_S = 5


def many_tables(options: Options) -> Figures:
    with rigged(options) as rig:
        tables = [f"public.t{number}" for number in range(options.scaled(TABLES))]
        for table in tables:
            rig.sql(f"CREATE TABLE {table} ({_COLUMNS}); INSERT INTO {table} {_ROWS.format(last=_ROWS_EACH - 1)}")
        return _idle(rig, "idle", tables)


def many_partitions(options: Options) -> Figures:
    with rigged(options) as rig:
        rig.sql(f"CREATE TABLE parted ({_COLUMNS}) PARTITION BY RANGE (id)")
        rows = options.scaled(PARTITIONS) * _ROWS_EACH
        for low in range(0, rows, _ROWS_EACH):
            rig.sql(f"CREATE TABLE part{low} PARTITION OF parted FOR VALUES FROM ({low}) TO ({low + _ROWS_EACH})")
        rig.sql(f"INSERT INTO parted {_ROWS.format(last=rows - 1)}")
        return _idle(rig, "partitions", ["public.parted"])


def _idle(rig: Rig, name: str, tables: list[str]) -> Figures:
    rig.settle()
    with rig.measuring(f"{name}-copy") as copy:
        rig.mirror(schemas=["public"])
    time.sleep(_SETTLE_S)
    with rig.measuring(name) as cost:
        time.sleep(rig.options.seconds)
    # A mirror that had stopped following would be cheap too.
    rig.sql(f"UPDATE {tables[-1]} SET note = 'changed' WHERE id = 0")
    rig.wait_for(rig.log_end())
    for table in tables:
        assert_mirrored(rig.daemon.http, rig.connection, table)
    figures = {
        "core_percent": 100 * (cost.rtd_cpu_s + cost.postgres_cpu_s) / cost.seconds,
        "rtd_core_percent": 100 * cost.rtd_cpu_s / cost.seconds,
        "copy_s": copy.seconds,
    }
    return of_system(name, figures)
