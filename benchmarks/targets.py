"""The lines of the report, and their targets."""

import operator
from dataclasses import dataclass

from benchmarks.run import PURGED, RELEASE, Figures

SYSTEMS = {
    "rtd": "rtd",
    "lance": "Lance MemWAL",
    "clickhouse": "ClickHouse",
    RELEASE: "released rtd",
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


def _levelled(measure: str, figure: str) -> Line:
    return Line(f"Iceberg, last 1,000 commits: {measure}", f"late.{figure}", f"early.{figure}", "earlier", ("≤", 1.1))


def _loading(name: str, form: str) -> tuple[Line, ...]:
    seconds = f"{form}_load_s"
    peak = f"{form}_load_peak_mib"
    return (
        _versus(f"Loading {name}", seconds, "duckdb", ("≤", 5)),
        Line(f"Ten times the {name}", f"tenfold.{seconds}", f"rtd.{seconds}", "base size", ("≤", 12)),
        Line(f"Ten times the {name}: peak memory", f"tenfold.{peak}", f"rtd.{peak}", "base size", ("≤", 1.2)),
    )


LINES = (
    _versus("Upserts", "upserts_per_s", "lance", ("≥", 2)),
    _versus("Upserts", "upserts_per_s", "clickhouse", ("≥", 2)),
    _versus("Upserts", "upserts_per_s", RELEASE, ("≥", 1.25)),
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
    _versus("Full scan, first", "first_scan_s", "parquet", ("≤", 1.5)),
    _versus("Full scan, first", "first_scan_s", "paimon"),
    Line("Full scan, first, rewritten", f"{PURGED}.first_scan_s", "parquet.first_scan_s", "plain Parquet", ("≤", 1.5)),
    _versus("Full scan, repeated", "scan_s", "parquet"),
    _versus("Full scan, repeated", "scan_s", "paimon", ("≤", 1 / 8)),
    _versus("Filtered scan, first", "first_filtered_s", "parquet", ("≤", 1.5)),
    _versus("Filtered scan, first", "first_filtered_s", "lance"),
    Line(
        "Filtered scan, first, rewritten",
        f"{PURGED}.first_filtered_s",
        "parquet.first_filtered_s",
        "plain Parquet",
        ("≤", 1.5),
    ),
    Line("That rewrite", f"{PURGED}.purge_s"),
    _versus("Filtered scan, repeated", "filtered_s", "parquet"),
    _versus("Filtered scan, repeated", "filtered_s", "lance", ("<", 1)),
    _versus("Warm lookup, 1 key", "lookup_ms", "duckdb", ("≤", 0.5)),
    Line("Warm lookup, 1,000 keys", "rtd.lookup_many_ms", "rtd.lookup_ms", "1 key", ("≤", 30)),
    Line("Warm lookup, 1 key, 1% in memory", "rtd.lookup_with_memory_ms", "rtd.lookup_ms", "none in memory"),
    _versus("Cold lookup, 1 key", "cold_lookup_ms", RELEASE, ("≤", 0.3)),
    Line("Cold lookup, 1,000 keys", "rtd.cold_lookup_many_ms"),
    Line("1,000 upserts, 1 million rows", "medium.ack_ms", "small.ack_ms", "100,000 rows", ("≤", 1.1)),
    Line("1,000 upserts, 10 million rows", "large.ack_ms", "small.ack_ms", "100,000 rows", ("≤", 1.1)),
    Line("Ten times: upserts", "tenfold.upserts_per_s", "rtd.upserts_per_s", "base size", ("≥", 0.5)),
    Line("Ten times: streamed scan", "tenfold.streamed_scan_s", "rtd.streamed_scan_s", "base size", ("≤", 12)),
    _peak("Ten times: peak memory", "tenfold.peak_mib", 1024),
    Line("Dropping a partition of 10 million rows", "large.drop_ms", "small.drop_ms", "10,000 rows", ("≤", 1.5)),
    Line("Deleting 1%", "keyed.delete_s", "keyed.first_filtered_s", "first scan", ("≤", 3)),
    Line("Deleting 1%, append table", "append.delete_s", "append.first_filtered_s", "first scan"),
    Line("Change of buckets", "rebucket.job_s"),
    Line("Change of buckets: worst write", "rebucket.worst_write_ms", target=("<", 1000)),
    Line("Ten times: change of buckets", "jobs.rebucket_s"),
    Line("Ten times: its worst write", "jobs.worst_write_ms"),
    _peak("Ten times: peak after it", "jobs.rebucketed_peak_mib", 1024),
    _peak("Ten times: peak after deleting 1%", "jobs.deleted_peak_mib", 1024),
    _peak("Ten times: peak after a replace", "jobs.replaced_peak_mib", 1024),
    *_loading("CSV", "csv"),
    *_loading("JSON Lines", "json"),
    _versus("TPC-H, geometric mean, best of two", "tpch_s", "duckdb", ("≤", 1.5)),
    _versus("TPC-H, geometric mean, first runs", "first_tpch_s", "duckdb"),
    _versus("TPC-H, the query with the worst ratio", "worst_tpch_s", "duckdb"),
    _peak("TPC-H: peak memory", "tpch.peak_mib", 1024),
    Line("SQL: select 1", "sql.constant_ms", "sql.healthz_ms", "/healthz", ("≤", 8)),
    Line("SQL: a row by key", "sql.by_key_ms", "sql.healthz_ms", "/healthz", ("≤", 15)),
    Line("SQL: a row by key, as a parameter", "sql.by_parameter_ms", "sql.healthz_ms", "/healthz", ("≤", 15)),
    Line("24 connections beside a large query, median", "beside.by_key_ms"),
    # A query that waited for the large one would take nearly all of its time.
    Line("24 connections beside a large query, worst", "beside.by_key_max_ms", "beside.large_ms", "it", ("≤", 0.25)),
    Line("Refused meanwhile", "beside.refused_requests", target=("≤", 0)),
    Line("S3: acknowledgement", "s3.ack_ms", "local.ack_ms", "local disk", ("≤", 1.1)),
    Line("S3: commit, large table", "s3.large_commit_requests", "s3.small_commit_requests", "small table", ("≤", 1.1)),
    Line("S3: commit, large table", "s3.large_commit_ms", "s3.small_commit_ms", "small table"),
    Line("Upserts, Iceberg v3", "iceberg-v3.upserts_per_s", "iceberg-off.upserts_per_s", "without", ("≥", 0.9)),
    Line("Upserts, Iceberg v2", "iceberg-v2.upserts_per_s", "iceberg-off.upserts_per_s", "without"),
    _levelled("requests for each", "commit_requests"),
    _levelled("written for each", "commit_written_kib"),
    _levelled("the metadata file", "commit_metadata_kib"),
    _levelled("the whole folder", "commit_folder_kib"),
    # The commit interval is 10 s, and a commit may take half as long again.
    Line("500 slow tables: worst commit lag", "trickle.commit_lag_s", target=("≤", 15)),
    Line("500 slow tables: worst /healthz", "trickle.healthz_s", target=("≤", 0.25)),
    Line("300 idle tables on disk", "idle.core_percent", target=("≤", 2)),
    Line("An idle table on S3", "idle.s3_requests_per_hour", target=("≤", 60)),
    _peak("256 MiB: peak after writing", "memory.written_peak_mib", 256),
    _peak("256 MiB: peak after compacting", "memory.compacted_peak_mib", 256),
    _peak("256 MiB: peak after scanning", "memory.scanned_peak_mib", 256),
    _peak("256 MiB: peak with a stalled store", "recovery.stalled_peak_mib", 256),
    _peak("128 MiB: peak of the restart", "recovery.restarted_peak_mib", 128),
    Line("Acknowledged before the kill", "recovery.acknowledged_rows"),
    _peak("256 MiB: a 26 MiB write, 50 followers", "bursts.followers_peak_mib", 256),
    _peak("256 MiB: writing 1,000 rows of 1 MiB", "bursts.wide_written_peak_mib", 256),
    _peak("256 MiB: then a lookup of them all", "bursts.wide_lookup_peak_mib", 256),
    _peak("256 MiB: 16 cold lookups at once", "bursts.cold_lookups_peak_mib", 256),
    _peak("256 MiB: 3,000 partitions", "bursts.partitions_peak_mib", 256),
    Line("Refused meanwhile, by another table", "bursts.refused_requests", target=("≤", 0)),
)
