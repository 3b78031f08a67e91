import pandas  # noqa: F401 - `rtd write` runs in this process too, and would make Arrow think that there is no pandas.
import pytest

import rtd
from tests.support.daemon import running_server


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with running_server(tmp_path_factory.mktemp("daemon")) as running:
        yield running


@pytest.fixture
def db(server):
    with rtd.blocking(rtd.connect(server.url)) as database:
        yield database
        for name in database.tables():
            database.drop_table(name)
