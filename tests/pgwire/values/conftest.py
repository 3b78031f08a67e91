from pathlib import Path

import pytest

from tests.pgwire.values.oracle import Oracle
from tests.support.postgres import Postgres


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """One worker, so one PostgreSQL."""
    for item in items:
        if item.path.parent == Path(__file__).parent:
            item.add_marker(pytest.mark.xdist_group("values"))


@pytest.fixture(scope="package")
def connection():
    with Postgres(fsync="off", log_min_messages="fatal") as server, server.connect() as connection:
        yield connection


@pytest.fixture
def oracle(connection):
    connection.execute("DISCARD TEMP; SET TimeZone = 'UTC'")
    return Oracle(connection)
