"""One history: a database, its mirror, and what must hold of them at a quiet point."""

import json
import random
import time

import psycopg

from tests.sources.postgres.histories import Failure, steps, tables
from tests.sources.postgres.histories.application import UNMIRRORED, WINDOW_S, Application, is_due_to_mirror
from tests.sources.postgres.histories.columns import SECRET
from tests.sources.postgres.histories.comparison import UnfitError, difference, from_arrow, select_all
from tests.sources.postgres.histories.steps import Mix
from tests.sources.postgres.histories.values import PRELUDE

_MIXES = {Mix.WRITES: 1, Mix.IN_PLACE: 3, Mix.ONE: 6, Mix.ANY: 10}
_ARROW = {"accept": "application/vnd.apache.arrow.stream"}


class History:
    """The database, its mirrored schema, the source and rtd's database all have the history's name.

    The group calls its methods one at a time, though not always on the same thread.
    """

    def __init__(self, seed, url, http):
        self.seed = seed
        self.name = f"h{seed}"
        self.app = Application(f"{url}{self.name}", self.name, random.Random(f"history {seed}"))
        self.counts = self.app.counts
        self.waits_for = None
        """Why the last call of `inspect` did not find the mirror settled."""
        self._http = http
        self._settings = {"type": "postgres", "url": self.app.url}
        self._mix = None
        self._followed = {}
        """The OID of the table that each rtd table equalled at the last quiet point."""
        self._equal = {}
        """The same for the quiet point that is under way."""
        self._copies = {}
        """The number of copies of each rtd table that has ever been compared."""
        self._keyed = set()
        self._running_since = None

    def set_up(self):
        app = self.app
        app.connect()
        app.run(f"CREATE SCHEMA {self.name}", f"CREATE SCHEMA {UNMIRRORED}", *PRELUDE)
        names = [f"{self.name}.t{number}" for number in range(1, app.choose([1, 2, 2, 3]) + 1)]
        has_secret = app.maybe(0.2)
        for name in names:
            tables.create(app, name, has_secret=has_secret and name == names[0])
        self._settings |= {"schemas": [self.name]} if app.maybe(0.6) else {"tables": names}
        self._settings |= {"exclude": [f"{names[0]}.{SECRET}"]} if has_secret else {}
        self._settings |= {"confirm": app.choose(["logged", "committed"])}

    def add_mirror(self):
        self.app.note(f"the mirror is added: { {key: self._settings[key] for key in list(self._settings)[2:]} }")
        reply = self._http.put(f"/v1/sources/{self.name}", json=self._settings)
        if reply.status != 200:
            raise Failure(f"the mirror is refused with {reply.status}: {reply.body.decode()}")

    @property
    def declaration(self):
        """The mirror as a part of a configuration file."""
        lines = [f"{key} = {json.dumps(value)}\n" for key, value in self._settings.items()]
        return f"[sources.{self.name}]\n{''.join(lines)}"

    def play(self, *, is_watched, is_last):
        """Run a few steps. `is_last` says that a quiet point comes next."""
        self._mix = self._mix or self.app.chance.choices(list(_MIXES), list(_MIXES.values()))[0]
        self.app.is_watched = is_watched
        steps.play(self.app, self._mix, has_the_one=is_last)
        # Otherwise the statistics, from which the mirror learns of edits to tables without a key, come seconds late.
        self.app.connection.execute("SELECT pg_stat_force_next_flush()")

    def after_restore(self):
        """A restored server can give a lost table's OID to another, so only its present names count."""
        self._followed = {}
        self.app.record_holders()

    def inspect(self, source, end):
        """Judge the mirror by its status, now that nothing changes after the position `end`.

        Raise `Failure` if it is wrong. Return whether it has settled, and otherwise set `waits_for`.
        """
        self.waits_for = self._unsettled(source, end)
        return self.waits_for is None

    def leave_quiet_point(self, fault):
        """Count the copies since the last quiet point, and forget what no longer matters."""
        keyed = set()
        for name, oid in self._equal.items():
            snapshots = self._http.get(f"/v1/tables/{name}/snapshots").ok()["snapshots"]
            copies = sum(snapshot["kind"] == "OVERWRITE" for snapshot in snapshots)
            if self._key(name):
                keyed.add(name)
            if name in self._keyed and self._mix:
                self.counts["kept", self._mix, fault] += copies == self._copies[name]
                self.counts["copied", self._mix, fault] += copies > self._copies[name]
            self._copies[name] = copies
            self.app.holders[name] = {oid}
        self.counts["quiet points"] += 1
        self.app.note("a quiet point")
        self._followed, self._equal, self._keyed = self._equal, {}, keyed
        self._mix = self._running_since = None

    def _unsettled(self, source, end):
        if source["state"] == "stopped":
            raise Failure(f"the source has stopped: {source['last_error']}")
        if source["state"] not in ("copying", "following"):
            return f"the source is still {source['state']}: {source['last_error']}"
        self._running_since = self._running_since or time.monotonic()
        if (source["position_number"] or 0) < end:
            return self._refused_write() or f"the position is still {source['position_number']}, and not {end}"
        stale = source["stale"]
        for name in sorted({*source["tables"], *self._copies}):
            if name in stale:
                self._equal.pop(name, None)
            elif name not in self._equal:
                self._equal[name] = self._compare(name, source)
        if refusal := self._refused_write():
            return refusal
        if source["state"] == "copying":
            return f"the source is still copying: {stale}"
        for name, cause in stale.items():
            if not self._may_be_stale(name):
                return f"{name} is still stale: {cause}"
        for table in self.app.tables:
            is_wanted = table.schema in self._settings.get("schemas", ()) and not table.bound
            is_mirrored = str(table) in source["tables"] or table.oid in self._equal.values()
            if is_wanted and not is_mirrored and self._can_be_held(table):
                return f"{table} is still not mirrored"
        for name in stale.keys() & self._copies.keys():
            self._read(name)
        self.counts["tables that were rightly stale"] += len(stale)
        return None

    def _compare(self, name, source):
        """Return the OID of the table that an rtd table equals. It must, since it is not reported as stale."""
        ours = self._read(name)
        key = self._key(name)
        problem = "no table that has had its name exists"
        for table in self._sources_of(name):
            # A table that has taken another name may keep the column hidden, which is the safe side.
            hides = f"{name}.{SECRET}" in self._settings.get("exclude", ()) or SECRET not in ours.names
            try:
                problem = difference(ours, select_all(self.app.connection, table, [SECRET] * hides, key))
            except UnfitError:
                problem = f"rtd's types cannot hold {table}"
            if problem is None:
                if str(table) != name and not any(name in warning for warning in source["warnings"]):
                    raise Failure(f"{name} follows {table}, with no warning")
                self.counts["tables that were equal"] += 1
                self.counts["rows that were equal"] += ours.rows.total()
                return table.oid
        raise Failure(f"{name} differs and is not reported as stale: {problem}")

    def _key(self, name):
        return self._http.get(f"/v1/tables/{name}").ok()["primary_key"]

    def _read(self, name):
        reply = self._http.get(f"/v1/tables/{name}/rows", headers=_ARROW)
        if reply.status != 200:
            raise Failure(f"{name} cannot be read: {reply.body.decode()}")
        return from_arrow(reply.body)

    def _sources_of(self, name):
        """The table of this name, or else those that had it. Which of them the mirror saw depends on timing."""
        named = [table for table in self.app.tables if str(table) == name]
        return named or [table for table in self.app.tables if table.oid in self.app.holders[name]]

    def _may_be_stale(self, name):
        sources = self._sources_of(name)
        if not sources:
            return True
        table = sources[0]
        if str(table) != name:
            is_certain = self.app.holders[name] == {self._followed.get(name)}
            if not is_certain or table.oid in self._equal.values():
                return True
        # PostgreSQL sends the changes of a table that has become a partition as those of its parent.
        return bool(table.bound) or not self._can_be_held(table)

    def _can_be_held(self, table):
        try:
            select_all(self.app.connection, table, [SECRET])
        except UnfitError:
            return False
        return all(relative.is_logged for relative in table.tree)

    def _refused_write(self):
        """PostgreSQL checks a table's publications before it looks at rows, so these statements change none."""
        writes = [
            f"UPDATE ONLY {table} SET {table.stored[0]} = DEFAULT WHERE random() < 0;"
            f"DELETE FROM ONLY {table} WHERE random() < 0;"
            for table in self.app.tables
            if table.stored and not table.partitioned_by
        ]
        try:
            self.app.connection.execute("".join(writes))
        except psycopg.Error as error:
            if not is_due_to_mirror(error):
                raise
            if time.monotonic() > self._running_since + WINDOW_S:
                raise Failure(f"writes have failed for {WINDOW_S} s: {error}") from None
            return f"writes fail: {error}"
        return None
