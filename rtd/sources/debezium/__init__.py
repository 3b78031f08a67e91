"""Debezium's change events, as Kafka Connect's JSON converter writes them, turned into a table's rows.

`decoder` drives the steps. `events`, or `columnar` when it can, parses the JSON into columns. `rows` works out the
upserts and deletes that the events stand for, and has `values` decode each column as `schemas` declares it.
`flattening`, `documents`, `fillers` and `placeholders` know what an event leaves out or makes up.
`creation` derives a new table from them. Only `writing` and `misses` do I/O.
"""

from rtd.sources.debezium.creation import NoTypeError, declared_table
from rtd.sources.debezium.decoder import Decoder, TruncateError, decode_body
from rtd.sources.debezium.events import Records, read_records
from rtd.sources.debezium.options import QUERY_NAMES, EventOptions
from rtd.sources.debezium.rows import EventRows

__all__ = [
    "QUERY_NAMES",
    "Decoder",
    "EventOptions",
    "EventRows",
    "NoTypeError",
    "Records",
    "TruncateError",
    "declared_table",
    "decode_body",
    "read_records",
]
