"""The names that a user may give a type."""

import json

import pytest

from rtd.errors import UnsupportedError
from rtd.format.alteration import altered
from rtd.format.definition import TableDefinition
from rtd.format.schema import TableSchema
from rtd.format.types import parse_type
from tests.support.tables import definition

EQUIVALENTS = {
    "BOOLEAN": ["BOOL", "bool"],
    "SMALLINT": ["INT2", "INT16", "SHORT"],
    "INT": ["INTEGER", "INT4", "INT32"],
    "BIGINT": ["INT8", "INT64", "LONG"],
    "FLOAT": ["REAL", "FLOAT4", "FLOAT32"],
    "DOUBLE": ["double precision", "FLOAT8", "FLOAT64"],
    "DECIMAL(12, 2)": ["NUMERIC(12,2)", "DEC(12, 2)"],
    "STRING": ["TEXT", "TINYTEXT", "MEDIUMTEXT", "LONGTEXT", "UUID", "character varying"],
    "STRING NOT NULL": ["text not null", "CHARACTER VARYING NOT NULL"],
    "CHAR(3)": ["CHARACTER(3)"],
    "VARCHAR(20)": ["CHARACTER VARYING(20)", "CHAR VARYING (20)"],
    "VARCHAR(1)": ["VARCHAR"],
    "BYTES": ["BYTEA"],
    "TIMESTAMP(6)": ["DATETIME", "TIMESTAMP_NTZ", "timestamp without time zone"],
    "TIMESTAMP(3)": ["DATETIME(3)"],
    "TIMESTAMP(6) WITH LOCAL TIME ZONE": ["TIMESTAMPTZ", "TIMESTAMP_LTZ", "timestamp with time zone"],
    "TIMESTAMP(3) WITH LOCAL TIME ZONE": ["TIMESTAMPTZ(3)", "TIMESTAMP(3) WITH TIME ZONE"],
}


def define(columns):
    return TableDefinition.from_json(definition(columns, (), (), None))


def stored_types(schema):
    return [column["type"] for column in json.loads(schema.encode())["fields"]]


@pytest.mark.parametrize(("stored", "names"), EQUIVALENTS.items())
def test_another_systems_name_is_stored_in_paimons_spelling(stored, names):
    for name in names:
        assert stored_types(define({"c": name}).to_schema("id", 0)) == [stored], name


def test_the_names_are_taken_inside_nested_types_and_members_keep_theirs():
    nested = parse_type("ROW<text TEXT, uuid MAP<UUID, ARRAY<DOUBLE PRECISION>>>")
    assert str(nested) == "ROW<`text` STRING, `uuid` MAP<STRING, ARRAY<DOUBLE>>>"
    assert str(parse_type({"type": "ARRAY", "element": "BOOL"})) == "ARRAY<BOOLEAN>"


def test_the_names_are_taken_in_an_alter_and_match_an_existing_table():
    schema = define({"n": "INT"}).to_schema("id", 0)
    schema = altered(schema, [{"retype": {"name": "n", "type": "INT8"}}, {"add": {"name": "s", "type": "TEXT"}}], 0)
    assert stored_types(schema) == ["BIGINT", "STRING"]
    assert define({"n": "LONG", "s": "UUID"}).difference(schema) is None


@pytest.mark.parametrize(
    ("given", "hint"),
    [
        ("STRNG", "did you mean STRING?"),
        ("ARRAY<timestampz>", "did you mean TIMESTAMPTZ?"),
        ("BIGSERIAL", "the nearest is BIGINT"),
        ("ENUM", "the nearest is STRING"),
        ("blob", "the nearest is BYTES"),
        ("STRUCT<a: INT>", "the nearest is ROW<"),
        ("TEXT[]", "written like ARRAY<STRING>"),
        ("GEOGRAPHY", "some are BIGINT"),
        ("TIME WITH TIME ZONE", "some are BIGINT"),
        ("INT PRECISION", "some are BIGINT"),
        ({"type": "TUPLE"}, "some are BIGINT"),
    ],
)
def test_an_unknown_type_gets_a_hint(given, hint):
    with pytest.raises(UnsupportedError, match="is not a type that rtd knows") as caught:
        parse_type(given)
    assert hint in str(caught.value)


def test_paimons_own_blob_in_a_schema_file_is_not_read_as_bytes():
    stored = define({"c": "BYTES"}).to_schema("id", 0).encode()
    with pytest.raises(UnsupportedError, match="'BLOB' is not a type"):
        TableSchema.decode(stored.replace(b'"BYTES"', b'"BLOB"'))
