"""What a later catalog means for a table's rows, and how a change between two catalogs is read."""

import pytest
from msgspec.structs import replace

from rtd.errors import CorruptionError
from rtd.sources.postgres.catalog import Attribute, Catalog, CatalogTable, CatalogType, Key
from rtd.sources.postgres.definition import CopyNeededError, Definition, advance
from rtd.sources.postgres.pgoutput import Relation
from rtd.sources.postgres.settings import PostgresSettings
from rtd.sources.postgres.upstream import UpstreamTable

INT, TEXT, VARCHAR, MOOD = 23, 25, 1043, 20_000
OID = 30_000
LOOK = 100
"""The LSN of the look that shows a migration."""
SETTINGS = PostgresSettings(type="postgres", url="postgresql://127.0.0.1/db", tables=("t",))


def upstream(*types, labels=("low",), version=15, counting_since="", **changes):
    """A table with a key and then these columns, where `None` is one that has been dropped."""
    numbered = enumerate((INT, *types), 1)
    attributes = tuple(Attribute(number, f"c{number}", oid, -1, 0, False, False) for number, oid in numbered if oid)
    key = Key(1, (1,), is_primary=True, is_identity=False, is_immediate=True)
    table = CatalogTable(
        OID, "public", "t", "r", "p", False, "d", OID, 1 + len(types), 0, attributes, False, (), (key,)
    )
    table = table._replace(**changes)
    kinds = [CatalogType(oid, "b", 0, -1, 0, ",", (), {}) for oid in (INT, TEXT, VARCHAR)]
    kinds.append(CatalogType(MOOD, "e", 0, -1, 0, ",", (), dict.fromkeys(labels, 1)))
    catalog = Catalog((table,), tuple(kinds), (), version, "", (), counting_since)
    return UpstreamTable(catalog, table, table.name, (), SETTINGS)


def stored(definition):
    columns = tuple(replace(column, field_id=column.number) for column in definition.columns)
    return Definition.parse(replace(definition, columns=columns).to_text())


def migrated(first, *later, reach=0):
    definition = stored(Definition.of(first, {}))
    for number, table in enumerate(later, 1):
        definition = stored(advance(definition, table, number * LOOK, reach, None))
    return definition


def columns_of(definition, *types, lsn=LOOK - 1):
    relation = Relation(OID, (INT, *types), (True, *[False] * len(types)))
    return definition.layout(definition.parts[0], relation, lsn).columns[1:]


def test_a_change_from_before_a_look_is_read_under_the_columns_that_it_had():
    definition = migrated(upstream(TEXT, INT), upstream(None, INT, INT, TEXT))
    assert columns_of(definition, TEXT, INT) == (0, 3)
    assert columns_of(definition, INT) == (3,)
    assert columns_of(definition, TEXT, INT, INT, TEXT) == (0, 3, 4, 5)
    assert columns_of(definition, INT, INT, TEXT) == (3, 4, 5)


def test_a_change_that_could_be_read_in_two_ways_needs_a_copy_unless_it_follows_the_look():
    definition = migrated(upstream(TEXT), upstream(None, TEXT))
    with pytest.raises(CopyNeededError, match="cannot be told which columns"):
        columns_of(definition, TEXT)
    assert columns_of(definition, TEXT, lsn=LOOK) == (3,)


def test_a_column_that_came_and_went_unseen_is_not_taken_for_a_later_one():
    with pytest.raises(CopyNeededError):
        columns_of(migrated(upstream(), upstream(None, INT)), INT)


def test_a_change_under_a_type_that_the_column_had_for_a_while_needs_a_copy():
    definition = migrated(upstream(VARCHAR), upstream(TEXT))
    assert columns_of(definition, VARCHAR) == (2,)
    with pytest.raises(CopyNeededError):
        columns_of(definition, INT)


def test_dropped_columns_are_remembered_until_the_table_has_caught_up():
    steps = upstream(TEXT), upstream(None), upstream(None, TEXT)
    with pytest.raises(CopyNeededError):
        columns_of(migrated(*steps, reach=LOOK - 1), TEXT)
    assert columns_of(migrated(*steps, reach=LOOK), TEXT, lsn=LOOK) == (3,)


@pytest.mark.parametrize("changes", [{"file": 1}, {"stamp": 1}, {"table": "renamed"}])
def test_a_new_file_or_a_touched_column_alone_changes_no_row(changes):
    assert migrated(upstream(TEXT), upstream(TEXT, **changes)).unsettled_until == 0


@pytest.mark.parametrize(
    ("later", "reason"),
    [
        (upstream(TEXT, file=1, stamp=1), "rewritten"),
        (upstream(TEXT, file=1, is_partition=True), "rewritten"),
        (upstream(TEXT, oid=1), "another table"),
        (upstream(TEXT, keys=()), "key has changed"),
        (upstream(INT), "type of column 'c2'"),
        (upstream(), "restore"),
    ],
)
def test_what_may_have_changed_rows_needs_a_copy(later, reason):
    with pytest.raises(CopyNeededError, match=reason):
        migrated(upstream(TEXT), later)


@pytest.mark.parametrize(
    ("steps", "known"),
    [
        ([upstream(MOOD), upstream(MOOD, labels=("low", "x"))], {"low", "x"}),
        ([upstream(MOOD), upstream(MOOD, labels=("low", "x", "y"))], {"low"}),
        ([upstream(MOOD), upstream(MOOD, labels=("low", "x")), upstream(MOOD, labels=("low", "x", "y"))], {"low"}),
        ([upstream(), upstream(MOOD, labels=("low", "x"))], set()),
    ],
)
def test_labels_that_may_have_traded_names_are_trusted_only_after_the_look(steps, known):
    definition = migrated(*steps)
    column = definition.columns[1]
    assert set(definition.known_values(column, LOOK - 1)) == known
    assert set(definition.known_values(column, definition.unsettled_until)) == column.spelling.labels.keys()


@pytest.mark.parametrize("server", [{"version": 14}, {"counting_since": None}])
def test_a_table_without_an_identity_is_in_doubt_where_the_statistics_may_not_show_an_update(server):
    assert 'ALTER TABLE "public"."t" REPLICA IDENTITY FULL' in upstream(keys=(), **server).doubt
    assert upstream(keys=(), identity="f", **server).doubt is None
    assert upstream(**server).doubt is None
    assert upstream(keys=()).doubt is None


def test_a_damaged_definition_is_refused():
    with pytest.raises(CorruptionError, match="damaged"):
        Definition.parse(stored(Definition.of(upstream(), {})).to_text()[:-8])
