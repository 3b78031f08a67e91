import pytest

from rtd.errors import InvalidInputError
from rtd.format.alteration import altered
from rtd.format.definition import TableDefinition
from rtd.format.schema import TableSchema
from rtd.format.types import parse_type
from tests.support.tables import definition

COLUMNS = {"k": "INT", "p": "STRING", "v": "INT", "x": "DOUBLE"}


def schema_of(columns=COLUMNS, key=("k",), partition_by=(), options=None):
    return TableDefinition.from_json(definition(columns, key, partition_by, options)).to_schema("id", 0)


def test_ids_are_given_depth_first_and_survive_the_schema_file():
    schema = schema_of({"k": "int", "r": "ROW<a INT, b MAP<STRING, ROW<`c d` DATE NOT NULL>>>", "z": "ARRAY<BIGINT>"})
    assert [field.id for field in schema.fields] == [0, 1, 5]
    assert schema.highest_field_id == 5
    assert str(schema.fields[0].type) == "INT NOT NULL"
    assert TableSchema.decode(schema.encode()) == schema
    assert str(parse_type(str(schema.fields[1].type))) == str(schema.fields[1].type)


def test_defaults_suit_the_kind_of_table():
    assert (schema_of().options.buckets, schema_of().options.deletion_vectors) == (4, True)
    assert schema_of(key=()).options.buckets == -1
    assert not schema_of(options={"sequence.field": "v"}).options.deletion_vectors
    assert not schema_of(options={"merge-engine": "aggregation"}).options.deletion_vectors


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"options": {"buckt": "2"}}, "option buckt; did you mean bucket"),
        ({"options": {"write-only": "true"}}, "write-only"),
        ({"options": {"bucket": "many"}}, "option bucket"),
        ({"options": {"bucket": "-1"}}, "dynamic buckets"),
        ({"options": {"file.format": "orc"}}, "file.format=orc"),
        ({"options": {"changelog-producer": "lookup"}}, "changelog-producer=lookup"),
        ({"options": {"bucket-key": "v"}}, "bucket-key"),
        ({"options": {"sequence.field": "nope"}}, "'nope', which is not a column"),
        ({"options": {"sequence.field": "v", "merge-engine": "aggregation"}}, "sequence.field"),
        ({"options": {"sequence.field": "v", "num-levels": "2"}}, "num-levels"),
        ({"options": {"fields.v.aggregate-function": "sum"}}, "merge-engine=aggregation"),
        ({"options": {"merge-engine": "aggregation", "fields.p.aggregate-function": "sum"}}, "STRING column"),
        ({"options": {"merge-engine": "aggregation", "fields.v.aggregate-function": "collect"}}, "collect"),
        ({"options": {"merge-engine": "first-row", "deletion-vectors.enabled": "true"}}, "first-row"),
        ({"columns": {"k": "INT", "v": "MAP<INT, " * 17 + "INT" + ">" * 17}}, "a map takes two"),
        (
            {
                "columns": COLUMNS | {"x": "INT NOT NULL"},
                "options": {"merge-engine": "partial-update", "fields.v.sequence-group": "x"},
            },
            "'x' is NOT NULL",
        ),
        ({"key": ["x"]}, "key column 'x' is DOUBLE"),
        ({"partition_by": ["p"]}, "must include every partition column"),
        ({"partition_by": ["k"]}, "besides the partition columns"),
        ({"key": [], "options": {"bucket": "2"}}, "bucket and bucket-key together"),
        ({"columns": {"k": "INT", "t": "ARRAY<TIMESTAMP(9)>"}}, "nanoseconds"),
        ({"columns": {"k": "INT", "_kind": "STRING"}}, "reserved"),
        ({"columns": {"k": "INTEGRAL"}}, "column 'k': 'INTEGRAL' is not a type"),
        ({"columns": {"k": "INT", "v": "ARRAY<" * 40 + "INT" + ">" * 40}}, "limit of 32 levels"),
        ({"columns": {"k": "INT"} | {f"c{at}": "INT" for at in range(4096)}}, "limit of 4096 columns"),
    ],
)
def test_what_rtd_would_not_honour_is_refused_by_name(arguments, message):
    with pytest.raises(InvalidInputError, match=message):
        schema_of(**arguments)


def test_a_dropped_and_added_name_is_a_new_column_and_options_follow_a_rename():
    schema = schema_of(options={"merge-engine": "aggregation", "fields.v.aggregate-function": "max"})
    changes = [{"rename": {"from": "v", "to": "w"}}, {"drop": "x"}, {"add": {"name": "x", "type": "STRING"}}]
    schema = altered(schema, changes, 0)
    assert [(field.id, field.name) for field in schema.fields] == [(0, "k"), (1, "p"), (2, "w"), (4, "x")]
    assert (schema.id, schema.options.functions) == (1, {"w": "max"})


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"drop": "k"}, "part of a key"),
        ({"drop": "v"}, "sequence.field"),
        ({"drop": "nope"}, "no column 'nope'"),
        ({"rename": {"from": "p", "to": "x"}}, "already"),
        ({"add": {"name": "n", "type": "INT NOT NULL"}}, "NOT NULL"),
        ({"retype": {"name": "p", "type": "INT"}}, "cannot hold every value"),
        ({"retype": {"name": "x", "type": "FLOAT"}}, "cannot hold every value"),
        ({"retype": {"name": "v", "type": "DECIMAL(10, 2)"}}, "cannot hold every value"),
        ({"remove": "p"}, "is not one of"),
    ],
)
def test_a_change_that_could_lose_data_is_refused(change, message):
    with pytest.raises(InvalidInputError, match=message):
        altered(schema_of(options={"sequence.field": "v"}), [change], 0)
