import json

import anyio
import pytest

from rtd.engine import EngineSettings, open_engine
from rtd.errors import ConflictError, CorruptionError, UnavailableError, UnsupportedError
from rtd.sources.registry import open_sources
from rtd.sources.source import Source, SourceSettings


class Settings(SourceSettings):
    def secrets(self):
        return ["hunter2"]


class Failing(Source):
    tables, upstream = (), "nowhere"

    async def run(self):
        raise self.faults.pop(0)


def engine_in(folder):
    return open_engine(EngineSettings(str(folder / "lake"), folder))


@pytest.mark.parametrize("lasting", [ConflictError, ValueError])
async def test_a_passing_fault_is_retried_and_any_other_stops_the_source(tmp_path, caplog, lasting):
    secret = "hunter2"
    async with engine_in(tmp_path) as engine:
        source = Failing("s", Settings(type="test"), engine)
        source.faults = [UnavailableError(f"{secret} is down"), lasting(f"{secret} is wrong")]
        with anyio.fail_after(30):
            await source.supervise()
    assert (source.status.state, source.status.restarts) == ("stopped", 1)
    assert "*** is wrong" in source.status.last_error
    assert "*** is down" in caplog.text
    assert secret not in caplog.text


@pytest.mark.parametrize(
    ("text", "error"),
    [('{"version": 1, "sou', CorruptionError), (json.dumps({"version": 2, "sources": {}}), UnsupportedError)],
)
async def test_a_file_of_sources_that_cannot_be_read_is_not_ignored(tmp_path, text, error):
    (tmp_path / "sources.json").write_text(text)
    async with engine_in(tmp_path) as engine:
        with pytest.raises(error, match=r"sources\.json"):
            async with open_sources(engine, {}):
                pass
