"""Metrics, readiness and the OpenAPI description."""

import json
import os
import re
import shutil
import subprocess
from importlib.resources import files
from pathlib import Path

import openapi_spec_validator
from prometheus_client.parser import text_string_to_metric_families

from rtd.budget import Budget, Share
from rtd.codecs.media import JSON
from rtd.server.routes import ROUTES
from rtd.units import MIB
from tests.server.samples import ORDERS, ROWS, check_against, metric
from tests.support.daemon import Daemon, running_server
from tests.support.prerequisites import ROOT, require


def test_every_share_of_the_budget_is_shown(http):
    budget = Budget(64 * MIB)
    limits = {name: share.limit for name, share in vars(budget).items() if isinstance(share, Share)}
    del limits["compactions"]  # It is a part of upkeep.
    shown = http.get("/v1/status").ok()["memory"]["shares"]
    assert {name: share["limit"] for name, share in shown.items()} == limits
    assert {name: metric(http, "rtd_memory_limit_bytes", share=name) for name in limits} == limits
    styles = (files("rtd.server") / "page" / "status.css").read_text()
    assert [name for name in limits if f".{name} {{ --ink" not in styles] == []


def test_metrics_follow_writes_duplicates_and_commits(http, orders):
    table = http.get(orders).ok()["name"]
    requests = metric(http, "rtd_http_request_duration_seconds_count", route="write") or 0
    for _ in range(2):
        http.post(f"{orders}/rows", json=ROWS, producer="p", sequence=1).ok()
    expected = {"rows_written_total": 3, "duplicate_writes_total": 1, "building_rows": 3, "committed_offset": 0}
    assert {name: metric(http, f"rtd_{name}", table=table) for name in expected} == expected
    assert all(metric(http, f"rtd_{name}", table=table) > 0 for name in ("commit_lag_seconds", "log_bytes"))
    assert metric(http, "rtd_http_request_duration_seconds_count", route="write") == requests + 2
    assert (
        0 < metric(http, "rtd_memory_used_bytes", share="buffers") < metric(http, "rtd_memory_budget_bytes") == 64 * MIB
    )

    http.post(f"{orders}/commit").ok()
    expected = {
        "building_rows": 0,
        "sealed_rows": 0,
        "commit_lag_seconds": 0,
        "committed_offset": 3,
        "table_problem": 0,
    }
    assert {name: metric(http, f"rtd_{name}", table=table) for name in expected} == expected


def test_unknown_paths_make_no_new_series(http):
    for number in range(3):
        http.get(f"/nothing/{number}").error(404)
    assert metric(http, "rtd_http_requests_total", route="unknown", status="404") == 3
    assert b"nothing" not in http.get("/metrics").body


def test_a_failed_table_is_named_while_the_others_serve(tmp_path):
    with Daemon(tmp_path) as daemon:
        for name in ("good", "bad"):
            daemon.http.put(f"/v1/tables/{name}", json=ORDERS).ok()
            daemon.http.post(f"/v1/tables/{name}/rows", json=ROWS).ok()
    Path(daemon.warehouse, "default.db/bad/schema/schema-0").write_text("damaged")
    with running_server(tmp_path, stop_timeout="1s") as server:
        problems = server.http.get("/readyz").ok()["problems"]
        assert list(problems) == ["default.bad"]
        assert "schema" in problems["default.bad"]
        assert metric(server.http, "rtd_table_problem", table="default.bad") == 1
        assert server.http.get("/v1/tables/good/count").ok() == {"count": 3}


def test_every_operation_answers_as_openapi_describes_it(http):
    description = http.get("/openapi.json").ok()
    openapi_spec_validator.validate(description)
    operations = [(method, path, spec) for path, item in description["paths"].items() for method, spec in item.items()]
    assert {(method.upper(), path) for method, path, _ in operations} == {
        (route.method, route.path) for route in ROUTES
    }

    bodies = {
        "create": ORDERS,
        "write": ROWS,
        "alter": {"changes": [{"add": {"name": "tags", "type": "ARRAY<STRING>"}}]},
        "lookup": [{"id": 1}],
        "sql": {"query": "update described set n = ? where id = 3 returning id", "parameters": [1], "write": True},
        "scan_by_post": {"where": "id > 1", "columns": ["id"], "limit": 1},
        "plan_scan": {"where": "id = 1"},
        "delete_where": {"where": "id = 2", "producer": "q", "sequence": 1},
        "begin_replace": {"where": "id > 0", "abandon_after_s": 60},
        "stage": ROWS,
        "finish_replace": {"rows": 3},
        "create_tag": {"retain": "7d"},
        "restore": {"as_of": "kept"},
        "purge": {"wait": True},
    }
    turns = {"create": -4, "write": -3, "plan_scan": -2, "hold_lease": -1, "release_lease": 1}
    jobs = "begin_replace stage finish_replace describe_job cancel_job list_jobs delete_where"
    tags = "create_tag list_tags restore delete_tag"
    turns |= {name: turn for turn, name in enumerate(f"{jobs} {tags} purge drop".split(), 2)}
    queries = {"changes": {"from": 0, "follow": "false"}, "hold_lease": {"task": 0}, "status": {"table": "described"}}
    plan = job = None
    for method, path, spec in sorted(operations, key=lambda operation: turns.get(operation[2]["operationId"], 0)):
        if "{source}" in path:  # These need a database, so tests/sources/postgres holds them to the description.
            continue
        if "101" in spec["responses"]:  # test_stream.py holds the WebSocket to its description.
            continue
        name = spec["operationId"]
        url = path.format(table="described", producer="p", plan=plan, run=0, job=job, tag="kept")
        if "requestBody" in spec:
            check_against(description, bodies[name], spec["requestBody"]["content"][JSON])
        query = queries.get(name, {})
        reply = http.request(method.upper(), url, json=bodies.get(name), headers={"accept": JSON}, **query)
        assert reply.status == 200, (name, reply.body)
        if name == "plan_scan":
            plan = reply.json["plan"]
        elif name == "begin_replace":
            job = reply.json["id"]
        elif name == "hold_lease":
            queries["read_memory"] = {key: reply.json["splits"][0][key] for key in ("partition", "bucket")}
        success = spec["responses"]["200"]
        shape = success["content"][reply.headers.get_content_type()]
        check_against(description, reply.json if JSON in success["content"] else reply.body.decode(), shape)
        assert {header for header in reply.headers if header.startswith("rtd-")} == set(success["headers"])

        refusal = http.request(method.upper(), url, nonsense=1)
        check_against(description, refusal.json, description["components"]["responses"]["error"]["content"][JSON])
        described = [parameter["name"] for parameter in spec["parameters"] if parameter["in"] == "query"]
        assert refusal.error(400).endswith(f"takes {', '.join(described) or 'none'}")


def test_the_manual_names_every_route_parameter_and_metric(http, orders):
    manual = (ROOT / "docs/http.md").read_text()
    for route in ROUTES:
        if route.name not in ("page_script", "page_style"):
            assert f"`{route.method} {route.path}`" in manual
        assert [name for name in route.query.documented_names().values() if f"`{name}`" not in manual] == []
    families = text_string_to_metric_families(http.get("/metrics").body.decode())
    served = {family.name for family in families if re.fullmatch(r"rtd_.*(?<!_created)", family.name)}
    documented = re.findall(r"`(rtd_\w+?)(?:_total)?`", (ROOT / "docs/monitoring.md").read_text())
    assert served == set(documented)


def test_the_manuals_curl_example_prints_what_it_says(server):
    require(shutil.which("curl"), "needs curl")
    script = re.search(r"```sh\n(.*?)```", (ROOT / "docs/http.md").read_text(), re.DOTALL)[1]
    script = script.replace("http://127.0.0.1:8470", server.url)
    printed = subprocess.check_output(["sh", "-ec", script], env=os.environ | {"no_proxy": "*"}, text=True).splitlines()
    assert json.loads(printed[0])["created"]
    assert printed[1:] == re.findall(r"(?m)^# (.*)", script)
