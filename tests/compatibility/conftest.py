import pytest

from tests.support.releases import RELEASES, install


@pytest.fixture(scope="session", params=RELEASES, ids=lambda commit: commit[:7])
def release(request):
    return install(request.param)
