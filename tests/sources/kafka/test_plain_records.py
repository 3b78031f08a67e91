"""Records of plain JSON share a batch by chance, so each must be read as it would be alone."""

import json
import random
from decimal import Decimal

import pytest

from rtd.errors import InvalidInputError
from rtd.format.definition import TableDefinition
from rtd.sources.kafka.decoding import decode_plain
from rtd.sources.kafka.positions import TopicRecord
from rtd.sources.kinds import parse_source
from tests.support.tables import definition

SCHEMA = TableDefinition.from_json(
    definition({"day": "DATE", "days": "ARRAY<DATE>", "size": "DOUBLE", "total": "DECIMAL(10, 3)"})
).to_schema("", 0)
DAYS = ["01/02/2024", "13/02/2024", "02/13/2024", "03/03/2024", "2024-02-01", None]
NUMBERS = ["1,234", "1.234", "12,5", "12.5", "1.234,5", "1,234.5", "7", 1.234, None]
ROWS = [{}, {"other": 1}, *({"day": day} for day in DAYS), *({"days": [day]} for day in DAYS)]
ROWS += [{name: number} for name in ("size", "total") for number in NUMBERS]


def read(rows, **settings):
    """The values that are not null of each row, or None if the batch is refused."""
    source = {"type": "kafka", "servers": "127.0.0.1:1", "topics": {"in": "t"}, "format": "json"} | settings
    records = [TopicRecord(0, offset, 0, None, json.dumps(row).encode()) for offset, row in enumerate(rows)]
    try:
        table = decode_plain(records, SCHEMA, parse_source("k", source).read_options, 1 << 20)
    except InvalidInputError:
        return None
    return [{name: value for name, value in row.items() if value is not None} for row in table.to_pylist()]


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"decimal": ".", "date_order": "mdy"},
        {"date_order": "dmy"},
        {"decimal": ","},
    ],
)
def test_a_batch_gives_what_its_records_give_alone(settings):
    chance = random.Random(4)
    alone = [read([row], ignore_unknown=True, **settings) for row in ROWS]
    assert len(ROWS) // 2 < sum(map(bool, alone)) < len(ROWS)
    for _ in range(150):
        # Large batches go to another parser than small ones.
        picks = chance.choices(range(len(ROWS)), k=chance.randint(1, 3)) * chance.choice([1, 1, 400])
        expected = [alone[pick][0] for pick in picks] if all(alone[pick] for pick in picks) else None
        assert read([ROWS[pick] for pick in picks], ignore_unknown=True, **settings) == expected


def test_only_the_setting_settles_a_decimal_mark():
    rows = [{"total": "12,5"}, {"total": "1,234"}]
    assert read(rows) is None
    assert read(rows, decimal=",") == [{"total": Decimal("12.5")}, {"total": Decimal("1.234")}]


@pytest.mark.parametrize("telling", ["1.234,50", "1.234.567"])
def test_a_topic_with_points_between_its_thousands_needs_the_setting(telling):
    rows = [{"total": telling}, {"total": "2.500"}]
    assert read(rows) is None
    assert read(rows, decimal=",")[1] == {"total": Decimal(2500)}


def test_a_point_marks_thousands_in_a_batch_of_any_size():
    for count in (1, 400):
        assert read([{"total": "1.234"}] * count, decimal=",") == [{"total": Decimal(1234)}] * count
