"""What a table should hold, worked out row by row in plain Python, with none of rtd's code."""

import math

RETRACTIONS = ("-U", "-D")


def _wrapped(number):
    return (number + 2**63) % 2**64 - 2**63 if isinstance(number, int) else number


def _nulls_first(row, names):
    return [(row[name] is not None, row[name] or 0) for name in names]


class Model:
    def __init__(self, columns, primary_key, options):
        self.columns, self.key, self.options = list(columns), list(primary_key), dict(options)
        self.engine = options.get("merge-engine", "deduplicate")
        self.by_key = {}
        self.tombstones = {}
        self.appended = []
        self.groups = {
            key.split(".")[1]: members.split(",") for key, members in options.items() if key.endswith("sequence-group")
        }

    @property
    def rows(self):
        return list(self.by_key.values()) if self.key else self.appended

    def key_of(self, row):
        return tuple(row[name] for name in self.key)

    def write(self, given):
        kind, row = given.get("_kind", "+I"), {name: given.get(name) for name in self.columns}
        if not self.key:
            self.appended.append(row)
        elif kind not in RETRACTIONS or self.options.get("ignore-delete") != "true":
            getattr(self, "_" + self.engine.replace("-", "_"))(self.key_of(row), row, kind)

    def forget_tombstones(self):
        self.tombstones.clear()

    def emptied(self):
        """A table like this one without rows."""
        return Model(self.columns, self.key, self.options)

    def remove(self, test, *, whole_partitions=False):
        """Take away the rows that pass the test as if they had never been written, and return their number."""
        before = len(self.rows)
        self.appended = [row for row in self.appended if not test(row)]
        self.by_key = {key: row for key, row in self.by_key.items() if not test(row)}
        if whole_partitions:
            self.tombstones = {key: row for key, row in self.tombstones.items() if not test(row)}
        return before - len(self.rows)

    def delete_where(self, test, *, whole_partitions=False):
        """As `remove`, but where a delete removes its key, each row leaves a tombstone that ties with it."""
        takes_tombstones = self.key and self.engine == "deduplicate" and self.options.get("ignore-delete") != "true"
        if whole_partitions or not takes_tombstones:
            return self.remove(test, whole_partitions=whole_partitions)
        matches = [row for row in self.rows if test(row)]
        for row in matches:
            self.write(row | {"_kind": "-D"})
        return len(matches)

    def replace(self, new, test, *, whole_partitions=False):
        """Put another model's rows in the place of those that pass the test, and of whatever has one of their keys."""
        self.remove(test, whole_partitions=whole_partitions)
        self.appended += new.appended
        self.by_key |= new.by_key
        self.tombstones = {key: row for key, row in self.tombstones.items() if key not in new.by_key}

    def rename(self, old, new):
        """Either name may be `None`, to add or drop a column."""
        self.columns = [name for name in (*self.columns, new) if name not in (old, None)]
        for row in (*self.rows, *self.tombstones.values()):
            value = row.pop(old, None)
            if new:
                row[new] = value
        for key in [key for key in self.options if key.startswith(f"fields.{old}.")]:
            value = self.options.pop(key)
            if new:
                self.options[key.replace(f".{old}.", f".{new}.")] = value

    def _deduplicate(self, key, row, kind):
        old = self.by_key.get(key) or self.tombstones.get(key)
        by = [name for name in self.options.get("sequence.field", "").split(",") if name]
        if old and _nulls_first(row, by) < _nulls_first(old, by):
            return
        self.by_key.pop(key, None)
        self.tombstones.pop(key, None)
        (self.tombstones if kind in RETRACTIONS else self.by_key)[key] = row

    def _first_row(self, key, row, kind):
        self.by_key.setdefault(key, row)

    def _partial_update(self, key, row, kind):
        retracts = kind in RETRACTIONS
        if retracts and not self.groups:
            if kind == "-D":
                self.by_key.pop(key, None)
        elif key not in self.by_key and retracts:
            for by in self.groups:
                if row[by] is not None:
                    old = self.tombstones.setdefault(key, dict.fromkeys(row) | {name: row[name] for name in self.key})
                    old[by] = row[by] if old[by] is None else max(old[by], row[by])
        elif key not in self.by_key and key not in self.tombstones:
            self.by_key[key] = row
        else:
            old = self.by_key[key] = self.by_key.get(key) or self.tombstones.pop(key)
            grouped = {name for by, members in self.groups.items() for name in (by, *members)}
            old |= {name: row[name] for name in row.keys() - grouped if row[name] is not None and not retracts}
            for by, members in self.groups.items():
                if old[by] is None:  # Values that came without a sequence last only while their row stands alone.
                    old |= dict.fromkeys(members)
                if row[by] is not None and _nulls_first(row, [by]) >= _nulls_first(old, [by]):
                    old |= {by: row[by]} | {name: None if retracts else row[name] for name in members}

    def _aggregation(self, key, row, kind):
        for name, value in row.items():
            if self.options.get(f"fields.{name}.aggregate-function") == "listagg" and not (value or "").strip():
                row[name] = None
        if kind == "-D" and self.options.get("aggregation.remove-record-on-delete") == "true":
            self.by_key.pop(key, None)
        elif key not in self.by_key:
            if kind not in RETRACTIONS:
                self.by_key[key] = row
        else:
            old = self.by_key[key]
            for name in row.keys() - set(self.key):
                function = self.options.get(f"fields.{name}.aggregate-function", "last_non_null_value")
                if kind not in RETRACTIONS:
                    old[name] = _aggregate(function, old[name], row[name])
                elif self.options.get(f"fields.{name}.ignore-retract") != "true":
                    old[name] = _retract(function, old[name], row[name])


def _aggregate(function, old, new):
    if function in ("first_value", "last_value"):
        return old if function == "first_value" else new
    if old is None or new is None:
        return new if old is None else old
    return {
        "sum": lambda: _wrapped(old + new),
        "product": lambda: _wrapped(old * new),
        "min": lambda: min(old, new),
        "max": lambda: max(old, new),
        "first_non_null_value": lambda: old,
        "last_non_null_value": lambda: new,
        "listagg": lambda: f"{old},{new}",
        "bool_and": lambda: old and new,
        "bool_or": lambda: old or new,
    }[function]()


def _retract(function, old, new):
    if function == "last_value":
        return None
    if new is None:
        return old
    if function == "sum":
        return _wrapped((old or 0) - new)
    if function == "product" and old is not None:
        return _wrapped(int(math.copysign(1, old * new)) * (abs(old) // abs(new)))
    return None
