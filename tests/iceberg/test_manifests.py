"""The bytes of manifests and of their bounds, as a plain Avro reader sees them."""

import io
import json
from decimal import Decimal

import fastavro
import pytest

from rtd.format.definition import TableDefinition
from rtd.format.types import parse_type
from rtd.iceberg.manifests import Content, ManifestFormat, decode_list
from rtd.iceberg.schemas import encode_bound, schema_json, value_of
from tests.support.tables import definition

COLUMNS = {"id": "INT", "1 é": "STRING", "price": "DECIMAL(5, 2)"}


def schema_of(columns, key=(), partition_by=()):
    return TableDefinition.from_json(definition(columns, key, partition_by)).to_schema("id", 0)


def form_of(version):
    return ManifestFormat(schema_of(COLUMNS, partition_by=["1 é", "price"]), version)


def entry(form, path, rows, snapshot_id, partition=("a", 1)):
    file = {"content": 0, "file_path": path, "file_format": "PARQUET", "record_count": rows, "file_size_in_bytes": 9}
    return form.entry(file, partition, snapshot_id)


def opened(data):
    return fastavro.reader(io.BytesIO(data))


@pytest.mark.parametrize(
    ("kind", "stored", "expected"),
    [
        ("BOOLEAN", True, "01"),
        ("TINYINT", -2, "feffffff"),
        ("BIGINT", 1, "0100000000000000"),
        ("FLOAT", -0.0, "00000080"),
        ("DOUBLE", 1.0, "000000000000f03f"),
        ("DATE", -1, "ffffffff"),
        ("TIMESTAMP_LTZ(4)", 256, "0001000000000000"),
        ("STRING", "é", "c3a9"),
        ("STRING", "", ""),
        ("DECIMAL(9, 2)", Decimal("0.00"), "00"),
        ("DECIMAL(9, 2)", Decimal("1.27"), "7f"),
        ("DECIMAL(9, 2)", Decimal("1.28"), "0080"),
        ("DECIMAL(9, 2)", Decimal("-1.28"), "80"),
        ("DECIMAL(9, 2)", Decimal("-1.29"), "ff7f"),
        ("DECIMAL(38, 38)", Decimal("0." + "9" * 38), f"{10**38 - 1:x}"),
    ],
)
def test_a_bound_has_icebergs_binary_form(kind, stored, expected):
    assert encode_bound(value_of(stored, parse_type(kind)), parse_type(kind)).hex() == expected


def test_a_schema_has_the_ids_of_the_data_files():
    schema = schema_json(schema_of({"id": "TINYINT", "m": "MAP<STRING, ROW<a ARRAY<DATE>>>"}, key=["id"]))
    dates = {"type": "list", "element-id": 536870911 + 2049, "element": "date", "element-required": False}
    row = {"type": "struct", "fields": [{"id": 2, "name": "a", "required": False, "type": dates}]}
    keys = {"type": "map", "key-id": 536870911 - 1025, "key": "string"}
    values = {"value-id": 536870911 + 1025, "value": row, "value-required": False}
    assert schema["identifier-field-ids"] == [0]
    assert schema["fields"] == [
        {"id": 0, "name": "id", "required": True, "type": "int"},
        {"id": 1, "name": "m", "required": False, "type": keys | values},
    ]


@pytest.mark.parametrize("version", [2, 3])
def test_a_manifest_tells_added_kept_and_removed_files_apart(version):
    form = form_of(version)
    live = [entry(form, "kept", 10, 3, ("é", -129)), entry(form, "added", 20, 7, (None, 5))]
    data, manifest = form.encode_manifest("m", Content.DATA, 7, live, [entry(form, "removed", 40, 2)], None)

    reader = opened(data)
    header = {key: reader.metadata[key] for key in ("format-version", "content", "schema-id", "partition-spec-id")}
    assert header == {"format-version": str(version), "content": "data", "schema-id": "0", "partition-spec-id": "0"}
    assert json.loads(reader.metadata["partition-spec"]) == [
        {"source-id": 1, "field-id": 1000, "name": "1 é", "transform": "identity"},
        {"source-id": 2, "field-id": 1001, "name": "price", "transform": "identity"},
    ]
    records = {record["data_file"]["file_path"]: record for record in reader}
    heads = {path: (r["status"], r["snapshot_id"], r["sequence_number"]) for path, r in records.items()}
    assert heads == {"added": (1, 7, 7), "kept": (0, 3, 3), "removed": (2, 7, 2)}
    assert records["kept"]["data_file"]["partition"] == {"_1_x20_xE9": "é", "price": Decimal("-1.29")}
    assert ("content_offset" in records["kept"]["data_file"]) == (version == 3)

    (line,) = opened(form.encode_list([manifest], {}))
    assert (line["manifest_length"], line["sequence_number"], line["min_sequence_number"]) == (len(data), 7, 3)
    assert [line[f"{status}_rows_count"] for status in ("added", "existing", "deleted")] == [20, 10, 40]
    assert line["partitions"] == [
        {"contains_null": True, "contains_nan": False, "lower_bound": b"a", "upper_bound": "é".encode()},
        {"contains_null": False, "contains_nan": False, "lower_bound": b"\xff\x7f", "upper_bound": b"\x05"},
    ]


@pytest.mark.parametrize("version", [2, 3])
def test_a_manifest_is_read_back_as_it_was_written(version):
    form = form_of(version)
    live = [entry(form, "a", 10, 7, ("é", -129)), entry(form, "b", 20, 7, (None, None))]
    first_row_id = 50 if version == 3 else None
    data, manifest = form.encode_manifest("m", Content.DATA, 7, live, [entry(form, "c", 1, 2)], first_row_id)
    (line,) = decode_list(form.encode_list([manifest], {}))
    assert form.decode_manifest(line, data).entries == manifest.entries


def test_new_files_inherit_their_row_ids_and_keep_them_in_a_later_manifest():
    form = form_of(3)

    def row_ids(data):
        return {record["data_file"]["file_path"]: record["data_file"]["first_row_id"] for record in opened(data)}

    data, first = form.encode_manifest("m", Content.DATA, 1, [entry(form, "a", 10, 1), entry(form, "b", 5, 1)], [], 100)
    assert (row_ids(data), first.line["first_row_id"]) == ({"a": None, "b": None}, 100)

    data, second = form.encode_manifest("n", Content.DATA, 2, [*first.entries, entry(form, "c", 1, 2)], [], 115)
    assert row_ids(data) == {"a": 100, "b": 110, "c": None}
    assert {file.path: file.first_row_id for file in second.entries} == {"a": 100, "b": 110, "c": 115}


def test_partition_columns_whose_escaped_names_are_alike_keep_their_own_values():
    names = ["a b", "a_x20b"]
    form = ManifestFormat(schema_of(dict.fromkeys(["id", *names], "INT"), partition_by=names), 2)
    data, _ = form.encode_manifest("m", Content.DATA, 1, [entry(form, "f", 1, 1, (5, 6))], [], None)
    assert [list(record["data_file"]["partition"].values()) for record in opened(data)] == [[5, 6]]
