"""The dead rows of one bucket: its deletion vectors, and those that a scan or a compaction finds on its way."""

import array
from collections.abc import Collection
from functools import partial
from typing import NamedTuple, Self

import numpy as np
from pyroaring import BitMap

from rtd.errors import CorruptionError, UnsupportedError
from rtd.format.buckets import BucketId
from rtd.format.deletion_vectors import DELETION_VECTORS, IndexFile, decode_vectors, encode_vectors
from rtd.lake.file_cache import Kind
from rtd.lake.file_reader import DamagedFileError, LostFileError
from rtd.lake.files import TableFiles
from rtd.lake.storage import MissingFileError
from rtd.lake.version import Bucket
from rtd.rows.order import Indices

_NONE = BitMap()
_VECTOR_OVERHEAD = 256


class _Vectors(NamedTuple):
    by_file: dict[str, BitMap]
    nbytes: int


_VECTORS: Kind[_Vectors] = Kind("deletion vectors", lambda vectors: vectors.nbytes)


class DeadRows:
    """The positions of dead rows, by the name of their data file. It starts as a bucket's deletion vectors.

    It belongs to one scan, lookup or compaction, which may add to it. The bitmaps are shared with the cache, so `add`
    replaces one and never changes it.
    """

    def __init__(self, table: TableFiles, bucket: BucketId, files: Bucket, vectors: dict[str, BitMap]) -> None:
        self._table = table
        self._bucket = bucket
        self._files = files
        self._vectors = vectors
        self._changed = False

    @classmethod
    async def load(cls, table: TableFiles, bucket: BucketId, files: Bucket) -> Self:
        vectors: dict[str, BitMap] = {}
        for index in _vector_files(files):
            read = partial(_read, table, index, files)
            loaded = await table.cache.get_or_load(_VECTORS, index.name, read, size=2 * index.size, waits=False)
            vectors |= loaded.by_file
        return cls(table, bucket, files, vectors)

    @classmethod
    def cached(cls, table: TableFiles, bucket: BucketId, files: Bucket) -> Self | None:
        """What `load` would give, or `None` if that needs I/O."""
        vectors: dict[str, BitMap] = {}
        for index in _vector_files(files):
            cached = table.cache.get(_VECTORS, index.name)
            if cached is None:
                return None
            vectors |= cached.by_file
        return cls(table, bucket, files, vectors)

    def copy(self) -> "DeadRows":
        return DeadRows(self._table, self._bucket, self._files, dict(self._vectors))

    def count(self, file: str) -> int:
        return len(self._vectors.get(file, _NONE))

    def of(self, file: str) -> BitMap:
        """A file's dead positions. The caller must not change them."""
        return self._vectors.get(file, _NONE)

    def has(self, file: str, position: int) -> bool:
        return position in self._vectors.get(file, _NONE)

    def between(self, file: str, start: int, end: int) -> Indices:
        """The dead positions from `start` up to `end`."""
        return to_positions(self._vectors.get(file, _NONE) & BitMap(range(start, end)))

    def alive(self, file: str, positions: Indices) -> Indices:
        """Those of these rising positions that are not dead."""
        dead = self._vectors.get(file)
        return to_positions(to_bitmap(positions) - dead) if dead and len(positions) else positions

    def add(self, file: str, positions: Indices | BitMap) -> None:
        self._vectors[file] = self.of(file) | (positions if isinstance(positions, BitMap) else to_bitmap(positions))
        self._changed = True

    def adopt(self, other: "DeadRows", files: Collection[str]) -> None:
        """Take over the vectors of files that are not committed yet."""
        for file in filter(other.count, files):
            self._vectors[file] = other._vectors[file]
            self._changed = True

    async def save(self, removed: Collection[str]) -> tuple[IndexFile, ...] | None:
        """Write the vectors of the files that stay. Returns the bucket's index files, or `None` if unchanged."""
        vectors = {name: dead for name, dead in self._vectors.items() if name not in removed}
        if not self._changed and len(vectors) == len(self._vectors):
            return None
        table = self._table
        forget_vectors(table, self._files)
        if not vectors:
            return self._files.other_indexes
        encode = partial(encode_vectors, self._bucket, table.new_name("index"), vectors, table.schema.options.bitmap64)
        data, index = await table.runtime.compute(encode, sum(map(len, vectors.values())) // 8, bulk=True)
        await table.storage.write(table.index_path(self._bucket, index.name), data)
        table.cache.put(_VECTORS, index.name, _sized(vectors, index))
        return (*self._files.other_indexes, index)


def forget_vectors(table: TableFiles, files: Bucket) -> None:
    for index in files.indexes:
        table.cache.discard(_VECTORS, index.name)


def _vector_files(files: Bucket) -> list[IndexFile]:
    """These count even if deletion-vectors.enabled has been switched off, since nothing else records their deletes."""
    return [index for index in files.indexes if index.type == DELETION_VECTORS]


async def _read(table: TableFiles, index: IndexFile, files: Bucket) -> _Vectors:
    if index.external_path:
        raise UnsupportedError(f"the index file {index.name} lies outside the folder of {table.name}")
    path = table.index_path(index.bucket, index.name)
    try:
        vectors = await table.metadata.read(path, partial(_decode, index, files))
    except MissingFileError as error:
        raise LostFileError(str(error), index.bucket, index.name) from error
    except CorruptionError as error:
        raise DamagedFileError(str(error), index.bucket, index.name) from error
    return _sized(vectors, index)


def _decode(index: IndexFile, files: Bucket, data: bytes) -> dict[str, BitMap]:
    vectors = decode_vectors(data, index)
    rows = {file.name: file.rows for file in files.files}
    for name, place in (index.ranges or {}).items():
        dead = vectors[name]
        if place.dead_rows not in (len(dead), None) or (dead and name in rows and dead.max() >= rows[name]):
            raise CorruptionError(f"the deletion vector of {name} has the wrong count, or rows beyond the file's end")
    return vectors


def _sized(vectors: dict[str, BitMap], index: IndexFile) -> _Vectors:
    return _Vectors(vectors, index.size + _VECTOR_OVERHEAD * len(vectors))


def to_bitmap(positions: Indices) -> BitMap:
    return BitMap(array.array("I", positions.astype(np.uint32).tobytes()), optimize=False)


def to_positions(bitmap: BitMap) -> Indices:
    return np.frombuffer(bitmap.to_array(), np.uint32).astype(np.intp)
