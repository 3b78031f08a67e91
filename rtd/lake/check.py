"""Verifying a table's latest snapshot against those rules of the format that a reader would not notice being broken."""

import itertools
from collections.abc import AsyncIterator, Iterator
from contextlib import aclosing
from functools import partial

import pyarrow as pa

from rtd.errors import CorruptionError, UnsupportedError
from rtd.format.buckets import BucketId, bucket_folder, partition_values
from rtd.format.data_files import SYSTEM_FIELDS
from rtd.format.kinds import SEQUENCE_NUMBER
from rtd.format.manifests import Manifest
from rtd.format.stats import Bounds, measure
from rtd.format.types import Stored
from rtd.format.words import integers
from rtd.lake.bucket_reader import BucketReader
from rtd.lake.damage import read_through
from rtd.lake.dead_rows import DeadRows, forget_vectors
from rtd.lake.file_reader import DamagedFileError, FileReader, stored_fields
from rtd.lake.file_writer import file_bytes_max
from rtd.lake.files import TableFiles
from rtd.lake.version import Bucket, Version
from rtd.lake.version_set import VersionSet
from rtd.rows.batches import retractions
from rtd.rows.keys import Key, SortedKeys
from rtd.rows.merging import merge_engine
from rtd.rows.order import rank
from rtd.rows.routing import route

_PROBLEMS_MAX = 1000


async def check_table(versions: VersionSet) -> list[str]:
    """Read all of the table from storage, past the cache, and return a sentence for each problem."""
    table = versions.files.under(versions.schema)  # A reload may bring another key while this reads the old files.
    version = versions.version
    is_hashed = version.hashes_keys(table.schema)
    with versions.pinned(version.id):
        problems = [problem async for problem in _check_metadata(table, version)]
        for bucket, files in sorted(version.buckets.items()):
            folder = bucket_folder(table.schema, bucket)
            try:
                with await table.budget.scans.reserve(file_bytes_max(table)):
                    async for problem in _check_bucket(table, bucket, files, is_hashed):
                        problems.append(f"{folder}: {problem}")
            except (CorruptionError, UnsupportedError) as error:
                problems.append(f"{folder}: {error}")
    return list(dict.fromkeys(problems))[:_PROBLEMS_MAX]


async def _check_metadata(table: TableFiles, version: Version) -> AsyncIterator[str]:
    if version.snapshot is None:
        return
    if version.snapshot.total_rows not in (version.rows, None):
        yield f"snapshot {version.id} counts {version.snapshot.total_rows} rows, and its files have {version.rows}"
    try:
        for manifest in await table.metadata.manifests(version.snapshot):
            table.metadata.forget(manifest.name)
            async for problem in _check_manifest(table, manifest):
                yield f"manifest/{manifest.name}: {problem}"
        await table.metadata.version(await table.metadata.snapshot(version.id) or version.snapshot, version)
    except CorruptionError as error:
        yield str(error)


async def _check_manifest(table: TableFiles, manifest: Manifest) -> AsyncIterator[str]:
    entries = await table.metadata.entries([manifest])
    added = sum(entry.adds for entry in entries)
    if (added, len(entries) - added) != (manifest.added, manifest.deleted):
        yield "its list has the wrong numbers of added and deleted files"
    if len(await table.storage.read(f"manifest/{manifest.name}")) != manifest.size:
        yield "its list has the wrong size"
    for partition in {entry.bucket.partition for entry in entries}:
        for at, (name, value) in enumerate(partition_values(table.schema, partition).items()):
            stated = manifest.partition_stats.bounds(at, table.schema.field(name).type, len(entries))
            if not _encloses(stated, Bounds(value, value, None, 1)) or (value is None and stated.nulls == 0):
                yield f"its list's statistics leave out {name}={value!r}"


async def _check_bucket(table: TableFiles, bucket: BucketId, files: Bucket, is_hashed: bool) -> AsyncIterator[str]:
    forget_vectors(table, files)
    has_vectors = True
    try:
        dead = await DeadRows.load(table, bucket, files)
    except DamagedFileError as error:
        yield str(error)
        has_vectors = False
        dead = DeadRows(table, bucket, files, {})
    reader = BucketReader(table, merge_engine(table.schema), bucket, files, dead, bulk=True)
    for problem in _check_levels(reader):
        yield problem
    readable = []
    for file in reader.files:
        file.forget()  # What matters is the bytes in storage.
        try:
            async for problem in _FileCheck(file, is_hashed).run():
                yield f"{file.name} {problem}"
        except (DamagedFileError, UnsupportedError) as error:
            yield str(error)
        else:
            readable.append(file)
    if has_vectors and reader.schema.key_names and reader.schema.options.hides_level_0:
        async with aclosing(reader.key_ranges([file for file in readable if file.level])) as ranges:
            async for rows in ranges:
                if len(await table.runtime.compute(partial(reader.distinct_keys, rows), bulk=True)) < rows.num_rows:
                    yield f"a key has more than one live row above level 0, which {_hiding_option(reader)} rules out"


def _hiding_option(reader: BucketReader) -> str:
    return "deletion-vectors.enabled" if reader.schema.options.deletion_vectors else "merge-engine=first-row"


def _check_levels(reader: BucketReader) -> Iterator[str]:
    options = reader.schema.options
    if not options.deletion_vectors and any(reader.dead.count(file.name) for file in reader.files):
        yield "it has deletion vectors, which other engines ignore while deletion-vectors.enabled is off"
    upper = [file for file in reader.files if file.level] if reader.schema.key_names else []
    for before, after in itertools.pairwise(sorted(upper, key=lambda file: (file.level, file.key_range))):
        if before.level == after.level and before.key_range[1] >= after.key_range[0]:
            yield f"{before.name} and {after.name} overlap in level {after.level}"
    for file in upper:
        if file.file.retractions and (options.hides_level_0 or file.level >= options.top_level):
            yield f"{file.name} holds retractions at level {file.level}, where none may be"


class _FileCheck:
    """Compares one data file with its manifest entry. One task runs it once, and it keeps counts across row groups."""

    def __init__(self, reader: FileReader, is_hashed: bool) -> None:
        self._reader = reader
        self._schema = reader.schema
        self._is_hashed = is_hashed
        # A column that has changed type is left out: its statistics are not used, and its values may not convert.
        written = reader.written.by_id
        self._fields = [
            field for field in stored_fields(self._schema) if written.get(field.id, field).type == field.type
        ]
        self._columns = [field for field in self._fields if field not in SYSTEM_FIELDS]
        self._retractions = 0
        self._nulls = {field.name: 0 for field in self._columns}
        self._ends: list[Key] = []
        """The first and the last key of each row group so far."""

    async def run(self) -> AsyncIterator[str]:
        reader = self._reader
        file = reader.file
        opened = await reader.open()
        for group in opened.footer.groups:
            rows = await reader.read(opened, group, self._fields, bulk=True)
            for problem in await reader.table.runtime.compute(partial(list[str], self._check_rows(rows)), bulk=True):
                yield problem
        if len(self._columns) < len(self._schema.fields):  # The columns that were left out may be damaged too.
            await read_through(reader.table, reader.bucket, file)
        if file.retractions not in (self._retractions, None):
            yield f"has {self._retractions} retractions, and its manifest says {file.retractions}"
        if self._ends and (self._ends[0] < reader.key_range[0] or self._ends[-1] > reader.key_range[1]):
            yield "has keys outside the range in its manifest"
        for name, nulls in self._nulls.items():
            if reader.bounds(name).nulls not in (nulls, None):
                yield f"has {nulls} nulls in column {name!r}, and its statistics say {reader.bounds(name).nulls}"

    def _check_rows(self, rows: pa.RecordBatch) -> Iterator[str]:
        if not rows.num_rows:
            return
        for field in self._columns:
            found = measure(rows.column(field.name), field.type)
            self._nulls[field.name] += found.nulls or 0
            if not _encloses(self._reader.bounds(field.name), found):
                yield f"has values in column {field.name!r} outside its statistics"
        for bucket, _ in route(rows, self._schema).buckets:
            if bucket.partition != self._reader.bucket.partition or (self._is_hashed and bucket != self._reader.bucket):
                yield f"has rows that belong in {bucket_folder(self._schema, bucket)}"
        if self._schema.key_names:
            yield from self._check_keyed_rows(rows)

    def _check_keyed_rows(self, rows: pa.RecordBatch) -> Iterator[str]:
        keys = SortedKeys.of(rows, self._schema.key_names)
        codes = rank(keys.columns).codes
        if (codes[:-1] >= codes[1:]).any() or (self._ends and self._ends[-1] >= keys[0]):
            yield "is not sorted by key, or has a key twice"
        self._ends += [keys[0], keys[len(keys) - 1]]
        self._retractions += int(retractions(rows).sum())
        sequences = integers(rows.column(SEQUENCE_NUMBER))
        if sequences.min() < self._reader.file.min_sequence or sequences.max() > self._reader.file.max_sequence:
            yield "has sequence numbers outside the range in its manifest"


def _encloses(stated: Bounds, found: Bounds) -> bool:
    return _in_order(stated.low, found.low) and _in_order(found.high, stated.high)


def _in_order(first: Stored, second: Stored) -> bool:
    return first is None or second is None or (first,) <= (second,)
