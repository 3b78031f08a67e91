"""Seeded CSV and JSON files. Most span several blocks, and a few odd values lie anywhere in them."""

import bz2
import csv
import gzip
import io
import json
import lzma
from random import Random


class Literal(str):
    """Written into JSON without quotes."""


def _day(random):
    return f"{random.randint(1990, 2030)}-{random.randint(1, 12):02}-{random.randint(1, 28):02}"


_SCALARS = {
    "integer": lambda random: Literal(random.randint(-1000, 10**6)),
    "long": lambda random: Literal(random.randint(10**17, 10**18)),
    "price": lambda random: Literal(f"{random.random() * 1000:.2f}"),
    "double": lambda random: Literal(repr(random.random())),
    "boolean": lambda random: Literal(random.choice(["true", "false"])),
    "word": lambda random: random.choice(
        ["new", "Zoë", "a,b", 'say "x"', "two\nlines", " ", "😀", ":0.12345678901234567891"]
    ),
    "day": _day,
    "local day": lambda random: f"{random.randint(1, 28)}/{random.randint(1, 12)}/2024",
    "timestamp": lambda random: f"{_day(random)} 10:{random.randint(10, 59)}:00.{random.randint(0, 999999)}",
    "instant": lambda random: f"{_day(random)}T10:00:00+01:00",
    "time": lambda random: f"10:{random.randint(10, 59)}:00",
    "null": lambda random: None,
}
_NESTED = {
    "list": lambda random, inner: [inner(random) for _ in range(random.randint(0, 2))],
    "object": lambda random, inner: {"a": inner(random), **({"b": Literal(1)} if random.random() < 0.5 else {})},
}
_ODD_NUMBERS = (
    "-0 0.5 1.50 1e3 1e400 NaN 9007199254740993 9223372036854775808 -9223372036854775808 0.1234567890123456789"
)
_ODD = [
    *map(Literal, _ODD_NUMBERS.split()),
    *("007", "+1", "0x1F", " 5", "1,234", "1,5", "NA", "", "None", "true", "2024-02-30", "0000-01-01", "12/31/2024"),
    *("2024-01-31", "2024-01-31 10:00:00", "2024-01-31T10:00:00Z", "2024-01-31 10:00:00.123456789", None),
]
_ENCODINGS = ["utf-8"] * 8 + ["utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"]
_COMPRESSIONS = [bytes] * 9 + [gzip.compress, bz2.compress, lambda data: lzma.compress(data, preset=0)]


def generate(seed):
    """A file's name and its bytes. The column `n` numbers the rows."""
    random = Random(seed)
    suffix = random.choice(["csv", "csv", "jsonl", "jsonl", "json"])
    count = random.choice([3, 100, 3000, 3000, 3000])
    rows = [{"n": Literal(n), "filler": "x" * 600} for n in range(count)]
    for number in range(random.randint(1, 3)):
        make = _SCALARS[random.choice(list(_SCALARS))]
        nest = _NESTED[random.choice(list(_NESTED))] if suffix != "csv" and random.random() < 0.25 else None
        odd = {random.randrange(count): random.choice(_ODD) for _ in range(random.choice([0, 1, 1, 2]))}
        first = random.choice([0, 0, 0, count // 2]) if suffix != "csv" else 0
        for at in range(first, count):
            value = (lambda _, value=odd[at]: value) if at in odd else make
            rows[at][f"c{number}"] = nest(random, value) if nest else value(random)
    text = _as_csv(rows, random) if suffix == "csv" else _as_json(rows, suffix, random)
    return f"file-{seed}.{suffix}", random.choice(_COMPRESSIONS)(text.encode(random.choice(_ENCODINGS)))


def _as_csv(rows, random):
    out = io.StringIO()
    out.write(random.choice(["", "", "", "Monthly report\n\n"]))
    writer = csv.DictWriter(
        out,
        list(rows[0]),
        delimiter=random.choice(",,;\t|"),
        lineterminator=random.choice(["\n", "\r\n"]),
        quoting=random.choice([csv.QUOTE_MINIMAL] * 3 + [csv.QUOTE_ALL]),
    )
    writer.writeheader()
    writer.writerows(rows)
    return out.getvalue()


def _as_json(rows, suffix, random):
    end = random.choice(["\n", "\r\n"])
    objects = map(_json, rows)
    return end.join(objects) + end if suffix == "jsonl" else f"[{f',{end}'.join(objects)}]"


def _json(value):
    if isinstance(value, dict):
        return "{" + ", ".join(f'"{name}": {_json(member)}' for name, member in value.items()) + "}"
    if isinstance(value, list):
        return f"[{', '.join(map(_json, value))}]"
    return value if isinstance(value, Literal) else json.dumps(value, ensure_ascii=False)
