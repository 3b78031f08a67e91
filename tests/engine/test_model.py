"""Random histories against a plain model: the engine and the library, under every merge engine and key type."""

import itertools
import os
from contextlib import contextmanager
from copy import deepcopy
from functools import partial
from random import Random
from typing import NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from anyio.from_thread import start_blocking_portal
from hypothesis import Phase, seed, settings
from hypothesis import strategies as st
from hypothesis.stateful import invariant, precondition, rule, run_state_machine_as_test

from rtd.engine.evolution import write_evolving
from rtd.errors import ConflictError, InvalidInputError, UnsupportedError
from rtd.format.buckets import partition_values
from rtd.format.definition import TableDefinition
from rtd.lake.check import check_table
from rtd.realtime import RealtimeContext, RealtimeWriter, open_table
from tests.support.engines import ENGINES, VALUES
from tests.support.histories import RANDOMS, Condition, Machine, assert_same
from tests.support.model import Model
from tests.support.tables import read, running, scan, table_folder

EXAMPLES = int(os.environ.get("RTD_MODEL_EXAMPLES", "4"))
FREE_COLUMNS = ("a", "s", "x", "y")
# `None` resets the option.
OPTIONS = {
    "target-file-size": ["300b", "128mb", None],
    "num-sorted-run.compaction-trigger": ["2", "7", None],
    "file.compression": ["snappy", "uncompressed", None],
    "metadata.stats-mode": ["none", "counts", "full", None],
    "changelog-producer": ["input", None],
}


class Tagged(NamedTuple):
    snapshot_id: int
    rows: list
    """What `as_of` gives, with the columns of that time."""
    today: Model
    """What a restore gives. It follows each change of columns."""


class Daemon(Machine):
    """The engine, with its jobs. Each job's step begins with a few other steps, so that it has rows to work on."""

    def __init__(self, engine_name, portal):
        super().__init__(engine_name, portal)
        self.tags = {}
        self.staged = None
        """A model of the new rows, while a replace is being staged."""
        self.numbers = itertools.count()

    def open(self):
        # With no time to stop, leaving the engine is a crash.
        self.engine = self.opened.enter_context(
            self.portal.wrap_async_context_manager(running(self.folder, stop_timeout_s=0))
        )
        if self.model is None:
            self.call(self.engine.create_table, "t", TableDefinition.from_json(self.definition))
        self.table = self.call(self.engine.table, "t")

    def send(self, rows):
        self.call(self.table.write, rows)

    def read(self, **arguments):
        return self.call(read, self.table, **arguments)

    def check(self):
        return self.call(self.table.check)

    @precondition(lambda self: self.engine_name in ("deduplicate", "partial-removal", "sums-with-removal"))
    @rule(random=RANDOMS)
    def delete(self, random):
        keys = self.rows(random, self.key, 3)
        self.call(self.table.write, self.arrow(keys, self.key), delete=True)
        for key in keys:
            self.model.write(key | {"_kind": "-D"})

    @precondition(lambda self: self.key)
    @rule(random=RANDOMS, count=st.sampled_from([1, 2, 10]))
    def lookup(self, random, count):
        keys = self.rows(random, self.key, count)
        expected = [self.model.by_key[key] for key in set(map(self.model.key_of, keys)) if key in self.model.by_key]
        assert_same(self.call(self.table.lookup, self.arrow(keys, self.key)), expected)

    @rule()
    def commit(self):
        self.call(self.table.commit)
        self.committed()

    @rule()
    def compact(self):
        self.call(self.table.compact)
        self.model.forget_tombstones()

    @rule()
    def crash(self):
        self.opened.close()
        self.open()
        self.committed()

    # Columns and options.

    @rule(random=RANDOMS)
    def alter(self, random, spared=None):
        free = [name for name in FREE_COLUMNS if name in self.types and name != spared]
        unused = [name for name in FREE_COLUMNS if name not in self.types]
        choices = [("add", None, name) for name in unused] + [("drop", name, None) for name in free]
        choices += [("rename", old, new) for old in free for new in unused]
        choices += [("retype", name, name) for name in free if self.types[name] == "INT"]
        verb, old, new = random.choice(choices)
        kind = {"add": "INT", "retype": "BIGINT"}.get(verb, self.types.get(old))
        change = {"drop": old, "rename": {"from": old, "to": new}}.get(verb, {"name": new, "type": kind})
        self.call(self.table.alter, [{verb: change}])
        self.altered(old, new, kind)

    def altered(self, old, new, kind):
        self.types.pop(old, None)
        self.types |= {new: kind} if new else {}
        if old != new:
            for model in filter(None, (self.model, self.staged, *(tag.today for tag in self.tags.values()))):
                model.rename(old, new)
        self.committed()

    @rule(random=RANDOMS)
    def evolve(self, random):
        choices = [(None, name, "INT") for name in FREE_COLUMNS if name not in self.types]
        choices += [(name, name, "BIGINT") for name in FREE_COLUMNS if self.types.get(name) == "INT"]
        if not choices:
            return
        self.lead_in(random)
        old, new, kind = random.choice(choices)
        self.altered(old, new, kind)
        rows = self.rows(random, self.types, 3)
        rows[0][new] = VALUES[kind][-1]
        self.call(write_evolving, self.table, self.arrow(rows, self.types))
        for row in rows:
            self.model.write(row)
        assert {
            field.name: str(field.type).removesuffix(" NOT NULL") for field in self.table.schema.fields
        } == self.types

    @rule(random=RANDOMS)
    def change_option(self, random):
        option, values = random.choice(list(OPTIONS.items()))
        value = random.choice(values)
        if value and (self.key or option != "changelog-producer"):
            self.call(self.table.alter, [{"set": {"option": option, "value": value}}])
            assert self.table.schema.raw_options[option] == value
        else:
            self.call(self.table.alter, [{"reset": option}])
        self.committed()

    @rule(random=RANDOMS)
    def change_buckets(self, random):
        self.lead_in(random)
        if "bucket" not in self.definition["options"]:
            with pytest.raises(UnsupportedError, match="bucket"):
                self.call(self.table.alter, [{"set": {"option": "bucket", "value": 2}}])
            return
        buckets = random.choice([count for count in (1, 2, 3, 5) if count != self.table.schema.options.buckets])
        has_racing_write = random.random() < 0.5
        if has_racing_write:  # Vectors forget a tombstone at a commit, which must not fall on either side of the write.
            self.commit()
        job = self.call(self.table.alter, [{"set": {"option": "bucket", "value": buckets}}], wait=False)
        if has_racing_write:
            self.write(random, 12)
        self.call(self.table.running.jobs.find(job["id"]).outcome)
        self.commit()
        assert self.table.schema.options.buckets == buckets

    # Jobs that take rows away.

    def lead_in(self, random):
        for step in random.choice([(), ("write",), ("write", "commit"), ("write", "commit", "write")]):
            self.write(random, 12) if step == "write" else self.commit()

    def job_condition(self, random):
        return self.condition(random, "p" if "p" in self.types and random.random() < 0.3 else None)

    @contextmanager
    def perform(self, random, job, *arguments):
        """Yield the job's document. Sometimes the job is then retried, which must not undo a later write."""
        call = {"producer": "model", "sequence": next(self.numbers)}
        document = self.call(getattr(self.table.jobs, job), *arguments, **call)
        assert document["state"] == "done"
        yield document
        self.committed()
        assert_same(self.read(committed=True), self.model.rows, job)
        if random.random() < 0.4:
            self.write(random, 12)
            self.crash() if random.random() < 0.5 else self.commit()
            self.call(getattr(self.table.jobs, job), *arguments, **call)

    @rule(random=RANDOMS)
    def delete_where(self, random):
        self.lead_in(random)
        condition = self.job_condition(random)
        with self.perform(random, "delete_where", condition.text) as job:
            count = self.model.delete_where(condition.test, whole_partitions=condition.takes_whole_partitions)
            assert job["rows"] == count or (job["rows"] is None and condition.takes_whole_partitions)

    @rule(random=RANDOMS)
    def expire(self, random):
        """Which rows and partitions are old is tested with a clock elsewhere. Here any of them may be."""
        self.lead_in(random)
        condition = self.job_condition(random)

        def choose(version, schema):
            partitions = {bucket.partition for bucket in version.buckets}
            return {partition for partition in partitions if condition.test(partition_values(schema, partition))}

        if condition.takes_whole_partitions:
            job = self.call(self.table.jobs.expire_partitions, choose)
        else:
            job = self.call(self.table.jobs.expire_rows, condition.text)
        count = self.model.remove(condition.test, whole_partitions=condition.takes_whole_partitions)
        assert job["rows"] == count or (job["rows"] is None and condition.takes_whole_partitions)
        self.committed()

    @rule(random=RANDOMS)
    def purge(self, random):
        self.lead_in(random)
        if self.tags:
            with pytest.raises(ConflictError, match=min(self.tags)):
                self.call(self.table.jobs.purge)
            self.holds_the_models_rows()
        while self.tags:
            self.call(self.table.tags.delete, self.tags.popitem()[0])
        self.call(self.table.jobs.purge)
        self.model.forget_tombstones()
        stored = [pq.read_metadata(path).num_rows for path in table_folder(self.folder).rglob("data-*.parquet")]
        assert sum(stored) == len(self.model.rows)

    # Replaces.

    def rows_for(self, random, condition, count, *, meeting=True):
        """Rows that meet the condition, or that do not. There are none if no value of its column would do."""
        rows = self.rows(random, self.types, count)
        name = condition.column
        if name is None:
            return rows if meeting else []
        values = [value for value in self.choices(name) if condition.test({name: value}) == meeting]
        return [row | {name: random.choice(values)} for row in rows] if values else []

    def refuses_a_row_outside(self, random, condition, send):
        if outside := self.rows_for(random, condition, 1, meeting=False):
            with pytest.raises(InvalidInputError, match="does not meet the condition"):
                self.call(send, self.arrow(self.rows_for(random, condition, 2) + outside, self.types))

    @rule(random=RANDOMS)
    def replace(self, random):
        self.lead_in(random)
        condition = self.job_condition(random) if random.random() < 0.8 else Condition()
        rows = self.rows_for(random, condition, random.choice([0, 3, 12]))
        new = self.model.emptied()
        for row in rows:
            new.write(row)
        self.refuses_a_row_outside(random, condition, partial(self.table.jobs.replace, where=condition.text))
        if not all(map(condition.test, new.rows)):
            with pytest.raises(InvalidInputError, match="merge into a row that does not meet"):
                self.call(self.table.jobs.replace, self.arrow(rows, self.types), condition.text)
            self.commit()
            return
        with self.perform(random, "replace", self.arrow(rows, self.types), condition.text) as job:
            self.model.replace(new, condition.test, whole_partitions=condition.takes_whole_partitions)
            assert job["rows"] == len(rows)

    @rule(random=RANDOMS)
    def replace_in_stages(self, random):
        self.lead_in(random)
        condition = self.job_condition(random) if random.random() < 0.8 else Condition()
        jobs = self.table.jobs
        job_id = self.call(jobs.begin_replace, condition.text)["id"]
        new = self.staged = self.model.emptied()
        count = 0
        for _ in range(random.randint(1, 3)):
            rows = self.rows_for(random, condition, 6)
            self.call(jobs.stage, job_id, self.arrow(rows, self.types))
            for row in rows:
                new.write(row)
            count += len(rows)
            meanwhile = [
                partial(self.write, random, 8),
                partial(self.write_and_commit, random),
                partial(self.alter, random, condition.column),
                partial(self.refuses_a_row_outside, random, condition, partial(jobs.stage, job_id)),
                self.compact,
            ]
            random.choice(meanwhile)()
        self.staged = None
        self.holds_the_models_rows()
        ending = random.choice(["finish"] * 6 + ["cancel", "crash"])
        if ending == "crash":
            self.crash()
        elif ending == "cancel":
            assert self.call(jobs.cancel, job_id)["state"] == "cancelled"
        elif all(map(condition.test, new.rows)):
            assert self.call(jobs.finish_replace, job_id, count)["rows"] == count
            self.model.replace(new, condition.test, whole_partitions=condition.takes_whole_partitions)
            self.committed()
        else:
            with pytest.raises(InvalidInputError, match="merge into a row that does not meet"):
                self.call(jobs.finish_replace, job_id)
            self.call(jobs.cancel, job_id)
            self.commit()

    # Tags, time travel and undo.

    @rule(random=RANDOMS)
    def tag(self, random):
        self.lead_in(random)
        if len(self.tags) > 1:
            name = random.choice(list(self.tags))
            assert self.call(self.table.tags.delete, name)["deleted"]
            del self.tags[name]
        self.new_tag()

    def new_tag(self):
        name = f"tag-{next(self.numbers)}"
        snapshot_id = self.call(self.table.tags.create, name)["snapshot_id"]
        self.committed()
        self.tags[name] = Tagged(snapshot_id, deepcopy(self.model.rows), deepcopy(self.model))
        return name

    @invariant()
    def the_oldest_tag_keeps_its_rows(self):
        for name, tag in itertools.islice(self.tags.items(), 1):
            assert_same(self.read(as_of=name), tag.rows, name)

    @rule(random=RANDOMS)
    def restore(self, random):
        if not self.tags:
            self.tag(random)
        name = random.choice(list(self.tags))
        random.choice([self.alter, self.write_and_commit, self.delete_where, self.change_buckets])(random)
        undo = [self.new_tag()] if random.random() < 0.5 else []
        for tag_name in (name, *undo):
            tag = self.tags[tag_name]
            as_of = random.choice([tag_name, tag.snapshot_id])
            assert_same(self.read(as_of=as_of), tag.rows, as_of)
            with self.perform(random, "restore", as_of) as job:
                self.model = deepcopy(tag.today)
                assert job["rows"] in (None, len(tag.rows))


class Library(Machine):
    """Reaches what the daemon passes through at once: sealed and prepared rows, and level 0 that is not lifted."""

    def open(self):
        opening = open_table(self.folder / "lake", "t", create=self.definition)
        self.table = self.opened.enter_context(self.portal.wrap_async_context_manager(opening))
        self.context = RealtimeContext(self.table)
        self.writer = RealtimeWriter(self.context)
        self.prepared = []
        if self.model is None:
            self.input = []
        for rows in self.input:
            self.call(self.writer.write, rows, replay=True)

    def send(self, rows):
        start = sum(map(len, self.input))
        self.input.append(rows.add_column(0, "_REALTIME_OFFSET", pa.array(range(start, start + len(rows)), pa.int64())))
        self.call(self.writer.write, self.input[-1])

    def read(self, **arguments):
        return self.call(scan, self.context, **arguments)

    def check(self):
        return self.call(check_table, self.table)

    @rule(back=st.integers(0, 10))
    def seal(self, back):
        self.call(self.writer.seal, max(0, sum(map(len, self.input)) - back))

    @rule(back=st.integers(0, 10))
    def prepare(self, back):
        self.prepared += self.call(self.writer.prepare_commit_with_progress, max(0, sum(map(len, self.input)) - back))

    @rule()
    def publish_without_lifting(self):
        self.call(self.writer.commit_with_progress, self.prepared, lift=False)
        self.prepared = []

    @rule()
    def refresh(self):
        self.call(self.writer.refresh_committed_snapshot)

    @rule()
    def commit(self):
        self.prepare(0)
        self.call(self.writer.commit_with_progress, self.prepared)
        self.prepared = []
        self.committed()

    @rule()
    def crash(self):
        self.opened.close()
        self.open()


@pytest.fixture
def portal(monkeypatch):
    for module in ("rtd.format.data_files", "rtd.lake.bucket_reader"):  # So that a few rows span row groups.
        monkeypatch.setattr(f"{module}.ROW_GROUP_ROWS", 3)
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)  # These crashes leave the machine running.
    with start_blocking_portal() as running_portal:
        yield running_portal


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize("driver", [Daemon, Library])
def test_every_history_agrees_with_the_model(driver, engine, portal):
    machine = seed(f"{engine} {driver.__name__}")(lambda: driver(engine, portal))
    # A job's step is several in one, and the next test has them all. So only a longer run gives the daemon more.
    examples, steps = (2, 6) if driver is Daemon and EXAMPLES <= 4 else (EXAMPLES, 20)
    limits = settings(
        max_examples=examples, stateful_step_count=steps, phases=[Phase.generate], report_multiple_bugs=False
    )
    run_state_machine_as_test(machine, settings=limits)


@pytest.mark.parametrize("engine", ENGINES)
def test_a_history_of_every_job_agrees_with_the_model(engine, portal):
    """A few random histories may leave a job out."""
    random = Random(engine)
    machine = Daemon(engine, portal)
    steps = [machine.delete_where, machine.replace, machine.replace_in_stages, machine.restore, machine.purge]
    steps += [machine.expire, machine.change_buckets, machine.change_option, machine.evolve, machine.alter]
    steps += [machine.scan_with_filter_and_projection, lambda _: machine.crash(), lambda _: machine.compact()]
    try:
        machine.create(random)
        machine.tag(random)
        steps += [partial(machine.lookup, count=10)] if machine.key else []
        for step in random.sample(steps, len(steps)):
            step(random)
            machine.holds_the_models_rows()
            machine.the_oldest_tag_keeps_its_rows()
    finally:
        machine.teardown()
