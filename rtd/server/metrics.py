"""Prometheus metrics. Requests are counted here. The rest is read from the engine and the sources at each scrape."""

import logging
from collections.abc import Iterator, Mapping, Set

from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from rtd.access import Grant
from rtd.engine import Engine
from rtd.pgwire.host import Counters
from rtd.sources.registry import Sources
from rtd.sources.source import SourceState

log = logging.getLogger(__name__)

_LATENCY_BUCKETS_S = (0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30)

# The metric's type and name, the field of `TableStatistics`, and the help text.
_PER_TABLE = (
    (CounterMetricFamily, "rows_written", "rows_written", "Rows acknowledged."),
    (CounterMetricFamily, "writes", "requests_written", "Write requests acknowledged."),
    (CounterMetricFamily, "duplicate_writes", "duplicates", "Write requests skipped for an old sequence."),
    (CounterMetricFamily, "commits", "commits", "Commits."),
    (CounterMetricFamily, "compactions", "compactions", "Compactions."),
    (CounterMetricFamily, "table_restarts", "restarts", "Times that the table failed and was started again."),
    (GaugeMetricFamily, "building_rows", "building_rows", "Rows in memory that no commit has taken up yet."),
    (GaugeMetricFamily, "building_bytes", "building_bytes", "The size of the building rows."),
    (GaugeMetricFamily, "sealed_rows", "sealed_rows", "Rows in memory that are being committed."),
    (GaugeMetricFamily, "sealed_bytes", "sealed_bytes", "The size of the sealed rows."),
    (GaugeMetricFamily, "commit_lag_seconds", "commit_lag_s", "The age of the oldest uncommitted row."),
    (GaugeMetricFamily, "log_bytes", "log_bytes", "The uncommitted part of the write-ahead log."),
    (GaugeMetricFamily, "level_0_runs", "level_0_runs", "Sorted runs at level 0."),
    (GaugeMetricFamily, "data_files", "files", "Live data files."),
    (GaugeMetricFamily, "offset", "offset", "The end of the acknowledged rows."),
    (GaugeMetricFamily, "committed_offset", "committed_offset", "The end of the committed rows."),
    (GaugeMetricFamily, "iceberg_snapshots_behind", "iceberg_snapshots_behind", "Snapshots that Iceberg lacks."),
)
# The metric's type and name, the field of a source's description, and the help text.
_PER_SOURCE = (
    (CounterMetricFamily, "rows", "rows", "Rows copied and changes written."),
    (CounterMetricFamily, "restarts", "restarts", "Times that the source tried again after a passing fault."),
    (GaugeMetricFamily, "lag_seconds", "lag_s", "The age of the latest change when it became readable."),
    (GaugeMetricFamily, "backlog", "backlog", "What is still to be read: bytes of PostgreSQL's log, or Kafka records."),
)
_LABEL_LENGTH_MAX = 300
# These labels say nothing of any table or source.
_DAEMON_LABELS = frozenset(("route", "status", "le", "share", "outcome"))
SHARES = ("requests", "buffers", "scans", "upkeep", "queries", "loads", "stagings", "results")


class Metrics:
    """The daemon's registry of metrics. Requests count themselves in it, on the event loop."""

    def __init__(self, engine: Engine, sources: Sources) -> None:
        self._registry = CollectorRegistry()
        self._requests = Counter(
            "rtd_http_requests", "Requests. 499: the connection broke.", ("route", "status"), registry=self._registry
        )
        self._latency = Histogram(
            "rtd_http_request_duration_seconds",
            "Time from a request's head to the end of its reply.",
            ("route",),
            buckets=_LATENCY_BUCKETS_S,
            registry=self._registry,
        )
        # The labelled metrics are kept, because finding them costs more than the counting does.
        self._labelled: dict[tuple[str, int], tuple[Counter, Histogram]] = {}
        self._registry.register(_EngineCollector(engine))
        self._registry.register(_ProblemCollector(engine, sources))
        self._registry.register(_SourceCollector(sources))
        self.postgres = Counters()
        self._registry.register(_PostgresCollector(self.postgres))
        ProcessCollector(registry=self._registry)

    def observe(self, route: str, status: int, seconds: float, request: str) -> None:
        """Count a finished request, and log it."""
        log.debug("%s %d %.1f ms", request, status, seconds * 1000)
        if (route, status) not in self._labelled:
            self._labelled[route, status] = self._requests.labels(route, status), self._latency.labels(route)
        requests, latency = self._labelled[route, status]
        requests.inc()
        latency.observe(seconds)

    def render(self, grant: Grant) -> bytes:
        return generate_latest(self._registry if grant.reads_everything else _LimitedCollector(self._registry, grant))


class _LimitedCollector(Collector):
    """The series that a limited token sees: those of the daemon as a whole, and those of its own tables."""

    def __init__(self, everything: Collector, grant: Grant) -> None:
        self._everything = everything
        self._grant = grant

    def collect(self) -> Iterator[Metric]:
        for family in self._everything.collect():
            family.samples = [sample for sample in family.samples if self._is_shown(sample.labels)]
            yield family

    def _is_shown(self, labels: Mapping[str, str]) -> bool:
        if "table" in labels:
            return self._grant.may_read(labels["table"])
        return labels.keys() <= _DAEMON_LABELS


class _EngineCollector(Collector):
    def __init__(self, engine: Engine) -> None:
        self._engine = engine

    def collect(self) -> Iterator[Metric]:
        yield GaugeMetricFamily("rtd_ready", "1 once recovery is done.", self._engine.is_recovered)
        yield from self._tables()
        yield from self._memory()

    def _tables(self) -> Iterator[Metric]:
        tables = self._engine.statistics()
        for kind, name, field, description in _PER_TABLE:
            family = kind(f"rtd_{name}", description, labels=["table"])
            for table in tables:
                if (value := getattr(table, field)) is not None:
                    family.add_metric([table.name], value)
            yield family

        states = GaugeMetricFamily("rtd_table_state", "1 for the state that a table is in.", labels=["table", "state"])
        for table in tables:
            states.add_metric([table.name, table.state], 1)
        yield states

    def _memory(self) -> Iterator[Metric]:
        budget = self._engine.budget
        used = GaugeMetricFamily("rtd_memory_used_bytes", "Memory reserved from the budget.", labels=["share"])
        limit = GaugeMetricFamily("rtd_memory_limit_bytes", "A share's part of the budget.", labels=["share"])
        stalls = CounterMetricFamily("rtd_memory_stalls", "Times that work waited for memory.", labels=["share"])
        for name in SHARES:
            share = getattr(budget, name)
            used.add_metric([name], share.used)
            limit.add_metric([name], share.limit)
            stalls.add_metric([name], share.stalls)
        used.add_metric(["cache"], budget.cache.used)
        yield from (
            GaugeMetricFamily("rtd_memory_budget_bytes", "The whole budget.", budget.total),
            used,
            limit,
            stalls,
            CounterMetricFamily("rtd_log_stalls", "Times that a write waited at wal_limit.", self._engine.log_stalls),
        )


class _PostgresCollector(Collector):
    def __init__(self, counters: Counters) -> None:
        self._counters = counters

    def collect(self) -> Iterator[Metric]:
        counters = self._counters
        yield GaugeMetricFamily("rtd_postgres_sessions", "Open sessions of PostgreSQL's protocol.", counters.sessions)
        for name, counts in (("connections", counters.connections), ("statements", counters.statements)):
            family = CounterMetricFamily(f"rtd_postgres_{name}", f"The protocol's {name}.", labels=["outcome"])
            for outcome, count in counts.items():
                family.add_metric([outcome], count)
            yield family


class _ProblemCollector(Collector):
    """A source's tables have these metrics even while they are closed, since they can go stale then too."""

    def __init__(self, engine: Engine, sources: Sources) -> None:
        self._engine = engine
        self._sources = sources

    def collect(self) -> Iterator[Metric]:
        stale = self._sources.problems().keys()
        fed = {table for source in self._sources.describe() for table in source["tables"]} | stale
        yield _flags("rtd_table_stale", "1 if it may differ from its source; /readyz says why.", fed, stale)

        troubled = self._engine.problems().keys() | stale
        tables = {table.name for table in self._engine.statistics()} | fed | troubled
        yield _flags("rtd_table_problem", "1 if failing, stalled or stale; /readyz says why.", tables, troubled)


def _flags(name: str, description: str, tables: Set[str], raised: Set[str]) -> Metric:
    family = GaugeMetricFamily(name, description, labels=["table"])
    for table in sorted(tables):
        family.add_metric([table], table in raised)
    return family


class _SourceCollector(Collector):
    def __init__(self, sources: Sources) -> None:
        self._sources = sources

    def collect(self) -> Iterator[Metric]:
        sources = self._sources.describe()
        for kind, name, field, description in _PER_SOURCE:
            family = kind(f"rtd_source_{name}", description, labels=["source"])
            for source in sources:
                if source[field] is not None:
                    family.add_metric([source["name"]], source[field])
            yield family

        states = GaugeMetricFamily(
            "rtd_source_state", "1 for the state that a source is in.", labels=["source", "state"]
        )
        positions = GaugeMetricFamily("rtd_source_position", "The durable position, as a number.", labels=["source"])
        errors = GaugeMetricFamily("rtd_source_error", "1 while this error holds it up.", labels=["source", "error"])
        for source in sources:
            name = source["name"]
            states.add_metric([name, source["state"]], 1)
            if source["position_number"] is not None:
                positions.add_metric([name], source["position_number"])
            if source["last_error"] and source["state"] in (SourceState.RETRYING, SourceState.STOPPED):
                errors.add_metric([name, source["last_error"][:_LABEL_LENGTH_MAX]], 1)
        yield from (states, positions, errors)
