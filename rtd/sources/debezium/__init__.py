"""Debezium's change events, as Kafka Connect's JSON converter writes them, turned into a table's rows."""

from rtd.sources.debezium.decoder import Decoder, TruncateError, decode_body
from rtd.sources.debezium.definition import NoTypeError, declared_table
from rtd.sources.debezium.options import QUERY_NAMES, EventOptions
from rtd.sources.debezium.records import Records, read_records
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
