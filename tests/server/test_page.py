"""The status page, in headless Chromium."""

import os
import shutil
import signal
import subprocess
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
from selenium import webdriver
from selenium.webdriver.common.by import By
from selenium.webdriver.common.keys import Keys

from rtd.engine import running
from rtd.errors import UnavailableError
from rtd.format.types import parse_type
from rtd.lake.storage import Storage
from tests.compatibility.running import kafka_source
from tests.server.samples import ORDERS, ROWS, TOKENS, keyed, turn_taken, write_arrow
from tests.server.steering import stand_in_for_postgres, start
from tests.support.daemon import RTD, Daemon, clean_environment, eventually, running_server
from tests.support.http import Http
from tests.support.kafka import Cluster
from tests.support.prerequisites import require

pytestmark = pytest.mark.browser

MARKUP = "<img src=x onerror=alert(1)>"
PHONE = 390
DESKTOP = 1280
LONG_NAME = "customer_order_line_items_enriched_with_shipping_and_billing_addresses_"


@pytest.fixture(scope="module")
def chromium():
    program, driver = shutil.which("chromium") or shutil.which("chromium-browser"), shutil.which("chromedriver")
    require(program and driver, "needs chromium and chromedriver")
    options = webdriver.ChromeOptions()
    options.binary_location = program
    options.set_capability("goog:loggingPrefs", {"browser": "ALL"})
    flags = "headless disable-gpu disable-quic disable-background-networking disable-component-update disable-sync"
    for flag in [*flags.split(), "host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]:
        options.add_argument(f"--{flag}")
    if os.geteuid() == 0:
        options.add_argument("--no-sandbox")
    with webdriver.Chrome(options, webdriver.ChromeService(driver)) as started:
        yield started


@pytest.fixture
def browser(chromium):
    chromium.get_log("browser")
    resize(chromium, DESKTOP)
    yield chromium
    chromium.get("about:blank")


def texts(browser, selector, attribute="innerText"):
    script = (
        "return [...document.querySelectorAll(arguments[0])].filter(n => n.checkVisibility()).map(n => n[arguments[1]])"
    )
    return browser.execute_script(script, selector, attribute)


def resize(browser, width):
    metrics = {"width": width, "height": 800, "deviceScaleFactor": 1, "mobile": False}
    browser.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", metrics)


def is_in_sight(browser, selector):
    """Whether the middle of the element is on screen, with nothing on top of it."""
    script = """
        const node = document.querySelector(arguments[0]);
        if (!node) return false;
        const box = node.getBoundingClientRect();
        return node.contains(document.elementFromPoint(box.x + box.width / 2, box.y + box.height / 2));
    """
    return browser.execute_script(script, selector)


def cut_off(browser):
    """The text of each element that reaches beyond the side of the screen, or is too narrow for what it holds."""
    script = """
        const isCut = (node) => node.getBoundingClientRect().right > document.documentElement.clientWidth
            || (!node.querySelector("table") && node.clientWidth > 0 && node.scrollWidth > node.clientWidth + 1);
        const nodes = [...document.querySelectorAll("header *, main *")];
        return nodes.filter((node) => node.checkVisibility() && node.innerText && isCut(node)).map(n => n.innerText);
    """
    return browser.execute_script(script)


def states(browser):
    script = """
        const rows = [...document.querySelectorAll("#tables tbody tr:not(#detail)")];
        return Object.fromEntries(rows.map((row) => [row.cells[0].innerText, row.cells[1].innerText]));
    """
    return browser.execute_script(script)


def fact(browser, label):
    return texts(browser, f'#facts [data-key="{label}"] dd')


def link_to(browser, name):
    return eventually(lambda: browser.find_elements(By.CSS_SELECTOR, f'#tables [data-key="default.{name}"] a'))[0]


def click(browser, element):
    """The driver would scroll an element under the header, which a person would not."""
    browser.execute_script("arguments[0].scrollIntoView({block: 'center'})", element)
    element.click()


def scroll_to_end(browser):
    browser.execute_script("scrollTo(0, document.body.scrollHeight)")
    assert browser.execute_script("return scrollY") > 800


def requests_to(browser, path):
    urls = browser.execute_script("return performance.getEntriesByType('resource').map(entry => entry.name)")
    return sum(url.partition("?")[0].endswith(path) for url in urls)


def wait_for_polls(browser, number):
    before = requests_to(browser, "/v1/status")
    eventually(lambda: requests_to(browser, "/v1/status") >= before + number)


def soon(browser, condition):
    """Wait for a condition, which must come true within a few polls however slow the machine is."""
    before = requests_to(browser, "/v1/status")
    eventually(condition)
    assert requests_to(browser, "/v1/status") - before <= 4


def create_tables(http, number):
    for index in range(number):
        http.put(f"/v1/tables/t{index:02}", json=ORDERS).ok()


@contextmanager
def blocked(folder):
    """Put a file in the place of a folder, so that nothing can be written there."""
    aside = folder.rename(folder.with_name("aside"))
    folder.touch()
    try:
        yield
    finally:
        folder.unlink()
        aside.rename(folder)


@pytest.fixture(scope="module")
def crowded(tmp_path_factory):
    """A server with 40 tables, two of which have long names that differ only at their ends."""
    with running_server(tmp_path_factory.mktemp("crowded")) as server:
        create_tables(server.http, 38)
        definition = ORDERS | {"primary_key": ["id", "note"], "partition_by": ["note"], "options": {"bucket": "1"}}
        rows = [{"id": 1, "note": LONG_NAME + ending} for ending in ("north", "south")]
        for ending in ("eu", "us"):
            server.http.put(f"/v1/tables/{LONG_NAME}{ending}", json=definition).ok()
            server.http.post(f"/v1/tables/{LONG_NAME}{ending}/rows", json=rows).ok()
        yield server


def test_the_page_shows_tables_buckets_and_the_write_rate(browser, tmp_path):
    with running_server(tmp_path, memory="64MiB") as server:
        server.http.put("/v1/tables/a", json=ORDERS | {"options": {"bucket": "1"}}).ok()
        server.http.put("/v1/tables/b", json={"columns": ORDERS["columns"]}).ok()
        server.http.post("/v1/tables/a/rows", json=ROWS, ack="committed").ok()
        server.http.post("/v1/tables/a/rows", json=[{"id": 4}, {"id": 5}]).ok()
        server.http.post("/v1/tables/b/rows", json=ROWS, ack="committed").ok()
        browser.get(server.url)

        in_memory, stored = eventually(lambda: texts(browser, "#buckets .bar i", "title"))
        assert in_memory.startswith("Memory: 2 rows")
        assert "3 stored rows, 1 file," in stored
        assert texts(browser, "#buckets .bar i", "className") == ["memory", "higher"]
        assert texts(browser, "#tables td.name") == ["default.a", "default.b"]
        assert texts(browser, "#health, #budget") == ["ready", "of 64 MiB"]

        browser.find_element(By.LINK_TEXT, "default.b").click()
        eventually(lambda: texts(browser, "#buckets .bar i", "className") == ["level-0"])
        server.http.post("/v1/tables/b/rows", json=ROWS * 100).ok()
        eventually(lambda: texts(browser, "#rate")[0][0] in "123456789")

        assert browser.get_log("browser") == []
        loaded = browser.execute_script("return performance.getEntriesByType('resource').map(entry => entry.name)")
        assert all(url.startswith(f"{server.url}/") for url in loaded)
    eventually(lambda: texts(browser, "#health") == ["unreachable"])


def test_names_stay_text_and_the_policy_forbids_markup(browser, server):
    columns = [{"name": "id", "type": "INT"}, {"name": MARKUP, "type": "STRING"}]
    server.http.put("/v1/tables/hostile", json={"columns": columns, "partition_by": [MARKUP]}).ok()
    server.http.post("/v1/tables/hostile/rows", json=[{"id": 1, MARKUP: "<script>alert(2)</script>"}]).ok()
    browser.get(f"{server.url}/#default.hostile")

    assert "<script>alert(2)" in eventually(lambda: texts(browser, "#buckets .name"))[0]
    assert f"{MARKUP} STRING" in texts(browser, "#columns li")
    assert browser.find_elements(By.CSS_SELECTOR, "body img, body script") == []
    attempt = "try { document.body.innerHTML = '<b>x</b>' } catch (error) { return error.message }"
    assert "TrustedHTML" in browser.execute_script(attempt)


def test_the_page_asks_for_a_token_and_keeps_it_out_of_the_url(browser, tmp_path, tokens_file):
    with running_server(tmp_path, tokens_file=tokens_file) as server:
        Http(server.url, token=TOKENS["admin"]).put("/v1/tables/private", json=ORDERS).ok()
        browser.get(server.url)
        (form,) = eventually(lambda: texts(browser, "#sign-in"))
        assert "from the daemon's tokens_file. The read scope is enough." in form
        browser.find_element(By.ID, "token").send_keys("not-the-token\n")
        assert "not known" in eventually(lambda: texts(browser, "#failure"))[0]
        assert "private" not in browser.page_source

        browser.find_element(By.ID, "token").send_keys(TOKENS["read"] + "\n")
        assert eventually(lambda: texts(browser, "#tables a")) == ["default.private"]
        assert browser.current_url == f"{server.url}/"


def test_the_page_follows_the_colour_scheme(browser, server):
    def brightness(scheme):
        browser.execute_cdp_cmd(
            "Emulation.setEmulatedMedia", {"features": [{"name": "prefers-color-scheme", "value": scheme}]}
        )
        colour = browser.execute_script("return getComputedStyle(document.body).backgroundColor")
        return int(colour.removeprefix("rgb(").split(",")[0])

    browser.get(server.url)
    assert brightness("dark") < 50
    assert brightness("light") > 200


# The list of tables.


def test_the_list_follows_creates_drops_and_restarts_at_once(browser, tmp_path):
    with Daemon(tmp_path) as daemon:
        browser.get(daemon.url)
        eventually(lambda: texts(browser, "#no-tables"))
        create_tables(daemon.http, 2)
        soon(browser, lambda: list(states(browser)) == ["default.t00", "default.t01"])
        assert texts(browser, "#no-tables") == []

        daemon.restart()
        soon(browser, lambda: states(browser) == {"default.t00": "not open", "default.t01": "not open"})
        click(browser, link_to(browser, "t01"))
        eventually(lambda: fact(browser, "Live rows") == ["0"])

        daemon.http.request("DELETE", "/v1/tables/t01").ok()
        soon(browser, lambda: list(states(browser)) == ["default.t00"])
        assert texts(browser, "#detail, #no-such-table") == ["There is no table default.t01."]


def test_what_another_daemon_did_shows_on_request(browser, tmp_path):
    with running_server(tmp_path) as server, running_server(tmp_path, state_dir=tmp_path / "other") as other:
        create_tables(server.http, 2)
        browser.get(f"{server.url}/#default.t00")
        eventually(lambda: fact(browser, "Live rows") == ["0"] and "as of" in texts(browser, "#listing")[0])
        other.http.post("/v1/tables/t00/rows", json=ROWS, ack="committed").ok()
        other.http.request("DELETE", "/v1/tables/t01").ok()
        other.http.put("/v1/tables/theirs", json=ORDERS).ok()

        eventually(lambda: texts(browser, "#look-again") == ["Look now"])
        click(browser, browser.find_element(By.ID, "look-again"))
        eventually(lambda: fact(browser, "Live rows") == ["3"])
        click(browser, browser.find_element(By.ID, "list-again"))
        eventually(lambda: list(states(browser)) == ["default.t00", "default.theirs"])


def test_watching_a_table_lets_it_close_and_costs_no_request_to_storage(browser, tmp_path, monkeypatch):
    requests = []
    request = Storage._retry

    def noted(storage, verb, path, *arguments, **options):
        if str(tmp_path) in storage.url:  # The servers of other tests may still be running.
            requests.append((verb, storage.url, path))
        return request(storage, verb, path, *arguments, **options)

    # Without deletion vectors, the page has to count the rows of this table.
    with running_server(tmp_path) as server:
        server.http.put("/v1/tables/t", json=ORDERS | {"options": {"deletion-vectors.enabled": "false"}}).ok()
        for _ in range(2):
            server.http.post("/v1/tables/t/rows", json=ROWS, ack="committed").ok()

    monkeypatch.setattr(running, "CLOSE_AFTER_S", 4)  # This is longer than the time between two polls.
    monkeypatch.setattr(Storage, "_retry", noted)
    monkeypatch.setattr("rtd.engine.engine._SURVEY_DELAY_S", 0)
    with running_server(tmp_path) as server:
        eventually(lambda: any(path == "tag" for *_, path in requests))  # Each start looks once for tags that expire.
        browser.get(f"{server.url}/#default.t")
        eventually(lambda: fact(browser, "Live rows") == ["3"] and "as of" in texts(browser, "#listing")[0])
        assert requests
        requests.clear()
        # An hour passes for the page, so that anything it does only now and then is due.
        browser.execute_script(
            "for (const clock of [Date, performance]) {"
            "  const now = clock.now.bind(clock);"
            "  clock.now = () => now() + 3600000;"
            "}"
        )
        eventually(lambda: states(browser) == {"default.t": "not open"})
        wait_for_polls(browser, 2)
        assert requests == []

        click(browser, browser.find_element(By.ID, "open"))
        eventually(lambda: fact(browser, "Live rows") == ["3"])


# Trouble.


def test_an_unreadable_table_is_trouble_until_it_opens(browser, tmp_path):
    with running_server(tmp_path) as server:
        create_tables(server.http, 1)
    schema = Path(server.warehouse, "default.db/t00/schema/schema-0")
    sound = schema.read_bytes()
    schema.write_text("damaged")
    with running_server(tmp_path) as server:
        browser.get(server.url)
        click(browser, link_to(browser, "t00"))
        eventually(lambda: texts(browser, "#not-open") == ["Nothing is known of its rows. Try again"])
        assert "not a Paimon schema" in texts(browser, "#detail-problem")[0]
        assert states(browser) == {"default.t00": "cannot open"}
        assert texts(browser, "#health") == ["1 table needs attention"]
        assert texts(browser, "#uncommitted") != ["Every row is committed"]

        schema.write_bytes(sound)
        click(browser, browser.find_element(By.ID, "open"))
        eventually(lambda: states(browser) == {"default.t00": "running"})
        assert texts(browser, "#health, .problem") == ["ready"]


def test_a_table_that_fails_as_it_opens_again_does_not_pass_for_empty(browser, tmp_path, monkeypatch):
    with running_server(tmp_path) as server:
        create_tables(server.http, 1)
        server.http.post("/v1/tables/t00/rows", json=ROWS, ack="committed").ok()
    monkeypatch.setattr(running, "CLOSE_AFTER_S", 0.5)
    with running_server(tmp_path, stop_timeout="1s") as server:
        server.http.get("/v1/tables/t00").ok()
        eventually(lambda: server.http.get("/v1/status").ok()["tables"] == [])
        for snapshot in Path(server.warehouse, "default.db/t00/snapshot").glob("snapshot-*"):
            snapshot.write_text("damaged")
        browser.get(f"{server.url}/#default.t00")
        eventually(lambda: states(browser) == {"default.t00": "failed"})
        assert [fact(browser, label) for label in ("Live rows", "Stored rows", "Snapshot")] == [["not known"]] * 3
        assert texts(browser, "#health") == ["1 table needs attention"]


@pytest.mark.parametrize("width", [PHONE, DESKTOP])
def test_failing_commits_are_plain_from_the_end_of_a_long_list(browser, tmp_path, width):
    resize(browser, width)
    with running_server(tmp_path, commit_interval="50ms") as server:
        create_tables(server.http, 40)
        server.http.post("/v1/tables/t20/rows", json=ROWS, ack="committed").ok()
        browser.get(server.url)
        eventually(lambda: len(states(browser)) == 40)
        scroll_to_end(browser)
        with blocked(Path(server.warehouse, "default.db/t20/manifest")):
            server.http.post("/v1/tables/t20/rows", json=ROWS).ok()
            eventually(lambda: texts(browser, "#health") == ["1 table needs attention"])
            assert is_in_sight(browser, "#health")
            assert states(browser)["default.t20"] == "needs attention"

            browser.find_element(By.ID, "health").click()
            assert is_in_sight(browser, "#troubles a")
            browser.find_element(By.CSS_SELECTOR, "#troubles a").click()
            eventually(lambda: is_in_sight(browser, "#detail-problem"))
            assert "t20/manifest" in texts(browser, "#detail-problem")[0]
            assert cut_off(browser) == []
        eventually(lambda: texts(browser, "#health, .problem") == ["ready"])


@pytest.mark.parametrize("ending", [signal.SIGKILL, signal.SIGSTOP], ids=["dead", "hung"])
def test_nothing_looks_healthy_while_the_daemon_does_not_answer(browser, tmp_path, ending):
    resize(browser, PHONE)
    with Daemon(tmp_path) as daemon:
        create_tables(daemon.http, 20)
        browser.get(daemon.url)
        eventually(lambda: list(states(browser).values()) == ["running"] * 20)
        scroll_to_end(browser)
        daemon.process.send_signal(ending)
        eventually(lambda: texts(browser, "#health") == ["unreachable"])
        assert is_in_sight(browser, "#health")
        assert is_in_sight(browser, "#failure")
        assert "These figures are from" in texts(browser, "#failure")[0]
        assert set(states(browser).values()) == {"unknown"}
        assert texts(browser, ".good") == []

        daemon.restart()
        eventually(lambda: texts(browser, "#health, #failure") == ["ready"])


def test_a_warehouse_that_cannot_be_listed_is_not_called_empty(browser, tmp_path, monkeypatch):
    async def refuse(storage, folder):
        raise UnavailableError("the store is down")

    with running_server(tmp_path) as server:
        with monkeypatch.context() as patch:
            patch.setattr(Storage, "list", refuse)
            browser.get(server.url)
            eventually(lambda: texts(browser, "#troubles") == ["Cannot list the warehouse\nthe store is down"])
            assert texts(browser, "#health, #no-tables") == ["the warehouse needs attention"]
            wait_for_polls(browser, 1)
        click(browser, browser.find_element(By.ID, "list-again"))
        eventually(lambda: texts(browser, "#no-tables"))
        assert texts(browser, "#health") == ["ready"]


def test_a_stopped_source_can_be_read_on_a_phone(browser, tmp_path):
    resize(browser, PHONE)
    with Cluster() as cluster:
        cluster.create("events")
        cluster.send("events", b"not JSON")
        config = tmp_path / "rtd.toml"
        config.write_text(kafka_source("events", cluster))
        with Daemon(tmp_path, "--config", config) as daemon:
            daemon.http.put("/v1/tables/events", json=ORDERS).ok()
            browser.get(daemon.url)
            eventually(lambda: texts(browser, "#sources .state") == ["stopped"])
            assert texts(browser, "#health") == ["1 table, 1 source need attention"]
            assert texts(browser, "#tables .state") == ["stale"]
            assert texts(browser, "#troubles b") == ["Source events is stopped"]
            assert cut_off(browser) == []


def test_stale_tables_and_warnings_show_though_the_source_follows(browser, tmp_path, monkeypatch):
    stand_in_for_postgres(monkeypatch)
    resize(browser, PHONE)
    with running_server(tmp_path) as server:
        status = start(server.http, *(f"db.t{number}" for number in range(200))).status
        status.stale = {"db.t7": "it was <b>dropped</b>"}
        status.warnings = [f"db.t{number}.n is text" for number in range(200)]
        browser.get(server.url)
        eventually(lambda: texts(browser, "#health") == ["1 table needs attention"])
        assert texts(browser, "#tables .state") == ["stale"]
        assert texts(browser, "#troubles p")[0].endswith("may differ from steered://there: it was <b>dropped</b>")
        route, stale = texts(browser, "#sources .quiet")
        assert (route.endswith("db.t4 and 195 more"), stale) == (True, "Stale: db.t7")
        assert texts(browser, "#source-errors p")[2:] == [
            "m: db.t2.n is text",
            "And 197 more of m; `rtd mirror --name m` shows all.",
        ]
        assert cut_off(browser) == []


def test_an_iceberg_table_shows_what_its_readers_see(browser, tmp_path):
    with running_server(tmp_path, iceberg="v3") as server:
        server.http.put("/v1/tables/t", json=keyed()).ok()
        server.http.post("/v1/tables/t/rows", json=[{"id": 1}], ack="committed").ok()
        browser.get(f"{server.url}/#default.t")
        eventually(lambda: fact(browser, "Iceberg") == ["v3, up to date"])


# Many tables and small screens.


@pytest.mark.parametrize("width", [PHONE, DESKTOP])
def test_details_open_in_sight_wherever_the_table_is(browser, crowded, width):
    resize(browser, width)
    browser.get(crowded.url)
    for name in ("t02", "t37", "t20"):
        link = link_to(browser, name)
        browser.execute_script("arguments[0].scrollIntoView({block: 'end'})", link)
        link.click()
        eventually(lambda name=name: texts(browser, "tr.chosen a") == [f"default.{name}"])
        eventually(lambda: is_in_sight(browser, "#facts") and is_in_sight(browser, "tr.chosen a"))

    browser.get("about:blank")
    browser.get(f"{crowded.url}/#default.t30")
    eventually(lambda: is_in_sight(browser, "#facts") and is_in_sight(browser, "tr.chosen a"))
    browser.execute_script("scrollTo(0, 0)")
    wait_for_polls(browser, 2)
    assert browser.execute_script("return scrollY") == 0


@pytest.mark.parametrize("width", [320, PHONE, 768, 900, DESKTOP])
def test_no_name_figure_or_label_is_cut_off(browser, crowded, width):
    resize(browser, width)
    browser.get(f"{crowded.url}/#default.{LONG_NAME}us")
    eventually(lambda: len(texts(browser, "#buckets .name")) == 2 and len(states(browser)) == 40)
    assert cut_off(browser) == []
    assert len(texts(browser, "tr.chosen td")) == 8

    scroll_to_end(browser)
    labels = ["Rows/s", "Commit lag", "In memory", "Log", "Level-0 runs", "Files"]
    if width >= 900:
        assert texts(browser, "#tables th")[2:] == labels
        assert is_in_sight(browser, "#tables th:last-child")
    else:
        script = "return [...document.querySelectorAll(arguments[0])].map(n => getComputedStyle(n, ':before').content)"
        assert browser.execute_script(script, "tr.chosen [data-label]") == [f'"{label}"' for label in labels]


def test_the_focus_stays_on_a_row_through_enter_and_a_changing_list(browser, tmp_path):
    with running_server(tmp_path) as server:
        create_tables(server.http, 8)
        browser.get(server.url)
        link_to(browser, "t02").send_keys(Keys.ENTER)
        eventually(lambda: fact(browser, "Live rows") == ["0"])
        link = link_to(browser, "t05")
        link.send_keys(Keys.ENTER)
        eventually(lambda: texts(browser, "tr.chosen a") == ["default.t05"] and fact(browser, "Live rows") == ["0"])
        assert browser.switch_to.active_element == link

        server.http.put("/v1/tables/first", json=ORDERS).ok()
        server.http.request("DELETE", "/v1/tables/t01").ok()
        server.http.post("/v1/tables/t05/rows", json=ROWS).ok()
        eventually(lambda: fact(browser, "Live rows") == ["3"] and "default.t01" not in states(browser))
        assert browser.switch_to.active_element == link

        link.send_keys(Keys.ENTER)
        eventually(lambda: not texts(browser, "#detail"))
        assert browser.switch_to.active_element == link


# Figures and words.


@pytest.mark.parametrize(("has_vectors", "stored"), [("true", "3,322"), ("false", "4,322")])
def test_live_rows_follow_deletes_and_stored_rows_are_named(browser, tmp_path, has_vectors, stored):
    rows = [{"id": key} for key in range(3322)]
    with running_server(tmp_path) as server:
        server.http.put("/v1/tables/t", json=ORDERS | {"options": {"deletion-vectors.enabled": has_vectors}}).ok()
        server.http.post("/v1/tables/t/rows", json=rows, ack="committed").ok()
        browser.get(server.url)
        eventually(lambda: fact(browser, "Live rows") == ["3,322"])
        server.http.post("/v1/tables/t/rows", json=rows[:1000], op="delete").ok()
        eventually(lambda: fact(browser, "Live rows") == ["2,322"])

        server.http.post("/v1/tables/t/commit").ok()
        eventually(lambda: fact(browser, "Committed offset") == ["4,322"] and fact(browser, "Live rows") == ["2,322"])
        assert fact(browser, "Stored rows") == [stored]
        assert {"stored rows" in level for level in texts(browser, "#levels li")} == {True}


def test_a_large_table_is_counted_only_on_request(browser, tmp_path):
    with running_server(tmp_path) as server:
        server.http.put("/v1/tables/t", json=ORDERS).ok()
        write_arrow(server.http, "/v1/tables/t", pa.table({"id": np.arange(1_000_001)})).ok()
        server.http.post("/v1/tables/t/commit").ok()
        server.http.post("/v1/tables/t/rows", json=[{"id": 0}], op="delete").ok()
        browser.get(server.url)
        eventually(lambda: fact(browser, "Live rows") == ["Count"])
        wait_for_polls(browser, 1)
        assert requests_to(browser, "/count") == 0

        click(browser, browser.find_element(By.ID, "count"))
        eventually(lambda: fact(browser, "Live rows") == ["1,000,000"])
        server.http.post("/v1/tables/t/rows", json=[{"id": 1}], op="delete").ok()
        eventually(lambda: fact(browser, "Live rows")[0].startswith("1,000,000 at "))


@pytest.mark.parametrize("has_tokens", [False, True])
def test_the_hint_of_an_empty_page_works_as_pasted(browser, tmp_path, tokens_file, has_tokens):
    environment = clean_environment() | {"PATH": f"{Path(RTD).parent}{os.pathsep}{os.environ['PATH']}"}
    with running_server(tmp_path, tokens_file=tokens_file if has_tokens else None) as server:
        browser.get(server.url)
        if has_tokens:
            eventually(lambda: texts(browser, "#sign-in"))
            browser.find_element(By.ID, "token").send_keys(TOKENS["read"] + "\n")
            environment["RTD_TOKEN"] = TOKENS["admin"]
        (hint,) = eventually(lambda: texts(browser, "#hint"))
        assert ("an admin token in RTD_TOKEN" in texts(browser, "#hint-lead")[0]) == has_tokens
        assert server.url in hint
        subprocess.run(["sh", "-c", hint], cwd=tmp_path, env=environment, check=True)
        eventually(lambda: fact(browser, "Live rows") == ["1"])


def test_a_tables_details_show_its_warnings_and_the_progress_of_its_jobs(browser, server):
    options = {"merge-engine": "aggregation", "fields.n.aggregate-function": "sum"}
    table = "/v1/tables/working"
    warnings = server.http.put(table, json=ORDERS | {"options": options}).ok()["warnings"]
    assert warnings
    staged = server.http.post(f"{table}/replaces").ok()["id"]
    server.http.post(f"{table}/replaces/{staged}/rows", json=ROWS).ok()
    with turn_taken(server, "working"):
        server.http.post(f"{table}/delete", json={"where": "id = 1", "wait": False})
        browser.get(f"{server.url}/#default.working")
        shown = eventually(lambda: texts(browser, "#jobs p"))
        assert [text.partition(" · ")[0] for text in shown] == [
            "replace: 3 rows staged",
            "purge: 25% of the work known so far",
            "delete: waiting for its turn",
        ]
        assert texts(browser, "#jobs .bar", "ariaValueNow") == ["25"]
        assert texts(browser, "#warnings p") == warnings
        resize(browser, PHONE)
        assert cut_off(browser) == []
    server.http.request("DELETE", f"{table}/jobs/{staged}").ok()
    eventually(lambda: texts(browser, "#jobs") == [])


def test_each_share_of_memory_has_a_colour_of_its_own(browser, server):
    browser.get(server.url)
    script = "return [...document.querySelectorAll('#shares i')].map(n => getComputedStyle(n).backgroundColor)"
    colours = eventually(lambda: browser.execute_script(script))
    shares = [*server.http.get("/v1/status").ok()["memory"]["shares"], "cache"]
    assert len(set(colours) - {"rgba(0, 0, 0, 0)"}) == len(shares)


def test_nested_types_are_spelt_in_full(browser, server):
    types = [
        "ARRAY<INT NOT NULL> NOT NULL",
        "MAP<STRING, ARRAY<DECIMAL(10, 2)>>",
        "MULTISET<STRING>",
        f"ROW<`a``b` INT, `{MARKUP}` ROW<c DATE> NOT NULL>",
    ]
    columns = [{"name": f"c{index}", "type": spelling} for index, spelling in enumerate(types)]
    described = server.http.put("/v1/tables/nested", json={"columns": columns}).ok()["columns"]
    browser.get(f"{server.url}/#default.nested")
    shown = eventually(lambda: texts(browser, "#columns .quiet"))
    assert shown == [str(parse_type(column["type"])) for column in described]
    assert browser.find_elements(By.CSS_SELECTOR, "body img") == []
