import pytest

from rtd.format.definition import TableDefinition
from rtd.sources.debezium import EventOptions, decode_body, decoder
from tests.support.debezium import lines
from tests.support.tables import definition


@pytest.fixture(params=["python", "arrow"])
def decode(request, monkeypatch):
    """Decodes events for a table. Every case runs once for each parser, however few its events."""
    monkeypatch.setattr(decoder, "_COLUMNAR_EVENTS_MIN", 1 if request.param == "arrow" else 1 << 30)

    def run(columns, *events, key=("id",), partition_by=(), table_options=None, **options):
        table = TableDefinition.from_json(definition({"id": "INT"} | columns, key, partition_by, table_options))
        return decode_body(lines(*events), table.to_schema("", 0), EventOptions(**options), limit_bytes=1 << 24)

    return run
