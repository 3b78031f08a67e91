"""Reads the Iceberg table t from the simulated store. It goes by Iceberg's specs, and shares no code with rtd."""

import io
import json
import re
import zlib
from functools import lru_cache
from typing import NamedTuple

import fastavro
import pyarrow as pa
import pyarrow.parquet as pq
from pyroaring import BitMap64

from tests.simulation.scenes import FOLDER
from tests.simulation.store import FakeBackend

ICEBERG = f"{FOLDER}/iceberg"
HINT = f"{ICEBERG}/metadata/version-hint.text"
_METADATA = re.compile(rf"{ICEBERG}/metadata/v([0-9]+)\.metadata\.json")
_DELETED = 2


class Scan(NamedTuple):
    rows: list
    """The sorted (k, v)."""
    paths: set
    """Every file that was needed."""


def metadata_path(number):
    return f"{ICEBERG}/metadata/v{number}.metadata.json"


def number_of(path):
    match = _METADATA.fullmatch(path)
    return match and int(match[1])


class IcebergReader:
    """A missing file raises `AssertionError`."""

    def __init__(self, store):
        self._files = store.files

    def listed(self):
        """The number of the metadata file that a listing leads to, or 0."""
        return max(filter(None, map(number_of, self._files)), default=0)

    def hinted(self):
        return int(self._files.get(HINT, 0))

    def metadata(self, number):
        return json.loads(self._read(metadata_path(number)))

    def current(self):
        """The metadata, on which the hint and the listing must agree."""
        assert self.hinted() == self.listed(), f"the hint has {self.hinted()}, and the listing {self.listed()}"
        return self.metadata(self.hinted())

    def rows(self, ref="main"):
        """The rows of the branch or a tag. Every other snapshot must be readable too."""
        metadata = self.current()
        scans = {snapshot["snapshot-id"]: self.scan(snapshot) for snapshot in metadata["snapshots"]}
        return scans[metadata["refs"][ref]["snapshot-id"]].rows if scans else []

    def scan(self, snapshot):
        paths = set()

        def read(url):
            path = url.removeprefix(f"{FakeBackend.url}/")
            paths.add(path)
            return self._read(path)

        data_files = {}
        deletes = []
        for line in _records(read(snapshot["manifest-list"])):
            for entry in _records(read(line["manifest_path"])):
                file = entry["data_file"]
                sequence = line["sequence_number"] if entry["sequence_number"] is None else entry["sequence_number"]
                if entry["status"] != _DELETED and file["content"] == 0:
                    assert file["file_path"] not in data_files, f"Iceberg lists {file['file_path']} twice"
                    data_files[file["file_path"]] = sequence, file["partition"]
                elif entry["status"] != _DELETED:
                    deletes += [(sequence, file, *place) for place in _positions(file, read(file["file_path"]))]
        dead = {
            (url, position)
            for sequence, file, url, position in deletes
            if url in data_files and data_files[url][0] <= sequence and data_files[url][1] == file["partition"]
        }
        stored = ((url, _columns(read(url), "k", "v")) for url in data_files)
        return Scan(sorted(row for url, rows in stored for at, row in enumerate(rows) if (url, at) not in dead), paths)

    def _read(self, path):
        assert path in self._files, f"Iceberg names the missing file {path}"
        return self._files[path]


@lru_cache(256)
def _records(data):
    return list(fastavro.reader(io.BytesIO(data)))


@lru_cache(256)
def _columns(data, *names):
    table = pq.ParquetFile(pa.BufferReader(data)).read(list(names), use_threads=False)
    return list(zip(*(table[name].to_pylist() for name in names), strict=True))


def _positions(file, data):
    """The data file and the position of each row that a delete file's entry removes."""
    if file["file_format"].upper() != "PUFFIN":
        return _columns(data, "file_path", "pos")
    blob = data[file["content_offset"] :][: file["content_size_in_bytes"]]
    assert blob[4:8] == bytes.fromhex("d1d33964")
    assert int.from_bytes(blob[-4:], "big") == zlib.crc32(blob[4:-4])
    return [(file["referenced_data_file"], position) for position in BitMap64.deserialize(blob[8:-4])]
