"""Histories side by side in one PostgreSQL and one daemon, and the faults that strike them all."""

import os
import random
import shutil
import tempfile
import time
import traceback
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path

from tests.sources.postgres.histories import Failure
from tests.sources.postgres.histories.history import History
from tests.support.daemon import Daemon
from tests.support.postgres import Postgres

SIZE = 20
"""Each run of this many seeds shares its faults, so a history meets the same ones when it is played alone."""
_ROUNDS = 2
_SETTLE_S = 60
_CONFIRM_S = 12
_SERVER = {
    "fsync": "off",
    "full_page_writes": "off",
    "shared_buffers": "64MB",
    "max_connections": 10 * SIZE,
    "max_replication_slots": 5 * SIZE,
    "max_wal_senders": 5 * SIZE,
}


@dataclass
class Outcome:
    counts: Counter = field(default_factory=Counter)
    failures: list[str] = field(default_factory=list)


def play_group(seeds, version=None, *, watch=True, keep=None):
    """Play histories of one group. With `keep`, a folder, the servers' logs are left there if any fails."""
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="rtd-histories-")))
        postgres = stack.enter_context(Postgres(version=version, **_SERVER))
        chance = random.Random(f"group {seeds[0] // SIZE}")
        interval = chance.choice(["1s", "10s", "10s"])
        daemon = stack.enter_context(Daemon(folder, commit_interval=interval, env=None if watch else _unwatched()))
        group = Group(postgres, daemon, stack.enter_context(ThreadPoolExecutor(SIZE)), chance, watch)
        stack.callback(group.close)
        group.play(seeds)
        if keep and group.outcome.failures:
            Path(keep).mkdir(parents=True, exist_ok=True)
            Path(keep, f"{postgres.version}-{seeds[0]}-rtd.log").write_text(daemon.log)
            Path(keep, f"{postgres.version}-{seeds[0]}-postgres.log").write_text(postgres.log)
        return group.outcome


def _unwatched():
    """The variables that make a daemon's interpreter load the patch as it starts."""
    folders = [str(Path(__file__).with_name("unwatched")), os.environ.get("PYTHONPATH")]
    return {"PYTHONPATH": os.pathsep.join(filter(None, folders))}


class Group:
    """The thread that calls `play` owns all of it. The pool's threads each run one call on one history."""

    def __init__(self, postgres, daemon, pool, chance, watch):
        self.outcome = Outcome()
        self._postgres, self._daemon, self._pool, self._chance, self._watch = postgres, daemon, pool, chance, watch
        self._histories = []
        """Those that have not failed."""

    def play(self, seeds):
        try:
            self._set_up(seeds)
            self._play_rounds()
        except Exception:
            self._fail_all(f"the group could not go on:\n{traceback.format_exc()}", seeds)
        if "Traceback" in (log := self._daemon.log):
            self._fail_all(f"the daemon has logged this:\n{log[log.index('Traceback') :][:6000]}", seeds)
        self.outcome.counts["histories that passed"] += len(self._histories)

    def _play_rounds(self):
        # Otherwise the first steps meet the first copy.
        if self._chance.random() < 0.7:
            self._quiet_point("no fault")
        faults = {
            self._no_fault: 6,
            self._restart_daemon: 5,
            self._restart_postgres: 3,
            self._restart_both: 1,
            self._lose_state: 2,
            self._restore: 2,
        }
        for play_round in self._chance.choices(list(faults), list(faults.values()), k=_ROUNDS):
            if self._histories:
                self._quiet_point(play_round())

    def close(self):
        for history in self._histories:
            history.app.close()
            self.outcome.counts += history.counts

    def _set_up(self, seeds):
        """The role is no superuser, since a mirror must not need one."""
        url = self._postgres.url("", "app")
        self._histories = [History(seed, url, self._daemon.http) for seed in seeds]
        with self._postgres.connect() as connection:
            connection.execute(f"CREATE ROLE app LOGIN REPLICATION PASSWORD '{self._postgres.password}'")
            for history in self._histories:
                connection.execute(f"CREATE DATABASE {history.name} OWNER app STRATEGY file_copy")
        self._each(History.set_up)
        self._each(History.add_mirror)

    # Each of these plays a round, and returns the name of its fault.

    def _no_fault(self):
        self._steps(is_watched=True)
        self._steps(is_watched=True, is_last=True)
        return "no fault"

    def _restart_daemon(self):
        is_killed = self._chance.random() < 0.7
        self._steps(meanwhile=lambda: self._stop_daemon(is_killed))
        self._steps(is_last=True)
        self._start_daemon()
        if self._chance.random() < 0.5:
            # The daemon is killed again as it catches up and copies.
            self._steps(meanwhile=lambda: self._stop_daemon(is_killed=True))
            self._start_daemon()
        return "restarts of rtd"

    def _restart_postgres(self):
        self._steps(is_watched=True)
        self._steps(is_last=True)
        self._bounce_postgres()
        if self._chance.random() < 0.5:
            self._steps()
        return "a restart of PostgreSQL"

    def _restart_both(self):
        self._steps(meanwhile=lambda: self._stop_daemon(is_killed=True))
        self._steps(is_last=True)
        self._bounce_postgres()
        self._start_daemon()
        return "restarts of both"

    def _lose_state(self):
        is_killed = self._chance.random() < 0.6
        self._steps(meanwhile=lambda: self._stop_daemon(is_killed))
        shutil.rmtree(self._daemon.state_dir)
        # A host without a lasting disk has its mirrors in its configuration file.
        config = self._daemon.folder / "rtd.toml"
        config.write_text("".join(history.declaration for history in self._histories))
        self._daemon.arguments = ["--config", str(config)]
        self._event("the state directory is emptied")
        self._steps(is_last=True)
        self._start_daemon()
        if is_killed:
            for table in self._daemon.http.get("/v1/tables").ok()["tables"]:
                self._daemon.http.post(f"/v1/tables/{table}/takeover").ok()
            self._event("every table is taken over")
        return "a new state directory"

    def _restore(self):
        is_unseen, new_timeline = self._chance.random() < 0.5, self._chance.random() < 0.4
        if self._chance.random() < 0.7:
            self._let_slots_advance()
        backup = self._postgres.back_up()
        self._event("PostgreSQL's directory is copied")
        self._steps(is_watched=True)
        self._quiet_point("no fault")
        if is_unseen:
            self._stop_daemon(is_killed=True)
        lost_end = self._mark()
        self._postgres.restore(backup, new_timeline=new_timeline)
        self._event(f"PostgreSQL is restored from the copy, on {'a new' if new_timeline else 'the same'} timeline")
        self._each(lambda history: history.app.connect())
        self._each(History.after_restore)
        self._steps(is_last=True)
        if is_unseen:
            # The log grows past the mirror's position, which then looks like one of this server's.
            while self._mark(padding=2**18) < lost_end:
                pass
            self._start_daemon()
        return "a restore"

    def _let_slots_advance(self):
        """A slot that is behind its tables in a backup makes the mirror copy them, which would hide a missed restore.

        PostgreSQL saves a slot once it is confirmed past a checkpoint. One that waits for a commit is left behind.
        """
        behind = "SELECT FROM pg_replication_slots WHERE confirmed_flush_lsn - '0/0' < %s"
        with self._postgres.connect() as connection:
            connection.execute("CHECKPOINT")
            end, deadline = self._mark(), time.monotonic() + _CONFIRM_S
            while connection.execute(behind, [end]).rowcount and time.monotonic() < deadline:
                time.sleep(0.3)
        self._event("the slots are left to advance")

    def _stop_daemon(self, is_killed):
        if is_killed:
            self._daemon.kill()
        elif status := self._daemon.stop():
            raise Failure(f"the daemon stopped with status {status}")
        self._event("rtd is killed" if is_killed else "rtd is stopped")

    def _start_daemon(self):
        self._daemon.start()
        self._event("rtd is started")

    def _bounce_postgres(self):
        mode = self._chance.choice(["fast", "immediate"])
        self._postgres.stop(mode)
        self._postgres.start()
        self._event(f"PostgreSQL is restarted in {mode} mode")
        self._each(lambda history: history.app.connect())

    def _steps(self, *, is_watched=False, is_last=False, meanwhile=None):
        delay_s = self._chance.uniform(0, 1.2)

        def strike():
            time.sleep(delay_s)
            meanwhile()

        self._each(lambda history: history.play(is_watched=is_watched, is_last=is_last), meanwhile and strike)

    def _mark(self, padding=0):
        """A position after every change so far. It is written in a database that no mirror reads."""
        with self._postgres.connect() as connection:
            text = "SELECT (pg_logical_emit_message(true, 'test', repeat('x', %s)) - '0/0')::bigint"
            return connection.execute(text, [padding]).fetchone()[0]

    def _quiet_point(self, fault):
        end = self._mark()
        deadline = time.monotonic() + _SETTLE_S
        settled = set()

        def inspect(history):
            # Each status is read just before it is judged, since the mirror vouches only for that moment.
            source = self._daemon.http.get(f"/v1/sources/{history.name}").ok()
            if history.inspect(source, end):
                history.leave_quiet_point(fault)
                settled.add(history)
            elif time.monotonic() > deadline:
                raise Failure(f"after {_SETTLE_S} s, {history.waits_for}")

        while waiting := [history for history in self._histories if history not in settled]:
            time.sleep(0.3)
            for history in waiting:
                self._attempt(inspect, history)

    def _event(self, text):
        self.outcome.counts[f"event {text}"] += len(self._histories)
        for history in self._histories:
            history.app.note(text)

    def _each(self, action, meanwhile=None):
        running = {history: self._pool.submit(action, history) for history in self._histories}
        if meanwhile:
            meanwhile()
        for history, future in running.items():
            self._attempt(lambda _, future=future: future.result(), history)

    def _attempt(self, action, history):
        try:
            action(history)
        except Failure as failure:
            self._fail(history, str(failure))
        except Exception:
            self._fail(history, f"the history could not go on:\n{traceback.format_exc()}")

    def _fail_all(self, problem, seeds):
        """Fail the histories for a fault that cannot be traced to one of them."""
        first, last = seeds[0], seeds[-1]
        self.outcome.failures.append(f"Seeds {first} to {last} failed: {problem}\n{self._command(first, last)}")
        self.close()
        self._histories = []

    def _fail(self, history, problem):
        self._histories.remove(history)
        history.app.close()
        self.outcome.counts += history.counts
        lines = [f"Seed {history.seed} failed on PostgreSQL {self._postgres.version}: {problem}"]
        lines += [*(f"    {line}" for line in history.app.script), self._command(history.seed, history.seed)]
        self.outcome.failures.append("\n".join(lines))

    def _command(self, first, last):
        flags = f"--seed {first} --count {last - first + 1} --version {self._postgres.version}"
        return f"To play it again: python -m {__package__} {flags}{' --no-watch' * (not self._watch)}"
