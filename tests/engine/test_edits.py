"""What inserts and revisions make of a table's rows, under every merge engine, through the log and through staging."""

from random import Random

import pyarrow as pa
import pytest

from rtd.errors import ConflictError, InvalidInputError, TooLargeError
from tests.simulation.scenes import FOLDER, appending, batch, keyed, numbered, rows
from tests.simulation.world import simulated
from tests.support.edits import as_stream, revising, staging_everything
from tests.support.engines import COLUMNS, ENGINES, VALUES
from tests.support.model import Model
from tests.support.rust_reader import read_table
from tests.support.tables import create, read, running, table_folder, tuples

SUM = {"merge-engine": "aggregation", "fields.v.aggregate-function": "sum"}
SETS = [(engine, vectors) for engine in ENGINES for vectors in (False, True) if not (vectors and engine == "first-row")]


def random_row(random, key):
    return {"k": key, "p": key % 2} | {name: random.choice(VALUES[kind]) for name, kind in COLUMNS.items()}


def as_batches(dicts, schema, size=4):
    if dicts and "_kind" in dicts[0]:
        schema = schema.append(pa.field("_kind", pa.string()))
    return [pa.RecordBatch.from_pylist(dicts[at : at + size], schema) for at in range(0, len(dicts), size)]


async def edit_at_random(table, model, kinds, random, *, is_large):
    """An insert and then a revision."""
    if is_large and table.schema.options.folds:
        kinds = ["+I", "+U"]
    written = [random_row(random, random.randrange(16)) | {"_kind": random.choice(kinds)} for _ in range(30)]
    assert await table.edits.insert(as_stream(as_batches(written, table.schema.arrow))) == 30
    for row in written:
        model.write(row)
    assert tuples(await read(table)) == tuples(pa.Table.from_pylist(model.rows, table.schema.arrow))

    new = [random_row(random, key) for key in random.sample(range(20), random.choice([1, 1, 6]))]
    if not model.key:
        where, test = random.choice([("k < 5", lambda row: row["k"] < 5), ("p = 1", lambda row: row["p"] == 1)])
        await table.edits.revise(revising(*as_batches(new, table.schema.arrow), removes=where))
        model.remove(test)
        model.appended += new
        return
    others = [row for row in model.rows if row["k"] not in {row["k"] for row in new}]
    gone = random.sample(others, min(len(others), random.choice([0, 0, 3])))
    changes = [row | {"_kind": "+I"} for row in new] + [row | {"_kind": "-D"} for row in gone]
    await table.edits.revise(revising(*as_batches(changes, table.schema.arrow)))
    for row in new:
        model.by_key[model.key_of(row)] = row
        model.tombstones.pop(model.key_of(row), None)
    for row in gone:
        del model.by_key[model.key_of(row)]


@pytest.mark.sql
@pytest.mark.parametrize(("name", "has_vectors"), SETS)
async def test_edits_leave_the_models_rows_for_rtd_and_for_another_engine(tmp_path, name, has_vectors):
    options, kinds = ENGINES[name]
    options = options | {"deletion-vectors.enabled": str(has_vectors).lower(), "num-sorted-run.compaction-trigger": "3"}
    key = [] if name == "append" else ["k", "p"]
    columns = {"k": "BIGINT", "p": "BIGINT"} | COLUMNS
    model = Model(columns, key, options)
    random = Random(f"{name} {has_vectors}")
    async with running(tmp_path) as engine:
        table = await create(engine, columns, key, ["p"], options | ({"bucket": "1"} if key else {}))
        for is_large in (False, True, False):
            with staging_everything(is_large):
                await edit_at_random(table, model, kinds, random, is_large=is_large)
            expected = tuples(pa.Table.from_pylist(model.rows, table.schema.arrow))
            assert tuples(await read(table)) == expected
            if table.schema.options.keeps_tombstones:  # Which deletes outrank late rows depends on the way they took.
                await table.compact()
                model.forget_tombstones()
        await table.commit()
        assert await table.check() == []
        assert tuples(await read(table, committed=True)) == expected
        if not table.schema.options.folds:  # paimon-rust lacks most of the options of the folding engines.
            assert tuples(read_table(table_folder(tmp_path))) == expected


@pytest.mark.parametrize("options", [SUM, {"merge-engine": "partial-update"}])
async def test_another_engine_folds_later_rows_onto_revised_ones(tmp_path, options):
    def values(*pairs, **more):
        return pa.record_batch({"k": [k for k, _ in pairs], "v": pa.array([v for _, v in pairs], pa.int64()), **more})

    async with running(tmp_path) as engine:
        table = await create(engine, {"k": "BIGINT", "v": "BIGINT"}, ["k"], options=options)
        await table.write(values((1, 10), (2, 20), (3, 30), (4, 40)))
        await table.edits.revise(revising(values((1, None), (2, 2), (3, 30), _kind=["+I", "+I", "-D"])))
        with staging_everything():
            await table.edits.insert(as_stream([values((2, 5)), values((3, 5)), values((2, 1))]))
        expected = [(1, None), (2, 8 if options is SUM else 1), (3, 5), (4, 40)]
        assert tuples(await read(table)) == tuples(read_table(table_folder(tmp_path))) == expected


async def followed(table, start):
    async with table.changes(start, follow=False) as feed:
        return [(row["_kind"], row["k"], row["v"]) async for changes in feed for row in changes.to_pylist()]


def with_kinds(changes, *kinds):
    return changes.append_column("_kind", pa.array(kinds))


@pytest.mark.parametrize(
    ("options", "change", "is_logged"),
    [
        ({}, ("+I", 1, "a"), True),
        ({}, ("-D", 1, "m"), True),
        ({"ignore-delete": "true"}, ("+I", 1, "a"), True),
        ({"ignore-delete": "true"}, ("-D", 1, "m"), False),
        ({"sequence.field": "v"}, ("+I", 1, "z"), True),
        ({"sequence.field": "v"}, ("+I", 2, "a"), True),
        ({"sequence.field": "v"}, ("-D", 1, "m"), True),
        ({"sequence.field": "v"}, ("+I", 1, "a"), False),
        ({"merge-engine": "partial-update"}, ("+I", 1, "a"), True),
        ({"merge-engine": "partial-update"}, ("+I", 1, None), False),
        ({"merge-engine": "first-row"}, ("+I", 2, "a"), True),
        ({"merge-engine": "first-row"}, ("+I", 1, "a"), False),
    ],
)
@simulated
async def test_a_small_revision_is_a_write_wherever_that_is_exact(world, options, change, is_logged):
    table = await keyed(await world.machine().start(), options)
    await table.write(batch((1, "m")))
    before = await table.snapshots()
    kind, key, value = change
    await table.edits.revise(revising(with_kinds(batch((key, value)), kind)))
    assert dict(await rows(table)) == ({} if kind == "-D" else {1: "m", key: value})
    if is_logged:
        assert await followed(table, 1) == [change]
        assert await table.snapshots() == before
    else:
        with pytest.raises(ConflictError, match="follow again"):
            await followed(table, 1)


@pytest.mark.parametrize("commits", [False, True])
@simulated
async def test_a_revision_brings_back_a_key_whose_delete_outranks_it(world, commits):
    table = await keyed(await world.machine().start(), {"sequence.field": "v"})
    await table.write(batch((1, "z")), delete=True)
    if commits:
        await table.commit()
    await table.edits.revise(revising(batch((1, "a"))))
    assert await rows(table) == [(1, "a")]


@simulated
async def test_a_small_insert_is_one_write(world):
    table = await appending(await world.machine().start())
    assert await table.edits.insert(as_stream([batch((2, "a")), numbered(0, 0), batch((1, "b"))])) == 2
    assert await table.edits.insert(as_stream([])) == 0
    assert await followed(table, 0) == [("+I", 2, "a"), ("+I", 1, "b")]
    assert table.running.monitor.counters.requests_written == 1


@simulated
async def test_an_insert_beyond_the_memory_keeps_its_order_and_the_budget(world):
    engine = await world.machine().start(memory_bytes=16 * 2**20)
    table = await appending(engine)
    await table.write(batch((-1, "x")))
    peak = 0

    async def many():
        nonlocal peak
        for start in range(0, 200_000, 5000):
            peak = max(peak, engine.budget.reserved)
            yield pa.record_batch({"k": pa.arange(start, start + 5000), "v": pa.repeat("x" * 100, 5000)})

    assert await table.edits.insert(many()) == 200_000
    assert (await read(table, columns=["k"]))["k"].to_pylist() == list(range(-1, 200_000))
    assert 0 < peak < 8 * 2**20
    assert engine.budget.buffers.used == engine.budget.stagings.used == 0


@simulated
async def test_a_large_insert_is_an_append_with_a_changelog(world):
    table = await keyed(await world.machine().start(), {"changelog-producer": "input"})
    with staging_everything():
        await table.edits.insert(as_stream([numbered(0, 5), with_kinds(batch((9, "x")), "-D")]))
    metadata = table.running.versions.files.metadata
    (append,) = [snapshot for snapshot in await table.snapshots() if snapshot["kind"] == "APPEND"]
    snapshot = await metadata.snapshot(append["id"])
    (entry,) = await metadata.entries(await metadata.manifest_list(snapshot.changelog_list))
    assert (entry.file.rows, entry.file.retractions) == (6, 1)
    assert f"{FOLDER}/bucket-0/{entry.file.name}" in world.store.files


@simulated
async def test_retractions_beyond_a_request_are_refused_where_they_fold(world):
    table = await create(await world.machine().start(), {"k": "BIGINT", "v": "BIGINT"}, ["k"], options=SUM)
    with staging_everything(), pytest.raises(TooLargeError, match="must fit in one request"):
        await table.edits.insert(as_stream([batch((1, 1)), with_kinds(batch((1, 1)), "-U")]))
    assert await rows(table) == []


@pytest.mark.parametrize("is_large", [False, True])
@pytest.mark.parametrize("make", [keyed, appending])
@simulated
async def test_a_stream_that_fails_changes_nothing_and_leaves_nothing(world, make, is_large):
    engine = await world.machine().start()
    table = await make(engine)
    await table.write(batch((1, "old")))
    await table.commit()
    files = {path for path in world.store.files if path.endswith(".parquet")}
    bad = [numbered(0, 3), numbered(3, 6), pa.record_batch({"k": ["7", "eight"], "v": ["x", "x"]})]
    with staging_everything(is_large):
        with pytest.raises(InvalidInputError, match="row 8, column 'k'"):
            await table.edits.insert(as_stream(bad, pause_s=5))
        with pytest.raises(InvalidInputError, match="row 8, column 'k'"):
            await table.edits.revise(revising(*bad, removes=None if make is keyed else "true", pause_s=5))
    assert await rows(table) == [(1, "old")]
    assert {path for path in world.store.files if path.endswith(".parquet")} == files
    assert engine.budget.buffers.used == 0
    assert await table.jobs.list() == []
