"""One bucket's part of a scan, as jobs for `read_ahead`.

The *base* is the bucket's files that hold each key at most once, and the *overlay* is everything newer than those.

1. `open` fetches the deletion vectors and the footers.
2. In a primary-key table the overlay is merged, a range of keys to a job. That shows what it replaces in the base.
3. The base is read, one or a few row groups to a job.
"""

from collections.abc import Mapping, Sequence
from functools import partial
from itertools import groupby
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import pyarrow as pa

from rtd.budget import Reservation, Share
from rtd.filters import Predicate
from rtd.format.buckets import BucketId
from rtd.format.words import flags
from rtd.lake.bucket_reader import BucketReader, ScanReport, live, surviving
from rtd.lake.dead_rows import DeadRows
from rtd.lake.file_reader import INDEX, FileReader, OpenFile, Selection
from rtd.lake.key_ranges import KeyRanges, Place
from rtd.realtime.read_ahead import Job, Step
from rtd.rows.batches import concat, counted, keep
from rtd.rows.keys import SortedKeys, index_keys
from rtd.rows.order import Indices
from rtd.tasks import map_concurrently
from rtd.units import MIB

if TYPE_CHECKING:
    from rtd.realtime.view import TableView

_MERGE_BYTES_PER_FILE_MAX = 16 * MIB
_JOINED_BYTES_MAX = 7 * MIB
_JOINED_GROUPS_MAX = 3  # A dictionary can hide most of a group's size.


class _Span(NamedTuple):
    """Adjacent row groups that one job reads: the first, their number, and their decoded size."""

    group: int
    groups: int
    size: int


class ScanState:
    """What the buckets of one scan have in common. Their jobs add to `report` and to its two totals."""

    def __init__(
        self, view: "TableView", predicate: Predicate | None, columns: Sequence[str], report: ScanReport, *, eager: bool
    ) -> None:
        schema = view.schema
        needed = {*columns, *(predicate.columns if predicate else ())}
        self.view = view
        self.predicate = predicate
        self.pruning = predicate
        """What rules out files and row groups of the base by their statistics. It implies `predicate`."""
        self.expects_repeats = False
        self.on_keys = predicate and predicate.restricted_to(schema.primary_keys)
        """The part of the filter that concerns only the primary key, and so may be applied before the merge."""
        self.columns = list(columns)
        self.fields = [schema.field(name) for name in columns]
        self.base_fields = [field for field in schema.fields if field.name in needed]
        self.merge_fields = [field for field in schema.fields if field.name in {*needed, *view.engine.columns}]
        self.decodes_keys = needed.issuperset(schema.key_names)
        self.report = report
        self.eager = eager
        """False under a limit, where the first rows may be enough, so that files are opened only as they are needed."""
        self.decoded_bytes = 0
        self.rows_planned = 0

    def finished(self, rows: pa.RecordBatch) -> pa.RecordBatch:
        """The rows that pass the filter, with the columns that were asked for."""
        return _passing(rows, self.predicate).select(self.columns)


class BucketScan:
    """The state that one bucket's jobs share. Call `release` at the end.

    `open` and the merge's jobs run one at a time, and only they change it. The jobs that read the base run side by side
    after those. Any job can run again, and the share may take back what the merge holds between two jobs.
    """

    _reader: BucketReader
    _hidden: DeadRows
    """The rows of the base that are dead or replaced. The reader's own stay as they were, for jobs that run again."""

    def __init__(self, scan: ScanState, bucket: BucketId, share: Share) -> None:
        self._scan = scan
        self._bucket = bucket
        self._share = share
        self._table = scan.view.table
        self._compute = self._table.runtime.compute
        self._base: list[FileReader] = []
        self._overlay: list[FileReader] = []
        self._scanned_before: set[FileReader] = set()
        """The files of the base that an earlier scan has read, whose decoded columns are worth caching."""
        self._memory: list[pa.RecordBatch] = []
        self._memory_runs: list[pa.RecordBatch] | None = None
        self._ranges: KeyRanges | None = None
        self._merge_bytes = 0
        self._merge_holds: list[Reservation] = []
        self._compared: list[FileReader] = []
        """Files of the base whose row groups are compared with `_newer_keys` as they are decoded."""
        self._newer_keys: dict[Place, SortedKeys] = {}
        """The overlay's keys, for each range that has been merged."""
        self._key_holds: list[Reservation] = []

    def release(self) -> None:
        self._drop_merge()
        self._newer_keys = {}
        while self._key_holds:
            self._key_holds.pop().release()

    async def open(self) -> Step:
        scan = self._scan
        reader = await scan.view.reader(self._bucket, scan.merge_fields, scan.report, scan.on_keys)
        self._reader = reader
        self._hidden = reader.dead.copy()
        self._base = reader.matching(reader.base, scan.pruning)
        self._overlay = reader.matching(reader.overlay, scan.on_keys)
        scan.report.buckets_read += 1
        if scan.base_fields:
            self._scanned_before = {file for file in self._base if file.note_scan()}
        if not reader.schema.key_names:
            self._memory = await scan.view.memory(self._bucket, scan.base_fields, scan.predicate, scan.report.memory)
            return Step(then=await self._base_jobs())
        self._memory = await scan.view.memory(self._bucket, reader.fields, scan.on_keys, scan.report.memory)
        if not self._memory and not self._overlay:
            return Step(then=await self._base_jobs())
        if scan.eager:  # Footers are fetched together, since each may be a request to another machine.
            await map_concurrently(FileReader.open, [*self._overlay, *(self._base if scan.base_fields else ())])
        if reader.engine.newest_wins and scan.decodes_keys:
            self._compared = [file for file in self._base if self._is_worth_comparing(file)]
        self._merge_bytes = sum(batch.nbytes for batch in self._memory)
        self._merge_bytes += sum(min(8 * file.file.size, _MERGE_BYTES_PER_FILE_MAX) for file in self._overlay)
        return Step(then=[Job(self._merge_bytes, partial(self._merge, None))])

    def _is_worth_comparing(self, file: FileReader) -> bool:
        """Whether to find a file's replaced rows by comparing keys as they are decoded, and not through an index.

        That spares a second decoding of the keys, but only for integers is it quick enough to repeat in every scan.
        """
        is_indexed = self._table.cache.get(INDEX, file.file.name) is not None
        return not is_indexed and (file.has_integer_key or file not in self._scanned_before)

    async def _merge(self, place: Place | None) -> Step:
        """Merge the overlay's rows in the range of keys that begins at `place`, or in the first range."""
        scan = self._scan
        reader = self._reader
        self._release_merge_holds()
        # What the sorted copy of uncommitted rows takes beyond a job's reservation is counted in the buffers.
        granted = min(self._merge_bytes, self._share.limit // 4)
        surplus = max(0, sum(batch.nbytes for batch in self._memory) - granted)
        self._merge_holds.append(self._table.budget.buffers.take(surplus))
        # When the newest version wins, a row of the base matters only if it could pass the filter.
        base = self._base if reader.engine.newest_wins else [f for f in reader.base if f.may_match(scan.on_keys)]
        if self._ranges is None:
            runs = [partial(self._memory_run, number) for number in range(len(await self._sorted_memory()))]
            self._ranges = await reader.open_ranges(self._overlay, runs, scan.on_keys, base)
        place = place or self._ranges.start
        parts, following = await self._ranges.read(place)
        rows = None
        if parts:
            size = sum(part.nbytes for part in parts)
            versions = await self._compute(partial(concat, parts), size)
            if await self._keep_keys(place, versions):
                base = [file for file in base if file not in self._compared]
            merged = await reader.merge_with_base(versions, base, self._hidden)
            rows = await self._compute(lambda: scan.finished(live(merged)), size)
        if following is None:
            self._drop_merge()
            return Step(rows, await self._base_jobs())
        held = self._share.take(granted)
        held.offer(self._drop_merge)
        self._merge_holds.append(held)
        return Step(rows, [Job(self._merge_bytes, partial(self._merge, following))])

    async def _sorted_memory(self) -> list[pa.RecordBatch]:
        if self._memory_runs is None and self._memory:
            scan = self._scan
            size = sum(batch.nbytes for batch in self._memory)
            rows = await self._compute(lambda: _passing(concat(self._memory), scan.on_keys), size)
            scan.report.memory.rows_passed += rows.num_rows
            self._memory_runs = await scan.view.runs(self._bucket, self._reader, rows)
        return self._memory_runs or []

    async def _memory_run(self, number: int) -> pa.RecordBatch:
        return (await self._sorted_memory())[number]

    async def _keep_keys(self, place: Place, versions: pa.RecordBatch) -> bool:
        """Keep a range's keys until the base is read, if there is room. If not, they must be looked up in it now."""
        if not self._compared or place in self._newer_keys:
            return bool(self._compared)
        results = self._table.budget.results
        size = 8 * versions.num_rows + sum(versions.column(name).nbytes for name in self._reader.schema.key_names)
        if results.used + size > results.limit // 4:
            return False
        self._key_holds.append(results.take(size))
        self._newer_keys[place] = await self._compute(partial(self._reader.distinct_keys, versions), size)
        return True

    def _drop_merge(self) -> None:
        self._release_merge_holds()
        self._memory_runs = None
        if self._ranges:
            self._ranges.drop_parts()

    def _release_merge_holds(self) -> None:
        while self._merge_holds:
            self._merge_holds.pop().release()

    async def _base_jobs(self) -> list[Job]:
        scan = self._scan
        if not scan.base_fields and not scan.predicate:  # A count needs only the manifest and the dead rows.
            jobs = [Job(0, self._count)]
        elif scan.eager:
            jobs = [job for jobs in await map_concurrently(self._group_jobs, self._base) for job in jobs]
        else:
            return [Job(0, partial(self._next_file, 0))]
        return self._with_last_jobs(jobs)

    async def _next_file(self, number: int) -> Step:
        """Under a limit, a file is opened only once those before it have begun to fall short."""
        if number == len(self._base):
            return Step(then=self._with_last_jobs([]))
        jobs = await self._group_jobs(self._base[number])
        return Step(then=[*jobs, Job(0, partial(self._next_file, number + 1))])

    def _with_last_jobs(self, jobs: list[Job]) -> list[Job]:
        if not self._reader.schema.key_names:
            size_of = (lambda batch: batch.nbytes) if self._scan.predicate else (lambda batch: 0)
            return [*jobs, *(Job(size_of(batch), partial(self._appended, batch)) for batch in self._memory)]
        return [*jobs, Job(0, self._finish)] if self._newer_keys else jobs

    async def _finish(self) -> Step:
        """Free the kept keys, but only once all earlier rows have been handed out, since their jobs may run again.

        That is why it takes two jobs: one that follows from another does not begin before then.
        """

        async def release() -> Step:
            self.release()
            return Step()

        return Step(then=[Job(0, release)])

    async def _count(self) -> Step:
        return Step(counted(sum(file.file.rows - self._hidden.count(file.file.name) for file in self._base)))

    async def _appended(self, batch: pa.RecordBatch) -> Step:
        scan = self._scan
        rows = await self._compute(partial(scan.finished, batch), batch.nbytes if scan.predicate else 0)
        scan.report.memory.rows_passed += rows.num_rows
        return Step(rows)

    async def _group_jobs(self, file: FileReader) -> list[Job]:
        scan = self._scan
        opened = await file.open()
        groups = self._reader.matching_groups(file, opened, scan.pruning)
        sizes = [file.decoded_size(opened.footer, group, scan.base_fields) for group in groups]
        scan.decoded_bytes += sum(sizes)
        scan.rows_planned += sum(map(opened.footer.rows, groups))
        # Python's cost is by the job, so adjacent groups share one.
        bytes_max = min(_JOINED_BYTES_MAX, self._share.limit // 16) if scan.eager else 0
        sized = dict(zip(groups, sizes, strict=True))
        spans = _blocks(opened, sized, bytes_max) if self._uses_cache(file) else _joined(sized, bytes_max)
        return [Job(2 * span.size, partial(self._groups, file, span.group, span.groups)) for span in spans]

    def _uses_cache(self, file: FileReader) -> bool:
        return self._scan.expects_repeats or file in self._scanned_before

    async def _groups(self, file: FileReader, group: int, count: int) -> Step:
        scan = self._scan
        opened = await file.open()
        selection: Selection | None = None
        is_compared = self._newer_keys and file in self._compared
        if is_compared or scan.predicate or self._hidden.count(file.name):
            selection = surviving(file, opened, group, self._hidden, scan.predicate, count)
            if is_compared:
                selection = _without_keys(selection, file, list(self._newer_keys.values()))
        if self._uses_cache(file):
            # Rows are worth keeping once they are wanted again, and only if the next scan could find all of them.
            keeps = scan.decoded_bytes <= self._table.budget.cache.spare_room
            rows = await file.scan(opened, group, scan.fields, selection, count=count, keeps=keeps)
        else:
            rows = await file.read(opened, group, scan.fields, selection, count=count)
        scan.report.of_level(file.file.level).count_parts(count, opened.footer.rows(group, count), rows.num_rows)
        return Step(rows)


def _joined(sizes: Mapping[int, int], bytes_max: int) -> list[_Span]:
    """The row groups that have these sizes, with as many adjacent ones together as fit."""
    spans: list[_Span] = []
    for group, size in sizes.items():
        last = spans[-1] if spans else None
        has_room = last and last.groups < _JOINED_GROUPS_MAX and last.size + size <= bytes_max
        if last and has_room and last.group + last.groups == group:
            spans[-1] = _Span(last.group, last.groups + 1, last.size + size)
        else:
            spans.append(_Span(group, 1, size))
    return spans


def _blocks(opened: OpenFile, sizes: Mapping[int, int], bytes_max: int) -> list[_Span]:
    """As `_joined`, but the cache holds either a whole block or single row groups."""
    spans = []
    for block, found in groupby(sizes, opened.block_of):
        groups = list(found)
        size = sum(sizes[group] for group in groups)
        if len(groups) == len(block) and size <= bytes_max:
            spans.append(_Span(block.start, len(block), size))
        else:
            spans += [_Span(group, 1, sizes[group]) for group in groups]
    return spans


def _without_keys(selection: Selection, file: FileReader, ranges: Sequence[SortedKeys]) -> Selection:
    """Narrow a selection to the rows whose keys are in none of these ranges."""
    schema = file.schema

    def choose(rows: pa.RecordBatch) -> Indices:
        chosen = selection.choose(rows)
        if not len(chosen):
            return chosen
        keys = SortedKeys([rows.column(name) for name in schema.key_names])
        low = keys[int(chosen[0])]
        high = keys[int(chosen[-1])]
        index = index_keys(keys, lazily=True)
        stays = np.ones(rows.num_rows, np.bool_)
        for newer in ranges:
            part = newer.between(low, high)
            if part.start < part.stop:
                stays[index.find(newer, part)[1]] = False
        return chosen[stays[chosen]]

    others = [field for field in selection.fields if field.name not in schema.key_names]
    return Selection([*schema.key_fields, *others], choose)


def _passing(rows: pa.RecordBatch, predicate: Predicate | None) -> pa.RecordBatch:
    return rows if predicate is None else keep(rows, flags(predicate.mask(rows)))
