"""What each write and each job does to a table's rows, which are a sorted list of (k, v). A row's p is k % 2."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import pyarrow as pa

FIRST_FOREIGN_KEY = 1_000_000_000
"""Another engine's commit has no offset, so it has no order with tombstones in the log. No such tombstone meets it."""


class Where(NamedTuple):
    sql: str | None
    holds: Callable[[int, int], bool]


EVERY_ROW = Where(None, lambda k, v: True)
ODD_PARTITION = Where("p = 1", lambda k, v: k % 2 == 1)
ROW_CONDITIONS = [
    Where(f"({sql}) AND k < {FIRST_FOREIGN_KEY}", lambda k, v, holds=holds: holds(k, v) and k < FIRST_FOREIGN_KEY)
    for sql, holds in (
        ("p = 0", lambda k, v: k % 2 == 0),
        ("k < 1000", lambda k, v: k < 1000),
        ("v >= 1000001", lambda k, v: v >= 1_000_001),
        ("v < 2000001", lambda k, v: v < 2_000_001),
        ("v <= 1000000 OR p = 1", lambda k, v: v <= 1_000_000 or k % 2 == 1),
    )
]


def as_batch(rows):
    keys = [key for key, _ in rows]
    columns = {"k": keys, "p": [key % 2 for key in keys], "v": [value for _, value in rows]}
    return pa.record_batch(columns, pa.schema([(name, pa.int64()) for name in columns]))


def written(kind, rows, changes):
    """The rows after these (k, v), in which a v of `None` deletes its key."""
    if "append" in kind:
        return sorted([*rows, *changes])
    values = dict(rows)
    for key, value in changes:
        if value is None:
            values.pop(key, None)
        elif kind.startswith("sum"):
            values[key] = values.get(key, 0) + value
        elif kind != "first-row" or key not in values:
            values[key] = value
    return sorted(values.items())


@dataclass(eq=False, repr=False)
class Change:
    """A job, a truncate or another engine's commit. This one changes no row, like a change of buckets."""

    name: str

    def __repr__(self):
        return self.name

    def apply(self, kind, rows):
        """The rows afterwards, and the count that the job must report unless it reports none."""
        return rows, None


@dataclass(eq=False, repr=False)
class Insert(Change):
    rows: list

    def apply(self, kind, rows):
        return written(kind, rows, self.rows), len(self.rows)


@dataclass(eq=False, repr=False)
class Delete(Change):
    where: Where

    def apply(self, kind, rows):
        left = [row for row in rows if not self.where.holds(*row)]
        return left, len(rows) - len(left)


@dataclass(eq=False, repr=False)
class Replace(Change):
    where: Where
    rows: list

    def apply(self, kind, rows):
        displaced = set() if "append" in kind else {key for key, _ in self.rows}
        left = [row for row in rows if not self.where.holds(*row) and row[0] not in displaced]
        return sorted([*left, *self.rows]), len(self.rows)


@dataclass(eq=False, repr=False)
class Restore(Change):
    rows: list

    def apply(self, kind, rows):
        return self.rows, len(self.rows)


@dataclass(eq=False, repr=False)
class Edit(Change):
    """An insert or a revision. A large one is staged, however few its rows are."""

    is_large: bool
    rows: list
    """The rows that it writes. A revision's are those of its latest attempt."""

    def apply(self, kind, rows):
        return written(kind, rows, self.rows), None


@dataclass(eq=False, repr=False)
class Revise(Edit):
    """It adds 1 to the values of some keys, and makes those that are absent. The first key goes if it is there."""

    keys: list
    seen: list = ()
    """The rows of these keys in the view of its latest attempt."""

    def revised(self, old):
        """The new (k, v) for these old ones. A v of `None` deletes its key."""
        absent = [(key, 7) for key in self.keys if key not in dict(old)]
        return [(key, None if key == self.keys[0] else value + 1) for key, value in old] + absent

    def apply(self, kind, rows):
        """With a key, the revision must have seen what its keys hold at its own offset. Appends may pass it."""
        old = list(self.seen) if "append" in kind else [row for row in rows if row[0] in self.keys]
        left = Counter(rows)
        left.subtract(old)
        assert min(left.values(), default=0) >= 0, f"wrong rows: {self} has revised rows that were gone"
        return sorted([*left.elements(), *(row for row in self.revised(old) if row[1] is not None)]), None
