"""How a mirror's settings change, and which sources may run side by side. No source here reaches a database."""

import json

import anyio
import pytest

from rtd.engine import EngineSettings, open_engine
from rtd.errors import ConflictError, InvalidInputError, NotFoundError, UnavailableError
from rtd.sources.kafka.source import KafkaSource
from rtd.sources.kinds import parse_source
from rtd.sources.postgres.source import PostgresSource
from rtd.sources.registry import open_sources

URL = "postgresql://rtd@127.0.0.1:1/shop"
BASE = {"type": "postgres", "url": URL}
FULL = BASE | {
    "password": "sesame",
    "tables": ["a", "billing.b=shop.b"],
    "schemas": ["sales"],
    "without": ["sales.scratch"],
    "exclude": ["public.a.secret", "sales.c.secret"],
    "types": {"billing.b.n": "STRING"},
    "confirm": "committed",
}


@pytest.fixture(autouse=True)
def idle_sources(monkeypatch):
    async def run(self):
        await anyio.sleep_forever()

    async def check(self, present):
        pass

    for kind in (PostgresSource, KafkaSource):
        monkeypatch.setattr(kind, "run", run)
        monkeypatch.setattr(kind, "check", check)


@pytest.fixture
def opened(tmp_path):
    """`await opened(work, **declared)` runs `work(sources)`, and returns the stored documents."""

    async def run(work, **declared):
        settings = {name: parse_source(name, document) for name, document in declared.items()}
        async with (
            open_engine(EngineSettings(str(tmp_path / "lake"), tmp_path)) as engine,
            open_sources(engine, settings) as sources,
        ):
            await work(sources)
        stored = tmp_path / "sources.json"
        return json.loads(stored.read_text())["sources"] if stored.exists() else {}

    return run


def replaced(**document):
    return parse_source("m", FULL).replaced_by(document)


def amended(start=FULL, **changes):
    document = parse_source("m", start).amended_by(changes)
    parse_source("m", document)
    return document


def test_keys_that_are_left_out_keep_their_values():
    assert replaced(**BASE) == amended() == FULL
    assert replaced(exclude=[], confirm=None) == {
        key: value for key, value in (FULL | {"exclude": []}).items() if key != "confirm"
    }


def test_a_new_url_does_not_inherit_the_password():
    other = "postgresql://rtd:new@127.0.0.1:1/shop"
    for document in (replaced(url=other), amended(url=other)):
        assert parse_source("m", document).parameters["password"] == "new"


def test_an_amendment_only_adds():
    assert amended(
        tables=["public.a", "d"], schemas=["sales", "hr"], exclude=["a.more"], types={"a.n": "INT"}
    ) == FULL | {
        "tables": [*FULL["tables"], "d"],
        "schemas": ["sales", "hr"],
        "exclude": [*FULL["exclude"], "public.a.more"],
        "types": FULL["types"] | {"public.a.n": "INT"},
    }


def test_an_exclusion_or_a_type_can_be_undone():
    document = amended(include=["a.secret"], types={"billing.b.n": None})
    assert (document["exclude"], document.get("types")) == (["sales.c.secret"], None)
    with pytest.raises(InvalidInputError, match="both exclude and include"):
        amended(include=["a.secret"], exclude=["public.a.secret"])


@pytest.mark.parametrize("spelling", ["shop.b", "billing.b"])
def test_a_table_is_taken_out_by_either_name(spelling):
    assert amended(without=[spelling])["tables"] == ["a"]


@pytest.mark.parametrize("table", ["public.a", "sales.c"])
def test_a_table_that_comes_back_has_its_exclusions(table):
    taken_out = amended(without=[table])
    assert parse_source("m", taken_out).target_of(table) is None
    assert amended(taken_out, without=[table]) == taken_out
    named = [*taken_out["tables"], table]
    for back in (amended(taken_out, tables=[table]), parse_source("m", taken_out).replaced_by({"tables": named})):
        assert (back["without"], back["exclude"]) == (FULL["without"], FULL["exclude"])
        assert parse_source("m", back).target_of(table) == table


def test_a_change_that_makes_no_sense_is_refused():
    with pytest.raises(ConflictError, match=r"last table.*--remove"):
        amended(BASE | {"tables": ["a"]}, without=["a"])
    with pytest.raises(NotFoundError, match="no table of this mirror"):
        amended(without=["hr.d"])
    for changes, message in (
        ({"exclude": ["secret"]}, "is not a column"),
        ({"exclude": ["hr.d.secret"]}, "in no table of this mirror"),
        ({"types": {"a.n": "WIDE"}}, "WIDE"),
        ({"tables": ["a=other.a"]}, "given twice"),
        ({"tables": ["."]}, "is not a table"),
    ):
        with pytest.raises(InvalidInputError, match=message):
            amended(**changes)
    with pytest.raises(InvalidInputError, match="in tables too"):
        parse_source("m", FULL | {"without": ["a"]})


async def test_new_settings_abandon_nothing_unasked(opened):
    async def work(sources):
        await sources.add("m", FULL)
        with pytest.raises(ConflictError, match=r"also writes shop\.b"):
            await sources.add("m", BASE | {"tables": ["a"], "types": {}})
        with pytest.raises(ConflictError, match="also mirrors the schema sales"):
            await sources.add("m", BASE | {"schemas": [], "exclude": []})
        await sources.add("m", BASE | {"tables": ["billing.b=shop.b"], "schemas": ["sales", "public"]})

    stored = await opened(work)
    assert stored["m"] == FULL | {"tables": ["billing.b=shop.b"], "schemas": ["sales", "public"]}


async def test_only_taking_a_table_out_needs_no_database(opened, monkeypatch):
    async def down(self, present):
        raise UnavailableError("it is down")

    async def work(sources):
        await sources.add("m", FULL)
        monkeypatch.setattr(PostgresSource, "check", down)
        with pytest.raises(UnavailableError):
            await sources.amend("m", {"include": ["a.secret"]})
        await sources.amend("m", {"without": ["shop.b"]})
        assert (sources.mirror_of("shop.b"), sources.mirror_of("public.a").name) == (None, "m")

    stored = await opened(work)
    assert stored["m"] == FULL | {"tables": ["a"], "without": ["sales.scratch", "billing.b"]}


async def test_a_change_of_a_declared_mirror_comes_with_the_edit_to_make(opened):
    async def work(sources):
        for changes, edit in (
            ({"without": ["sales.d"]}, 'add "sales.d" to without'),
            ({"without": ["shop.b"]}, 'take "billing.b=shop.b" out of tables, add "billing.b" to without'),
            ({"types": {"a.n": "STRING"}}, 'set types."public.a.n" = "STRING"'),
            ({"password": "another"}, "change password"),
        ):
            with pytest.raises(ConflictError) as raised:
                await sources.amend("m", changes)
            assert f"under [sources.m] there, {edit}, and restart" in str(raised.value)

    assert await opened(work, m=FULL) == {}


async def test_no_source_writes_into_a_mirrored_schema(opened):
    def stream(table):
        return {"type": "kafka", "servers": "127.0.0.1:1", "format": "json", "topics": {"t": table}}

    async def work(sources):
        await sources.add("m", FULL)
        for document in (BASE | {"tables": ["x=sales.later"]}, stream("sales.later")):
            with pytest.raises(ConflictError, match=r"sales\.later of source n falls in a schema that source m"):
                await sources.add("n", document)
        with pytest.raises(ConflictError, match="source m fills that database"):
            await sources.add("n", BASE | {"schemas": ["sales"]})
        with pytest.raises(ConflictError, match=r"shop\.b of source m falls in a schema that source n"):
            await sources.add("n", BASE | {"schemas": ["shop"]})
        await sources.add("n", stream("sales.scratch"))
        with pytest.raises(ConflictError, match="since source n does"):
            await sources.amend("m", {"tables": ["sales.scratch"]})
        for refused in (sources.recopy, sources.verify):
            with pytest.raises(InvalidInputError, match="no mirror"):
                await refused("n", "sales.scratch")
        with pytest.raises(InvalidInputError, match="no mirror"):
            await sources.amend("n", {"without": ["sales.scratch"]})

    await opened(work)
