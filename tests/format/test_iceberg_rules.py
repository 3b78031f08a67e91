"""What Iceberg's readers would misread is refused by column, at creation and in an alter."""

import re

import pytest

from rtd.errors import UnsupportedError
from rtd.format.alteration import altered
from rtd.format.definition import TableDefinition
from rtd.format.iceberg_rules import reuses_a_name
from tests.support.tables import definition

ON = {"rtd.iceberg": "v3"}
SWITCH_ON = {"set": {"option": "rtd.iceberg", "value": "v2"}}
SWITCH_OFF = {"set": {"option": "rtd.iceberg", "value": "off"}}


def created(columns, options=ON, key=()):
    return TableDefinition.from_json(definition({"id": "INT"} | columns, key, options=options)).to_schema("id", 0)


def add(name, kind="INT"):
    return {"add": {"name": name, "type": kind}}


def rename(old, new):
    return {"rename": {"from": old, "to": new}}


@pytest.mark.parametrize(
    ("kind", "advice"),
    [
        ("TIME", "use STRING"),
        ("TIMESTAMP(0)", "use precision 6"),
        ("TIMESTAMP_LTZ(3)", "use precision 6"),
        ("MULTISET<INT>", "use MAP"),
        ("ARRAY<ROW<at TIMESTAMP(3)>>", "use precision 6"),
        ("MAP<TIME, INT>", "use STRING"),
        ("MAP<ARRAY<INT>, ARRAY<INT>>", "use a simpler key"),
    ],
)
def test_a_type_that_would_be_misread_is_refused_on_every_way_in(kind, advice):
    refusal = f"does not allow column 'odd'.*{advice}"
    with pytest.raises(UnsupportedError, match=refusal):
        created({"odd": kind})
    with pytest.raises(UnsupportedError, match=refusal):
        altered(created({}), [add("odd", kind)], 0)
    without_iceberg = created({"odd": kind}, {})
    with pytest.raises(UnsupportedError, match=refusal):
        altered(without_iceberg, [SWITCH_ON], 0)
    assert altered(without_iceberg, [{"drop": "odd"}, SWITCH_ON], 0).options.iceberg == 2


@pytest.mark.parametrize(
    ("columns", "first", "second"),
    [
        ({"ID": "INT"}, "id", "ID"),
        ({"r": "ROW<é INT, É INT>"}, "r.é", "r.É"),
        ({"r": "ROW<a INT>", "r.a": "INT"}, "r.a", "r.a"),
        ({"m": "MAP<INT, INT>", "m.key": "INT"}, "m.key", "m.key"),
        ({"l": "ARRAY<INT>", "l.element": "INT"}, "l.element", "l.element"),
    ],
)
def test_names_that_readers_would_confuse_are_refused(columns, first, second):
    with pytest.raises(UnsupportedError, match=re.escape(f"column {second!r} beside {first!r}")):
        created(columns)


@pytest.mark.parametrize("name", ["_file", "_pos", "_deleted", "_row_id"])
def test_the_names_of_icebergs_own_columns_are_refused_at_the_top_level(name):
    with pytest.raises(UnsupportedError, match=f"does not allow column '{name}'"):
        created({name: "INT"})
    with pytest.raises(UnsupportedError, match=f"does not allow column '{name}'"):
        altered(created({"a": f"ROW<{name} INT>"}), [rename("a", name)], 0)


def test_a_rename_may_change_only_the_case_but_not_bring_a_clash():
    schema = created({"a": "INT"})
    assert altered(schema, [rename("a", "A")], 0).field("A")
    with pytest.raises(UnsupportedError, match="'Id' beside 'id'"):
        altered(schema, [rename("a", "Id")], 0)


@pytest.mark.parametrize(
    ("old", "new"),
    [("INT", "DOUBLE"), ("SMALLINT", "FLOAT"), ("INT", "DECIMAL(12, 0)"), ("DECIMAL(5, 2)", "DECIMAL(9, 3)")],
)
def test_a_change_of_type_that_is_no_promotion_is_refused_while_the_option_is_on(old, new):
    schema = created({"c": old})
    retype = {"retype": {"name": "c", "type": new}}
    with pytest.raises(UnsupportedError, match=re.escape(f"column 'c' cannot go from {old} to {new}")):
        altered(schema, [retype], 0)
    assert str(altered(schema, [SWITCH_OFF, retype], 0).field("c").type) == new


def test_a_keyed_table_needs_deletion_vectors_unless_it_keeps_first_rows():
    with pytest.raises(UnsupportedError, match=r"deletion-vectors\.enabled=true"):
        created({}, ON | {"deletion-vectors.enabled": "false"}, key=["id"])
    assert created({}, ON | {"merge-engine": "first-row"}, key=["id"]).options.iceberg == 3


@pytest.mark.parametrize(
    ("alters", "expected"),
    [
        ([[add("c")], [rename("c", "d")], [{"drop": "d"}]], [False, False, False]),
        ([[rename("a", "c")], [rename("c", "a")]], [False, False]),
        ([[{"drop": "a"}, add("a")], [add("c")]], [True, False]),
        ([[{"drop": "a"}], [add("c")], [add("a")]], [False, False, True]),
        ([[rename("a", "c")], [rename("b", "a")]], [False, True]),
    ],
)
def test_a_name_is_reused_only_when_it_passes_to_another_column(alters, expected):
    schemas = {0: created({"a": "INT", "b": "INT"})}
    for number, changes in enumerate(alters):
        schemas[number + 1] = altered(schemas[number], changes, 0)
    assert [reuses_a_name(schemas, number, schemas[number + 1]) for number in range(len(alters))] == expected


@pytest.mark.parametrize("key", ["iceberg", "metadata.iceberg.storage"])
def test_another_spelling_of_the_option_points_to_it(key):
    with pytest.raises(UnsupportedError, match=r"did you mean rtd\.iceberg\?"):
        created({}, {key: "v3"})
