"""Checking Iceberg's metadata against the rules of its specification, with none of rtd's code."""

import io
import itertools
from collections import Counter
from functools import cache
from typing import NamedTuple

import fastavro

STATUSES = ("existing", "added", "deleted")
DATA, DELETES = 0, 1


class File(NamedTuple):
    """A live entry of a manifest."""

    url: str
    content: int
    rows: int
    size: int
    share: int
    """The bytes that count towards the table's size. A Puffin file has a share for each vector."""
    sequence: int
    marks: str | None
    first_row_id: int | None


class Audit:
    """`read` gives the bytes at a URL. It is asked once for each, since Iceberg's files never change."""

    def __init__(self, read):
        self._read = read
        self._records = cache(self._records)
        self._manifest = cache(self._manifest)
        self._needs = cache(self._needs)
        self._checked = set()

    def lines(self, snapshot):
        """The snapshot's manifest list."""
        return self._records(snapshot["manifest-list"])[0]

    def files(self, snapshot):
        return [file for line in self.lines(snapshot) for file in self._entries(line)[0]]

    def needs(self, snapshot):
        """The size of each file that a reader of the snapshot opens, by its URL."""
        return self._needs(snapshot["manifest-list"])

    def check(self, metadata):
        snapshots = {snapshot["snapshot-id"]: snapshot for snapshot in metadata["snapshots"]}
        history = [line["snapshot-id"] for line in metadata["snapshot-log"]]
        references = {reference["snapshot-id"] for reference in metadata["refs"].values()}
        assert len(snapshots) == len(metadata["snapshots"])
        assert snapshots.keys() == {*history, *references}
        if history:
            assert history[-1] == metadata["current-snapshot-id"] == metadata["refs"]["main"]["snapshot-id"]
        times = [line["timestamp-ms"] for line in metadata["snapshot-log"]]
        assert [*times, metadata["last-updated-ms"]] == sorted([*times, metadata["last-updated-ms"]])
        for snapshot in snapshots.values():
            assert snapshot["sequence-number"] <= metadata["last-sequence-number"]
            assert snapshot["schema-id"] in {schema["schema-id"] for schema in metadata["schemas"]}
            if self._is_new(snapshot["manifest-list"]):
                self._check_snapshot(snapshot)
        for parent, child in itertools.pairwise(snapshots[number] for number in history):
            if self._is_new((parent["manifest-list"], child["manifest-list"])):
                self._check_change(parent, child)
        if metadata["format-version"] > 2:
            ranges = [(snapshot["first-row-id"], snapshot["added-rows"]) for snapshot in snapshots.values()]
            _check_disjoint(ranges, metadata["next-row-id"])

    def _is_new(self, what):
        is_new = what not in self._checked
        self._checked.add(what)
        return is_new

    def _check_snapshot(self, snapshot):
        files = self.files(snapshot)
        data = {file.url: file for file in files if file.content == DATA}
        deletes = [file for file in files if file.content == DELETES]
        assert len(data) + len(deletes) == len(files), "a data file is listed twice"
        marks = Counter(file.marks for file in deletes if file.marks)
        assert set(marks.values()) <= {1}, "a data file has two vectors"
        for file in deletes:
            assert file.marks is None or file.marks in data, "a vector has outlived its data file"
            assert file.marks is None or file.sequence >= data[file.marks].sequence
        assert all(line["sequence_number"] <= snapshot["sequence-number"] for line in self.lines(snapshot))
        totals = {
            "total-data-files": len(data),
            "total-delete-files": len(deletes),
            "total-records": sum(file.rows for file in data.values()),
            "total-position-deletes": sum(file.rows for file in deletes),
            "total-equality-deletes": 0,
            "total-files-size": sum(file.share for file in files),
        }
        assert _figures(snapshot, totals) == totals
        if "first-row-id" in snapshot:
            end = snapshot["first-row-id"] + snapshot["added-rows"]
            _check_disjoint([(file.first_row_id, file.rows) for file in data.values()], end)
            assert all(file.first_row_id is None for file in deletes)

    def _check_change(self, parent, child):
        """A file that stays has its sequence number and its row ids unchanged, or it would count as new here."""
        if "parent-snapshot-id" in child:
            assert child["parent-snapshot-id"] == parent["snapshot-id"]
            before = set(self.files(parent))
        else:  # A column has taken another's name, so all files are added anew.
            assert child["schema-id"] != parent["schema-id"]
            before = set()
        after = set(self.files(child))
        added, removed = after - before, before - after
        recorded = [line for line in self.lines(child) if line["added_snapshot_id"] == child["snapshot-id"]]
        assert {file for line in recorded for file in self._entries(line)[1]} == removed
        assert {file.sequence for file in added} <= {child["sequence-number"]}
        changes = {}
        for files, content, count, rows in (
            (added, DATA, "added-data-files", "added-records"),
            (removed, DATA, "deleted-data-files", "deleted-records"),
            (added, DELETES, "added-delete-files", "added-position-deletes"),
            (removed, DELETES, "removed-delete-files", "removed-position-deletes"),
        ):
            chosen = [file for file in files if file.content == content]
            changes |= {count: len(chosen), rows: sum(file.rows for file in chosen)}
        assert _figures(child, changes) == changes
        if "first-row-id" in child:
            assert all(file.first_row_id >= child["first-row-id"] for file in added if file.content == DATA)
        operation = child["summary"]["operation"]
        assert operation != "append" or not (removed or changes["added-delete-files"])
        assert operation != "delete" or not changes["added-data-files"]
        assert operation != "delete" or live_rows(child) <= live_rows(parent), "a delete has brought rows back"
        assert operation != "replace" or live_rows(parent) == live_rows(child), "a replace has changed rows"

    def _records(self, url):
        data = self._read(url)
        return list(fastavro.reader(io.BytesIO(data))), len(data)

    def _needs(self, url):
        lines, size = self._records(url)
        needs = {url: size} | {line["manifest_path"]: line["manifest_length"] for line in lines}
        return needs | {file.url: file.size for line in lines for file in self._entries(line)[0]}

    def _entries(self, line):
        return self._manifest(tuple((name, value) for name, value in line.items() if name != "partitions"))

    def _manifest(self, items):
        """The live files and the removed ones, once they are found to agree with the manifest's line in its list."""
        line = dict(items)
        records, size = self._records(line["manifest_path"])
        assert size == line["manifest_length"]
        next_row_id = line.get("first_row_id")
        files = {status: [] for status in STATUSES}
        for record in records:
            file, status = record["data_file"], STATUSES[record["status"]]
            assert file["content"] == line["content"]
            assert (record["snapshot_id"] == line["added_snapshot_id"]) == (status != "existing")
            first_row_id = file.get("first_row_id")
            if first_row_id is None and next_row_id is not None:
                assert status == "added", "an inherited row id was not written down"
                first_row_id, next_row_id = next_row_id, next_row_id + file["record_count"]
            size = file["file_size_in_bytes"]
            figures = file["record_count"], size, file.get("content_size_in_bytes") or size, record["sequence_number"]
            marks = file.get("referenced_data_file")
            files[status].append(File(file["file_path"], file["content"], *figures, marks, first_row_id))
        for status, found in files.items():
            assert line[f"{status}_files_count"] == len(found)
            assert line[f"{status}_rows_count"] == sum(file.rows for file in found)
        live = files["added"] + files["existing"]
        assert line["min_sequence_number"] == min((file.sequence for file in live), default=line["sequence_number"])
        return live, files["deleted"]


def live_rows(snapshot):
    """How many rows a snapshot has by its summary."""
    return int(snapshot["summary"]["total-records"]) - int(snapshot["summary"]["total-position-deletes"])


def _figures(snapshot, names):
    return {name: int(snapshot["summary"].get(name, 0)) for name in names}


def _check_disjoint(ranges, end):
    """Each range is its first row id and its length."""
    edges = [edge for first, length in sorted(ranges) for edge in (first, first + length)]
    assert [*edges, end] == sorted([*edges, end]), "row ids overlap"
