"""A mirror that reads nothing, and whose status a test sets."""

import anyio

from rtd.sources import kinds
from rtd.sources.source import Source, SourceSettings, SourceState
from tests.support.daemon import eventually


class Settings(SourceSettings):
    tables: list[str]

    def secrets(self):
        return ["hunter2"]


class Steered(Source):
    settings_type = Settings
    is_sole_writer = True
    upstream = "steered://there"
    fault = None
    latest = None

    @property
    def tables(self):
        return self.settings.tables

    async def run(self):
        self.failing = anyio.Event()
        Steered.latest = self
        if not self.fault:
            await self.failing.wait()
        raise self.fault


def stand_in_for_postgres(monkeypatch):
    monkeypatch.setitem(kinds._KINDS, "postgres", (__name__, "Steered"))


def start(http, *tables, state=SourceState.FOLLOWING):
    Steered.latest = None
    http.put("/v1/sources/m", json={"type": "postgres", "tables": tables}).ok()
    source = eventually(lambda: Steered.latest)
    source.status.state = state
    return source
