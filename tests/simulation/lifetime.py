"""What is known of a table from its creation to its drop, and what each snapshot and read must therefore hold."""

from collections import defaultdict
from typing import NamedTuple


class Expected(NamedTuple):
    """What a daemon had acknowledged or shown when a read began."""

    present: set = frozenset()
    absent: set = frozenset()
    columns: set = frozenset()


class Lifetime:
    """Callers note what they asked and were told. Only `note_snapshot` changes what is committed or erased."""

    def __init__(self, model):
        self.acknowledged = {}
        """Each request's result."""
        self.committed = set()
        """The requests in the latest snapshot."""
        self.visible_outside = set()
        self.erased = {}
        """The requests that a truncate has removed, each with the snapshot that did."""
        self.followed = {}
        """The key that the feed gave for each offset."""
        self.present = defaultdict(set)
        self.absent = defaultdict(set)
        self.columns = defaultdict(set)
        """These three are by machine, and make up `Expected`."""
        self.alters = []
        """The columns of each alter that was asked for."""
        self.truncates_in_doubt = 0
        self.is_truncated = False
        self.is_taken_over = False
        self.is_being_dropped = False
        self.is_dropped = False
        self._model = model

    def note_snapshot(self, snapshot, files):
        requests = self._model.requests_in([row for _, rows in files for row in rows])
        if snapshot.kind == "OVERWRITE":
            assert self.truncates_in_doubt, f"snapshot {snapshot.id} is a truncate that nobody asked for"
            assert not files, f"the truncate in snapshot {snapshot.id} has left rows"
            self.erased |= dict.fromkeys(self.committed, snapshot.id)
            self.is_truncated = True
        else:
            assert requests >= self.committed, f"snapshot {snapshot.id} has lost {self.committed - requests}"
        assert not requests & self.erased.keys(), f"snapshot {snapshot.id} has truncated rows again"
        self.committed = requests
        self.visible_outside = requests
        if self._model.kind == "deletion-vectors":
            self.visible_outside = self._model.requests_in([row for level, rows in files if level for row in rows])

    def expected(self, machine):
        return Expected(set(self.present[machine]), set(self.absent[machine]), set(self.columns[machine]))

    def check_read(self, machine, expected, rows, columns):
        """Returns the requests in a read of the whole table."""
        requests = self._model.verify(rows)
        assert not requests & expected.absent, f"read after their truncate: {sorted(requests & expected.absent)}"
        if not self.is_taken_over:
            moments = {self.erased.get(request) for request in requests}
            assert len(moments) <= 1, f"a read has rows from both sides of a truncate: {sorted(requests)}"
            lost = {request for request in expected.present - requests if self.erased.get(request) in {None, *moments}}
            assert not lost, f"lost from a read: {sorted(lost)}"
        self.present[machine] |= requests
        self.check_columns(machine, expected, columns)
        return requests

    def check_columns(self, machine, expected, columns):
        added = set(columns) - {"k", "p", "v"}
        whole = {column for alter in self.alters if alter <= added for column in alter}
        assert added == whole, f"the columns {columns} are not those of whole alters"
        assert added >= expected.columns, f"lost columns: {sorted(expected.columns - added)}"
        self.columns[machine] |= added
