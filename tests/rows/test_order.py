import math
import random
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pytest

from rtd.rows import keys
from rtd.rows.keys import SortedKeys, index_keys
from rtd.rows.order import groups, rank, stable_order

MAKERS = {
    "small": (pa.int8(), lambda r: r.randint(-128, 127)),
    "wide": (pa.int64(), lambda r: r.choice([-(2**63), 2**63 - 1, r.getrandbits(63) - 2**62])),
    "narrow": (pa.int64(), lambda r: 2**62 + r.randint(0, 500)),
    "boolean": (pa.bool_(), lambda r: r.random() < 0.5),
    "decimal": (pa.decimal128(38, 0), lambda r: Decimal(r.randint(-(10 ** r.randint(1, 37)), 10 ** r.randint(1, 37)))),
    "short": (pa.binary(), lambda r: bytes(r.choices([0, 1, 255], k=r.randint(0, 7)))),
    "tying": (pa.binary(), lambda r: bytes(r.choices([0, 255], k=r.randint(0, 20)))),
    "prefixed": (pa.string(), lambda r: f"customer/é/{r.randint(0, 10 ** r.randint(1, 12))}"),
    "uuid": (pa.string(), lambda r: f"{r.getrandbits(128):032x}"),
    "few": (pa.string(), lambda r: r.choice(["tenant-a", "tenant-b", "", "t"])),
}


def random_columns(rng, count, nulls=False):
    makers = [MAKERS[name] for name in rng.choices(list(MAKERS), k=rng.randint(1, 3))]
    pool = [tuple(None if nulls and rng.random() < 0.1 else make(rng) for _, make in makers) for _ in range(count)]
    rows = rng.choices(pool, k=count) if rng.random() < 0.5 else pool
    return rows, [kind for kind, _ in makers]


def arrays(rows, kinds):
    """Sliced, so that offsets are exercised."""
    return [pa.array([None, *(row[at] for row in rows)], kind).slice(1) for at, kind in enumerate(kinds)]


@pytest.mark.parametrize("seed", range(60))
def test_rows_sort_and_group_as_tuples_do(seed):
    rng = random.Random(seed)
    rows, kinds = random_columns(rng, rng.choice([0, 1, 7, 1500]), nulls=seed % 2)
    comparable = [tuple((value is not None, value) for value in row) for row in rows]
    order, starts = groups(arrays(rows, kinds))
    assert order.tolist() == sorted(range(len(rows)), key=comparable.__getitem__)
    assert [comparable[at] for at in order[starts]] == sorted(set(comparable))


@pytest.mark.parametrize("seed", range(40))
def test_distinct_keys_come_once_and_in_order(seed):
    rows, kinds = random_columns(random.Random(seed), 50)
    found = SortedKeys.distinct(arrays(rows, kinds))
    assert found.columns == SortedKeys(arrays(sorted(set(rows)), kinds)).columns


def test_floats_order_as_in_java_and_nulls_lose_in_either_direction():
    column = pa.array([math.nan, 0.0, None, -0.0, -math.inf, math.inf, -1.5, -math.nan])
    assert stable_order(rank([column])).tolist() == [2, 4, 6, 3, 1, 5, 0, 7]
    assert stable_order(rank([column], descending=True)).tolist() == [2, 0, 7, 5, 1, 3, 6, 4]


@pytest.mark.parametrize("colliding", [False, True])
@pytest.mark.parametrize("seed", range(25))
def test_an_index_finds_exactly_the_keys_that_it_holds(seed, colliding, monkeypatch):
    if colliding:
        monkeypatch.setattr(keys, "_ODD", np.uint64(0))
    rng = random.Random(seed)
    rows, kinds = random_columns(rng, 120)
    held, wanted = sorted(set(rows[:80])), sorted(set(rows[40:]))
    index, probes = index_keys(SortedKeys(arrays(held, kinds))), SortedKeys(arrays(wanted, kinds))
    found, positions = index.find(probes, probes.between(held[0], held[-1]))
    expected = [(at, held.index(key)) for at, key in enumerate(wanted) if key in held]
    assert list(zip(found.tolist(), positions.tolist(), strict=True)) == expected
    assert [index.position(key) for key in wanted] == [held.index(key) if key in held else None for key in wanted]
    assert [index.keys()[at] for at in range(len(held))] == held
