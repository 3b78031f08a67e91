"""Small queries through `POST /v1/sql`: in turn with an empty request, and then beside one large query."""

import asyncio
import json
from collections import defaultdict
from http import HTTPStatus
from itertools import islice
from typing import Any

import aiohttp

from benchmarks.daemon import serve
from benchmarks.model import Model, WrongResultError
from benchmarks.profiling import profiled
from benchmarks.run import TABLE, Figures, Run
from benchmarks.timing import Samples, freeze_heap

_ROWS = 2_000_000
_REQUESTS = 1000
_ROUND = 100
_CONNECTIONS = 24
_COPIES = 10
_BY_KEY = f"select * from {TABLE} where id = "
_LARGE = f"select count(distinct hash(note, range)) from {TABLE}, range({_COPIES})"


class _RefusedError(Exception):
    """The daemon answered 429."""


class _Asker:
    """Asks for random rows by key, and checks each answer."""

    def __init__(self, session: aiohttp.ClientSession, model: Model) -> None:
        self._session = session
        self._model = model

    async def ask(self, query: str, *parameters: object) -> Any:
        body = {"query": query, "parameters": parameters} if parameters else {"query": query}
        async with self._session.post("/v1/sql", json=body) as response:
            if response.status == HTTPStatus.TOO_MANY_REQUESTS:
                raise _RefusedError
            response.raise_for_status()
            return [json.loads(line) for line in (await response.read()).splitlines()]

    def pick(self, count: int) -> list[dict[str, Any]]:
        rows: list[dict[str, Any]] = self._model.rows(self._model.pick(count)).to_pylist()
        return rows

    async def by_key(self, row: dict[str, Any], samples: Samples, *, is_bound: bool = False) -> None:
        with samples.timing():
            found = await (self.ask(f"{_BY_KEY}?", row["id"]) if is_bound else self.ask(f"{_BY_KEY}{row['id']}"))
        if [(each["id"], each["amount"], each["note"]) for each in found] != [(row["id"], row["amount"], row["note"])]:
            raise WrongResultError(f"found {found}, and not {row}")


async def small_sql(run: Run) -> Figures:
    model = Model()
    async with serve(run.folder) as served:
        await served.load(model, run.scaled(_ROWS))
        async with aiohttp.ClientSession(served.daemon.url, headers={"Accept": "application/x-ndjson"}) as session:
            asker = _Asker(session, model)
            freeze_heap()
            with profiled(run.profile, "sql", served.pid):
                alone = await _alone(session, asker, run.repeats(_REQUESTS))
            return alone | await _beside_a_large_query(asker, model.size, run.repeats(_REQUESTS))


async def _alone(session: aiohttp.ClientSession, asker: _Asker, count: int) -> Figures:
    """Every key is new, and so is the text of a query that spells it out."""
    samples = defaultdict[str, Samples](Samples)
    rows = iter(asker.pick(2 * count))
    for _ in range(count // _ROUND):
        for _ in range(_ROUND):
            with samples["healthz"].timing():
                async with session.get("/healthz", raise_for_status=True) as response:
                    await response.read()
        for _ in range(_ROUND):
            with samples["constant"].timing():
                found = await asker.ask("select 1")
            if found != [{"1": 1}]:
                raise WrongResultError(f"select 1 gave {found}")
        for name in ("by_key", "by_parameter"):
            for row in islice(rows, _ROUND):
                await asker.by_key(row, samples[name], is_bound=name == "by_parameter")
    return {f"sql.{name}_ms": seconds.median_ms for name, seconds in samples.items()}


async def _beside_a_large_query(asker: _Asker, rows: int, count: int) -> Figures:
    wanted = asker.pick(count)
    large = Samples()
    small = Samples()
    refused = 0

    async def run_large() -> None:
        with large.timing():
            found = await asker.ask(_LARGE)
        if [*found[0].values()] != [rows * _COPIES]:
            raise WrongResultError(f"the large query gave {found}")

    async def keep_asking() -> None:
        nonlocal refused
        while not large:
            try:
                await asker.by_key(wanted[(len(small) + refused) % count], small)
            except _RefusedError:
                refused += 1

    async with asyncio.TaskGroup() as tasks:
        tasks.create_task(run_large())
        for _ in range(_CONNECTIONS):
            tasks.create_task(keep_asking())
    return {
        "beside.large_ms": large.median_ms,
        "beside.by_key_ms": small.median_ms,
        "beside.by_key_max_ms": 1000 * max(small),
        "beside.refused_requests": refused,
    }
