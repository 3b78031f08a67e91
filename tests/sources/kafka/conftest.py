import pytest

from tests.support.kafka import Cluster
from tests.support.schema_registry import Registry


@pytest.fixture
def cluster():
    with Cluster() as mock:
        yield mock


@pytest.fixture
def registry():
    with Registry() as stub:
        yield stub
