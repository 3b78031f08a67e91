"""A PostgreSQL server of the test's own, on loopback, and a check that a mirror equals its source."""

import os
import pwd
import secrets
import shutil
import signal
import subprocess
import tempfile
from contextlib import ExitStack, contextmanager
from pathlib import Path

import psycopg
import pyarrow as pa
from psycopg import sql

from tests.support.daemon import eventually, free_port
from tests.support.prerequisites import require

PGBENCH_TABLES = [f"public.pgbench_{name}" for name in ("accounts", "branches", "tellers", "history")]


def find_programs(version=None):
    """The folder of a major version's programs, or None. Any version means Debian's newest, or else the PATH's.

    A version that Debian lacks is where `RTD_POSTGRES_18` says, or else where .ci/run installs it. For root that is
    /opt, because the server then runs as `nobody`, who cannot read root's home.
    """
    debian = Path("/usr/lib/postgresql")
    if version is None:
        found = sorted(debian.glob("*/bin/initdb"), key=lambda path: float(path.parts[-3]))
        initdb = found[-1] if found else shutil.which("initdb")
        return initdb and Path(initdb).resolve().parent
    usual = (Path("/opt") if os.geteuid() == 0 else Path.home() / ".cache") / f"rtd-postgres-{version}"
    chosen = os.environ.get(f"RTD_POSTGRES_{version}")
    folders = [Path(chosen).absolute()] if chosen else [debian / str(version), usual]
    return next((folder / "bin" for folder in folders if (folder / "bin/initdb").exists()), None)


class Postgres:
    """`with Postgres() as server:`. Its folder is made in `parent`. Other keyword arguments are the server's settings.

    `version` is a major version. It defaults to `RTD_POSTGRES_VERSION`, and without that to the installed one.
    """

    def __init__(self, parent=None, /, *, version=None, **settings):
        self._parent = parent
        version = version or os.environ.get("RTD_POSTGRES_VERSION") or None
        self._version_asked = version
        self._programs = find_programs(version)
        wanted = f"PostgreSQL {version}; see docs/testing.md" if version else "Debian's package postgresql, or the like"
        require(self._programs, f"needs the server programs of {wanted}")
        self.password = secrets.token_hex(12)
        local = {"listen_addresses": "127.0.0.1", "port": free_port(), "unix_socket_directories": ""}
        self.settings = local | {"wal_level": "logical", "max_replication_slots": 30, "lc_messages": "C"} | settings
        self._environment = {name: value for name, value in os.environ.items() if not name.startswith("PG")}
        # PostgreSQL refuses to run as root.
        nobody = pwd.getpwnam("nobody")
        self._user = {"user": nobody.pw_uid, "group": nobody.pw_gid, "extra_groups": []} if os.geteuid() == 0 else {}
        self._process = None

    def __enter__(self):
        self.folder = Path(tempfile.mkdtemp(prefix="rtd-postgres-", dir=self._parent))
        try:
            if self._user:
                os.chown(self.folder, self._user["user"], self._user["group"])
            self._make_data()
            return self.start()
        except BaseException:
            self.__exit__()
            raise

    def __exit__(self, *_):
        if self._process:
            self.stop("immediate")
        shutil.rmtree(self.folder)

    @property
    def log(self):
        return (self.folder / "log").read_text()

    @property
    def port(self):
        return self.settings["port"]

    @property
    def version(self):
        """The major version, once the server has been started."""
        return int((self.folder / "data/PG_VERSION").read_text())

    @property
    def is_running(self):
        return self._process is not None and self._process.poll() is None

    def start(self, **settings):
        """Settings that are given hold from now on. A `port` puts this server in the place of one that has stopped."""
        self.settings |= settings
        self._process = self._spawn("postgres", "-D", "data", *(f"--{k}={v}" for k, v in self.settings.items()))
        eventually(self._answers, 120)
        return self

    def stop(self, mode="fast"):
        """`immediate` is a crash, after which the server has to recover."""
        self._process.send_signal({"fast": signal.SIGINT, "immediate": signal.SIGQUIT}[mode])
        self._process.wait(60)

    def back_up(self):
        """Copy the data directory with its slots, and return the copy's path.

        A running server's copy is like a snapshot of its disk, so a start from it recovers as from a crash.
        """
        backup = self.folder / f"backup-{secrets.token_hex(4)}"
        with self._frozen():
            self._copy(self.folder / "data", backup)
        (backup / "postmaster.pid").unlink(missing_ok=True)
        return backup

    def restore(self, backup, *, new_timeline=False):
        """Crash if running, and start on the same port from a result of `back_up`, which can be used again.

        The server keeps its timeline, so nothing marks the loss. With `new_timeline` it ends its recovery with a
        promotion, as after a recovery to a point in time.
        """
        self.stop("immediate")
        shutil.rmtree(self.folder / "data")
        self._copy(backup, self.folder / "data")
        if new_timeline:
            (self.folder / "data/standby.signal").touch()
        self.start()
        if new_timeline:
            self.promote()

    def standby(self, **settings):
        """`with server.standby() as standby:` streams from this server, and listens on a port of its own."""
        return _Standby(self, self.settings | {"port": free_port()} | settings)

    def wait_for_replay(self, primary):
        """Wait until this standby has replayed all that is committed on the primary now."""
        with primary.connect() as theirs, self.connect() as ours:
            (end,) = theirs.execute("SELECT pg_current_wal_flush_lsn()").fetchone()
            eventually(lambda: ours.execute("SELECT pg_last_wal_replay_lsn() >= %s", [end]).fetchone()[0])

    def promote(self):
        """Make this standby a primary, on a new timeline."""
        with self.connect() as connection:
            assert connection.execute("SELECT pg_promote()").fetchone() == (True,), self.log

    def url(self, database="postgres", user="postgres", password=None):
        return f"postgresql://{user}:{password or self.password}@127.0.0.1:{self.port}/{database}"

    def connect(self, database="postgres"):
        return psycopg.connect(self.url(database), autocommit=True, client_encoding="UTF8")

    @contextmanager
    def pgbench(self, *arguments):
        """A running pgbench, which is killed if it outlives the block."""
        command = [self._programs / "pgbench", *map(str, arguments), self.url()]
        output = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        with subprocess.Popen(command, env=self._environment, **output) as process:
            try:
                yield process
            finally:
                process.kill()

    def prepare_pgbench(self, scale):
        with self.pgbench("--initialize", "--quiet", "--scale", scale) as process:
            output = process.communicate()[0]
            assert process.returncode == 0, output

    def _make_data(self):
        (self.folder / "password").write_text(self.password)
        flags = "-D data -U postgres -A scram-sha-256 --pwfile password -E UTF8 --no-locale --no-sync"
        assert self._spawn("initdb", *flags.split()).wait() == 0, self.log

    def _copy(self, source, target):
        subprocess.run(["cp", "-Rp", source, target], check=True, **self._user)

    @contextmanager
    def _frozen(self):
        """Hold the server's processes still. The first is stopped first, so that it starts no more of them."""
        with ExitStack() as stack:
            if self.is_running:
                first = self._process.pid
                _freeze(first, stack)
                for child in Path(f"/proc/{first}/task/{first}/children").read_text().split():
                    _freeze(int(child), stack)
            yield

    def _spawn(self, program, *arguments):
        with (self.folder / "log").open("ab") as log:
            command = [self._programs / program, *arguments]
            return subprocess.Popen(
                command, cwd=self.folder, env=self._environment, stdout=log, stderr=log, **self._user
            )

    def _answers(self):
        assert self._process.poll() is None, self.log
        try:
            self.connect().close()
        except psycopg.OperationalError:
            return False
        return True


class _Standby(Postgres):
    def __init__(self, primary, settings):
        super().__init__(primary._parent, version=primary._version_asked, **settings)
        self._primary = primary
        self.password = primary.password

    def _make_data(self):
        flags = "-D data --write-recovery-conf --checkpoint fast --no-sync --dbname"
        assert self._spawn("pg_basebackup", *flags.split(), self._primary.url()).wait() == 0, self.log


def _freeze(pid, stack):
    """Stop a process until the stack is closed. One that has just ended is a zombie, since its parent is stopped."""
    os.kill(pid, signal.SIGSTOP)
    stack.callback(os.kill, pid, signal.SIGCONT)
    eventually(lambda: Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] in "TZ")


def catch_up(http, connection, name, timeout_s=60):
    """Wait until the source has written all that is committed now, and return its description."""
    # The position passes the log's end only at the end of a record, which a transaction's commit makes sure of.
    connection.execute("SELECT pg_logical_emit_message(true, 'test', '')")
    (end,) = connection.execute("SELECT (pg_current_wal_flush_lsn() - '0/0')::bigint").fetchone()

    def caught_up():
        source = http.get(f"/v1/sources/{name}").ok()
        assert source["state"] != "stopped", source["last_error"]
        return (source["position_number"] or 0) >= end and source

    return eventually(caught_up, timeout_s)


def mirrored(http, table):
    reply = http.get(f"/v1/tables/{table}/rows", headers={"accept": "application/vnd.apache.arrow.stream"})
    assert reply.status == 200, reply.body
    return pa.ipc.open_stream(reply.body).read_all()


def original(connection, table, schema):
    """A table's rows as the driver reads them, which shares no code with the mirror."""
    cursor = connection.execute(sql.SQL("SELECT * FROM {}").format(sql.Identifier(*table.split(".", 1))))
    names = [column.name for column in cursor.description]
    assert sorted(names) == sorted(schema.names)
    return pa.Table.from_pylist([dict(zip(names, row, strict=True)) for row in cursor], schema)


def assert_mirrored(http, connection, table, target=None):
    """Returns the source's rows. Their columns must be of types that Arrow can sort."""
    ours = mirrored(http, target or table)
    theirs = original(connection, table, ours.schema)
    order = [(name, "ascending") for name in ours.schema.names]
    ours, theirs = ours.sort_by(order), theirs.sort_by(order)
    assert ours.equals(theirs), f"{table}: {len(ours)} rows in rtd and {len(theirs)} in PostgreSQL\n{ours}\n{theirs}"
    return theirs
