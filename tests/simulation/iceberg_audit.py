"""Watches what Iceberg's readers would see after each change to the store, and compares it with Paimon's snapshots."""

import json
import re
from collections import Counter
from typing import NamedTuple

import anyio

from rtd.engine.ownership import Foreign
from rtd.lake.metadata import DROP_MARKER
from rtd.lake.version import TENURE_PROPERTY
from tests.simulation.faults import Fault
from tests.simulation.iceberg_reader import HINT, ICEBERG, IcebergReader, metadata_path, number_of
from tests.simulation.scenes import FOLDER, until

CATCH_UP_S_MAX = 120


class _Commit(NamedTuple):
    rows: list
    is_publishable: bool
    """Whether it has been lifted, if it must be."""
    user: str
    has_owner: bool


def is_reported(running):
    return any("Iceberg" in problem for problem in running.monitor.problems())


class IcebergAuditor:
    """It hears of each change just after the `Auditor`. A broken promise is raised, or added to the world's bugs."""

    def __init__(self, world, auditor, kind):
        self.figures = Counter()
        self.format = None
        """The option in the latest schema."""
        self._world = world
        self._files = world.store.files
        self._auditor = auditor
        self._kind = kind
        self._reader = IcebergReader(world.store)
        self._begin_table()
        note_for_paimon = world.store.on_change

        def note(path):
            note_for_paimon(path)
            try:
                self._note(path)
            except AssertionError as error:
                world.bugs.append(error)

        world.store.on_change = note

    def _begin_table(self):
        self._commits = {0: _Commit([], True, "", False)}
        self._is_dropped = False
        self._scans = {}
        self._needs = {}
        """The paths that each metadata file needs, since it became the newest."""
        self._shown_ids = {0: 0}
        """The current snapshot of each of those."""
        self._listed = 0
        self._hinted = 0
        """The highest that the hint has been."""

    def note_snapshot(self, snapshot, files):
        is_publishable = "append" in self._kind or all(level for level, _ in files)
        rows = sorted(self._auditor.merged_rows(self._kind))
        self._commits[snapshot.id] = _Commit(
            rows, is_publishable, snapshot.commit_user, TENURE_PROPERTY in snapshot.properties
        )

    # After each change.

    def _note(self, path):
        exists = path in self._files
        if exists and path.startswith(f"{FOLDER}/schema/"):
            self.format = json.loads(self._files[path])["options"]["rtd.iceberg"]
            if path.endswith("/schema-0"):
                self._begin_table()
        elif self._is_dropped or path == f"{FOLDER}/{DROP_MARKER}":
            self._is_dropped = True
        elif not exists:
            self._note_removal(path)
        elif path == HINT:
            self._note_hint(self._reader.hinted())
        elif number_of(path) == self._reader.listed():
            self._note_metadata(number_of(path))

    def _note_metadata(self, number):
        metadata = self._reader.metadata(number)
        shown_id = metadata.get("current-snapshot-id", 0)
        before = self._shown_ids[self._listed]
        assert shown_id >= before, f"Iceberg has gone back from snapshot {before} to {shown_id}"
        needs = {metadata_path(number)}
        for snapshot in metadata["snapshots"]:
            needs |= self._check_snapshot(snapshot)
        missing = needs - self._files.keys()
        assert not missing, f"Iceberg names the missing file {min(missing)}"
        self._needs[number] = needs
        self._shown_ids[number] = shown_id
        self._listed = number
        self.figures["Iceberg metadata files checked"] += 1

    def _check_snapshot(self, snapshot):
        if snapshot["manifest-list"] not in self._scans:
            snapshot_id = snapshot["snapshot-id"]
            assert snapshot_id in self._commits, f"Iceberg shows snapshot {snapshot_id}, which was not committed"
            rows, self._scans[snapshot["manifest-list"]] = self._reader.scan(snapshot)
            committed = self._commits[snapshot_id].rows
            assert rows == committed, f"Iceberg has wrong rows in snapshot {snapshot_id}: {rows}, not {committed}"
        return self._scans[snapshot["manifest-list"]]

    def _note_hint(self, number):
        if number < self._hinted:
            assert self._may_be_late(), f"Iceberg's hint has gone back from {self._hinted} to {number}"
            self.figures["late hints"] += 1
        elif number in self._needs and self.format != "off":
            missing = self._needs[number] - self._files.keys()
            assert not missing, f"Iceberg names the missing file {min(missing)}, by the hint"
            self._hinted = number

    def _may_be_late(self):
        """Whether a write of the hint has been held up, or two daemons have just sent one each."""
        world = self._world
        writes = [at for at, step in enumerate(world.steps) if step.endswith(f"write {HINT}")]
        held_up = sum(world.faults.get(at) in (Fault.LATE, Fault.PAUSE) for at in writes)
        return held_up > self.figures["late hints"] or len({world.steps[at][0] for at in writes[-3:]}) > 1

    def _note_removal(self, path):
        if self.format == "off" and path == HINT:
            self._hinted = 0
        elif self.format == "off" and number_of(path) and not self._reader.listed():
            self._listed = 0
            self._hinted = 0
            self._needs = {}
        else:
            for number in (self._listed, self._hinted):
                assert path not in self._needs.get(number, ()), f"{path} was deleted while Iceberg's v{number} names it"

    # After a reply.

    def check_reply(self, running, snapshot_id, *, was_foreign=False):
        """A daemon has answered a request with this snapshot. One that only reads promises no more than its own."""
        if self._is_dropped or not snapshot_id or snapshot_id not in self._commits or self.format == "off":
            return
        is_foreign = was_foreign or isinstance(running.ownership, Foreign)
        is_own = self._commits[snapshot_id].user == running.versions.commit_user
        if (is_foreign and not is_own) or not running.versions.schema.options.iceberg:
            return
        # A lift is shown with the snapshot before it, so a reply in between stands for the lift before.
        promised = max(
            number for number, commit in self._commits.items() if commit.is_publishable and number <= snapshot_id
        )
        is_shown = self._shows(promised)
        assert is_shown or is_reported(running), f"snapshot {promised} was called committed, and Iceberg lacks it"
        self.figures["replies that Iceberg showed" if is_shown else "replies with a problem of Iceberg"] += 1

    def _shows(self, snapshot_id):
        """Whether readers have been shown the rows of this snapshot or a later one, by the listing and by the hint."""
        shown_id = min(self._shown_ids[self._listed], self._shown_ids[self._hinted])
        return shown_id >= snapshot_id or self._commits[shown_id].rows == self._commits[snapshot_id].rows

    # Once the faults have stopped.

    async def await_healing(self, machines):
        """Without any request, Iceberg must come to show all that an owner has committed, and no problem may last."""

        def shortfall():
            owed = max(
                at for at, commit in self._commits.items() if commit.is_publishable and (commit.has_owner or not at)
            )
            if self.format != "off" and not self._shows(owed):
                return f"it lacks snapshot {owed}"
            engines = [machine.process.engine for machine in machines if machine.process.engine]
            problems = (problem for engine in engines for problem in engine.problems().values())
            return next((problem for problem in problems if "iceberg" in problem.lower()), None)

        await _await_none(shortfall, "Iceberg does not heal")

    async def await_agreement(self):
        """Every daemon has been asked to commit, and so has the table open."""
        await _await_none(self._difference, "Iceberg does not agree with Paimon")
        rewritten = [message for message in self._world.messages if "will be written anew" in message]
        assert not rewritten, f"sound metadata was taken for damaged: {rewritten[0]}"

    def _difference(self):
        if self.format == "off":
            return next((f"{path} is left" for path in self._files if path.startswith(f"{ICEBERG}/metadata/")), None)
        if not self._listed or self._reader.hinted() != self._listed:
            return f"the hint has {self._reader.hinted()}, and the listing {self._listed}"
        metadata = self._reader.current()
        shown = {name: ref["snapshot-id"] for name, ref in metadata["refs"].items()}
        tags = filter(None, (re.fullmatch(f"{FOLDER}/tag/tag-(.+)", path) for path in self._files))
        refs = {tag[1]: json.loads(self._files[tag[0]])["id"] for tag in tags} | {"main": self._auditor.latest}
        found = shown, metadata["current-schema-id"], f"v{metadata['format-version']}"
        publishable = {name: number for name, number in refs.items() if number and self._commits[number].is_publishable}
        expected = publishable, self._auditor.schema_id, self.format
        return None if found == expected else f"it has {found}, and not {expected}"


async def _await_none(shortfall, finding):
    with anyio.move_on_after(CATCH_UP_S_MAX):
        await until(lambda: not shortfall(), step_s=1)
    assert not shortfall(), f"{finding}: {shortfall()}"
