"""Cutting data that is too large for one request."""

from collections.abc import Iterator

import pyarrow as pa

from rtd.client.ipc import encoded_size
from rtd.client.transport import ArrowRows
from rtd.codecs.casting import conform
from rtd.errors import InvalidInputError, TooLargeError
from rtd.format.kinds import KIND_COLUMN, KIND_SPELLINGS
from rtd.format.schema import TableSchema
from rtd.units import format_size


def checked_parts(rows: ArrowRows, schema: TableSchema, bytes_max: int, *, delete: bool) -> Iterator[pa.RecordBatch]:
    """The rows in order, checked and cast as the daemon would, in parts that it accepts. Deletes are in `_kind`.

    Slices of the input would not do: each carries the whole of a dictionary or of a string view's buffers.
    """
    step = max(1, rows.num_rows * bytes_max // (2 * encoded_size(rows)))
    start = 0
    while start < rows.num_rows:
        try:
            changes = conform(rows.slice(start, step), schema, delete=delete)
        except InvalidInputError as error:
            where = f", counting from the part that follows the first {start:,} rows" if start else ""
            raise type(error)(f"{error}{where}") from None
        part = changes.rows
        if changes.kinds is not None:
            part = part.append_column(KIND_COLUMN, pa.array(KIND_SPELLINGS).take(changes.kinds))
        if encoded_size(part) <= bytes_max:
            yield part
            start += part.num_rows
        elif step > 1:
            step //= 2
        else:
            raise TooLargeError(f"the row at index {start:,} alone passes the limit of {format_size(bytes_max)}")
