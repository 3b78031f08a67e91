from datetime import datetime

import pytest

from rtd.errors import InvalidInputError, UnsupportedError
from rtd.format.definition import TableDefinition
from rtd.format.tagging import automatic_periods
from tests.support.tables import definition

AUTOMATIC = {"tag.automatic-creation": "process-time", "sink.process-time-zone": "UTC"}


def periods_of(options):
    table = TableDefinition.from_json(definition({"k": "INT"}, options=AUTOMATIC | options))
    return automatic_periods(table.to_schema("id", 0))


def ms(text):
    return int(1000 * datetime.fromisoformat(text).timestamp())


@pytest.mark.parametrize(
    ("options", "name", "next_due"),
    [
        ({}, "2026-12-28", "2026-12-30T00:00Z"),
        ({"tag.period-formatter": "without_dashes"}, "20261228", "2026-12-30T00:00Z"),
        ({"tag.creation-delay": "6 h"}, "2026-12-27", "2026-12-29T06:00Z"),
        ({"tag.creation-delay": "0"}, "2026-12-28", "2026-12-30T00:00Z"),
        ({"tag.creation-delay": "21600000"}, "2026-12-27", "2026-12-29T06:00Z"),
        ({"sink.process-time-zone": "GMT-08:00"}, "2026-12-27", "2026-12-29T08:00Z"),
        ({"sink.process-time-zone": "Asia/Kolkata"}, "2026-12-28", "2026-12-29T18:30Z"),
        ({"tag.creation-period": "HOURLY"}, "2026-12-29 04", "2026-12-29T06:00Z"),
        ({"tag.creation-period": "hourly", "tag.period-formatter": "without_dashes"}, "20261229 04", None),
        ({"tag.creation-period": "hourly", "tag.period-formatter": "without_dashes_and_spaces"}, "2026122904", None),
        ({"tag.creation-period": "two-hours", "tag.period-formatter": "without_dashes"}, "2026-12-29 02", None),
        ({"tag.creation-period-duration": "10 min"}, "202612290520", "2026-12-29T05:40Z"),
    ],
)
def test_periods_have_javas_names_and_times(options, name, next_due):
    periods = periods_of(options)
    now_ms = ms("2026-12-29T05:31Z")
    assert periods.name(periods.last_due(now_ms)) == name
    assert periods.named(name) == periods.last_due(now_ms)
    assert periods.next_due_ms(now_ms) == ms(next_due or "2026-12-29T06:00Z")


def test_other_names_are_not_those_of_automatic_tags():
    assert [periods_of({}).named(name) for name in ("v1", "2026-1-2", "20261228", "2026-12-28-x")] == [None] * 4


@pytest.mark.parametrize("change", ["2026-03-29T01:00Z", "2026-10-25T01:00Z"])
def test_the_next_tag_is_always_ahead_when_the_clocks_change(change):
    periods = periods_of({"tag.creation-period-duration": "30 min", "sink.process-time-zone": "Europe/Paris"})
    for now_ms in range(ms(change) - 7_200_000, ms(change) + 7_200_000, 300_000):
        assert 0 < periods.next_due_ms(now_ms) - now_ms <= 5_400_000


@pytest.mark.parametrize(
    ("key", "value", "error"),
    [
        ("tag.automatic-creation", "watermark", UnsupportedError),
        ("tag.automatic-creation", "batch", UnsupportedError),
        ("tag.create-success-file", "true", UnsupportedError),
        ("tag.callbacks", "com.example.Hook", UnsupportedError),
        ("tag.automatic-creation", "daily", InvalidInputError),
        ("tag.creation-period", "weekly", InvalidInputError),
        ("tag.creation-period-duration", "90 s", InvalidInputError),
        ("tag.creation-period-duration", "999999999999 d", InvalidInputError),
        ("tag.creation-delay", "1 d", InvalidInputError),
        ("tag.num-retained-max", "0", InvalidInputError),
        ("tag.default-time-retained", "0 s", InvalidInputError),
        ("tag.default-time-retained", "7", InvalidInputError),
        ("tag.time-expire-enabled", "maybe", InvalidInputError),
        ("sink.process-time-zone", "../Mars", InvalidInputError),
        ("sink.process-time-zone", "GMT+19", InvalidInputError),
    ],
)
def test_what_rtd_cannot_honour_is_refused_by_name(key, value, error):
    with pytest.raises(error, match=key):
        periods_of({key: value})
