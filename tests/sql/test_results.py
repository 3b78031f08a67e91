import json

import pytest

from rtd.codecs import media
from rtd.errors import UnsupportedError
from tests.codecs.samples import encoded


async def test_repeated_names_are_numbered_so_that_no_value_is_lost(db):
    rows = await db.sql("select 1 id, 2 id, 3 id_1, 4 id, (5, 6) pair")
    row = json.loads(encoded(rows, media.NDJSON))
    assert list(row.pop("pair").values()) == [5, 6]
    assert row == {"id": 1, "id_2": 2, "id_1": 3, "id_3": 4}


@pytest.mark.parametrize(
    ("value", "text"),
    [
        ("interval '14 months 3 days 4 hours 5 minutes 6.5 seconds'", "P1Y2M3DT4H5M6.5S"),
        ("interval '-1 month 2 days -10 seconds'", "P-1M2DT-10S"),
        ("interval 0 days", "PT0S"),
        ("interval 1 day", "P1D"),
        ("union_value(a := interval 1 day)::union(n int, a interval)", "P1D"),
        ("'infinity'::date", "infinity"),
        ("'-infinity'::timestamptz", "-infinity"),
        ("'infinity'::timestamp_s", "infinity"),
        ("'24:00:00'::time", "24:00:00"),
    ],
)
async def test_values_that_only_sql_has_get_proper_text(db, value, text):
    rows = await db.sql(f"select v, [v] vs from (values ({value}), (null)) t(v)")
    assert json.loads(encoded(rows, media.JSON)) == [{"v": text, "vs": [text]}, {"v": None, "vs": [None]}]
    assert encoded(rows, media.CSV).decode().splitlines()[1].lstrip("'").startswith(f"{text},")


@pytest.mark.parametrize("kind", ["date", "timestamp"])
async def test_a_day_beyond_the_calendar_is_refused(db, kind):
    rows = await db.sql(f"select '50000-01-01'::{kind}")
    with pytest.raises(UnsupportedError, match="cast it to VARCHAR"):
        encoded(rows, media.NDJSON)
