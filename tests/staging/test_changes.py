"""Each staged change on each kind of table, with writes arriving between its rounds."""

import random

import pyarrow as pa
import pytest

from rtd.engine import swapping
from rtd.format.types import parse_type
from tests.simulation.world import simulated
from tests.support.engines import COLUMNS, ENGINES, VALUES
from tests.support.model import Model
from tests.support.tables import create, read, tuples

TYPES = COLUMNS | {"k": "INT", "p": "INT"}
SCHEMA = pa.schema([(name, parse_type(kind).arrow) for name, kind in (TYPES | {"_kind": "STRING"}).items()])
each_kind = pytest.mark.parametrize(
    ("engine", "vectors"),
    [
        *((engine, "false") for engine in ("deduplicate", "sequence-field", "first-row", "sequence-groups", "append")),
        *((engine, "true") for engine in ("deduplicate", "sequence-field", "sums", "append")),
    ],
)
CONDITIONS = {
    "n >= 2": lambda row: row["n"] is not None and row["n"] >= 2,
    "k < 9": lambda row: row["k"] < 9,
    "p = 1": lambda row: row["p"] == 1,
    "p = 0 and a > 1": lambda row: row["p"] == 0 and row["a"] is not None and row["a"] > 1,
}


class Scene:
    """A table and its model. Writes, a commit and at times a compaction come just before each job's pause."""

    def __init__(self, table, engine, vectors, options):
        self.table, self.engine, self.has_vectors = table, engine, vectors == "true"
        self.model = Model(TYPES, [] if engine == "append" else ["p", "k"], options)
        self.random = random.Random(f"{engine} {vectors}")

    def rows(self, count, kinds=("+I",)):
        pick = self.random.choice
        return [
            {name: pick(VALUES[kind]) for name, kind in COLUMNS.items()}
            | {"k": self.random.randrange(30), "p": pick([0, 1]), "_kind": pick(kinds)}
            for _ in range(count)
        ]

    async def write(self, count=25):
        rows = self.rows(count, ENGINES[self.engine][1])
        await self.table.write(pa.Table.from_pylist(rows, SCHEMA))
        for row in rows:
            self.model.write(row)

    async def commit(self):
        await self.table.commit()
        if self.has_vectors:
            self.model.forget_tombstones()

    async def disturb(self):
        await self.write()
        await self.commit()
        if self.random.random() < 0.3:
            await self.table.compact()
            self.model.forget_tombstones()
        await self.write(5)

    def remove(self, meets):
        model = self.model
        gone = [row for row in model.rows if meets(row)]
        model.appended = [row for row in model.appended if not meets(row)]
        model.by_key = {key: row for key, row in model.by_key.items() if not meets(row)}
        return len(gone)

    async def check(self):
        expected = sorted((tuple(row[name] for name in TYPES) for row in self.model.rows), key=repr)
        assert tuples(await read(self.table)) == expected
        assert tuples(await read(self.table, committed=True)) == expected
        assert await self.table.check() == []


async def scene_of(world, engine, vectors, monkeypatch):
    options = ENGINES[engine][0] | {"deletion-vectors.enabled": vectors, "bucket": "2", "target-file-size": "2kb"}
    key = () if engine == "append" else ("p", "k")
    options |= {} if key else {"bucket-key": "k"}
    scene = Scene(await create(await world.machine().start(), TYPES, key, ["p"], options), engine, vectors, options)
    catch_up = swapping._catch_up

    async def disturbed(table, change):
        seconds = await catch_up(table, change)
        if scene.has_vectors:
            scene.model.forget_tombstones()
        await scene.disturb()
        return seconds

    monkeypatch.setattr(swapping, "_catch_up", disturbed)
    await scene.disturb()
    return scene


@each_kind
@simulated
async def test_a_delete_takes_the_rows_that_match_at_its_offset(world, engine, vectors, monkeypatch):
    scene = await scene_of(world, engine, vectors, monkeypatch)
    for where, meets in CONDITIONS.items():
        done = await scene.table.jobs.delete_where(where)
        count = scene.remove(meets)
        assert done["rows"] == count or (where == "p = 1" and done["rows"] is None)
        await scene.check()
        await scene.table.compact()
        scene.model.forget_tombstones()


@each_kind
@simulated
async def test_a_replace_leaves_just_the_new_rows_under_its_condition(world, engine, vectors, monkeypatch):
    scene = await scene_of(world, engine, vectors, monkeypatch)
    for where, meets in [*CONDITIONS.items(), (None, lambda row: True)]:
        new = list({(row["p"], row["k"]): row for row in scene.rows(40) if meets(row)}.values())
        job = await scene.table.jobs.begin_replace(where)
        for part in (new[::2], new[1::2]):
            await scene.table.jobs.stage(job["id"], pa.Table.from_pylist(part, SCHEMA))
        assert (await scene.table.jobs.finish_replace(job["id"]))["rows"] == len(new)
        keys = {(row["p"], row["k"]) for row in new if scene.model.key}
        scene.remove(lambda row, meets=meets, keys=keys: meets(row) or (row["p"], row["k"]) in keys)
        scene.model.forget_tombstones()
        for row in new:
            scene.model.write(row)
        await scene.check()
        await scene.table.compact()


@each_kind
@simulated
async def test_a_change_of_buckets_keeps_every_row_and_a_restore_crosses_it(world, engine, vectors, monkeypatch):
    scene = await scene_of(world, engine, vectors, monkeypatch)
    await scene.commit()
    earlier = (await scene.table.describe())["snapshot_id"]
    earlier_rows = tuples(await read(scene.table))
    for buckets in ("5", "1"):
        await scene.table.alter([{"set": {"option": "bucket", "value": buckets}}])
        assert (await scene.table.describe())["options"]["bucket"] == buckets
        await scene.check()
    later = (await scene.table.describe())["snapshot_id"]
    later_rows = tuples(await read(scene.table))
    for snapshot, rows in ((earlier, earlier_rows), (later, later_rows)):
        await scene.table.jobs.restore(snapshot)
        assert tuples(await read(scene.table)) == tuples(await read(scene.table, committed=True)) == rows
        assert await scene.table.check() == []
