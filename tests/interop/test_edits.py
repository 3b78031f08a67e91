"""Java reads a table that was created with rows and then edited through staging, and can go on writing it."""

import pyarrow as pa
import pytest

from rtd.format.definition import TableDefinition
from tests.support.edits import as_stream, revising, staging_everything
from tests.support.engines import aggregating
from tests.support.tables import definition, read, running, table_folder, tuples

pytestmark = pytest.mark.interop


def values(*pairs, **more):
    return pa.record_batch({"k": [k for k, _ in pairs], "v": [v for _, v in pairs], **more})


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"changelog-producer": "input"}, [(1, 1), (2, 100), (4, 5)]),
        (aggregating(v="sum"), [(1, 1), (2, 125), (4, 5)]),
    ],
)
async def test_java_reads_and_writes_an_edited_table(tmp_path, oracles, options, expected):
    made = definition({"k": "BIGINT", "v": "BIGINT"}, ["k"], options={"bucket": "1", **options})
    async with running(tmp_path) as engine:
        first = as_stream([values((1, 10), (2, 20), (3, 30))])
        await engine.create_filled("t", TableDefinition.from_json(made), first)
        table = await engine.table("t")
        with staging_everything():
            await table.edits.insert(as_stream([values((1, 5), (2, 5)), values((4, 5))]))
            await table.edits.revise(revising(values((1, 1), (3, 30), _kind=["+I", "-D"])))
    oracles.write(table_folder(tmp_path), [{"k": 2, "v": 100}])
    async with running(tmp_path) as engine:
        rows = await read(await engine.table("t"))
    assert tuples(rows) == expected
    assert oracles.read("java", table_folder(tmp_path)) == oracles.lines(rows)
