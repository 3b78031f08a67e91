import pytest

from tests.support.statements import Runner


@pytest.fixture
def run(sql):
    return Runner(sql)
