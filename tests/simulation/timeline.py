"""The model of a table with jobs: its rows are what its writes and jobs make of them, in the order of their offsets.

Each write and each job has a producer of its own, so the ledger of a snapshot or a daemon tells which of them have
taken effect, and where. That is only the daemon's claim. The offsets must leave no gap and never change, they must be
those that callers were told, and the rows must be exactly what a replay in that order gives.
"""

from typing import NamedTuple

from rtd.engine.ledger import Ledger
from rtd.lake.version import FLOOR_PROPERTY
from tests.simulation.effects import EVERY_ROW, FIRST_FOREIGN_KEY, Delete, Edit, Insert, written
from tests.simulation.lifetime import Lifetime
from tests.simulation.model import Request

_HIDING_LEVEL_0 = ("deletion-vectors", "sum with vectors", "first-row")


class Place(NamedTuple):
    """Where a write or a job ends. One that takes no offset is ordered by its time."""

    end: int
    time_ms: int


class Moment(NamedTuple):
    places: dict
    """The writes and jobs that have taken effect."""
    rows: list
    counts: dict
    """What each job must report."""
    end: int


class Timeline(Lifetime):
    """Callers note what they ask for in `by_producer`, `foreign` and `truncates_in_doubt`. Snapshots do the rest."""

    def __init__(self, model, auditor, requests):
        super().__init__(model)
        self.by_producer = {model.producer(request): request for request in requests}
        self.foreign = None
        """The rows that another engine is about to commit."""
        self.moments = {0: Moment({}, [], {}, 0)}
        """By snapshot."""
        self.times_ms = {}
        self.swaps = set()
        """The offsets that jobs have taken outside the log, which no follower may pass."""
        self.options = set()
        """The options whose setting was acknowledged."""
        self.is_purged = False
        self._auditor = auditor
        self._only_logged = {}
        """The answers of the deletes that were cancelled too late, with their tombstones in the log."""

    @property
    def latest(self):
        return self.moments[max(self.moments)]

    def note_snapshot(self, snapshot, files):
        before = self.latest
        places = dict(before.places)
        if FLOOR_PROPERTY in snapshot.properties:
            end = int(snapshot.properties[FLOOR_PROPERTY])
            for change, place in self._places_in(Ledger(self._auditor.properties(snapshot))).items():
                assert places.setdefault(change, place).end == place.end, f"{change} has happened twice"
            if snapshot.kind == "OVERWRITE" and places == before.places:
                assert self.truncates_in_doubt, f"snapshot {snapshot.id} is an overwrite that nobody asked for"
                places[Delete(f"the truncate in snapshot {snapshot.id}", EVERY_ROW)] = Place(end, snapshot.time_ms)
        else:
            end = before.end
            if snapshot.kind == "APPEND":
                places[self.foreign] = Place(end, snapshot.time_ms)
        moment = self._replay(before, places)
        assert moment.end == end, f"snapshot {snapshot.id} ends at {end}, and its writes and jobs at {moment.end}"
        _check_rows(f"snapshot {snapshot.id}", self._auditor.merged_rows(self._model.kind), moment)
        has_edit = any(isinstance(change, Edit) for change in places.keys() - before.places.keys())
        # An edit has several rows, so one that takes a single offset has not gone through the log.
        if (snapshot.kind != "APPEND" and end != before.end) or (has_edit and end == before.end + 1):
            assert end == before.end + 1, f"the swap in snapshot {snapshot.id} took {end - before.end} offsets"
            self.swaps.add(before.end)
        assert snapshot.kind != "OVERWRITE" or end != before.end or moment.rows == before.rows, "a swap took no offset"
        self.moments[snapshot.id] = moment
        self.times_ms[snapshot.id] = snapshot.time_ms
        self.committed = set(places)
        hidden = {key for level, rows in files if not level and self._model.kind in _HIDING_LEVEL_0 for key, _ in rows}
        if all(key >= FIRST_FOREIGN_KEY for key in hidden):
            self.visible_outside = self.committed - ({self.foreign} if hidden else set())

    def _places_in(self, ledger):
        lasts = {change: ledger.last_write(producer) for producer, change in self.by_producer.items()}
        return {change: Place(last.end, last.time_ms) for change, last in lasts.items() if last}

    def _replay(self, start, places):
        """The moment after those of these writes and jobs that `start` lacks."""
        kind = self._model.kind
        rows = start.rows
        end = start.end
        counts = dict(start.counts)
        for change in sorted((change for change in places if change not in start.places), key=places.get):
            if isinstance(change, Request):
                changes = self._model.changes(change)
                after = written(kind, rows, changes)
                spans = {len(changes)}
            else:
                after, counts[change] = change.apply(kind, rows)
                spans = {1, counts[change]} if isinstance(change, Delete) else {1}
                spans |= {len(change.rows)} if isinstance(change, Edit) else set()
                spans |= {0} if after == rows or isinstance(change, Insert) else set()
            assert places[change].end - end in spans, f"{change} ends at {places[change].end}, and begins at {end}"
            rows = after
            end = places[change].end
        return Moment(places, rows, counts, end)

    def moment_of(self, view, ledger):
        """What a view of a running table must show: its snapshot, and the daemon's writes and jobs since."""
        start = self.moments[view.version.id]
        later = {change: place for change, place in self._places_in(ledger).items() if place.end > start.end}
        return self._replay(start, later | start.places)

    def check_view(self, machine, expected, moment, rows, columns):
        """Returns the writes and jobs in a read of the whole table."""
        _check_rows("a read", rows, moment)
        lost = [change for change in expected.present if change not in moment.places]
        lost = [change for change in lost if not (self.is_taken_over and isinstance(change, Request | Delete | Edit))]
        assert not lost, f"lost from a read: {lost}"
        self.present[machine].update(moment.places)
        self.check_columns(machine, expected, columns)
        return set(moment.places)

    def check_past(self, snapshot_id, rows):
        _check_rows(f"a read as of snapshot {snapshot_id}", rows, self.moments[snapshot_id])

    def check_answer(self, change, answer, earlier, *, is_counted):
        """`earlier` is what the daemon had acknowledged or shown before the job was first asked for."""
        if answer["snapshot_id"] is None and answer["offset"]:
            self._only_logged[change] = answer
            return
        moment = self.moments[answer["snapshot_id"] or 0]
        if change in moment.places:
            end = moment.places[change].end
            count = moment.counts[change]
            assert change in self.visible_outside, f"{change} is done, and other engines cannot see it"
        else:  # A job that finds nothing to do may leave no trace.
            after, count = change.apply(self._model.kind, moment.rows)
            end = moment.end
            assert after == moment.rows, f"{change} is done, and is not in snapshot {answer['snapshot_id']}"
        assert answer["offset"] == end, f"{change} reports offset {answer['offset']}, and was at {end}"
        is_right = answer["rows"] == count or (answer["rows"] is None and not is_counted)
        assert is_right, f"{change} has counted {answer['rows']} rows, and not {count}"
        overtaken = [other for other in earlier if other not in moment.places or moment.places[other].end > end]
        assert self.is_taken_over or answer["duplicate"] or not overtaken, f"{change} has overtaken {overtaken}"

    def check_offsets(self):
        """At the end, each write is where it was acknowledged, and the feed has shown what each offset holds."""
        final = self.latest
        for request, result in self.acknowledged.items():
            is_in_place = request in final.places and final.places[request].end == result.offset
            assert is_in_place or self.is_taken_over, f"{request} is not at offset {result.offset}"
        for change, answer in self._only_logged.items():
            if change in final.places or not self.is_taken_over:
                self.check_answer(change, answer | {"snapshot_id": max(self.moments)}, (), is_counted=True)
        passed = self.swaps & self.followed.keys()
        assert not passed, f"the feed has a row at the offset of a swap: {passed}"
        in_order = sorted(final.places, key=final.places.get)
        for at, change in enumerate(in_order):
            end = final.places[change].end
            if isinstance(change, Delete) and end - 1 not in self.swaps:
                rows = self._replay(self.moments[0], {other: final.places[other] for other in in_order[:at]}).rows
                keys = [key for key, value in rows if change.where.holds(key, value)]
                followed = [self.followed[offset] for offset in range(end - len(keys), end) if offset in self.followed]
                assert set(followed) <= set(keys), f"the feed has other tombstones for {change}: {followed}"


def _check_rows(what, rows, moment):
    rows = sorted(rows)
    extra = [row for row in rows if rows.count(row) > moment.rows.count(row)]
    missing = [row for row in moment.rows if rows.count(row) < moment.rows.count(row)]
    order = sorted(moment.places, key=moment.places.get)
    assert rows == moment.rows, f"wrong rows: {what} has {extra} and lacks {missing}, after {order}"
