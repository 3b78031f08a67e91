"""One table of each kind, the requests that fill it, and a model of what it must then hold."""

from collections.abc import Callable
from dataclasses import dataclass, field

COLUMNS = {"id": "BIGINT", "day": "DATE", "version": "INT", "n": "INT", "note": "STRING"}

# A type, and a value that is spelled alike in a request and in a reply.
OTHER_TYPES = {
    "flag": ("BOOLEAN", True),
    "ratio": ("DOUBLE", 0.25),
    "price": ("DECIMAL(20, 2)", 9.5),
    "blob": ("BYTES", "AAH/"),
    "clock": ("TIME(3)", "01:02:03.004"),
    "at": ("TIMESTAMP(6)", "2024-02-29T01:02:03.000004"),
    "tags": ("ARRAY<STRING>", ["a", None]),
    "counts": ("MAP<STRING, INT>", {"a": 1}),
    "point": ("ROW<x INT, y STRING>", {"x": 1, "y": "é"}),
}

ALTERATION = [
    {"drop": "version"},
    {"rename": {"from": "note", "to": "remark"}},
    {"retype": {"name": "n", "type": "BIGINT"}},
    {"add": {"name": "extra", "type": "STRING"}},
]


def altered(row):
    """A row as it reads after `ALTERATION`."""
    kept = {name: value for name, value in row.items() if name not in ("version", "note")}
    return kept | {"remark": row["note"], "extra": None}


def last_row(old, new):
    return new


def first_row(old, new):
    return old


def highest_version(old, new):
    return new if new["version"] >= old["version"] else old


def last_values(old, new):
    return old | {name: value for name, value in new.items() if value is not None}


def sum_of_n(old, new):
    return last_values(old, new) | {"n": old["n"] + new["n"]}


@dataclass(frozen=True)
class Kind:
    name: str
    options: dict = field(default_factory=dict)
    merge: Callable | None = last_row
    """How a key's row and its next change combine. A table without a key has `None`."""
    takes_deletes: bool = True
    is_partitioned: bool = False
    is_altered: bool = False
    other_columns: dict = field(default_factory=dict)

    @property
    def key(self):
        if self.merge is None:
            return []
        return ["id", "day"] if self.is_partitioned else ["id"]

    @property
    def definition(self):
        types = COLUMNS | {name: spelling for name, (spelling, _) in self.other_columns.items()}
        return {
            "columns": [{"name": name, "type": spelling} for name, spelling in types.items()],
            "primary_key": self.key,
            "partition_by": ["day"] if self.is_partitioned else [],
            "options": self.options,
        }


KINDS = [
    Kind("append", merge=None, takes_deletes=False),
    Kind("bucketed_append", {"bucket": "3", "bucket-key": "id"}, merge=None, takes_deletes=False),
    Kind("partitioned_append", merge=None, takes_deletes=False, is_partitioned=True),
    Kind("deletion_vectors", {"deletion-vectors.enabled": "true"}),
    Kind("merge_on_read", {"deletion-vectors.enabled": "false"}),
    Kind("partitioned", {"bucket": "2"}, is_partitioned=True),
    Kind("sequence_field", {"sequence.field": "version"}, merge=highest_version),
    Kind("first_row", {"merge-engine": "first-row"}, merge=first_row, takes_deletes=False),
    Kind("partial_update", {"merge-engine": "partial-update"}, merge=last_values, takes_deletes=False),
    Kind(
        "aggregation",
        {"merge-engine": "aggregation", "fields.n.aggregate-function": "sum"},
        merge=sum_of_n,
        takes_deletes=False,
    ),
    Kind("changelog_input", {"changelog-producer": "input"}),
    Kind("altered", is_altered=True),
    Kind("other_types", other_columns=OTHER_TYPES),
]


@dataclass(frozen=True)
class Request:
    producer: str
    sequence: int
    changes: list
    end: int
    """The offset with which it was acknowledged."""


class Table:
    """A table at one address, and its model. Only `write` and `alter` change the model, once the daemon has agreed.

    Threads may call `write` at the same time, each with a producer of its own.
    """

    def __init__(self, http, kind):
        self.http = http
        self.kind = kind
        self.path = f"/v1/tables/{kind.name}"
        self.requests = []
        self._is_altered = False

    def create(self):
        return self.http.put(self.path, json=self.kind.definition).ok()

    def post(self, action):
        return self.http.post(f"{self.path}/{action}").ok()

    def alter(self):
        self.http.request("PATCH", self.path, json={"changes": ALTERATION}).ok()
        self._is_altered = True

    def write(self, producer, step, *, deletes=False):
        """Send the rows of a step. They share keys with those of nearby steps, and some have older versions."""
        changes = [self._change(key, step, deletes) for key in range(2 * step, 2 * step + 24)]
        sequence = 1 + sum(request.producer == producer for request in self.requests)
        reply = self.send(producer, sequence, changes)
        assert (reply["rows"], reply["duplicate"]) == (len(changes), False)
        self.requests.append(Request(producer, sequence, changes, reply["offset"]))

    def send(self, producer, sequence, changes):
        rows = [self._as_read(change) for change in changes]
        return self.http.post(f"{self.path}/rows", json=rows, producer=producer, sequence=sequence).ok()

    def expected_feed(self):
        """Every change. Each request must begin where the one before it ended."""
        feed = []
        for request in sorted(self.requests, key=lambda request: request.end):
            for change in request.changes:
                feed.append({"_offset": len(feed)} | self._as_read(change))
            assert request.end == len(feed)
        return feed

    def expected_rows(self):
        merged = {}
        for change in self.expected_feed():
            offset = change.pop("_offset")
            key = offset if self.kind.merge is None else change["id"]
            merged[key] = self.kind.merge(merged[key], change) if key in merged else change
        return in_order(row for row in merged.values() if row.pop("_kind") != "-D")

    def _change(self, key, step, deletes):
        is_delete = deletes and self.kind.takes_deletes and (key + step) % 5 == 0
        return {
            "_kind": "-D" if is_delete else "+I",
            "id": key,
            "day": f"2024-01-0{1 + key % 3}",
            "version": (7 * step + key) % 11,
            "n": 100 * step + key,
            "note": None if (key + step) % 3 == 0 else f"step {step}",
            **{name: value if key % 2 else None for name, (_, value) in self.kind.other_columns.items()},
        }

    def _as_read(self, change):
        return altered(change) if self._is_altered else change


def in_order(rows):
    return sorted(rows, key=lambda row: (row["id"], row["n"]))
