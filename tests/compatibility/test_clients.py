"""Clients and daemons are upgraded at different times, so each must work with the other's older version."""

import json
import subprocess

import pytest

from tests.compatibility.running import PROGRAMS, TODAY, run, run_program
from tests.support.daemon import Daemon, clean_environment, eventually

pytestmark = pytest.mark.compatibility


@pytest.fixture(scope="module", params=["released client", "released daemon"])
def client_and_daemon(request, release, tmp_path_factory):
    """One of them is the release's, and the other today's."""
    is_client_released = request.param == "released client"
    with Daemon(tmp_path_factory.mktemp("daemon"), release=None if is_client_released else release) as daemon:
        yield (release if is_client_released else TODAY), daemon


def test_the_python_client(client_and_daemon, tmp_path):
    client, daemon = client_and_daemon
    assert run_program(client, "client_tour.py", daemon.url, cwd=tmp_path) == "done\n"


def test_the_command_line(client_and_daemon, tmp_path):
    client, daemon = client_and_daemon

    def rtd(*arguments, stdin=""):
        return run(client, client.rtd, "--url", daemon.url, *arguments, cwd=tmp_path, stdin=stdin)

    def rows(*arguments):
        return [json.loads(line) for line in rtd(*arguments, "--format", "jsonl").splitlines()]

    rtd("create", "shop", "id BIGINT, status STRING", "--key", "id", "--option", "bucket=2")
    rtd("write", "shop", stdin="id,status\n1,new\n2,new\n")
    (tmp_path / "more.jsonl").write_text('{"id": 2, "status": "paid"}\n')
    rtd("write", "shop", "more.jsonl")
    assert rtd("scan", "shop", "--where", "status = 'paid'", "--columns", "id") == "id\n2\n"
    assert rows("sql", "select count(*) as n from shop") == [{"n": 2}]
    assert [row["_offset"] for row in rows("tail", "shop", "--from", "1", "--no-follow")] == [1, 2]

    rtd("alter", "shop", "--rename", "status=state")
    assert rows("get", "shop", "id=2") == [{"id": 2, "state": "paid"}]
    for command in ("commit", "compact", "check"):
        rtd(command, "shop")
    assert json.loads(rtd("describe", "shop", "--json"))["committed_offset"] == 3
    assert "APPEND" in [snapshot["kind"] for snapshot in rows("snapshots", "shop")]
    assert "default.shop" in rtd("tables")
    rtd("drop", "shop", "--yes")
    assert daemon.http.get("/v1/tables/shop").status == 404


@pytest.mark.parametrize("is_client_released", [True, False], ids=["released client", "today's client"])
def test_a_client_writes_and_follows_through_an_upgrade(release, is_client_released, tmp_path):
    def wait_for_more_rows():
        goal = offset() + 100
        eventually(lambda: offset() >= goal or process.poll() is not None)

    def offset():
        return daemon.http.get("/v1/tables/numbers").ok()["offset"]

    client = release if is_client_released else TODAY
    with Daemon(tmp_path, release=release) as daemon:
        daemon.http.put("/v1/tables/numbers", json={"columns": [{"name": "n", "type": "BIGINT"}]}).ok()
        with subprocess.Popen(
            [client.python, PROGRAMS / "steady_client.py", daemon.url],
            env=client.environment(clean_environment()),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        ) as process:
            try:
                wait_for_more_rows()
                daemon.release = None
                daemon.restart()
                wait_for_more_rows()
                assert process.communicate(timeout=90)[0] == "done\n"
            finally:
                process.kill()
