"""A table's copy, from the request until its rows are committed and it follows, against psql's COPY into a file."""

import time

from benchmarks.mirror.rig import SOURCE, Options, Rig, rigged
from benchmarks.mirror.streams import lags_during
from benchmarks.run import Figures, of_system

_ACCOUNTS = "public.pgbench_accounts"
_TICKS = "public.ticks"
_TICK_S = 0.02
_MIXED = """
    CREATE TABLE wide AS SELECT
        n::bigint AS id,
        hashint4(n) AS customer,
        (n % 100)::smallint AS quantity,
        (ARRAY['new', 'paid', 'packed', 'shipped'])[1 + n % 4] AS status,
        (random() * 1000)::numeric(12, 2) AS amount,
        random() AS score,
        n % 3 = 0 AS is_gift,
        timestamptz '2024-01-01' + n * interval '1.234567 s' AS updated,
        date '2024-01-01' + n % 365 AS due,
        md5(n::text)::uuid AS token,
        jsonb_build_object('channel', 'web', 'visit', n) AS details,
        CASE WHEN n % 5 > 0 THEN 'note ' || md5((-n)::text) END AS note
    FROM generate_series(1, {rows}) n;
    ALTER TABLE wide ADD PRIMARY KEY (id)
"""


def accounts(options: Options) -> Figures:
    with rigged(options) as rig:
        rig.postgres.prepare_pgbench(options.scaled(50))
        rig.sql(f"CREATE TABLE {_TICKS} (mtime timestamp DEFAULT clock_timestamp())")
        figures = of_system("copy", _copy(rig, _ACCOUNTS, _TICKS))
        figures["verify.rows_per_s"] = _verify(rig, _ACCOUNTS)
        figures["beside.worst_ms"] = 1000 * lags_during(rig, _TICKS, lambda: _tick_during_new_copy(rig)).max()
        rig.wait_for(rig.log_end())
        rig.check(_ACCOUNTS)
        rig.check(_TICKS)
        return figures


def mixed_types(options: Options) -> Figures:
    with rigged(options) as rig:
        rig.sql(_MIXED.format(rows=options.scaled(2_000_000)))
        return of_system("wide", _copy(rig, "public.wide"))


def _copy(rig: Rig, table: str, *others: str) -> Figures:
    rig.settle()
    rows = rig.count(table)
    psql_s = min(_export_s(rig, table) for _ in range(2))
    with rig.measuring(table) as cost:
        rig.mirror(tables=[table, *others])
    rig.check(table)
    return cost.of_rows(rows) | {"psql_rows_per_s": rows / psql_s}


def _export_s(rig: Rig, table: str) -> float:
    began = time.perf_counter()
    with rig.exported(table, "text"):
        return time.perf_counter() - began


def _verify(rig: Rig, table: str) -> float:
    with rig.measuring("verify") as cost:
        found = rig.daemon.http.post(f"{SOURCE}/tables/{table}/verify").ok()
    if not found["equal"] or found["rows"] != rig.count(table):
        raise RuntimeError(f"an equal table was not verified: {found}")
    return float(found["rows"] / cost.seconds)


def _tick_during_new_copy(rig: Rig) -> None:
    """Change both tables, from before the large one's new copy until it has caught up with those changes."""

    def tick() -> None:
        rig.sql(f"INSERT INTO {_TICKS} DEFAULT VALUES; UPDATE {_ACCOUNTS} SET abalance = abalance + 1 WHERE aid = 1")
        time.sleep(_TICK_S)

    rig.daemon.http.post(f"{SOURCE}/tables/{_ACCOUNTS}/recopy").ok()
    for _ in ("until the copy is whole", "until it has joined the stream"):
        tick()
        end = rig.log_end()
        while not rig.has_reached(end):
            tick()
