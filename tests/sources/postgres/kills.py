"""Slow: `make test-mirror`. pgbench runs while rtd is killed 20 times and PostgreSQL crashes once."""

import random
import re
import time

from tests.support.daemon import Daemon, eventually
from tests.support.postgres import PGBENCH_TABLES, Postgres, assert_mirrored, catch_up

KILLS = 20
LOAD = ("--no-vacuum", "--client", 2, "--rate", 300, "--time", 3600)


def test_every_table_equals_its_source_after_kills(tmp_path, oracles):
    chance = random.Random(20)
    with Postgres() as postgres, Daemon(tmp_path, commit_interval="1s", memory="128MiB") as daemon:
        postgres.prepare_pgbench(scale=1)
        http = daemon.http

        def source():
            described = http.get("/v1/sources/bench").ok()
            assert described["state"] != "stopped", described["last_error"]
            return described

        def kill_while_writing(times):
            for _ in range(times):
                eventually(lambda: source()["rows"], 120)
                time.sleep(chance.uniform(0, 1.5))
                daemon.restart()

        with postgres.pgbench(*LOAD) as load:
            http.put(
                "/v1/sources/bench", json={"type": "postgres", "url": postgres.url(), "tables": PGBENCH_TABLES}
            ).ok()
            eventually(lambda: source()["rows"], 120)
            daemon.restart()  # In the copy.
            kill_while_writing(KILLS // 2 - 1)
            eventually(lambda: source()["state"] == "following", 120)
            assert load.poll() is None, load.stdout.read()
            log_once_following = daemon.log
            # A crash also takes the slot back to where it was last saved.
            postgres.stop("immediate")
        postgres.start()
        with postgres.pgbench(*LOAD) as load, postgres.connect() as connection:
            catch_up(http, connection, "bench", 300)
            # Too large to be applied whole, so that kills fall inside it.
            connection.execute("INSERT INTO pgbench_history (aid, delta) SELECT generate_series(1, 200000), 0")
            kill_while_writing(KILLS // 2)
            assert load.poll() is None, load.stdout.read()

        with postgres.connect() as connection:
            others = "SELECT 1 FROM pg_stat_activity WHERE application_name = 'pgbench'"
            eventually(lambda: not connection.execute(others).fetchall())
            assert catch_up(http, connection, "bench", 300)["stale"] == {}
            for table in PGBENCH_TABLES:
                expected = assert_mirrored(http, connection, table)
                http.post(f"/v1/tables/{table}/commit").ok()
                folder = f"{daemon.warehouse}/{table.replace('.', '.db/')}"
                assert oracles.read("java", folder) == oracles.lines(expected), table
                assert http.post(f"/v1/tables/{table}/check").ok() == {"problems": []}
            assert expected.num_rows > 200_000 + 100 * KILLS
        assert http.get("/v1/tables/public.pgbench_history").ok()["primary_key"] == []
    assert "Traceback" not in daemon.log
    # A crash of PostgreSQL loses its statistics, so only the table without a key needs a copy after that.
    assert set(re.findall(r"will copy (\S+):", daemon.log[len(log_once_following) :])) <= {"public.pgbench_history"}
