"""What docs/postgres-dialect.md says that rtd refuses, adds or does otherwise."""

import re
from pathlib import Path

import psycopg
import pytest

MANUAL = (Path(__file__).parents[3] / "docs/postgres-dialect.md").read_text()
DIFFERENCES = re.findall(r"^\| `(.+?)`[^|]* \| (.+?) \| (.+?) \| ", MANUAL.partition("## What still differs")[2], re.M)


def as_sent(peer, expression):
    try:
        sent = peer.connection.execute(f"select {expression}").pgresult.get_value(0, 0).decode()
    except psycopg.DataError:
        return "An error"
    return f"`{ {'t': 'true', 'f': 'false'}.get(sent, sent) }`"


def test_the_manual_lists_differences():
    assert len(DIFFERENCES) >= 10


@pytest.mark.parametrize(("expression", "in_postgres", "in_rtd"), DIFFERENCES)
def test_a_listed_difference_is_as_the_manual_says(ours, theirs, expression, in_postgres, in_rtd):
    expression = expression.replace("\\|", "|")
    assert as_sent(ours, expression) == in_rtd
    assert in_postgres.startswith(as_sent(theirs, expression))


@pytest.mark.parametrize(
    ("text", "state"),
    [
        ("select * from t for update", "0A000"),
        ("select * from (select * from t for share) s", "0A000"),
        ("select * into copied from t", "0A000"),
        ("with gone as (delete from u returning id) select * from gone", "0A000"),
        ("select id from t order by id fetch first 1 row with ties", "0A000"),
        ("select * from t tablesample system (50)", "0A000"),
        ("explain analyze select 1", "0A000"),
        ("explain (format json) select 1", "0A000"),
        ("explain delete from u", "0A000"),
        ("explain explain select 1", "42601"),
        ("explain select getenv('HOME')", "0A000"),
        ("select small from t group by distinct rollup(small), rollup(small)", "0A000"),
        ("select '10'::jsonb > '9'", "0A000"),
        ("select to_jsonb(n) as j from t order by j", "0A000"),
        ("select now() at time zone 'NST'", "0A000"),
        ("select now() at time zone ('UTC+' || id) from t", "0A000"),
        ("select ('2020-01-02 10:00 ' || 'PM')::timestamp", "22007"),
        ("select ('01/02/0' || id)::date from t", "22007"),
        ("select 1 " + "limit (select 1 " * 25 + ")" * 25, "54001"),
        ("select 1::" + "numeric((select 1::" * 20 + "int" + "))" * 20, "42601"),
        ("select 1 from " + ", ".join(f"u u{number}" for number in range(501)), "54001"),
        ("with " + ", ".join(f"w{number} as (select 1)" for number in range(501)) + " select 1", "54001"),
        ("select regexp_match('a', '[" + "\\" * 100 + "')", "22023"),
        ("select 'a' collate \"en_US\"", "0A000"),
        ("select b'101'", "0A000"),
        ("select 'NaN'::numeric", "0A000"),
        ("select '{}'::jsonb || '{}'", "0A000"),
        ("select date_trunc(name, at) from t", "0A000"),
        ("select to_char(at, 'RM') from t", "0A000"),
        ("select 0.123456789012345678901234567890123456789", "22003"),
        ("select 'aa' ~ '(a)\\1'", "22023"),
        ("select '::1'::inet", "42704"),
        ("select jsonb_set('{}', '{a}', '1')", "42883"),
        ("select " + "(" * 100 + "1" + ")" * 100, "54001"),
        ("select 1" + " + 1" * 5000, "54001"),
        ("select * from " + "(select * from " * 400 + "t" + ") s" * 400, "54001"),
        ("select " + "nullif(" * 40 + "1" + ", 2)" * 40, "54001"),
        ("select * from " + "(select *, * from " * 40 + "t" + ") s" * 40, "54011"),
        ("select $70000", "42P02"),
    ],
    ids=lambda value: value[:50],
)
def test_what_is_lacking_is_refused(ours, text, state):
    assert ours.ask(text).state == state, ours.complaint


def test_nested_operations_do_not_grow_exponentially(ours):
    assert ours.ask("select " + "substr(" * 20 + "name" + ", 1, 2)" * 20 + " from t where id = 1").rows == [("An",)]


def test_a_random_operand_is_drawn_once(ours):
    text = "select bool_and(case when random() < 0.5 then 1 else 9 end between symmetric 5 and 4 is false)"
    assert ours.ask(f"{text} from generate_series(1, 200)").rows == [(True,)]


def test_names_and_functions_beyond_postgres_work(ours):
    ours.ask('create table "Wide" ("Id" int primary key, doc text, scores map<string, int>, home row<city string>)')
    assert ours.ask("""insert into wide values (1, '{"a": 5}', '{"math": 7}', $1)""", ['{"city": "Oslo"}']).status
    answer = ours.ask("select id, doc ->> 'a', scores['math'] / 2, (home).city, home from default.wide")
    assert answer.rows == [(1, "5", 3, "Oslo", {"city": "Oslo"})], ours.complaint
    assert answer.columns[0] == (b"Id", 23)
    assert ours.ask("select median(n) from t").rows == [(20,)]


def test_a_table_is_read_with_the_columns_that_it_had(server, ours):
    ours.connection.execute("create table past (id int primary key)")
    ours.connection.execute("insert into past values (1)")
    version = server.http.post("/v1/tables/past/commit").ok()["snapshot_id"]
    ours.connection.execute("alter table past add note text")
    ours.connection.execute("insert into past values (2, 'new')")
    assert ours.ask(f"select * from past p at (version => {version})").rows == [(1,)], ours.complaint
    assert ours.ask("select id from past at (version => $1)", [str(version)]).rows == [(1,)], ours.complaint


def test_a_char_column_is_padded_as_in_postgres(ours, theirs):
    for text in (
        "create table codes (id int primary key, code char(3))",
        "insert into codes values (1, 'a'), (2, 'a  '), (3, 'abc'), (4, null)",
        "update codes set code = code where code = 'a' returning *",
        "select code, code = 'a  ', code || '|', code like 'a', octet_length(code) from codes",
        "select code, count(*) from codes group by code",
    ):
        assert ours.ask(text) == theirs.ask(text), (text, ours.complaint)


def test_explain_gives_the_plan_and_runs_nothing(ours):
    answer = ours.ask("explain select 1 / (n - n) from t where n > $1 order by id", ["15"])
    assert (answer.columns, answer.status) == ([(b"QUERY PLAN", 25)], b"EXPLAIN"), ours.complaint
    assert "n > 15" in str(answer.rows)
    assert ours.ask("explain select * from missing").state == "42P01"


def test_nested_calls_that_are_named_like_types_are_read_once(ours):
    assert ours.ask("select " + "text(" * 30 + "1" + ")" * 30).rows == [("1",)]
