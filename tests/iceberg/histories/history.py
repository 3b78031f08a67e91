"""One table's random history, beside a model of its rows."""

import itertools
import operator
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from copy import deepcopy
from functools import partial
from http.client import HTTPException
from random import Random
from typing import NamedTuple

import pyarrow as pa

from rtd.errors import NotFoundError
from tests.support.daemon import eventually
from tests.support.engines import aggregating
from tests.support.histories import Condition, assert_same
from tests.support.model import Model

OLD_DAY, OLD_S = "2001-01-01", 10**9
COLUMNS = {"p": "STRING", "k": "INT", "v": "BIGINT", "s": "STRING", "t": "INT"}
VALUES = {
    "p": [OLD_DAY, "2037-01-01", "2037-01-02"],
    "k": range(-3, 12),
    "v": range(-50, 50),
    "s": [None, "", "a", "é", "a text that is longer than its bounds", "a text that is longer than others"],
    "t": [OLD_S, *[2**31 - 1] * 4],
}
FREE_COLUMNS = ("x", "y")
FREE_VALUES = {"INT": [None, -1, 0, 7], "BIGINT": [None, -(2**40), 7, 2**40]}
VECTORS = {"deletion-vectors.enabled": "true"}
KEYED = {"bucket": "2"} | VECTORS
# Each shape has a primary key or none, partition columns, and options.
SHAPES = {
    "keyed": (["k"], [], KEYED),
    "partitioned": (["p", "k"], ["p"], KEYED),
    "append-vectors": ([], ["p"], {"bucket": "2", "bucket-key": "k"} | VECTORS),
    "first-row": (["p", "k"], ["p"], {"bucket": "2", "merge-engine": "first-row"}),
    "aggregation": (["p", "k"], ["p"], KEYED | aggregating(v="sum")),
    "append": ([], [], {}),
    "partial-update": (["k"], [], KEYED | {"merge-engine": "partial-update"}),
}
OPTIONS = {
    "snapshot.num-retained.max": ["2", "2", "6", "1000"],
    "rtd.iceberg.snapshots-max": ["1", "4", "100"],
    "num-sorted-run.compaction-trigger": ["2", "5"],
    "target-file-size": ["300b", "128mb", "128mb"],
    "metadata.stats-mode": ["truncate(16)", "truncate(16)", "full", "counts"],
}
COMPARISONS = {"=": operator.eq, "<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}


class Tagged(NamedTuple):
    snapshot_id: int
    rows: list
    today: Model
    """What a restore gives. It follows each change of columns."""


def setting(option, value):
    return {"set": {"option": option, "value": value}}


class History:
    """Each step ends with everything committed. Most begin with writes that are not, which no reader may see yet."""

    def __init__(self, seed, daemon, database, witness):
        self.random = Random(seed)
        self.daemon, self.database, self.witness = daemon, database, witness
        self.story = []
        self.counts = Counter()
        self.format = ["v3", "v2"][seed % 2]
        key, self.partition, options = list(SHAPES.values())[seed % len(SHAPES)]
        options = options | {"snapshot.num-retained.min": "1", "rtd.iceberg": self.format}
        options |= {option: self.random.choice(values) for option, values in OPTIONS.items()}
        self.story.append(f"key {key}, partitions {self.partition}, options {options}")
        self.table = database.create_table("t", COLUMNS, primary_key=key, partition_by=self.partition, options=options)
        self.types = dict(COLUMNS)
        self.has_buckets = "bucket" in options
        self.model = Model(COLUMNS, key, options)
        self.committed = []
        """The model's rows as of the last commit."""
        self.earlier = {}
        """What a tag would hold of each snapshot that a write has made."""
        self.tags = {}
        self.numbers = itertools.count()

    def play(self, count):
        """Steps are dealt from a shuffled deck, so a history as long as the deck has each kind."""
        deck = [self.upsert] * 3 + [self.alter, self.tag] * 2
        deck += [self.delete_where, self.replace, self.restore, self.compact, self.purge, self.edit, self.untag]
        deck += [self.change_option, self.switch, self.restart, self.kill]
        deck += [self.change_buckets] * self.has_buckets + [self.expire_partitions] * bool(self.partition)
        deck += [self.expire_rows] * bool(self.model.key)
        deals = (self.random.sample(deck, len(deck)) for _ in itertools.count())
        self.agree()
        for step in itertools.islice(itertools.chain([self.upsert], itertools.chain.from_iterable(deals)), count):
            self.story.append(step.__name__)
            self.counts[step.__name__] += 1
            oldest = self.table.snapshots()[:1]
            step()
            self.settle()
            if oldest and step not in (self.purge, self.switch):
                self.counts["expiries of snapshots"] += oldest != self.table.snapshots()[:1]
        self.set_format(self.format or "v3")
        self.settle()
        self.witness.look(lambda metadata, table: [self.witness.read_again(table, it) for it in metadata["snapshots"]])
        assert self.table.check() == []

    # Comparing.

    def settle(self):
        """The reply has come of a call that commits every row."""
        self.committed = deepcopy(self.model.rows)
        self.agree()

    def agree(self):
        """Iceberg is read first, so that publishing gets no time beyond the reply."""
        if self.format:
            self.witness.look(self.examine)
            self.counts["comparisons"] += 1
        else:
            left = self.witness.sizes("iceberg/metadata/")
            assert not left, left
        assert_same(self.table.read(committed=True), self.committed, "rtd differs from the model")

    def examine(self, metadata, table):
        assert f"v{metadata['format-version']}" == self.format
        assert table.schema().column_names == list(self.types)
        assert_same(table.scan().to_arrow(), self.committed, "Iceberg differs from the model")
        conditions = [self.condition() for _ in range(self.random.randint(1, 2))]
        word, join = self.random.choice([(" AND ", all), (" OR ", any)])
        where = word.join(condition.text for condition in conditions)
        expected = [row for row in self.committed if join(condition.test(row) for condition in conditions)]
        assert_same(table.scan(where).to_arrow(), expected, f"Iceberg differs from the model where {where}")
        assert_same(self.table.read(where, committed=True), expected, f"rtd differs from the model where {where}")

        snapshots = {snapshot["snapshot-id"]: snapshot for snapshot in metadata["snapshots"]}
        for snapshot in snapshots.values():
            if not self.witness.has_seen(snapshot):
                self.compare_past(snapshot, self.witness.rows_at(table, snapshot))
        shown = {name: ref["snapshot-id"] for name, ref in metadata["refs"].items() if ref["type"] == "tag"}
        assert shown == {name: tag.snapshot_id for name, tag in self.tags.items()}
        for name, tag in self.tags.items():
            rows = self.witness.rows_at(table, snapshots[tag.snapshot_id]).select(list(COLUMNS))
            assert_same(rows, [{column: row[column] for column in COLUMNS} for row in tag.rows], name)
        if snapshots:
            self.witness.read_again(table, self.random.choice(metadata["snapshots"]))

    def compare_past(self, snapshot, rows):
        """Where Iceberg's history begins after an alter, its first snapshot has the later columns."""
        number = snapshot["snapshot-id"]
        with suppress(NotFoundError):  # It has just expired.
            expected = self.table.read(as_of=number)
            schemas = {kept["id"]: kept["schema_id"] for kept in self.table.snapshots()}
            schemas |= {tag["snapshot_id"]: tag["schema_id"] for tag in self.table.tags()}
            if schemas.get(number) != snapshot["schema-id"]:
                rows, expected = rows.select(list(COLUMNS)), expected.select(list(COLUMNS))
            assert_same(rows, expected.to_pylist(), f"Iceberg differs from rtd at snapshot {number}")

    # Rows and conditions.

    def choices(self, name):
        return VALUES.get(name) or FREE_VALUES[self.types[name]]

    def rows(self, count):
        return [{name: self.random.choice(self.choices(name)) for name in self.types} for _ in range(count)]

    def arrow(self, rows, names=None):
        kinds = {"STRING": pa.string(), "INT": pa.int32(), "BIGINT": pa.int64()}
        return pa.Table.from_pylist(rows, pa.schema((name, kinds[self.types[name]]) for name in names or self.types))

    def condition(self, name=None):
        """Its text means the same to rtd and to pyiceberg."""
        name = name or self.random.choice(list(self.types))
        value = self.random.choice(self.choices(name))
        if value is None:
            return Condition(name, f"{name} IS NULL", lambda row: row[name] is None)
        symbol, test = self.random.choice(list(COMPARISONS.items()))
        text = f"{name} {symbol} {value!r}"
        if isinstance(value, int) and abs(value) > 2**31:  # In a file of INTs, pyiceberg takes this for always true.
            text = f"({text} AND {name} IS NOT NULL)"
        return Condition(name, text, lambda row: row[name] is not None and test(row[name], value))

    def job_condition(self):
        condition = self.condition("p" if self.random.random() < 0.3 else None)
        self.story.append(f"  where {condition.text}")
        return condition

    def write(self, **options):
        rows = self.rows(self.random.choice([1, 8, 30]))
        if self.model.key and self.model.engine == "deduplicate" and self.random.random() < 0.3:
            self.table.delete(self.arrow(rows[:6], self.model.key), **options)
            rows = [row | {"_kind": "-D"} for row in rows[:6]]
        else:
            self.table.write(self.arrow(rows), **options)
        for row in rows:
            self.model.write(row)

    def lead_in(self):
        for _ in range(self.random.randint(0, 2)):
            self.write()

    def change(self, *changes):
        self.story.append(f"  {changes}")
        self.table.alter(changes)

    # Steps.

    def upsert(self):
        self.write()
        if self.random.random() < 0.2:
            self.agree()
        if self.random.random() < 0.5:
            self.write(ack="committed")
        else:
            snapshot_id = self.table.commit()
            self.earlier[snapshot_id] = Tagged(snapshot_id, deepcopy(self.model.rows), deepcopy(self.model))

    def delete_where(self):
        self.lead_in()
        condition = self.job_condition()
        self.table.delete_where(condition.text)
        self.model.remove(condition.test)

    def replace(self):
        self.lead_in()
        condition = self.job_condition() if self.random.random() < 0.8 else Condition()
        rows = list(filter(condition.test, self.rows(20)))
        if self.model.key:  # Rows that merge might no longer meet the condition.
            rows = list({self.model.key_of(row): row for row in rows}.values())
        new = self.model.emptied()
        for row in rows:
            new.write(row)
        self.table.replace(self.arrow(rows), condition.text)
        self.model.replace(new, condition.test)

    def edit(self):
        """A statement that fits in the log is durable when it returns, and any other is committed."""
        condition = self.job_condition()
        if self.random.random() < 0.7:
            self.database.execute(f"UPDATE t SET v = v + 1 WHERE {condition.text}")
            for row in filter(condition.test, self.model.rows):
                row["v"] += 1
        else:
            self.database.execute(f"DELETE FROM t WHERE {condition.text}")
            self.model.remove(condition.test)
        state = self.table.describe()
        if state["committed_offset"] == state["offset"]:
            self.committed = deepcopy(self.model.rows)
        self.agree()
        self.table.commit()

    def compact(self):
        self.lead_in()
        self.table.compact()

    def alter(self):
        self.lead_in()
        free = [name for name in FREE_COLUMNS if name in self.types]
        unused = [name for name in FREE_COLUMNS if name not in self.types]
        choices = [("add", None, name) for name in unused] + [("drop", name, None) for name in free]
        choices += [("rename", old, new) for old in free for new in unused]
        choices += [("retype", name, name) for name in free if self.types[name] == "INT"] * 2
        verb, old, new = self.random.choice(choices)
        kind = {"add": "INT", "retype": "BIGINT"}.get(verb, self.types.get(old))
        self.change({verb: {"drop": old, "rename": {"from": old, "to": new}}.get(verb, {"name": new, "type": kind})})
        self.types = {new if name == old else name: other for name, other in self.types.items()} | {new: kind}
        self.types.pop(None, None)
        if old != new:
            for model in (self.model, *(tag.today for tag in (*self.tags.values(), *self.earlier.values()))):
                model.rename(old, new)

    def change_option(self):
        self.lead_in()
        self.change(*(setting(option, self.random.choice(values)) for option, values in OPTIONS.items()))

    def change_buckets(self):
        self.lead_in()
        self.change(setting("bucket", self.random.choice([1, 2, 3])))
        self.table.commit()  # The table may have had that many already.

    def switch(self):
        """Switch to the other version, or off for a few steps."""
        self.lead_in()
        if self.random.random() < 0.6:
            self.set_format(None)
            for step in self.random.sample([self.upsert, self.tag, self.alter, self.purge, self.delete_where], 2):
                self.settle()
                self.story.append(f"  {step.__name__}")
                step()
            self.settle()
        self.set_format(self.random.choice([other for other in ("v2", "v3") if other != self.format]))

    def set_format(self, name):
        self.change(setting("rtd.iceberg", name) if name else {"reset": "rtd.iceberg"})
        self.format = name

    def expire_partitions(self):
        self.expire("p", OLD_DAY, {"partition.expiration-time": "1 d"})

    def expire_rows(self):
        self.expire("t", OLD_S, {"record-level.expire-time": "1 d", "record-level.time-field": "t"})

    def expire(self, column, old, options):
        """No reply tells of an expiry, but its job does."""
        self.lead_in()
        self.change(*itertools.starmap(setting, options.items()))
        is_gone = partial(self.table.count, f"{column} = {old!r}")
        eventually(lambda: not is_gone() and all(job["state"] in ("done", "cancelled") for job in self.table.jobs()))
        self.model.remove(lambda row: row[column] == old)
        self.settle()
        self.change(*({"reset": option} for option in options))

    def tag(self):
        """Some tags are of an earlier snapshot, which Iceberg's history may have let go."""
        name = f"tag-{next(self.numbers)}"
        if self.earlier and self.random.random() < 0.4:
            snapshot_id = self.random.choice(list(self.earlier)[-3:])
            with suppress(NotFoundError):  # It has expired.
                self.table.tag(name, snapshot_id)
                self.tags[name] = deepcopy(self.earlier[snapshot_id])
                return
        self.lead_in()
        snapshot_id = self.table.tag(name)["snapshot_id"]
        self.tags[name] = Tagged(snapshot_id, deepcopy(self.model.rows), deepcopy(self.model))

    def untag(self):
        if self.tags:
            name = self.random.choice(list(self.tags))
            assert self.table.untag(name)
            del self.tags[name]

    def restore(self):
        if not self.tags:
            for step in (self.tag, self.upsert):
                step()
                self.settle()
        self.lead_in()
        name = self.random.choice(list(self.tags))
        self.table.restore(name)
        self.model = deepcopy(self.tags[name].today)

    def purge(self):
        while self.tags:
            self.untag()
        self.lead_in()
        self.table.purge()
        assert self.format or not self.witness.sizes("iceberg/")

    def restart(self):
        self.lead_in()
        assert self.daemon.stop() == 0
        self.committed = deepcopy(self.model.rows)
        self.witness.look(lambda _, table: assert_same(table.scan().to_arrow(), self.committed, "after a stop"))
        self.daemon.start()

    def kill(self):
        """`kill -9` comes before a commit, or soon after one of its snapshots has landed."""
        self.write()
        latest = self.table.describe()["snapshot_id"]
        snapshots = self.random.choice([0, 1, 1, 1, 2 if self.model.key else 1])
        delay_s = self.random.choice([0, 0, 0.002, 0.005, 0.02])
        with ThreadPoolExecutor(1) as pool:
            if snapshots:
                commit = pool.submit(self.daemon.http.post, "/v1/tables/t/commit")
                while not commit.done() and not self.witness.has(f"snapshot/snapshot-{latest + snapshots}"):
                    time.sleep(0.001)
                time.sleep(delay_s)
            self.daemon.kill()
        is_answered = False
        if snapshots:
            with suppress(ConnectionError, HTTPException):
                is_answered = bool(commit.result().ok())
        self.counts["kills within a commit"] += bool(snapshots and not is_answered)
        rows = self.witness.look(lambda _, table: table.scan().to_arrow())
        if is_answered or not _are_same(rows, self.committed):
            assert_same(rows, self.model.rows, "after a kill, Iceberg shows neither the old rows nor the new")
        self.daemon.start()
        # No request is needed for Iceberg to catch up.
        eventually(lambda: _are_same(self.witness.look(lambda _, table: table.scan().to_arrow()), self.model.rows))
        self.table.commit()


def _are_same(found, expected):
    try:
        assert_same(found, expected)
    except AssertionError:
        return False
    return True
