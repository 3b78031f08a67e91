"""After a reload with other columns or another key, Java, pypaimon and paimon-rust read the new rows."""

import pytest

from tests.interop.test_jobs import others, others_if_wanted  # noqa: F401
from tests.support.oracles import SLOW_READERS
from tests.support.reloading import as_batch, reload
from tests.support.rust_reader import read_table
from tests.support.tables import create, read, running, table_folder

WIDE = {"p": "STRING", "k": "INT", "v": "BIGINT", "s": "STRING"}
LONG = "a text that is longer than a word"
# Each step has the columns, the key without the partition column, and a function that makes a row of a number.
STEPS = [
    (WIDE, ["k"], lambda n: (f"p{n % 2}", n, -n, LONG)),
    (WIDE | {"k": "STRING"}, ["k"], lambda n: (f"p{n % 2}", f"{LONG} {n}", -n, None)),
    ({"s": "DECIMAL(30, 2)", "v": "BIGINT", "p": "STRING"}, ["v", "s"], lambda n: (n, -n, f"p{n % 2}")),
    ({"p": "STRING", "v": "ARRAY<INT>", "x": "INT"}, [], lambda n: (f"p{n % 2}", [n], n)),
    ({"p": "STRING", "x": "BIGINT", "r": "ROW<a INT, b STRING>"}, [], lambda n: (f"p{n % 2}", n, {"a": n, "b": LONG})),
    (WIDE | {"s": "BOOLEAN NOT NULL"}, ["k"], lambda n: (f"p{n % 2}", n, -n, True)),
    (WIDE, ["s"], lambda n: (f"p{n % 2}", n, -n, f"{LONG} {n}")),
]


@pytest.mark.parametrize("partition_by", [[], ["p"]])
async def test_other_engines_read_each_new_copy_and_java_goes_on_writing(
    oracles,
    others_if_wanted,  # noqa: F811
    tmp_path,
    partition_by,
):
    folder = table_folder(tmp_path)

    def agree(rows, when):
        expected = oracles.lines(rows)
        assert oracles.lines(read_table(folder)) == expected, when
        for reader in ("java", "python") if others_if_wanted else ():
            assert others_if_wanted.read(reader, folder) == expected, (when, reader)

    async with running(tmp_path) as engine:
        table = await create(engine, WIDE, [*partition_by, "k"], partition_by)
        for step, (columns, key, row_of) in enumerate(STEPS):
            earlier = await table.commit(), oracles.lines(await read(table))
            await reload(table, columns, key and [*partition_by, *key], [row_of(n) for n in range(20)])
            assert not step or oracles.lines(read_table(folder, snapshot=earlier[0])) == earlier[1], step
            agree(as_batch(table.schema, map(row_of, range(20))), step)
            for name in key:
                value = as_batch(table.schema, [row_of(3)])[name][0].as_py()
                literal = repr(value) if isinstance(value, str) else value
                assert read_table(folder, where=f"{name} = {literal}").num_rows == 1, step
            await table.commit_write(await table.write(as_batch(table.schema, map(row_of, range(15, 25)))))
            assert await table.count() == (25 if key else 30)
            agree(await read(table), step)
    if others_if_wanted:
        others_if_wanted.write(folder, [{"p": "p1", "k": 0, "v": 0, "s": f"{LONG} 3"}])
        others_if_wanted.compact(folder, {"snapshot.num-retained.min": "1", "snapshot.num-retained.max": "1"})
        async with running(tmp_path) as engine:
            table = await engine.table("t")
            assert (await table.count(), await table.count("k = 0"), await table.check()) == (25, 2, [])
            assert others_if_wanted.read("java", folder) == oracles.lines(await read(table))


@pytest.mark.parametrize("readers", SLOW_READERS)
async def test_deleted_rows_stay_deleted_in_a_snapshot_from_before_the_key_was_lost(oracles, tmp_path, readers):
    rows = [STEPS[0][2](n) for n in range(20)]
    async with running(tmp_path) as engine:
        table = await create(engine, WIDE, ["k"])
        await table.commit_write(await table.write(as_batch(table.schema, rows)))
        await table.write(as_batch(table.schema, rows[:3]), delete=True)
        before = await table.commit()
        await reload(table, WIDE, [], rows[:1])
    expected = oracles.lines(as_batch(table.schema, rows[3:]))
    assert oracles.lines(read_table(table_folder(tmp_path), snapshot=before)) == expected
    for reader in readers:
        assert oracles.read(reader, table_folder(tmp_path), snapshot=before) == expected, reader
