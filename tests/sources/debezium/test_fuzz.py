"""Streams of events in every form, with damage: both readers must give the same rows, or the same refusal."""

import copy
import random

from rtd.errors import InvalidInputError
from rtd.format.definition import TableDefinition
from rtd.sources import debezium
from tests.support.debezium import UNAVAILABLE, decimal_type, envelope, keyed, lines, struct, typed, wrapped
from tests.support.tables import definition

CASES = 400
VARIABLE = struct({"scale": "int32", "value": "bytes"}, "io.debezium.data.VariableScaleDecimal")
# Each column has its type, its declaration and some sound values.
COLUMNS = {
    "note": ("STRING", "string", ["é\n", "", UNAVAILABLE]),
    "price": ("DECIMAL(10, 2)", decimal_type(10, 2), ["BNI=", "/2o="]),
    "ratio": ("DECIMAL(20, 4)", VARIABLE, [{"scale": 1, "value": "Dw=="}, {"scale": 3, "value": "/2o="}]),
    "at": ("TIMESTAMP(6)", typed("int64", "io.debezium.time.MicroTimestamp"), [0, 1529507596945000]),
    "day": ("DATE", typed("int32", "io.debezium.time.Date"), [-1, 17702]),
    "data": ("BYTES", "bytes", ["AP8=", ""]),
    "size": ("DOUBLE", "double", [0.5, 7]),
    "paid": ("BOOLEAN", "boolean", [True, False]),
    "tags": ("ARRAY<STRING>", typed("array", items=typed("string")), [[], ["a", None], [UNAVAILABLE]]),
    "spot": ("ROW<x DOUBLE>", struct({"x": "double"}), [{"x": 1.5}]),
}
ODD_VALUES = [None, True, 0, -5, 2**63, 1.5, float("inf"), "", "d", "t", "true", "1234", "\ud800", UNAVAILABLE]
ODD_VALUES += [[], [[]], [1, "a"], {}, {"id": 1}, {"type": "struct"}, {"schema": None, "payload": None}, "struct"]
ODD_NAMES = ["ID", "op", "__op", "__deleted", "schema", "payload", "key", "value", "before", "name", "type", "new"]


def places_in(document):
    """Each container in a document, with each of its keys or indices."""
    if isinstance(document, dict | list):
        for step in list(document) if isinstance(document, dict) else range(len(document)):
            yield document, step
            yield from places_in(document[step])


def damage(chance, pair):
    container, step = chance.choice(list(places_in(pair)))
    action = chance.choice(["replace", "replace", "remove", "add"]) if isinstance(container, dict) else "replace"
    if action == "remove":
        del container[step]
    else:
        container[chance.choice(ODD_NAMES) if action == "add" else step] = copy.deepcopy(chance.choice(ODD_VALUES))


def some_pairs(chance, names):
    has_schema = chance.random() < 0.5
    is_flattened = chance.random() < 0.4
    fields = {"id": "int32"} | {name: COLUMNS[name][1] for name in names}
    for lsn in range(chance.randint(1, 8)):
        op = chance.choice("cruud")
        key = {"id": chance.randrange(4)}
        row = key | {name: chance.choice([None, *COLUMNS[name][2]]) for name in names}
        if is_flattened:
            row["__deleted"] = str(op == "d").lower()
            value = wrapped(row, fields) if has_schema else row
        else:
            images = (None, row) if op == "d" else (row, chance.choice([None, row | {"id": 3}]))
            value = envelope(op, *images, lsn=lsn // 2, fields=fields if has_schema else None)
        key = wrapped(key, {"id": "int32"}) if has_schema else key
        yield copy.deepcopy([key, value])
        if op == "d":
            yield [dict(key), None]


def some_case(chance):
    """A table's definition, the options, and the events' keys and values. Lines have no keys apart."""
    names = chance.sample(sorted(COLUMNS), 3)
    table = definition({"id": "INT"} | {name: COLUMNS[name][0] for name in names}, ["id"])
    options = {"decimal_mode": "precise", "time_unit": "us", "binary_mode": "base64"} if chance.random() < 0.8 else {}
    options |= {"ignore_unknown": chance.random() < 0.3, "ignore_truncates": chance.random() < 0.5}
    pairs = list(some_pairs(chance, names))
    for _ in range(chance.choice([0, 1, 1, 2])):
        damage(chance, chance.choice(pairs))
    framing = chance.choice(["bare", "keyed", "topic"])
    keys = [None if key is None else lines(key) for key, _ in pairs] if framing == "topic" else None
    values = [lines(keyed(*pair) if framing == "keyed" else pair[1]).strip() for pair in pairs]
    if chance.random() < 0.15:
        at = chance.randrange(len(values))
        cut = chance.randrange(len(values[at]))
        values[at] = values[at][:cut] + chance.choice([b"", b"}", b'"', b"\xff", b"-0", b"\n"]) + values[at][cut + 1 :]
    return table, options, keys, values


def outcome(table, options, keys, values):
    """What the events become, or the text of their refusal. Any other exception fails the test."""
    schema = TableDefinition.from_json(table).to_schema("", 0)
    records = debezium.Records(values, str, keys)
    try:
        events = debezium.Decoder(schema, debezium.EventOptions(**options)).decode([records], 1 << 20)
    except InvalidInputError as error:
        return str(error)
    events.rows.validate(full=True)
    old_keys = events.old_keys(["id"])
    marks = {name: marks.tolist() for name, marks in events.unchanged.items()}
    return events.rows.to_pylist(), marks, events.events.tolist(), old_keys and old_keys.to_pylist()


def described(keys, values):
    try:
        return repr(debezium.declared_table(debezium.Records(values, str, keys), {}))
    except InvalidInputError as error:
        return str(error)


def test_both_readers_decode_or_refuse_any_events_alike(monkeypatch):
    chance = random.Random(5)
    refused = 0
    for _ in range(CASES):
        case = some_case(chance)
        monkeypatch.setattr(debezium.decoder, "_COLUMNAR_EVENTS_MIN", 1 << 30)
        plain = outcome(*case)
        monkeypatch.setattr(debezium.decoder, "_COLUMNAR_EVENTS_MIN", 1)
        assert outcome(*case) == plain, case
        refused += isinstance(plain, str)
    assert CASES // 10 < refused < CASES * 2 // 3


def test_any_events_describe_a_table_or_are_refused():
    chance = random.Random(6)
    descriptions = [described(*some_case(chance)[2:]) for _ in range(CASES)]
    assert CASES // 10 < sum("Field(" in text for text in descriptions) < CASES * 2 // 3
