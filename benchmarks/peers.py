"""The other systems. Each is imported only in the process that measures it."""

import copy
import time
import uuid
from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import closing
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, TypeAlias

import pyarrow as pa

from benchmarks.model import BATCH_ROWS, Model, check_lookup, single_rows
from benchmarks.orders import FILTER
from benchmarks.run import Figures, Run, of_system
from benchmarks.timing import Samples, time_scans

Found: TypeAlias = list[pa.RecordBatch] | list[tuple[Any, ...]]

_PATIENCE_S = 2.0


class Peer(ABC):
    """Made from a folder and the rows to load."""

    @abstractmethod
    def upsert(self, batch: pa.RecordBatch) -> None: ...

    @abstractmethod
    def read(self, where: str | None) -> list[pa.RecordBatch]: ...

    def get(self, where: str) -> Found:
        """One row, in whichever form the peer gives fastest."""
        return self.read(where)

    def close(self) -> None:  # noqa: B027
        """Most hold nothing between statements."""


class Lance(Peer):
    def __init__(self, folder: Path, rows: pa.Table) -> None:
        import lance

        key = rows.schema.field("id").with_metadata({"lance-schema:unenforced-primary-key": "true"})
        self._schema = rows.schema.set(0, key)
        dataset = lance.write_dataset(rows.cast(self._schema), folder / "orders.lance")
        dataset.create_scalar_index("id", "BTREE")
        dataset.initialize_mem_wal(maintained_indexes=[])
        # By default, a writer that waits for each batch would wait 100 ms for the log's timer.
        self._writer = dataset.mem_wal_writer(
            str(uuid.uuid4()), max_wal_flush_interval_ms=1, max_memtable_rows=1_000_000
        )

    def upsert(self, batch: pa.RecordBatch) -> None:
        self._writer.put(pa.record_batch(batch.columns, schema=self._schema))

    def read(self, where: str | None) -> list[pa.RecordBatch]:
        scanner = self._writer.lsm_scanner()
        return list((scanner.filter(where) if where else scanner).to_batches())

    def close(self) -> None:
        self._writer.close()


class ClickHouse(Peer):
    def __init__(self, folder: Path, rows: pa.Table) -> None:
        from chdb.session import Session

        self._session = Session(str(folder / "clickhouse"))
        # A part is durable only once its folder is synced as well as its files.
        self._session.query(
            "CREATE TABLE orders (id Int64, customer Int64, status String, amount Float64, "
            "updated DateTime64(6, 'UTC'), note String) ENGINE = ReplacingMergeTree ORDER BY id "
            "SETTINGS fsync_after_insert = 1, fsync_part_directory = 1"
        )
        self._insert(rows)

    def upsert(self, batch: pa.RecordBatch) -> None:
        self._insert(pa.table(batch))

    def read(self, where: str | None) -> list[pa.RecordBatch]:
        return list(self._session.query(_select(where, "orders FINAL"), "ArrowTable").to_batches())

    def close(self) -> None:
        self._session.close()

    def _insert(self, incoming: pa.Table) -> None:
        """chdb finds `incoming` by its name, among the caller's variables."""
        self._session.query("INSERT INTO orders SELECT * FROM Python(incoming)")


class Paimon(Peer):
    def __init__(self, folder: Path, rows: pa.Table) -> None:
        from pypaimon_rust.datafusion import SQLContext

        self._context = SQLContext()
        self._context.register_catalog("paimon", {"warehouse": str(folder)})
        self._context.sql(
            "CREATE TABLE orders (id BIGINT, customer BIGINT, status STRING, amount DOUBLE, updated TIMESTAMP(6), "
            "note STRING, PRIMARY KEY (id)) WITH ('bucket' = '4')"
        )
        self.upsert(pa.concat_batches(rows.to_batches()))

    def upsert(self, batch: pa.RecordBatch) -> None:
        self._context.register_batch("incoming", batch)
        self._context.sql("INSERT INTO orders SELECT * FROM incoming")
        self._context.sql("DROP TEMPORARY TABLE incoming")

    def read(self, where: str | None) -> list[pa.RecordBatch]:
        return list(self._context.sql(_select(where)))


class DuckDB(Peer):
    def __init__(self, folder: Path, rows: pa.Table) -> None:
        import duckdb

        self._connection = duckdb.connect(folder / "bench.duckdb")
        self._connection.register("incoming", rows)
        self._connection.execute("CREATE TABLE orders AS FROM incoming")
        self._connection.execute("ALTER TABLE orders ADD PRIMARY KEY (id)")
        self._connection.execute("CHECKPOINT")
        self._connection.unregister("incoming")

    def upsert(self, batch: pa.RecordBatch) -> None:
        self._connection.register("incoming", pa.table(batch))
        self._connection.execute("INSERT OR REPLACE INTO orders FROM incoming")

    def read(self, where: str | None) -> list[pa.RecordBatch]:
        rows: pa.Table = self._connection.sql(_select(where)).to_arrow_table()
        return list(rows.to_batches())

    def get(self, where: str) -> Found:
        return self._connection.execute(_select(where)).fetchall()

    def close(self) -> None:
        self._connection.close()


class Delta(Peer):
    def __init__(self, folder: Path, rows: pa.Table) -> None:
        import deltalake

        deltalake.write_deltalake(folder, rows)
        self._table = deltalake.DeltaTable(folder)
        self._queries = deltalake.QueryBuilder
        self._query = None

    def upsert(self, batch: pa.RecordBatch) -> None:
        # Unless it streams the source, it can skip files by the source's statistics.
        merge = self._table.merge(batch, "t.id = s.id", source_alias="s", target_alias="t", streamed_exec=False)
        merge.when_matched_update_all().when_not_matched_insert_all().execute()
        self._query = None

    def read(self, where: str | None) -> list[pa.RecordBatch]:
        query = self._query = self._query or self._queries().register("orders", self._table)
        return list(pa.RecordBatchReader.from_stream(query.execute(_select(where))))


PEERS: dict[str, Callable[[Path, pa.Table], Peer]] = {
    "lance": Lance,
    "clickhouse": ClickHouse,
    "paimon": Paimon,
    "duckdb": DuckDB,
    "delta": Delta,
}


async def measure(run: Run, name: str) -> Figures:
    model = Model()
    with closing(PEERS[name](run.folder, pa.Table.from_batches(model.inserts(run.rows)))) as peer:
        figures = _upserts(run, peer, model)
        if "lookups" in run.parts:
            figures["lookup_ms"] = _lookups(run, peer, model).median_ms
        if "scans" in run.parts:
            figures |= await time_scans(partial(_scan, peer, None), model, filtered=False)
            figures |= await time_scans(partial(_scan, peer, FILTER), model, filtered=True)
        else:  # A full scan can take a peer longer than all the rest, so a hundredth vouches for the upserts.
            model.check(peer.read(FILTER), filtered=True)
        if "latency" in run.parts:
            figures["write_read_ms"] = _write_then_read(run, peer, model).median_ms
    return of_system(name, figures)


async def upserts(run: Run, name: str) -> Figures:
    return await measure(replace(run, parts=frozenset(["upserts"])), name)


def _upserts(run: Run, peer: Peer, model: Model) -> Figures:
    samples = Samples()
    batches = list(copy.deepcopy(model).upserts(run.batches))
    deadline = time.perf_counter() + run.peer_s
    for batch in batches:
        with samples.timing():
            peer.upsert(batch)
        if time.perf_counter() > deadline:
            break
    for _ in model.upserts(len(samples)):  # The model follows only as far as the peer came.
        pass
    return {"upserts_per_s": len(samples) * BATCH_ROWS / sum(samples), "upserted_rows": len(samples) * BATCH_ROWS}


def _lookups(run: Run, peer: Peer, model: Model) -> Samples:
    """The second of two passes over the same keys. A slow peer gets fewer keys."""
    picks = [model.pick(1) for _ in range(run.repeats(500))]
    for _ in ("cold", "warm"):
        samples = Samples()
        found = []
        for numbers in picks:
            where = f"id = {numbers[0]}"
            with samples.timing():
                found.append(peer.get(where))
            if sum(samples) > _PATIENCE_S:
                break
        picks = picks[: len(found)]
        for batches, numbers in zip(found, picks, strict=True):
            _check(batches, model.rows(numbers))
    return samples


def _write_then_read(run: Run, peer: Peer, model: Model) -> Samples:
    samples = Samples()
    for row in single_rows(model.updates(run.repeats(200))):
        where = f"id = {row['id'][0]}"
        with samples.timing():
            peer.upsert(row)
            found = peer.get(where)
        _check(found, row)
        if sum(samples) > _PATIENCE_S:
            break
    return samples


def _check(found: Found, expected: pa.RecordBatch) -> None:
    if found and isinstance(found[0], pa.RecordBatch):
        rows = pa.Table.from_batches(found)
    else:
        names = expected.schema.names
        rows = pa.Table.from_pylist([dict(zip(names, row, strict=True)) for row in found], expected.schema)
    check_lookup(rows, expected)


async def _scan(peer: Peer, where: str | None) -> list[pa.RecordBatch]:
    return peer.read(where)


def _select(where: str | None, source: str = "orders") -> str:
    return f"SELECT * FROM {source}" + (f" WHERE {where}" if where else "")
