"""The program that uses a history's database: it runs statements, and keeps a script of them."""

import itertools
import time
from collections import Counter, defaultdict
from contextlib import contextmanager

import psycopg
from psycopg import errors

from tests.sources.postgres.histories import Failure
from tests.sources.postgres.histories.catalog import read_tables

WINDOW_S = 15
"""How long the mirror may make a statement fail, after a migration that takes away a table's replica identity."""
UNMIRRORED = "other"
_TABLE_NAMES = ("t1", "t2", "t3", "t4", "t5")
_COLUMN_NAMES = (*"abcdefg", 'An "odd", name')
_WRITES = ("INSERT", "UPDATE", "DELETE")


class Refused(Exception):
    """A step ends early, because no table suits it or PostgreSQL does not allow it. Random steps often do."""


def is_due_to_mirror(error):
    """Nothing but the mirror publishes these tables, or takes locks on them."""
    return isinstance(error, errors.DeadlockDetected) or "publi" in str(error).replace("public.", "")


class Application:
    """One connection, which one thread uses at a time."""

    def __init__(self, url, schema, chance):
        self.url, self.schema, self.chance = url, schema, chance
        self.connection = None
        self.script = []
        self.counts = Counter()
        self.holders = defaultdict(set)
        """The OIDs of the tables that have had each name. The history forgets those that no longer matter."""
        self.is_watched = False
        """Whether the mirror is running undisturbed, so that it must keep to `WINDOW_S`."""
        self._numbers = itertools.count(1)
        self._next_key = 1
        self._tables = None
        self._focus = None
        self._transaction = []

    def connect(self):
        self.close()
        options = f"-c TimeZone=UTC -c statement_timeout={WINDOW_S}s"
        self.connection = psycopg.connect(self.url, autocommit=True, options=options, prepare_threshold=None)
        self._tables = None

    def close(self):
        if self.connection:
            self.connection.close()

    @property
    def tables(self):
        if self._tables is None:
            self._tables = read_tables(self.connection)
        return self._tables

    @property
    def in_transaction(self):
        return bool(self._transaction)

    def table(self, name):
        return self.choose(table for table in self.tables if str(table) == str(name))

    def choose(self, options):
        options = list(options)
        if not options:
            raise Refused
        return self.chance.choice(options)

    def maybe(self, probability=0.5):
        return self.chance.random() < probability

    def pick(self, suits=lambda table: True):
        """Draw a table. It is often a relative of the last one, so that steps meet."""
        tables = [table for table in self.tables if table.stored and suits(table)]
        near = [table for table in tables if table.root.name == self._focus]
        table = self.choose(near if near and self.maybe(0.6) else tables)
        self._focus = table.root.name
        return table

    def fresh(self, prefix):
        """A name that has never been used."""
        return f"{prefix}{next(self._numbers)}"

    def free_table_name(self):
        """Names are few, so that they are used again."""
        return self.choose(name for name in _TABLE_NAMES if all(table.name != name for table in self.tables))

    def free_column_name(self, table):
        taken = {column.name for relative in table.tree for column in relative.columns}
        return self.choose(name for name in _COLUMN_NAMES if name not in taken)

    def new_keys(self, count):
        self._next_key += count
        return range(self._next_key - count, self._next_key)

    def note(self, text):
        self.script.append(f"-- {text}")

    def pause(self, seconds):
        if seconds:
            self.note(f"{seconds} s pass")
            time.sleep(seconds)

    def run(self, *statements):
        """Run the statements in turn, and raise `Refused` at the first that PostgreSQL refuses."""
        for statement in statements:
            self._run(statement)
            self.script.append(f"{statement};")
            if self._transaction or statement == "BEGIN":
                self._transaction = [] if statement in ("COMMIT", "ROLLBACK") else [*self._transaction, statement]
            if not statement.startswith(_WRITES):
                self._tables = None
                if not self._transaction:
                    self.record_holders()

    def record_holders(self):
        for table in self.tables:
            self.holders[str(table)].add(table.oid)

    @contextmanager
    def transaction(self, ending="COMMIT"):
        """Run the block in a transaction, or as a part of the one that is open."""
        if self._transaction:
            yield
            return
        self.run("BEGIN")
        try:
            yield
        except Refused:
            self.run("ROLLBACK")
            raise
        self.run(ending)

    def _run(self, statement):
        """A statement that fails because of the mirror is repeated, if the mirror can know of the reason."""
        deadline = time.monotonic() + WINDOW_S
        while error := self._try(statement):
            reason = error.diag.message_primary
            if isinstance(error, errors.QueryCanceled):
                raise Failure(f"this was held up for {WINDOW_S} s: {statement}")
            if isinstance(error, errors.SyntaxError) or error.sqlstate is None:
                error.add_note(statement)
                raise error
            # PostgreSQL never lets a published table become unlogged.
            can_pass = is_due_to_mirror(error) and not statement.endswith("SET UNLOGGED")
            # A table that an administrator puts back may have been put back by the mirror already.
            can_pass &= not statement.startswith("ALTER PUBLICATION")
            if not (can_pass and self.is_watched and not self._transaction):
                self.counts["statements that the mirror could not yet allow"] += can_pass
                self.note(f"refused ({reason}): {statement}")
                self._resume_transaction()
                raise Refused
            if time.monotonic() > deadline:
                raise Failure(f"this has failed for {WINDOW_S} s: {statement}: {error}")
            time.sleep(0.2)

    def _try(self, statement):
        try:
            self.connection.execute(statement)
        except psycopg.Error as error:
            return error
        return None

    def _resume_transaction(self):
        """Repeat an aborted transaction's statements. A savepoint for each would leave no plain transaction to test."""
        while self._transaction:
            self._tables = None
            self.connection.execute("ROLLBACK")
            failed = next((place for place, text in enumerate(self._transaction) if self._try(text)), None)
            if failed is None:
                return
            self.note(f"undone, since it failed when the transaction was repeated: {self._transaction.pop(failed)}")
