"""One server for each module. `server.postgres_url` is for drivers, and `server.http` for setting tables up."""

import psycopg
import pytest

from tests.support.daemon import running_server


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with running_server(tmp_path_factory.mktemp("server"), postgres=True) as running:
        yield running


@pytest.fixture
def connection(server):
    """psycopg, without its habit of opening transactions."""
    with psycopg.connect(server.postgres_url, autocommit=True) as connected:
        yield connected
