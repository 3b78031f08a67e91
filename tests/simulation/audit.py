"""Watches the store from outside: what a snapshot or a tag names must be there, for as long as that is."""

import re
from collections import defaultdict

import pyarrow as pa
import pyarrow.parquet as pq

from rtd.format.deletion_vectors import decode_index_manifest, decode_vectors
from rtd.format.kinds import SEQUENCE_NUMBER, VALUE_KIND
from rtd.format.manifests import decode_manifest, decode_manifest_list
from rtd.format.snapshot import Snapshot, decode_offsets
from rtd.lake.metadata import DROP_MARKER
from tests.simulation.effects import written
from tests.simulation.scenes import FOLDER

_COLLECTABLE = re.compile(r"data-|manifest-|index-|.*\.offsets")


def _name(path):
    return path.rpartition("/")[2]


def _read_parquet(data):
    """Each row's sequence number, kind, k and v. An append table has neither of the first two."""
    names = [SEQUENCE_NUMBER, VALUE_KIND, "k", "v"]
    columns = pq.ParquetFile(pa.BufferReader(data)).read(names, use_threads=False).to_pydict()
    return list(zip(*(columns.get(name, [0] * len(columns["k"])) for name in names), strict=True))


def _pairs(rows):
    return [(key, value) for _, _, key, value in rows]


class Auditor:
    """Watches the table t. `on_snapshot` gets the (k, v) of each stored row, by level."""

    def __init__(self, world, on_snapshot=None, on_schema=lambda number: None):
        self.latest = 0
        self.schema_id = 0
        self._world = world
        self._on_snapshot = on_snapshot
        self._on_schema = on_schema
        self._is_dropped = False
        self._paths = {}
        self._decoded = {}
        self._needs = {}
        self._ever_named = set()
        self._live = []
        self._indexes = []
        """These two are of the latest snapshot."""
        world.store.on_change = self._note

    def orphans(self):
        """The data and metadata files that no snapshot names."""
        named = set().union(*self._needs.values())
        return sorted(filter(_COLLECTABLE.match, self._paths.keys() - named))

    def was_named(self, path):
        return _name(path) in self._ever_named

    def properties(self, snapshot):
        """Its properties, with those that are stored in its file of offsets."""
        offsets = snapshot.properties.get("realtime.offsets")
        return {**snapshot.properties, **(decode_offsets(self._read(_name(offsets)))[1] if offsets else {})}

    def merged_rows(self, kind):
        """The latest snapshot's rows, merged here from its files as any engine would."""
        by_bucket = defaultdict(list)
        for bucket, _, key, value in sorted(self._stored_changes(), key=lambda change: change[1]):
            by_bucket[bucket].append((key, value))
        return [row for changes in by_bucket.values() for row in written(kind, [], changes)]

    def _stored_changes(self):
        """The bucket, sequence number, k and v of the rows that no deletion vector hides. A tombstone has no v."""
        dead = {}
        for index in self._indexes:
            dead |= decode_vectors(self._read(index.name), index)
        for entry in self._live:
            for position, (sequence, kind, key, value) in enumerate(self._decoded[entry.file.name]):
                if position not in dead.get(entry.file.name, ()):
                    yield entry.bucket, sequence, key, None if kind % 2 else value

    def rows_in_any_file(self):
        names = [name for name in self._paths if name.startswith("data-")]
        return {row for name in names for row in _pairs(self._decoded.get(name) or _read_parquet(self._read(name)))}

    def _read(self, name):
        return self._world.store.files[self._paths[name]]

    def _note(self, path):
        if not path.startswith(f"{FOLDER}/"):
            return
        name = _name(path)
        exists = path in self._world.store.files
        try:
            if not exists:
                self._note_removal(name)
                return
            assert name not in self._needs, f"{name} was overwritten"
            self._paths[name] = path
            if name == DROP_MARKER:
                self._is_dropped = True
                self._needs = {}
            elif name.startswith("schema-"):
                self.schema_id = int(name[7:])
                if not self.schema_id:
                    self._note_creation()
                self._on_schema(self.schema_id)
            # A number that has been used before is a stray, which no reader takes for a commit.
            elif re.fullmatch(r"snapshot-\d+", name) and int(name[9:]) > self.latest:
                self._note_snapshot(name)
            elif name.startswith("tag-"):
                self._note_needs(name, Snapshot.decode(self._read(name)))
        except AssertionError as error:
            self._world.bugs.append(error)

    def _note_creation(self):
        inherited = [name for name in self._paths if re.fullmatch(r"snapshot-\d+|schema-[1-9]\d*", name)]
        assert not inherited, f"a new table has {inherited} of a dropped one"
        self._is_dropped = False
        self.latest = 0

    def _note_removal(self, name):
        del self._paths[name]
        self._needs.pop(name, None)
        for snapshot, names in self._needs.items():
            assert name not in names, f"{name} was deleted while {snapshot} names it"

    def _note_snapshot(self, name):
        snapshot = Snapshot.decode(self._read(name))
        assert snapshot.id == self.latest + 1, f"{name} follows snapshot {self.latest}"
        self.latest = snapshot.id
        if self._is_dropped:  # It was on its way when the drop began.
            return
        self._live, self._indexes = self._note_needs(name, snapshot)
        if self._on_snapshot:
            files = [(entry.file.level, _pairs(self._decoded[entry.file.name])) for entry in self._live]
            self._on_snapshot(snapshot, files)

    def _note_needs(self, name, snapshot):
        """Returns the entries of the snapshot's live data files, and its index files."""
        needs = self._needs[name] = set()

        def need(file, decode=None):
            assert file in self._paths, f"{name} names the missing file {file}"
            needs.add(file)
            self._ever_named.add(file)
            if decode and file not in self._decoded:
                self._decoded[file] = decode(self._read(file))
            return self._decoded.get(file)

        manifests = need(snapshot.base_list, decode_manifest_list) + need(snapshot.delta_list, decode_manifest_list)
        live = {}
        for entry in (entry for manifest in manifests for entry in need(manifest.name, decode_manifest)):
            assert entry.adds != (entry.identity in live), f"{name} adds or deletes {entry.file.name} twice"
            live[entry.identity] = entry
            if not entry.adds:
                del live[entry.identity]
        indexes = need(snapshot.index_manifest, decode_index_manifest) if snapshot.index_manifest else []
        for index in indexes:
            need(index.name)
        if offsets := snapshot.properties.get("realtime.offsets"):
            need(_name(offsets))
        for entry in live.values():
            need(entry.file.name, self._on_snapshot and _read_parquet)
        return list(live.values()), indexes
