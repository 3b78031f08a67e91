"""A real `rtd serve`: starting, failing to start, being killed, reloading and stopping."""

import re
import signal
import socket
from contextlib import ExitStack
from http.client import IncompleteRead

import pytest

from tests.server.samples import ORDERS, ROWS, by_id
from tests.support.daemon import Daemon, eventually, running_server
from tests.support.http import Http, read_reply


def failure_to_start(folder, **settings):
    daemon = Daemon(folder, **settings).start(wait=False)
    try:
        assert daemon.process.wait(60) != 0
    finally:
        daemon.kill()
    (line,) = daemon.log.splitlines()
    return line


def refuses_connections(http):
    try:
        http.connect().close()
    except ConnectionError:
        return True
    return False


def test_acknowledged_rows_survive_a_kill_and_are_committed_by_a_stop(tmp_path):
    with Daemon(tmp_path) as daemon:
        daemon.http.put("/v1/tables/t", json=ORDERS).ok()
        daemon.http.post("/v1/tables/t/rows", json=ROWS[:2]).ok()
        daemon.restart()
        assert by_id(daemon.http.get("/v1/tables/t/rows").rows) == ROWS[:2]
        daemon.http.post("/v1/tables/t/rows", json=ROWS[2:]).ok()
        assert daemon.stop() == 0
        assert not re.search("WARNING|ERROR", daemon.log)
    with running_server(tmp_path, state_dir=tmp_path / "other") as successor:
        assert by_id(successor.http.get("/v1/tables/t/rows", committed="true").rows) == ROWS
        successor.http.post("/v1/tables/t/rows", json=ROWS).ok()


def test_a_stop_that_cannot_commit_says_so_in_its_status_and_loses_nothing(tmp_path):
    with Daemon(tmp_path, stop_timeout="1s") as daemon:
        daemon.http.put("/v1/tables/t", json=ORDERS).ok()
        daemon.http.post("/v1/tables/t/rows", json=ROWS).ok()
        (obstacle := tmp_path / "warehouse/default.db/t/metadata").touch()
        assert daemon.stop() == 1
        assert "without a last commit of default.t; keep the state directory" in daemon.log.splitlines()[-1]
        obstacle.unlink()
        assert by_id(daemon.start().http.get("/v1/tables/t/rows").rows) == ROWS


def test_a_stop_finishes_requests_under_way_and_hangs_up_on_followers(tmp_path):
    with Daemon(tmp_path) as daemon, ExitStack() as stack:
        daemon.http.put("/v1/tables/t", json=ORDERS).ok()
        feed = stack.enter_context(daemon.http.open("GET", "/v1/tables/t/changes"))
        idle, writer = (stack.enter_context(daemon.http.connect()) for _ in range(2))
        writer.sendall(b"POST /v1/tables/t/rows HTTP/1.1\r\ncontent-type: text/csv\r\ncontent-length: 5\r\n\r\nid\n")
        eventually(lambda: daemon.http.get("/v1/status").ok()["memory"]["shares"]["requests"]["used"])

        daemon.process.terminate()
        with pytest.raises(IncompleteRead):
            feed.read()
        eventually(lambda: refuses_connections(daemon.http))
        assert idle.recv(1) == b""
        writer.sendall(b"7\n")
        assert read_reply(writer).ok()["rows"] == 1
        assert daemon.process.wait(60) == 0
        assert not re.search("WARNING|ERROR|dropping", daemon.log)
    with running_server(tmp_path, state_dir=tmp_path / "other") as successor:
        assert successor.http.get("/v1/tables/t/count", committed="true").ok() == {"count": 1}


def test_a_stop_does_not_wait_for_ever_for_a_request(tmp_path, monkeypatch):
    monkeypatch.setattr("rtd.server.listener.STOP_GRACE_S", 0.1)
    with ExitStack() as stack:
        with running_server(tmp_path, client_timeout="1h") as server:
            stalled = stack.enter_context(server.http.connect())
            stalled.sendall(b"PUT /v1/tables/t HTTP/1.1\r\ncontent-length: 5\r\n\r\n")
            eventually(lambda: server.engine.budget.requests.used)
        assert stalled.recv(1) == b""
        assert server.engine.budget.requests.used == 0


def test_port_zero_is_logged_the_default_folder_is_used_and_ctrl_c_stops(tmp_path):
    daemon = Daemon(tmp_path, "--listen", "127.0.0.1:0", warehouse=None, state_dir=None).start(wait=False)
    try:
        url = eventually(lambda: re.search(r"listening on (\S+)\n", daemon.log))[1]
        Http(url).put("/v1/tables/t", json=ORDERS).ok()
        assert (tmp_path / "rtd-data/warehouse/default.db/t/schema/schema-0").exists()
        assert (tmp_path / "rtd-data/state").is_dir()
        daemon.process.send_signal(signal.SIGINT)
        assert daemon.process.wait(60) == 0
    finally:
        daemon.kill()


def test_a_taken_port_is_one_line_and_touches_nothing(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        listen = f"127.0.0.1:{taken.getsockname()[1]}"
        assert f"{listen}: Address already in use" in failure_to_start(tmp_path, listen=listen)
    assert not (tmp_path / "state").exists()


def test_a_locked_state_directory_is_one_line(tmp_path):
    with running_server(tmp_path):
        assert str(tmp_path / "state") in failure_to_start(tmp_path)


def test_a_bad_setting_is_one_line(tmp_path):
    assert "RTD_MEMORY" in failure_to_start(tmp_path, memory="lots")


def test_a_reload_changes_the_log_level_and_names_what_takes_a_restart(tmp_path):
    file = tmp_path / "rtd.toml"
    file.write_text('log_level = "info"')
    with Daemon(tmp_path, "--config", file) as daemon:
        daemon.http.get("/healthz").ok()
        assert "/healthz" not in daemon.log
        file.write_text('log_level = "debug"\nmemory = "2GiB"')
        daemon.reload()
        eventually(lambda: "a change to memory takes a restart" in daemon.log)
        daemon.http.get("/healthz").ok()
        eventually(lambda: "GET /healthz 200" in daemon.log)


def test_a_second_daemon_reads_but_writes_only_after_a_takeover(tmp_path):
    with running_server(tmp_path) as first, running_server(tmp_path, state_dir=tmp_path / "second") as second:
        first.http.put("/v1/tables/t", json=ORDERS).ok()
        first.http.post("/v1/tables/t/rows", json=ROWS[:2], ack="committed").ok()
        assert by_id(second.http.get("/v1/tables/t/rows").rows) == ROWS[:2]
        assert "takeover" in second.http.post("/v1/tables/t/rows", json=ROWS[2:]).error(409)
        assert second.http.post("/v1/tables/t/takeover").ok()["snapshot_id"] > 0
        second.http.post("/v1/tables/t/rows", json=ROWS[2:]).ok()
        assert by_id(second.http.get("/v1/tables/t/rows").rows) == ROWS
