"""The lines of the report, and their targets."""

import operator
from dataclasses import dataclass

from benchmarks.run import Figures

SYSTEMS = {
    "rtd": "rtd",
    "lance": "Lance MemWAL",
    "paimon": "paimon-rust",
    "duckdb": "DuckDB",
    "delta": "delta-rs",
    "postgres": "PostgreSQL",
    "parquet": "plain Parquet",
}

_COMPARISONS = {"≥": operator.ge, "≤": operator.le, "<": operator.lt}
# What the interpreter, the libraries and their allocators may hold beyond the budget.
_OVERHEAD_MIB = 400


@dataclass(frozen=True)
class Line:
    measure: str
    figure: str
    base: str | None = None
    """The figure to divide by. Without one, the target is for the figure itself."""
    against: str = ""
    target: tuple[str, float] | None = None

    def value(self, figures: Figures) -> float | None:
        if self.base is None:
            return figures[self.figure]
        return figures[self.figure] / figures[self.base] if self.base in figures else None

    def verdict(self, figures: Figures) -> str:
        if self.target is None:
            return ""
        if (value := self.value(figures)) is None:
            return "not compared"
        comparison, bound = self.target
        return "met" if _COMPARISONS[comparison](value, bound) else "MISSED"


def _versus(measure: str, figure: str, system: str, target: tuple[str, float] | None = None) -> Line:
    return Line(measure, f"rtd.{figure}", f"{system}.{figure}", SYSTEMS.get(system, system), target)


def _peak(measure: str, figure: str, budget_mib: int) -> Line:
    return Line(measure, figure, target=("≤", budget_mib + _OVERHEAD_MIB))


LINES = (
    _versus("Upserts", "upserts_per_s", "lance", ("≥", 2)),
    _versus("Upserts", "upserts_per_s", "paimon", ("≥", 4)),
    Line("Upserts, UUID key", "uuid.upserts_per_s", "rtd.upserts_per_s", "integer key", ("≥", 0.5)),
    Line("Upserts, (string, bigint) key", "composite.upserts_per_s", "rtd.upserts_per_s", "integer key", ("≥", 0.5)),
    _peak("Upserts, UUID key: peak memory", "uuid.peak_mib", 1024),
    _versus("Appends", "appends_per_s", "parquet", ("≥", 0.8)),
    Line("365 partitions", "partitioned.inserts_per_s", "unpartitioned.inserts_per_s", "no partitions", ("≥", 0.2)),
    _versus("Write then read, median", "write_read_ms", "floor", ("≤", 2)),
    Line("Beside a bulk writer, median", "bulk.write_read_ms"),
    Line("Beside a bulk writer, p99", "bulk.write_read_p99_ms", target=("≤", 50)),
    Line("Beside a bulk writer, worst", "bulk.write_read_max_ms"),
    # The p99 counts only if the writer kept up its half, within a tenth.
    Line("That writer's rate", "bulk.upserts_per_s", "rtd.upserts_per_s", "top rate", ("≥", 0.45)),
    _versus("One-row writes, 1 task", "writes_1_requests_per_s", "postgres", ("≥", 0.5)),
    _versus("One-row writes, 64 tasks", "writes_64_requests_per_s", "postgres", ("≥", 1.5)),
    _versus("One-row lookups, 1 task", "lookups_1_requests_per_s", "postgres", ("≥", 0.3)),
    _versus("One-row lookups, 64 tasks", "lookups_64_requests_per_s", "postgres", ("≥", 1)),
    _versus("Full scan", "scan_s", "parquet", ("≤", 2.5)),
    _versus("Full scan", "scan_s", "paimon", ("≤", 1 / 8)),
    _versus("Full scan, first", "first_scan_s", "parquet"),
    _versus("Full scan, first", "first_scan_s", "paimon"),
    _versus("Filtered scan", "filtered_s", "parquet", ("≤", 2)),
    _versus("Filtered scan", "filtered_s", "lance", ("<", 1)),
    _versus("Filtered scan, first", "first_filtered_s", "parquet"),
    _versus("Filtered scan, first", "first_filtered_s", "lance"),
    _versus("Warm lookup, 1 key", "lookup_ms", "duckdb", ("≤", 0.5)),
    Line("Warm lookup, 1,000 keys", "rtd.lookup_many_ms", "rtd.lookup_ms", "1 key", ("≤", 30)),
    Line("Warm lookup, 1 key, 1% in memory", "rtd.lookup_with_memory_ms", "rtd.lookup_ms", "none in memory"),
    Line("Cold lookup, 1 key", "rtd.cold_lookup_ms"),
    Line("Cold lookup, 1,000 keys", "rtd.cold_lookup_many_ms"),
    Line("1,000 upserts, 1 million rows", "medium.ack_ms", "small.ack_ms", "100,000 rows", ("≤", 1.1)),
    Line("1,000 upserts, 10 million rows", "large.ack_ms", "small.ack_ms", "100,000 rows", ("≤", 1.1)),
    Line("Ten times: upserts", "tenfold.upserts_per_s", "rtd.upserts_per_s", "base size", ("≥", 0.5)),
    Line("Ten times: streamed scan", "tenfold.streamed_scan_s", "rtd.streamed_scan_s", "base size", ("≤", 12)),
    _peak("Ten times: peak memory", "tenfold.peak_mib", 1024),
    Line("S3: acknowledgement", "s3.ack_ms", "local.ack_ms", "local disk", ("≤", 1.1)),
    Line("S3: commit, large table", "s3.large_commit_requests", "s3.small_commit_requests", "small table", ("≤", 1.1)),
    Line("S3: commit, large table", "s3.large_commit_ms", "s3.small_commit_ms", "small table"),
    _peak("256 MiB: peak after writing", "memory.written_peak_mib", 256),
    _peak("256 MiB: peak after compacting", "memory.compacted_peak_mib", 256),
    _peak("256 MiB: peak after scanning", "memory.scanned_peak_mib", 256),
    _peak("256 MiB: peak with a stalled store", "recovery.stalled_peak_mib", 256),
    _peak("128 MiB: peak of the restart", "recovery.restarted_peak_mib", 128),
    Line("Acknowledged before the kill", "recovery.acknowledged_rows"),
)
