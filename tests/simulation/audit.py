"""Watches the store from outside: what each snapshot names must be there, for as long as the snapshot is."""

import re

import pyarrow as pa
import pyarrow.parquet as pq

from rtd.format.deletion_vectors import decode_index_manifest
from rtd.format.manifests import decode_manifest, decode_manifest_list
from rtd.format.snapshot import Snapshot
from rtd.lake.metadata import DROP_MARKER
from tests.simulation.scenes import FOLDER

_COLLECTABLE = re.compile(r"data-|manifest-|index-|.*\.offsets")


def _name(path):
    return path.rpartition("/")[2]


def _read_parquet(data):
    rows = pq.ParquetFile(pa.BufferReader(data)).read(["k", "v"], use_threads=False)
    return list(zip(*rows.to_pydict().values(), strict=True))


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
        world.store.on_change = self._note

    def orphans(self):
        """The data and metadata files that no snapshot names."""
        named = set().union(*self._needs.values())
        return sorted(filter(_COLLECTABLE.match, self._paths.keys() - named))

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
        snapshot, needs = Snapshot.decode(self._world.store.files[self._paths[name]]), set()
        assert snapshot.id == self.latest + 1, f"{name} follows snapshot {self.latest}"
        self.latest = snapshot.id
        if self._is_dropped:  # It was on its way when the drop began.
            return
        self._needs[name] = needs

        def need(file, decode=None):
            assert file in self._paths, f"{name} names the missing file {file}"
            needs.add(file)
            if decode and file not in self._decoded:
                self._decoded[file] = decode(self._world.store.files[self._paths[file]])
            return self._decoded.get(file)

        manifests = need(snapshot.base_list, decode_manifest_list) + need(snapshot.delta_list, decode_manifest_list)
        live = {}
        for entry in (entry for manifest in manifests for entry in need(manifest.name, decode_manifest)):
            assert entry.adds != (entry.identity in live), f"{name} adds or deletes {entry.file.name} twice"
            live[entry.identity] = entry.file
            if not entry.adds:
                del live[entry.identity]
        for index in need(snapshot.index_manifest, decode_index_manifest) if snapshot.index_manifest else ():
            need(index.name)
        if offsets := snapshot.properties.get("realtime.offsets"):
            need(_name(offsets))
        files = [(file.level, need(file.name, self._on_snapshot and _read_parquet)) for file in live.values()]
        if self._on_snapshot:
            self._on_snapshot(snapshot, files)
