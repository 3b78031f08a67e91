"""A nested column takes back the JSON that it gives."""

import psycopg
import pytest

COLUMN = "row<cost decimal(30, 10), body bytes, seen map<int, array<bigint>>, note string>"
JSON = r'{"cost":12345678901234567890.0123456789,"body":"AP8=","seen":[[1,[9007199254740993,null]]],"note":"\"1\\ 2"}'


@pytest.fixture(scope="module", autouse=True)
def table(server):
    with psycopg.connect(server.postgres_url, autocommit=True) as connection:
        connection.execute(f"create table nested (id int primary key, v {COLUMN})")


def stored(connection):
    return connection.execute("select v from nested").pgresult.get_value(0, 0).decode()


@pytest.mark.parametrize(
    "statement",
    [
        "insert into nested values (1, %s)",
        "insert into nested values (1, %s::varchar)",
        "insert into nested select 1, v from (values (%s::json)) given (v)",
        "update nested set v = (select %s::json)",
    ],
)
def test_json_is_stored_exactly(connection, statement):
    connection.execute("insert into nested values (1, 'null')")
    assert connection.execute("select v is null from nested").fetchall() == [(True,)]
    connection.execute(statement, [JSON])
    assert stored(connection) == JSON


@pytest.mark.parametrize(
    ("right", "wrong"),
    [
        ("[1,[9007199254740993,null]]", "[1]"),
        ("[1,[9007199254740993,null]]", "[1,[]],[1,[]]"),
        ("9007199254740993", "1.5"),
        ("9007199254740993", "1-2"),
        ('"AP8="', '"?"'),
        ('"note"', '"other"'),
    ],
)
@pytest.mark.parametrize("source", ["values (1, %s)", "select 1, %s"])
def test_json_that_does_not_fit_is_refused(connection, source, right, wrong):
    with pytest.raises(psycopg.DataError):
        connection.execute(f"insert into nested {source}", [JSON.replace(right, wrong)])


def test_many_rows_may_give_a_column_in_several_ways(connection):
    connection.execute("create table ragged (id int, v array<array<int>>)")
    cells = ["null", "default", "array[[2]]", "'[[' || 3 || ']]'", *(f"'[[{n}]]'" for n in range(4, 3000))]
    connection.execute(f"insert into ragged values {', '.join(f'({n}, {cell})' for n, cell in enumerate(cells))}")
    found = [value for (value,) in connection.execute("select v from ragged order by id")]
    assert found == [None, None, *([[n]] for n in range(2, 3000))]


def test_a_literal_of_38_digits_keeps_them(connection):
    assert connection.execute(f"select -{'9' * 38}").fetchall() == [(1 - 10**38,)]
