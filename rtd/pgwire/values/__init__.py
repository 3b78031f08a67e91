"""Values in PostgreSQL's text and binary formats: rows of results, parameters, and COPY in both directions.

Any thread may call this, and nothing here does I/O but to load a time zone. Bad input raises a `StatementError` with
PostgreSQL's SQLSTATE. Read in this order:

- `cells` and `calendar` are what the rest share: Arrow's buffers, and days and zones. `options` are those of COPY.
- Out: `rows` frames the cells that `writers` makes of each column. That has `fitting` cast the column to its type,
  and leaves `numerals` and `times` to the modules of those names.
- One value in: `parameters` reads text with `syntax` and `time_syntax`, and binary with `unpacking`.
- COPY in: `copying` has `lines` or `tuples` cut the input into cells, as `splitting` describes. `columns` turns those
  into a table's values, and leaves the texts of scalars to `readers`.
"""

from rtd.pgwire.values.copying import CopyDecoder
from rtd.pgwire.values.options import CopyOptions
from rtd.pgwire.values.parameters import decode_parameter
from rtd.pgwire.values.rows import CopyEncoder, encode_rows

__all__ = ["CopyDecoder", "CopyEncoder", "CopyOptions", "decode_parameter", "encode_rows"]
