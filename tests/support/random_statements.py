"""Random statements that write, to be run in rtd and in PostgreSQL and compared.

    python -m tests.support.random_statements --seeds 50 --statements 500

runs them against a daemon that is killed now and then. The statements mean the same in DuckDB's dialect and in
PostgreSQL's, and their outcome does not depend on the order in which rows are visited.
"""

import argparse
import random
import tempfile
import threading
from collections import Counter
from typing import NamedTuple

import psycopg

from tests.support.daemon import Daemon
from tests.support.postgres import Postgres, find_programs

COLUMNS = "id INT, p INT, n SMALLINT, d DECIMAL(6, 2), s VARCHAR(4), f DOUBLE PRECISION, q INT NOT NULL"


class Shape(NamedTuple):
    key: tuple[str, ...]
    clauses: str = ""
    """What only rtd's CREATE TABLE has."""


SHAPES = {
    "keyed": Shape(("id",)),
    "partitioned": Shape(("id", "p"), "PARTITIONED BY (p) WITH ('bucket' = '2')"),
    "keyless": Shape(()),
    "keyless_partitioned": Shape((), "PARTITIONED BY (p)"),
    "sequenced": Shape(("id",), "WITH ('sequence.field' = 'n')"),
    "summed": Shape(("id",), "WITH ('merge-engine' = 'aggregation', 'fields.n.aggregate-function' = 'sum')"),
    "partial": Shape(("id",), "WITH ('merge-engine' = 'partial-update')"),
    "first_row": Shape(("id",), "WITH ('merge-engine' = 'first-row')"),
}


class Outcome(NamedTuple):
    state: str | None
    count: int | None = None
    returned: Counter | None = None


def bag(rows):
    """Rows in no order, in a form in which NaN equals itself."""
    return Counter(repr(tuple(row)) for row in rows)


def outcome_of(connection, text):
    try:
        cursor = connection.execute(text)
    except psycopg.Error as error:
        if error.sqlstate is None:
            raise
        return Outcome(error.sqlstate)
    return Outcome(None, cursor.rowcount, bag(cursor) if cursor.description else None)


def newest_postgres():
    return Postgres(version=18 if find_programs(18) else None, fsync="off")


class Statements:
    """An endless series for one table. A statement runs at most one risk, so that it can fail in only one way."""

    def __init__(self, seed, table, shape, version):
        self._rng = random.Random(seed)
        self._table = table
        self._shape = shape
        self._version = version
        self._risk = None
        self._has_row_subquery = False

    def create(self, *, in_rtd):
        key = f", PRIMARY KEY ({', '.join(self._shape.key)})" if self._shape.key else ""
        return f"CREATE TABLE {self._table} ({COLUMNS}{key}) {self._shape.clauses if in_rtd else ''}"

    def __next__(self):
        self._has_row_subquery = False
        self._risk = self._pick(*[None] * 6, "twice", "twice", "key", "key", "null", "long", "range")
        return self._pick(
            self._insert, self._insert, self._update, self._update, self._delete, self._merge, self._merge
        )()

    def _pick(self, *choices):
        return self._rng.choice(choices)

    def _maybe(self, text, chance=0.5):
        return text if self._rng.random() < chance else ""

    def _id(self):
        return self._rng.randrange(14)

    def _rows(self, *, is_unique):
        """Their literals differ in type from row to row, which an INSERT must not even out."""
        count = self._pick(1, self._rng.randint(1, 6), self._rng.randint(1, 6))
        ids = self._rng.sample(range(14), count) if is_unique else [self._rng.randrange(5) for _ in range(count)]
        pick = self._pick
        return [
            [
                str(number),
                pick("0", "1"),
                pick("NULL", "1", "2.5", "-3.5", "7"),
                pick("NULL", "1.005", "2", "-0.25"),
                pick("NULL", "'a'", "'b'", "'it''s'", "'ab    '"),
                pick("NULL", "0.5", "2", "CAST('NaN' AS DOUBLE PRECISION)"),
                pick("0", "1", "2"),
            ]
            for number in ids
        ]

    def _source(self):
        return self._source_of(self._rows(is_unique=self._risk != "twice"))

    def _source_of(self, rows):
        types = ("INT", "INT", "DECIMAL(6, 1)", "DECIMAL(6, 3)", "TEXT", "DOUBLE PRECISION", "INT")
        typed = [[f"CAST({cell} AS {kind})" for cell, kind in zip(row, types, strict=True)] for row in rows]
        return f"({_values(typed)}) AS x (id, p, n, d, s, f, q)"

    def _condition(self, *others, depth=0):
        if depth < 2 and self._rng.random() < 0.35:
            left, right = (self._condition(*others, depth=depth + 1) for _ in range(2))
            return self._pick(f"{left} AND {right}", f"{left} AND {right}", f"({left} OR {right})", f"NOT ({left})")
        return self._pick(
            f"t.id = {self._id()}",
            f"t.id IN ({self._id()}, {self._id()}, {self._id()}) AND t.p = {self._pick(0, 1)}",
            f"t.id BETWEEN {self._id()} AND {self._id()}",
            f"{self._id()} {self._pick('<', '>=', '<>')} t.id",
            f"t.id % 3 = {self._pick(0, 1, 2)}",
            f"t.n {self._pick('>', '<=')} {self._pick(1, 2.5)}",
            f"t.s {self._pick('=', '<', '<>')} 'b'",
            f"t.d IS {self._maybe('NOT')} NULL",
            f"t.d >= {self._pick(1.01, 1.005)}",
            "t.f > 1",
            f"t.q < (SELECT max(o.q) FROM {self._table} AS o WHERE o.p = t.p)",
            *(f"t.{column} IS DISTINCT FROM {other}.{column}" for other in others for column in "qs"),
        )

    def _one_key(self):
        key = f"t.id = {self._id()}" + (f" AND t.p = {self._pick(0, 1)}" if "p" in self._shape.key else "")
        return key + self._maybe(f" AND {self._condition()}", 0.3)

    def _assignments(self, *others):
        other = self._pick("t", *others)
        choices = {
            "n": ["t.n % 50 + 1", f"{other}.n - 1.5", "NULL", "DEFAULT", f"(SELECT count(*) FROM {self._table})"],
            "d": [f"{other}.d * 0.5", "t.q", "0.125"],
            "s": [f"{other}.s", "'c'", "t.q", "NULL"],
            "f": [f"{other}.f + 1", "NULL"],
            "q": [f"({other}.q + 1) % 4", "coalesce(t.n, 0) % 3"],
        }
        chosen = {name: self._pick(*choices[name]) for name in self._rng.sample(list(choices), self._rng.randint(1, 3))}
        chosen |= {"null": {"q": "t.n"}, "long": {"s": "t.s || 'xyz'"}, "range": {"n": "t.q * 20000"}}.get(
            self._risk, {}
        )
        if len(chosen) > 1 and self._rng.random() < 0.3:
            values = ", ".join(chosen.values())
            # DuckDB evaluates a subquery for the rows of other arms too, so one that can fail would differ.
            may_select = {"NULL", "DEFAULT"}.isdisjoint(chosen.values()) and self._risk != "range"
            # PostgreSQL fails with an internal error if two arms of a MERGE have one.
            select = self._maybe("SELECT ") if may_select and not self._has_row_subquery else ""
            self._has_row_subquery |= bool(select)
            return f"({', '.join(chosen)}) = ({select}{values})"
        return ", ".join(f"{name} = {value}" for name, value in chosen.items())

    def _returning(self, *items):
        return self._maybe(f" RETURNING {self._pick('*', 't.id, t.n + 1', *items)}", 0.3)

    def _insert(self):
        key = ", ".join(self._shape.key)
        updates = bool(key) and self._rng.random() < 0.7
        rows = self._rows(is_unique=updates and self._risk != "twice")
        if self._risk in ("null", "long") and not updates:
            self._pick(*rows)[6 if self._risk == "null" else 4] = "NULL" if self._risk == "null" else "'abcde'"
        source = self._pick(_values(rows), f"SELECT * FROM {self._source_of(rows)}")
        action = f"{self._maybe(f'({key})') if key else ''} DO NOTHING"
        if updates:
            action = f"({key}) DO UPDATE SET {self._assignments('excluded')}"
            action += self._maybe(f" WHERE {self._condition('excluded')}")
        return f"INSERT INTO {self._table} AS t {source} ON CONFLICT {action}{self._returning()}"

    def _update(self):
        update = f"UPDATE {self._table} AS t SET"
        if self._risk == "key":
            # No new key is one that another row gives up, where PostgreSQL's answer would depend on the order.
            moves = ("id = t.id + 1 WHERE t.id % 2 = 0", "id = 3 WHERE t.id > 9", "p = 1 WHERE t.p = 0")
            return f"{update} {self._pick(*moves)} AND {self._condition()}{self._returning()}"
        if self._risk != "twice" and self._rng.random() < 0.3:
            joined = f"FROM {self._source()} WHERE t.id = x.id" + self._maybe(f" AND {self._condition('x')}")
            return f"{update} {self._assignments('x')} {joined}{self._returning('x.s, t.s')}"
        where = self._maybe(f" WHERE {self._pick(self._one_key, self._condition, self._condition)()}", 0.9)
        return f"{update} {self._assignments()}{where}{self._returning()}"

    def _delete(self):
        delete = f"DELETE FROM {self._table} AS t"
        if self._rng.random() < 0.4:
            return f"{delete} USING {self._source()} WHERE t.id = x.id{self._maybe(' RETURNING t.*, x.id')}"
        condition = self._pick(self._one_key(), f"{self._condition()} AND {self._condition()}")
        return f"{delete} WHERE {condition}{self._returning()}"

    def _merge(self):
        on = " AND ".join(f"t.{name} = x.{name}" for name in self._shape.key or ("id",))
        kinds = ["MATCHED", "NOT MATCHED", *(["NOT MATCHED BY SOURCE"] if self._version >= 17 else [])]
        if self._risk == "twice":  # Otherwise a repeated key could be both matched twice and inserted twice.
            kinds.remove(self._pick("MATCHED", "NOT MATCHED"))
        if self._risk == "key":  # A row that this keeps from matching is inserted again.
            on += f" AND {self._condition()}"
            kinds = kinds[:2]
        arms = []
        for kind in self._rng.sample(kinds, self._rng.randint(1, len(kinds))):
            arms += [self._arm(kind, True) for _ in range(self._pick(0, 0, 1, 2))]
            arms.append(self._arm(kind, kind.endswith("SOURCE") or self._rng.random() < 0.3))
        returning = self._returning("merge_action(), x.id, t.*") if self._version >= 17 else ""
        return f"MERGE INTO {self._table} AS t USING {self._source()} ON {on} {' '.join(arms)}{returning}"

    def _arm(self, kind, is_conditional):
        if kind == "NOT MATCHED":
            condition = self._pick("q > 0", "x.s IS NULL", "id % 2 = 0")
            actions = ["INSERT VALUES (id, p, n, d, s, f, q)", "INSERT (q, p, id, s) VALUES (1, x.p, x.id, DEFAULT)"]
        else:
            others = ["x"] if kind == "MATCHED" else []
            condition = self._condition(*others)
            actions = [f"UPDATE SET {self._assignments(*others)}" for _ in range(2)] + ["DELETE"]
        action = self._pick(*actions, *actions, "DO NOTHING")
        return f"WHEN {kind}{f' AND {condition}' if is_conditional else ''} THEN {action}"


def _values(rows):
    return "VALUES " + ", ".join(f"({', '.join(row)})" for row in rows)


def compare_across_kills(daemon, postgres, seed, shape, count, kills):
    """Each kill comes at a random moment of a statement, which must then have been carried out whole or not at all."""
    rng = random.Random(seed)
    table = f"{shape}_{seed}"
    everything = f"SELECT * FROM {table}"
    statements = Statements(seed, table, SHAPES[shape], postgres.version)
    fatal = set(rng.sample(range(count), kills))
    with postgres.connect() as theirs:
        ours = psycopg.connect(daemon.postgres_url, autocommit=True)
        theirs.execute(statements.create(in_rtd=False))
        ours.execute(statements.create(in_rtd=True))
        for number in range(count):
            text = next(statements)
            place = f"{shape}, seed {seed}, statement {number}: {text}"
            if number in fatal:
                outcome = _outcome_unless_killed(daemon, ours, text, rng.uniform(0, 0.06))
                ours = psycopg.connect(daemon.start().postgres_url, autocommit=True)
                if outcome is None:
                    if outcome_of(ours, everything) != outcome_of(theirs, everything):
                        assert outcome_of(theirs, text).state is None, place
                else:
                    assert outcome == outcome_of(theirs, text), place
            else:
                assert outcome_of(ours, text) == outcome_of(theirs, text), place
            assert outcome_of(ours, everything) == outcome_of(theirs, everything), place
        ours.close()


def _outcome_unless_killed(daemon, connection, text, delay_s):
    killer = threading.Timer(delay_s, daemon.kill)
    killer.start()
    try:
        return outcome_of(connection, text)
    except psycopg.OperationalError:
        return None
    finally:
        killer.join()
        connection.close()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--seeds", type=int, default=len(SHAPES))
    parser.add_argument("--statements", type=int, default=200)
    parser.add_argument("--kills", type=int, default=3, help="for each seed")
    options = parser.parse_args()
    with (
        tempfile.TemporaryDirectory() as folder,
        newest_postgres() as postgres,
        Daemon(folder, postgres=True, commit_interval="1s") as daemon,
    ):
        for seed in range(options.first_seed, options.first_seed + options.seeds):
            shape = list(SHAPES)[seed % len(SHAPES)]
            compare_across_kills(daemon, postgres, seed, shape, options.statements, options.kills)
            print(f"seed {seed}, {shape}: the same as PostgreSQL {postgres.version}", flush=True)


if __name__ == "__main__":
    main()
