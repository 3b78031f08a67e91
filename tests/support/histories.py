"""Random tables, rows and conditions, and the steps of a history that need only writes and reads."""

import shutil
import tempfile
from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack
from datetime import UTC, date, datetime, time
from decimal import Decimal
from functools import partial
from pathlib import Path
from typing import NamedTuple

import pyarrow as pa
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, rule

from rtd.format.types import parse_type
from tests.support.engines import COLUMNS, ENGINES, VALUES
from tests.support.model import Model
from tests.support.rust_reader import read_table
from tests.support.tables import definition, table_folder

RANDOMS = st.randoms(use_true_random=True)
TEXTS = ["", "a", "a\0", "abcdefg", "abcdefgh", "abcdefghi", "é", "\U0010ffff" * 130, "z" * 200]
KEY_VALUES = {
    "BOOLEAN": [False, True],
    "TINYINT": [-128, -1, 0, 1, 127],
    "SMALLINT": [-32768, -1, 0, 300, 32767],
    "INT": [-(2**31), -1, 0, 1, 2, 3, 2**31 - 1],
    "BIGINT": [-(2**63), -1, 0, 1, 2, 2**40, 2**63 - 1],
    "STRING": TEXTS,
    "BYTES": [b"", b"\0", b"\0\0", b"\xff", b"\x80" * 8, b"\x7f" * 9],
    "DATE": [date(1, 1, 1), date(1969, 12, 31), date(1970, 1, 1), date(2024, 2, 29)],
    "TIME(3)": [time(0), time(0, 0, 0, 1000), time(23, 59, 59)],
    "DECIMAL(10, 2)": [Decimal(text) for text in ("-1.50", "0.00", "0.01", "99999999.99")],
    "DECIMAL(30, 2)": [Decimal(text) for text in ("-1.28", "0.00", "1.28", "1" * 28 + ".00", "-" + "1" * 28 + ".00")],
    "TIMESTAMP(3)": [datetime(1969, 12, 31, 23, 59, 59, 999000), datetime(1970, 1, 1), datetime(2024, 1, 1)],
    "TIMESTAMP(6)": [
        datetime(1969, 12, 31, 23, 59, 59, 999999),
        datetime(1970, 1, 1),
        datetime(2024, 1, 1, 0, 0, 0, 1),
    ],
    "TIMESTAMP(6) WITH LOCAL TIME ZONE": [datetime(1960, 1, 1, tzinfo=UTC), datetime(2024, 1, 1, tzinfo=UTC)],
}


def random_table(random, engine):
    key_types = random.choices(list(KEY_VALUES), k=random.randint(1, 2))
    keys = {f"k{at}": kind for at, kind in enumerate(key_types)}
    partition = {"p": "STRING"} if random.random() < 0.5 else {}
    options = ENGINES[engine][0] | {
        "target-file-size": random.choice(["300b", "128mb"]),
        "num-sorted-run.compaction-trigger": random.choice(["2", "5"]),
        "manifest.merge-min-count": "4",
        "snapshot.num-retained.min": "2",
        "snapshot.num-retained.max": "2",
        "realtime.store.stats-mode": random.choice(["none", "full"]),
    }
    if engine == "append":
        options |= random.choice([{}, {"bucket": "2", "bucket-key": ",".join(keys)}])
        return definition(COLUMNS | keys | partition, (), partition, options)
    options["bucket"] = random.choice(["1", "3"])
    options["deletion-vectors.enabled"] = "false" if engine == "first-row" else random.choice(["true", "false"])
    return definition(COLUMNS | keys | partition, [*partition, *reversed(keys)], partition, options)


def assert_same(found, expected, about=""):
    """Arrow rows and dicts are the same rows, in any order."""
    ours = _multiset(found.to_pylist())
    theirs = _multiset(expected)
    assert ours == theirs, f"{about}\nextra: {list(ours - theirs)}\nmissing: {list(theirs - ours)}"


def _multiset(rows):
    return Counter(repr(sorted((name, _plain(value)) for name, value in row.items())) for row in rows)


def _plain(value):
    return value.isoformat() if isinstance(value, datetime) else value


class Condition(NamedTuple):
    """SQL text, and the same test in Python. Without a column, every row passes."""

    column: str | None = None
    text: str | None = None
    test: Callable[[dict], bool] = lambda row: True

    @property
    def takes_whole_partitions(self):
        return self.column in (None, "p")


class Machine(RuleBasedStateMachine):
    """The rules that do not depend on how the table is driven."""

    def __init__(self, engine_name, portal):
        super().__init__()
        self.engine_name, self.portal = engine_name, portal
        self.folder = Path(tempfile.mkdtemp())
        self.opened = ExitStack()
        self.model = None

    def call(self, function, *arguments, **keywords):
        return self.portal.call(partial(function, *arguments, **keywords))

    @initialize(random=RANDOMS)
    def create(self, random):
        self.definition = random_table(random, self.engine_name)
        print(self.definition)  # pytest shows it after a failure.
        self.types = {column["name"]: column["type"] for column in self.definition["columns"]}
        self.key = self.definition["primary_key"]
        self.has_vectors = self.definition["options"].get("deletion-vectors.enabled") == "true"
        self.open()
        self.model = Model(self.types, self.key, self.definition["options"])

    def choices(self, name):
        return ["x/y", "", " "] if name == "p" else (KEY_VALUES if name.startswith("k") else VALUES)[self.types[name]]

    def rows(self, random, names, count):
        return [{name: random.choice(self.choices(name)) for name in names} for _ in range(count)]

    def arrow(self, rows, names):
        return pa.Table.from_pylist(
            rows, pa.schema([(n, parse_type(self.types.get(n, "STRING")).arrow) for n in names])
        )

    @rule(random=RANDOMS, count=st.sampled_from([1, 3, 12, 30]))
    def write(self, random, count):
        rows = [
            row | {"_kind": random.choice(ENGINES[self.engine_name][1])} for row in self.rows(random, self.types, count)
        ]
        self.send(self.arrow(rows, [*self.types, "_kind"]))
        for row in rows:
            self.model.write(row)

    @rule(random=RANDOMS)
    def write_and_commit(self, random):
        self.write(random, 8)
        self.commit()

    @rule(random=RANDOMS)
    def scan_with_filter_and_projection(self, random):
        conditions = [self.condition(random) for _ in range(random.choice([1, 1, 2]))]
        word, join = random.choice([(" AND ", all), (" OR ", any)])
        columns = random.sample(list(self.types), random.randint(1, 3))
        expected = [
            {name: row[name] for name in columns}
            for row in self.model.rows
            if join(condition.test(row) for condition in conditions)
        ]
        where = word.join(condition.text for condition in conditions)
        assert_same(self.read(where=where, columns=columns), expected, where)
        assert self.read(where=where, columns=[]).num_rows == len(expected)
        assert self.read(where=where, limit=2).num_rows == min(2, len(expected))

    def condition(self, random, name=None):
        name = name or random.choice([name for name, kind in self.types.items() if kind != "ARRAY<INT>"])
        value = random.choice(self.choices(name))
        if value is None:
            return Condition(name, f"{name} IS NULL", lambda row: row[name] is None)
        symbol, test = random.choice(
            [("=", value.__eq__), ("<", value.__gt__), (">=", value.__le__), ("<>", value.__ne__)]
        )
        literal = (
            f"x'{value.hex()}'"
            if isinstance(value, bytes)
            else value
            if isinstance(value, int | Decimal)
            else f"'{value}'"
        )
        return Condition(name, f"{name} {symbol} {literal}", lambda row: row[name] is not None and test(row[name]))

    @invariant()
    def holds_the_models_rows(self):
        if self.model:
            assert_same(self.read(), self.model.rows)
            assert self.read(columns=[]).num_rows == len(self.model.rows)

    def committed(self):
        if self.has_vectors:
            self.model.forget_tombstones()

    def teardown(self):
        try:
            if self.model:
                self.commit()
                assert self.check() == []
                assert_same(self.read(committed=True), self.model.rows)
                if self.engine_name in ("deduplicate", "append", "partial-update", "first-row"):
                    assert_same(read_table(table_folder(self.folder)), self.model.rows)
        finally:
            self.opened.close()
            shutil.rmtree(self.folder)
