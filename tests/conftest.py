"""Fixtures for every test. What they return is documented in tests/support/."""

import os

import pytest
from hypothesis import HealthCheck, settings

from tests.support.oracles import Oracles
from tests.support.prerequisites import shared_folder
from tests.support.proxy import FaultProxy
from tests.support.s3 import Bucket, run_moto

settings.register_profile("rtd", derandomize=True, deadline=None, suppress_health_check=[HealthCheck.too_slow])
settings.load_profile("rtd")

# No test, nor any process that it starts, may pick up the developer's own cloud account.
for name in [name for name in os.environ if name.startswith("AWS_")]:
    del os.environ[name]
os.environ.update(AWS_EC2_METADATA_DISABLED="true", AWS_CONFIG_FILE=os.devnull, AWS_SHARED_CREDENTIALS_FILE=os.devnull)


@pytest.fixture(scope="session")
def shared():
    return shared_folder()


@pytest.fixture(scope="session")
def oracles(shared):
    return Oracles(shared / "oracles")


@pytest.fixture(scope="session")
def iceberg_readers(tmp_path_factory):
    """Its first use on a machine installs DuckDB's extensions, so it is for tests with the marker `iceberg`."""
    from tests.support.iceberg_readers import open_readers

    with open_readers(tmp_path_factory.getbasetemp()) as readers:
        yield readers


@pytest.fixture(scope="session")
def moto_endpoint():
    with run_moto() as endpoint:
        yield endpoint


@pytest.fixture
def s3(moto_endpoint):
    """A fresh, empty bucket."""
    with Bucket.temporary(moto_endpoint) as bucket:
        yield bucket


@pytest.fixture
def proxy(s3):
    """A fault proxy in front of the `s3` fixture. `s3.through(proxy)` is the bucket as seen through it."""
    with FaultProxy(s3.endpoint) as running:
        yield running
