"""Where the rows that meet a condition lie in one bucket, as positions in its files.

A row of the base is final, so each of its files is tested once. A key of the overlay is tested as its versions merge,
and if that row meets the condition, all of the key's versions count as matches. Taking those out of their files removes
the key under any merge engine, and changes no other key.

A key's row can change only when a file that holds the key is added. So a later version costs only its new files.
"""

from collections import defaultdict
from collections.abc import Sequence
from contextlib import aclosing
from functools import partial

import numpy as np
import pyarrow as pa
from pyroaring import BitMap

from rtd.filters import Predicate
from rtd.format.words import flags
from rtd.lake.bucket_reader import BucketReader, live
from rtd.lake.dead_rows import to_bitmap
from rtd.lake.file_reader import FileReader, Selection
from rtd.lake.file_writer import file_bytes_max
from rtd.lake.files import TableFiles
from rtd.lake.key_search import find_keys
from rtd.rows.batches import concat, keep
from rtd.rows.keys import SortedKeys
from rtd.rows.order import Indices
from rtd.staging.change import Progress
from rtd.tasks import map_concurrently

_GROUPS_AT_ONCE = 4


class Matches:
    """The matching rows of one bucket, at the version that `update` last saw. One task at a time calls it."""

    def __init__(self, predicate: Predicate, progress: Progress) -> None:
        self.positions: dict[str, BitMap] = {}
        """The live matches, by the name of their file. `update` replaces the bitmaps, and never changes one."""
        self.count = 0
        """How many rows a scan would give for them."""
        self._predicate = predicate
        self._progress = progress
        self._found: defaultdict[str, BitMap] = defaultdict(BitMap)
        """As `positions`, but a row stays here after it has died."""
        self._repeats: defaultdict[str, BitMap] = defaultdict(BitMap)
        """The matches whose key has an older version too, which counts for all of them."""
        self._tested_base: set[str] = set()
        self._tested_overlay: set[str] = set()
        self._oldest: set[str] = set()
        """The tested files of the highest level. Only a compaction that takes those can drop versions of a key."""

    def untested(self, reader: BucketReader) -> tuple[list[FileReader], list[FileReader]]:
        """The files of the base and of the overlay that `update` has to read."""
        base = [file for file in reader.base if file.name not in self._tested_base]
        # The overlay may hide rows of a new file in the base, and the version that counted for a key may be gone.
        tests_all = base or not self._oldest <= {file.name for file in reader.files}
        overlay = [file for file in reader.overlay if tests_all or file.name not in self._tested_overlay]
        return base, overlay

    async def update(self, table: TableFiles, reader: BucketReader) -> None:
        """Take in the bucket's files. The reader has the predicate's columns and those of the merge engine."""
        base, overlay = self.untested(reader)
        self._tested_overlay -= {file.name for file in overlay}
        await map_concurrently(partial(self._test_file, table, reader), base)
        on_keys = self._predicate.restricted_to(reader.schema.primary_keys)
        if candidates := reader.matching(overlay, on_keys):
            budget = table.budget
            size = min(8 * sum(file.file.size for file in candidates), file_bytes_max(table), budget.left_to_commits)
            with await budget.upkeep.reserve(size, table.storage.stall):
                async with aclosing(reader.key_ranges(candidates, reader.base)) as ranges:
                    async for versions in ranges:
                        await self._test_keys(table, reader, versions)
        self._progress.done += sum(file.file.rows for file in overlay)
        self._tested_base = {file.name for file in reader.base}
        self._tested_overlay = {file.name for file in reader.overlay}
        self._oldest = {file.name for file in reader.files if file.level == reader.files[-1].level}
        for name in self._found.keys() - self._tested_base - self._tested_overlay:
            del self._found[name]
            self._repeats.pop(name, None)
        await table.runtime.compute(partial(self._sum_up, reader), sum(map(len, self._found.values())) // 8, bulk=True)

    async def _test_file(self, table: TableFiles, reader: BucketReader, file: FileReader) -> None:
        found = BitMap()
        if reader.matching([file], self._predicate):
            opened = await file.open()
            fields = [field for field in reader.schema.fields if field.name in self._predicate.columns]

            async def test(group: int) -> BitMap:
                passing = BitMap()

                def note(rows: pa.RecordBatch) -> Indices:
                    indices = flags(self._predicate.mask(rows)).nonzero()[0]
                    passing.update(to_bitmap(indices + opened.footer.starts[group]))
                    return indices

                size = min(2 * file.decoded_size(opened.footer, group, fields), table.budget.left_to_commits)
                with await table.budget.upkeep.reserve(size, table.storage.stall):
                    await file.read(opened, group, (), Selection(fields, note), bulk=True)
                return passing

            groups = reader.matching_groups(file, opened, self._predicate)
            found = BitMap.union(found, *await map_concurrently(test, groups, _GROUPS_AT_ONCE))
        self._found[file.name] = found
        self._repeats.pop(file.name, None)
        self._progress.done += file.file.rows

    async def _test_keys(self, table: TableFiles, reader: BucketReader, versions: pa.RecordBatch) -> None:
        """Test the keys of these rows anew, with their versions from all of the bucket's files."""
        compute = partial(table.runtime.compute, size=versions.nbytes, bulk=True)
        located = await reader.locate(await compute(partial(reader.distinct_keys, versions)), reader.files[::-1])
        if not located:
            return
        batches = [batch for file, positions in located for batch in await file.take(positions, reader.fields)]
        matching = await compute(partial(self._matching_keys, reader, batches))
        is_counted = np.zeros(len(matching), np.bool_)
        for file, positions in located:
            tested = to_bitmap(positions)
            self._found[file.name] -= tested
            self._repeats[file.name] -= tested
            if len(matching):
                keys, places = await find_keys(file, matching, bulk=True)
                is_alive = np.isin(places, positions, assume_unique=True)
                self._found[file.name] |= to_bitmap(places[is_alive])
                self._repeats[file.name] |= to_bitmap(places[is_alive & is_counted[keys]])
                is_counted[keys[is_alive]] = True

    def _matching_keys(self, reader: BucketReader, batches: Sequence[pa.RecordBatch]) -> SortedKeys:
        rows = live(reader.engine.merge(concat(batches)))
        return SortedKeys.of(keep(rows, flags(self._predicate.mask(rows))), reader.schema.key_names)

    def _sum_up(self, reader: BucketReader) -> None:
        alive = {name: found - reader.dead.of(name) for name, found in self._found.items()}
        self.positions = {name: positions for name, positions in alive.items() if positions}
        self.count = sum(len(positions - self._repeats[name]) for name, positions in self.positions.items())
