"""The media types in which rows travel."""

ARROW = "application/vnd.apache.arrow.stream"
NDJSON = "application/x-ndjson"
JSON = "application/json"
CSV = "text/csv"
TSV = "text/tab-separated-values"
PARQUET = "application/vnd.apache.parquet"
DEBEZIUM = "application/vnd.debezium+x-ndjson"

TEXT = (NDJSON, JSON, CSV, TSV)
READABLE = (ARROW, *TEXT, PARQUET)
"""The types that `decoding.decode` reads, and so those of a request's rows."""
WRITABLE = (NDJSON, ARROW, JSON, CSV, TSV, PARQUET)
"""The types that `encoding.open_encoder` writes, and so those of a reply's rows. The first is the default."""
