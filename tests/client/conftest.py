import pytest

import rtd
from tests.support.daemon import running_server
from tests.support.proxy import FaultProxy


@pytest.fixture(autouse=True)
def _no_client_settings(monkeypatch):
    for name in ("RTD_URL", "RTD_TOKEN", "RTD_CA_FILE"):
        monkeypatch.delenv(name, raising=False)


@pytest.fixture
def server(tmp_path):
    with running_server(tmp_path, memory="32MiB") as running:
        yield running


@pytest.fixture(scope="module")
def module_server(tmp_path_factory):
    with running_server(tmp_path_factory.mktemp("daemon"), memory="32MiB") as running:
        yield running


@pytest.fixture
def reused_server(module_server):
    """A server without tables. A module whose tests leave it running makes this its `server`, which is quicker."""
    yield module_server
    for name in module_server.http.get("/v1/tables").ok()["tables"]:
        module_server.http.request("DELETE", f"/v1/tables/{name}").ok()


@pytest.fixture(params=["daemon", "in process"])
def database(request, tmp_path):
    """Not yet opened."""
    if request.param == "daemon":
        return rtd.connect(request.getfixturevalue("server").url)
    return rtd.open(tmp_path, memory="32MiB", commit_interval="1h")


@pytest.fixture
async def db(database):
    async with database:
        yield database


@pytest.fixture
async def orders(db):
    return await db.create_table("orders", {"id": "BIGINT", "status": "STRING", "amount": "DOUBLE"}, primary_key=["id"])


@pytest.fixture
def link(server):
    """A fault proxy in front of the server."""
    with FaultProxy(server.url) as proxy:
        yield proxy


@pytest.fixture
async def events(link):
    """An append table behind `link`, where a doubled row would show."""
    async with rtd.connect(link.endpoint, retry_s=2) as db:
        yield await db.create_table("events", {"n": "BIGINT"})
