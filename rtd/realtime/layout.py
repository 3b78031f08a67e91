"""The four schemas that a table's rows have on their way through, and the steps between them."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from rtd.format.data_files import SYSTEM_FIELDS
from rtd.format.kinds import REALTIME_OFFSET
from rtd.format.schema import TableSchema
from rtd.format.types import Field
from rtd.format.words import as_arrow
from rtd.rows.evolution import evolve_batch

_OFFSET = pa.field(REALTIME_OFFSET, pa.int64(), nullable=False)


class RealtimeSchemaLayout:
    """`input` goes to the writer, `store_write` to a store, `commit` to data files, and `query` to the merge."""

    def __init__(self, schema: TableSchema) -> None:
        self._schema = schema
        self._written = {field.id: field for field in (*SYSTEM_FIELDS, *schema.fields)}
        self.is_keyed = bool(schema.primary_keys)
        sequence, kind = (field.arrow for field in SYSTEM_FIELDS)
        user = list(schema.arrow)
        system = [sequence, kind] if self.is_keyed else []
        self.input = pa.schema([_OFFSET, *user])
        self.store_write = pa.schema([*system, _OFFSET, *user])
        self.commit = pa.schema([*system, *user])
        self.query = pa.schema([*(system or [kind]), *user])

    def to_store_write(
        self, rows: pa.RecordBatch, kinds: NDArray[np.int8] | None, offsets: NDArray[np.int64], first_sequence: int
    ) -> pa.RecordBatch:
        system = [as_arrow(offsets)]
        if self.is_keyed:
            sequences = np.arange(first_sequence, first_sequence + rows.num_rows)
            system[:0] = [as_arrow(sequences), as_arrow(np.zeros(rows.num_rows, np.int8) if kinds is None else kinds)]
        return pa.RecordBatch.from_arrays([*system, *rows.columns], schema=self.store_write)

    def to_commit(self, stored: pa.RecordBatch) -> pa.RecordBatch:
        return stored.remove_column(len(SYSTEM_FIELDS) if self.is_keyed else 0)

    def to_query(self, stored: pa.RecordBatch, fields: Sequence[Field]) -> pa.RecordBatch:
        """Some fields of the query schema, or of a later one. An append table's kinds are all inserts, and left out."""
        written = self._written
        if fields is self._schema.fields or all(written.get(field.id) is field for field in fields):
            return stored.select([field.name for field in fields])
        return evolve_batch(stored, written, fields)
