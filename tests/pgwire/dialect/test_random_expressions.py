"""Seeded random expressions over columns of edge values must give the types and values that PostgreSQL gives."""

import random
import re
from datetime import UTC, datetime

import pytest

pytestmark = pytest.mark.sql

ROWS = 24
EXPRESSIONS = 150

# Each column has the kind of expression that it is, its type, and its values.
COLUMNS = {
    "tiny": ("int", "smallint", "0|1|-1|2|7|-13|100"),
    "whole": ("int", "int", "0|1|-1|3|-7|10|9999|10000|-46340"),
    "long": ("big", "bigint", "0|-1|12|2147483648|-99999999999|9007199254740993"),
    "cents": ("num", "numeric(12, 2)", "0|0.01|-0.5|0.5|2.5|-3.33|99.99|10000|1234567890.12"),
    "rate": ("num", "numeric(9, 6)", "0|0.000001|0.0003|-0.999999|1|0.125|123.456789"),
    "wide": ("num", "numeric(24, 4)", "0|3|-0.0001|9999.9999|100000000|7777777777.7777"),
    "amount": ("float", "float8", "0|0.1|-0.5|0.5|1.5|2.5|1e-7|123456.789|-1e9"),
    "word": ("text", "text", "|a|A| a b |a,b,,c|100%|a_c|\\|it''s|日本語|12|NULL"),
    "code": ("text", "char(3)", "|a|ab |abc"),
    "truth": ("bool", "boolean", "true|false"),
    "born": ("date", "date", "1970-01-01|1969-12-31|2000-02-29|2020-01-31|2020-03-08|2020-11-01|2021-01-03"),
    "local": (
        "stamp",
        "timestamp",
        "1969-12-31 23:59:59.5|2020-03-08 02:30|2020-11-01 01:30|2020-12-31 23:59:59.999999",
    ),
    "instant": (
        "moment",
        "timestamptz",
        "2020-03-08 06:59Z|2020-03-08 07:00Z|2020-11-01 05:30Z|2020-11-01 06:30:01.5Z",
    ),
    "items": ("array", "int[]", "{}|{1}|{1,2,3}|{2,NULL}|{-1,0,0}"),
}
LITERALS = {
    "int": "0|1|2|(-1)|3|10",
    "big": "5000000000|7::bigint",
    "num": "0.0|1.5|(-2.25)|100.0|0.003|7::numeric",
    "float": "0.25::float8|3::float8",
    "text": "''::text|'a'::text|','::text|'b c'::text",
    "bool": "true|false|null::bool",
    "date": "date '2020-02-29'|date '2020-11-02'",
    "stamp": "timestamp '2020-03-07 02:30'|timestamp '2020-01-31 12:00'",
    "moment": "timestamptz '2020-10-31 01:30'|timestamptz '2020-03-31 12:00'",
    "span": "interval '1 day'|interval '1 mon 1 day'|interval '-90 min'|interval '1 day -2 hours'|interval '1.5 s'",
    "array": "array[1, 2]|array[0]",
    "unit": "'minute'|'hour'|'day'|'week'|'month'|'quarter'|'year'",
    "field": "year|month|day|hour|second|dow|doy|week|epoch",
    "zone": "'UTC'|'Europe/Berlin'|'Asia/Kolkata'|'PST'|'+03'",
    "cmp": "=|<>|<|<=|>|>=",
    "places": "0|1|3|-1",
    "pattern": "'a%'|'%\\%'|'_'|'%\\_%'|''",
}
_COMPARED = (
    "int int; int big; int num; num num; big num; num float; big float; text text; span span; array array; "
    "date date; date stamp; date moment; stamp moment; moment moment"
)
FORMS = {
    "int": """(<int> + <int>); (<int> - <int>); (<int> / nullif(<int>, 0)); (<int> % nullif(<int>, 0)); abs(<int>);
        length(<text>); strpos(<text>, <text>); (<date> - <date>); <bool>::int; cardinality(<array>);
        (<array>)[<int>]; array_position(<array>, <int>::int); (<int> & <int>)""",
    "big": """(<big> + <int>); (<int>::bigint * <int>); (<big> / nullif(<int>, 0)); (<big> % 7); <num>::bigint;
        <float>::bigint""",
    "num": """(<num> + <num>); (<num> - <int>); (<num> * <int>); (cents * rate); (<num> % nullif(<num>, 0));
        round(<num>, <places>); trunc(<num>, <places>); ceil(<num>); floor(<num>); abs(<num>); (- <num>); sign(<num>);
        <num>::numeric(20, 1); div(<num>, nullif(<num>, 0)); extract(<field> from <stamp>);
        extract(<field> from <moment>); extract(epoch from <span>)""",
    # PostgreSQL gives a small quotient more places than rtd does.
    "quotient": """round(<num> / nullif(<num>, 0), 20); round(<big> / nullif(<num>, 0), 20);
        round(<num> / nullif(<big>, 0), 20); round(avg(<num>) over (order by id), 18); avg(<int>) over (order by id);
        round(sum(<num>) over (order by id) / nullif(sum(<num>) over (), 0), 20)""",
    "float": """(<float> + <num>); (<float> * <int>); (<float> / nullif(<float>, 0)); round(<float>); floor(<float>);
        sqrt(abs(<float>)); <big>::float8; date_part('epoch', <span>)""",
    "text": """(<text> || <text>); (<text> || <int>); concat(<text>, <bool>, <date>); left(<text>, <int>);
        right(<text>, <int>); substr(<text>, <int>); substr(<text>, <int>, abs(<int>)); btrim(<text>, <text>);
        lpad(<text>, <int> % 9, <text>); replace(<text>, <text>, <text>); split_part(<text>, <text>, 2);
        reverse(<text>); <float>::text; <stamp>::text; <moment>::text; <span>::text; <array>::text;
        array_to_string(<array>, <text>); quote_literal(<text>); row(<text>, <int>)::text;
        to_char(<moment>, 'YYYY-MM-DD HH24:MI OF'); to_char(<num>, 'FM999,999,990.00')""",
    "bool": "; ".join("(<{}> <cmp> <{}>)".format(*pair.split()) for pair in _COMPARED.split("; "))
    + """; (<bool> and <bool>); (<bool> or <bool>); (not <bool>); (<num> between <num> and <int>);
        (<stamp> between <moment> and <moment>); (<int> in (<int>, <num>)); (<int> <cmp> any(<array>));
        (<int> <cmp> all(<array>)); (<text> like <pattern>); (<num> is distinct from <int>); (<array> @> <array>);
        (<array> && <array>); ((<int>, <text>) <cmp> (<num>, <text>)); ((<date>, <date>) overlaps (<date>, <date>))""",
    "date": "(<date> + <int> % 400); <stamp>::date; <moment>::date; <date>::text::date",
    "stamp": """(<stamp> + <span>); (<stamp> - <span>); (<date> + <span>); date_trunc(<unit>, <stamp>);
        (<moment> at time zone <zone>); <moment>::timestamp; <stamp>::text::timestamp""",
    "moment": """(<moment> + <span>); (<moment> - <span>); date_trunc(<unit>, <moment>); (<stamp> at time zone <zone>);
        date_trunc(<unit>, <moment>, <zone>); <date>::timestamptz; <moment>::text::timestamptz""",
    "span": """(<stamp> - <stamp>); (<moment> - <moment>); (<span> + <span>); (- <span>); (<span> * 3); (<span> / 4);
        age(<stamp>, <stamp>); justify_hours(<span>); justify_days(<span>); justify_interval(<span>)""",
    "array": """(<array> || <array>); (<array> || <int>::int); array_remove(<array>, <int>::int);
        array[<int>::int, <int>]""",
}
CHOICES = ("coalesce(<>, <>)", "case when <bool> then <> else <> end", "greatest(<>, <>)", "nullif(<>, <>)")


def expression(chance, kind, depth):
    if kind not in FORMS or (kind in LITERALS and (depth <= 0 or chance.random() < 0.15)):
        columns = [name for name, (own, _, _) in COLUMNS.items() if own == kind]
        return chance.choice(columns if columns and chance.random() < 0.8 else LITERALS[kind].split("|"))
    form = chance.choice(FORMS[kind].split(";")).strip()
    if kind in LITERALS and chance.random() < 0.15:
        form = f"({chance.choice(CHOICES).replace('<>', f'<{kind}>')})"
    return re.sub(r"<(\w+)>", lambda slot: expression(chance, slot[1], depth - 1), form)


@pytest.fixture(scope="module")
def peers(ours, theirs):
    chance = random.Random(0)
    pools = [[*(f"'{value}'" for value in values.split("|")), "null"] for _, _, values in COLUMNS.values()]
    rows = (f"({number}, {', '.join(map(chance.choice, pools))})" for number in range(ROWS))
    columns = (f"{name} {kind}" for name, (_, kind, _) in COLUMNS.items())
    statements = f"create table edges (id int, {', '.join(columns)})", f"insert into edges values {', '.join(rows)}"
    for peer in (ours, theirs):
        for statement in statements:
            peer.connection.execute(statement)
    return ours, theirs


def seen(answer):
    """Python would take the two readings of an ambiguous local time for equal."""
    values = [
        value.astimezone(UTC) if isinstance(value, datetime) and value.tzinfo else value for (value,) in answer.rows
    ]
    return answer.columns, values


@pytest.mark.parametrize("seed", range(4))
def test_random_expressions_are_answered_as_by_postgres(peers, seed):
    ours, theirs = peers
    chance = random.Random(seed)
    differences = []
    compared = 0
    for _ in range(EXPRESSIONS):
        text = f"select {expression(chance, chance.choice(list(FORMS)), chance.randint(1, 3))} from edges order by id"
        found, expected = ours.ask(text), theirs.ask(text)
        assert not (expected.state or "").startswith("42"), (text, theirs.complaint)
        # Either may skip a part that would overflow, and rtd's numerics have fewer digits.
        if "22003" in (found.state, expected.state):
            continue
        compared += 1
        if found.state != expected.state:
            differences.append((text, ours.complaint, theirs.complaint))
        elif not found.state and seen(found) != seen(expected):
            pairs = zip(seen(found)[1], seen(expected)[1], strict=True)
            differences.append((text, found.columns, expected.columns, [(a, b) for a, b in pairs if a != b][:1]))
    assert not differences, "\n".join(map(str, differences))
    assert compared > EXPRESSIONS * 0.9
