"""Telling from its footer whether Iceberg's readers can take a data file."""

import io

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from rtd.format.data_files import numbered_field
from rtd.format.definition import TableDefinition
from rtd.format.iceberg_files import Likeness, likeness
from rtd.format.parquet import Footer
from tests.support.tables import definition

COLUMNS = {"at": "TIMESTAMP(6)", "tags": "ARRAY<INT>"}
SCHEMA = TableDefinition.from_json(definition(COLUMNS)).to_schema("", 0)
AT, TAGS = map(numbered_field, SCHEMA.fields)


def numbered(field, number):
    return field.with_metadata({"PARQUET:field_id": str(number)})


@pytest.mark.parametrize(
    ("fields", "options", "expected"),
    [
        ([AT, TAGS], {}, Likeness.SAME),
        (SCHEMA.arrow, {}, Likeness.WITHOUT_IDS),
        ([AT, TAGS], {"use_deprecated_int96_timestamps": True}, Likeness.OTHER),
        ([AT.with_type(pa.timestamp("ms")), TAGS], {}, Likeness.OTHER),
        ([AT.with_type(pa.timestamp("us", "UTC")), TAGS], {}, Likeness.OTHER),
        ([numbered(AT, 1), numbered(TAGS, 0)], {}, Likeness.OTHER),
        ([AT, TAGS.with_type(pa.list_(pa.int32()))], {}, Likeness.OTHER),
        ([AT, TAGS.with_type(pa.list_(numbered(TAGS.type.value_field, 2)))], {}, Likeness.OTHER),
        ([AT, TAGS, numbered(pa.field("_ROW_ID", pa.int64()), 9)], {}, Likeness.OTHER),
    ],
    ids=["ours", "no ids", "int96", "unit", "zone", "swapped ids", "no nested id", "other nested id", "extra column"],
)
def test_only_our_types_with_all_of_our_ids_or_none_are_taken(fields, options, expected):
    file = io.BytesIO()
    pq.write_table(pa.schema(fields).empty_table(), file, store_schema=False, **options)
    assert likeness(Footer(file.getvalue(), file.tell(), is_trusted=True).schema, SCHEMA) is expected
