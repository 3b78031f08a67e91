"""Arrow streams and Parquet files."""

import pyarrow as pa

from rtd.errors import UnsupportedError
from rtd.units import MIB

_ROW_GROUP_BYTES = 16 * MIB
_IPC_OPTIONS = pa.ipc.IpcWriteOptions()  # Or Arrow looks for them in the environment each time.


class _Outbox:
    """A file that hands over what has been written to it."""

    closed = False

    def __init__(self) -> None:
        self._pieces: list[bytes | pa.Buffer] = []

    def write(self, data: bytes | pa.Buffer) -> None:
        self._pieces.append(data)

    def close(self) -> None:
        self.closed = True

    def take(self) -> bytes:
        pieces = self._pieces
        self._pieces = []
        return b"".join(pieces)


class ArrowEncoder:
    def __init__(self, schema: pa.Schema) -> None:
        self._outbox = _Outbox()
        self._writer = pa.ipc.new_stream(self._outbox, schema, options=_IPC_OPTIONS)

    def encode(self, batch: pa.RecordBatch) -> bytes:
        self._writer.write_batch(batch)
        return self._outbox.take()

    def finish(self) -> bytes:
        self._writer.close()
        return self._outbox.take()


class ParquetEncoder:
    def __init__(self, schema: pa.Schema) -> None:
        import pyarrow.parquet as pq  # Slow to import, and most output is not Parquet.

        self._outbox = _Outbox()
        self._waiting: list[pa.RecordBatch] = []
        self._waiting_bytes = 0
        try:
            self._writer = pq.ParquetWriter(self._outbox, schema, compression="zstd")
        except pa.ArrowNotImplementedError as error:
            raise UnsupportedError(f"Parquet cannot hold these columns: {error}") from None

    def encode(self, batch: pa.RecordBatch) -> bytes:
        if batch.num_rows:
            self._waiting.append(batch)
            self._waiting_bytes += batch.nbytes
        if self._waiting_bytes >= _ROW_GROUP_BYTES:
            self._write_row_group()
        return self._outbox.take()

    def finish(self) -> bytes:
        if self._waiting:
            self._write_row_group()
        self._writer.close()
        return self._outbox.take()

    def _write_row_group(self) -> None:
        self._writer.write_table(pa.Table.from_batches(self._waiting))
        self._waiting = []
        self._waiting_bytes = 0
