import pytest

import rtd


@pytest.fixture
async def db(tmp_path):
    async with rtd.open(tmp_path, commit_interval="1h") as opened:
        yield opened


@pytest.fixture(params=["v3", "v2"])
def version(request):
    return request.param
