import json
import re
from http.client import IncompleteRead

import pytest

from rtd.errors import InvalidInputError
from rtd.server import Config
from rtd.server.access import Access
from rtd.server.routes import ROUTES
from tests.server.samples import ORDERS, ROWS, TOKENS
from tests.support.daemon import Daemon, eventually, running_server
from tests.support.http import Http

# Stated apart from the routes, so that a new route or a changed scope has to be decided here as well.
NEEDS = {
    None: "health readiness openapi page page_script page_style",
    "read": "metrics status list_tables describe snapshots progress check scan scan_by_post count lookup changes sql "
    "stream list_jobs describe_job list_tags "
    "plan_scan hold_lease release_lease read_memory producer_horizon list_sources describe_source",
    "write": "write commit delete_where begin_replace stage finish_replace cancel_job",
    "admin": "create alter drop compact repair takeover add_source restart_source remove_source "
    "amend_source recopy_table verify_table restore purge create_tag delete_tag",
}
# What a caller who is let in gets for a request with no body, in which every name is "x".
ANSWERS = {
    200: "list_tables list_sources health readiness metrics status openapi page page_script page_style",
    400: "scan_by_post stream sql create alter plan_scan hold_lease release_lease read_memory add_source "
    "amend_source delete_where restore",
    404: "write lookup scan count changes describe drop commit compact takeover check repair snapshots progress "
    "producer_horizon describe_source restart_source remove_source recopy_table verify_table "
    "purge begin_replace stage finish_replace list_jobs describe_job cancel_job list_tags create_tag delete_tag",
}


def test_every_route_takes_its_scope(tmp_path, tokens_file):
    ranks = list(NEEDS)
    needs = {name: scope for scope, names in NEEDS.items() for name in names.split()}
    answers = {name: status for status, names in ANSWERS.items() for name in names.split()}
    assert needs.keys() == answers.keys() == {route.name for route in ROUTES}
    with running_server(tmp_path, tokens_file=tokens_file) as server:
        for route in ROUTES:
            for held in ranks:
                reply = Http(server.url, token=TOKENS.get(held)).request(
                    route.method, re.sub(r"{\w+}", "x", route.path)
                )
                if ranks.index(held) >= ranks.index(needs[route.name]):
                    assert reply.status == answers[route.name], (route.name, held)
                    if reply.status == 404:  # A path that matches no route would get this status too.
                        assert reply.error(404) in ("there is no table default.x", "there is no source 'x'")
                elif held is None:
                    assert "Authorization: Bearer" in reply.error(401)
                    assert reply.headers["www-authenticate"] == "Bearer"
                else:
                    assert f"{needs[route.name]} scope" in reply.error(403)


def test_only_a_whole_token_lets_one_in(tmp_path, tokens_file):
    token = TOKENS["admin"]
    with running_server(tmp_path, tokens_file=tokens_file) as server:
        for wrong in ("", "Bearer", f"Bearer {token[:-1]}", f"Bearer {token}x", f"Basic {token}", token, "Bearer é"):
            assert token[:-1] not in server.http.get("/v1/tables", headers={"authorization": wrong}).error(401)
        # A token makes the name by which the daemon is reached immaterial.
        server.http.get("/v1/tables", headers={"authorization": f"bearer {token}", "host": "rtd.test"}).ok()
        assert server.http.get("/readyz").ok() == {"ready": True}
        assert Http(server.url, token=TOKENS["read"]).get("/readyz").ok() == {"ready": True, "problems": {}}


@pytest.mark.parametrize("line", ["s3cr3t-s3cr3t-s3cr3t", "root s3cr3t-s3cr3t-s3cr3t", "admin s3cr3t", "s3cr3t read"])
def test_a_bad_tokens_file_is_named_by_line_and_not_quoted(tokens_file, line):
    tokens_file.write_text(f"read {TOKENS['read']}\n{line}\n")
    with pytest.raises(InvalidInputError, match=f"{re.escape(str(tokens_file))}, line 2: ") as caught:
        Access(Config(tokens_file=tokens_file))
    assert "s3cr3t" not in str(caught.value)


def test_a_missing_tokens_file_stops_the_start_and_an_empty_one_lets_nobody_in(tmp_path):
    with pytest.raises(InvalidInputError, match="tokens_file"), running_server(tmp_path, tokens_file=tmp_path / "none"):
        pass
    (tmp_path / "none").touch()
    with running_server(tmp_path, tokens_file=tmp_path / "none") as server:
        server.http.get("/v1/tables").error(401)


@pytest.mark.parametrize(
    "headers",
    [
        {"origin": "https://other.test"},
        {"origin": "null"},
        {"origin": "http://127.0.0.1:1"},
        {"host": "rebound.test:8470", "origin": "http://rebound.test:8470"},
        {"host": "rebound.test"},
        {"host": "localhost.rebound.test"},
        {"host": "127.0.0.1.rebound.test"},
        {"sec-fetch-site": "cross-site"},
        {"sec-fetch-site": "same-site"},
    ],
)
def test_another_site_can_neither_write_nor_read(http, orders, headers):
    http.post(f"{orders}/rows", json=ROWS, headers=headers).error(403)
    http.get(f"{orders}/rows", headers=headers).error(403)
    assert http.get(orders).ok()["offset"] == 0


def test_a_preflight_is_not_granted(http, orders):
    headers = {"origin": "https://other.test", "access-control-request-method": "POST"}
    reply = http.request("OPTIONS", f"{orders}/rows", headers=headers)
    assert (reply.status, reply.headers["access-control-allow-origin"]) == (405, None)


def test_the_daemons_own_names_and_pages_are_let_in(tmp_path):
    with running_server(tmp_path, allowed_hosts="rtd.test") as server:
        for host in ("localhost:8470", "127.0.0.1", "[::1]:8470", "RTD.test:443"):
            headers = {"host": host, "origin": f"http://{host}", "sec-fetch-site": "same-origin"}
            server.http.get("/v1/tables", headers=headers).ok()
        assert server.http.get("/", headers={"sec-fetch-site": "cross-site"}).status == 200  # A link to the page.
        assert "allowed_hosts" in server.http.get("/", headers={"host": "other.test"}).error(403)


def test_a_reload_revokes_tokens_even_of_followers_and_a_failed_one_changes_nothing(tmp_path, tokens_file):
    with Daemon(tmp_path, env={"CREDENTIALS_DIRECTORY": str(tmp_path)}, log_level="debug") as daemon:
        admin, reader = Http(daemon.url, token=TOKENS["admin"]), Http(daemon.url, token=TOKENS["read"])
        admin.put("/v1/tables/t", json=ORDERS).ok()
        tokens_file.write_text(f"{TOKENS['admin']}\n")
        daemon.reload()
        eventually(lambda: "not reloaded" in daemon.log)

        with reader.open("GET", "/v1/tables/t/changes") as feed:
            admin.post("/v1/tables/t/rows", json=ROWS[:1]).ok()
            assert json.loads(feed.readline())["id"] == 1
            tokens_file.write_text(f"admin {TOKENS['admin']}\n")
            daemon.reload()
            eventually(lambda: reader.get("/v1/tables").status == 401)
            admin.post("/v1/tables/t/rows", json=ROWS[2:]).ok()
            with pytest.raises(IncompleteRead) as broken:
                feed.read()
            assert broken.value.partial == b""

        tokens_file.unlink()
        daemon.reload()
        eventually(lambda: daemon.log.count("not reloaded") == 2)
        daemon.http.get("/v1/tables").error(401)
        assert "POST /v1/tables/t/rows 200" in daemon.log
        assert "0123456789abcdef" not in daemon.log
