"""Java Paimon and pypaimon as processes that stay. Starting one takes seconds, and a call to it far less."""

import json
import os
import subprocess
from contextlib import ExitStack, contextmanager
from pathlib import Path

from tests.support.oracles import OracleError

_JAVA_FLAGS = """-XX:+UseSerialGC -XX:TieredStopAtLevel=1 -Duser.timezone=UTC
--add-opens=java.base/java.nio=ALL-UNNAMED --add-opens=java.base/sun.nio.ch=ALL-UNNAMED"""
_PYPAIMON_LOOP = """
import sys, tempfile, traceback
sys.path.insert(0, sys.argv[1])
import arrow_readers, canonical
replies, sys.stdout = sys.stdout, sys.stderr
for line in sys.stdin:
    table, output, padding = line.rstrip("\\n").split("\\t")
    try:
        with tempfile.TemporaryDirectory() as scratch, open(output, "w", encoding="utf-8") as file:
            if padding == "pad":
                table = arrow_readers.padded_copy(table, scratch + "/table")
            for batch in arrow_readers.read_python(table, None, {}):
                file.writelines(row + "\\n" for row in canonical.lines(batch))
        print("done", file=replies, flush=True)
    except Exception:
        traceback.print_exc()
        print("failed", file=replies, flush=True)
"""


class _Loop:
    """A process that answers each line with `done` or `failed`, and prints the cause of a failure to its log."""

    def __init__(self, process, log):
        self._process = process
        self._log = log

    def ask(self, *arguments):
        logged = self._log.stat().st_size
        print(*arguments, sep="\t", file=self._process.stdin, flush=True)
        if self._process.stdout.readline() != "done\n":
            raise OracleError(f"{arguments} failed:\n{self._log.read_bytes()[logged:][:6000].decode(errors='replace')}")


@contextmanager
def _started(command, log):
    env = {**os.environ, "LC_ALL": "C.UTF-8", "TZ": "UTC"}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "encoding": "utf-8"}
    with log.open("wb") as errors, subprocess.Popen(command, stderr=errors, env=env, **pipes) as process:
        try:
            yield _Loop(process, log)
        finally:
            process.kill()


class Resident:
    """Some calls of `Oracles`, for local tables. One thread at a time makes them."""

    def __init__(self, java, python, scratch):
        self._java = java
        self._python = python
        self._file = scratch / "exchange"

    def read(self, reader, table, *, pad_manifests=False):
        """A table's sorted canonical lines."""
        self._file.unlink(missing_ok=True)
        if reader == "java":
            self._java.ask("read", table, self._file)
        else:
            self._python.ask(table, self._file, "pad" if pad_manifests else "plain")
        return sorted(self._file.read_bytes().decode().split("\n")[:-1])

    def create(self, table, definition):
        self._run("create", table, json.dumps(definition), {})

    def write(self, table, rows, options=None):
        self._run("write", table, "".join(json.dumps(row) + "\n" for row in rows), options or {})

    def compact(self, table, options=None):
        self._run("compact", table, "", options or {})

    def alter(self, table, changes):
        self._run("alter", table, json.dumps(changes), {})

    def tend(self, command, table, argument):
        """One of ToolLoop.java's own commands."""
        self._java.ask(command, table, argument)

    def _run(self, command, table, content, options):
        self._file.write_bytes(content.encode())
        self._java.ask(command, table, self._file, *(f"{key}={value}" for key, value in options.items()))


@contextmanager
def resident(oracles, scratch):
    oracles._require("java")
    oracles._require("python")
    classes = f"{oracles.home}/java/classes:{oracles.home}/java/lib/*"
    source = Path(__file__).with_name("ToolLoop.java")
    java = ["java", *_JAVA_FLAGS.split(), f"-Djava.io.tmpdir={scratch}", "-cp", classes, source]
    cache = f"pycache_prefix={oracles.home}/pycache"
    python = [oracles.home / "venv/bin/python", "-I", "-X", cache, "-c", _PYPAIMON_LOOP, oracles._kit]
    with ExitStack() as stack:
        yield Resident(
            stack.enter_context(_started(java, scratch / "java.log")),
            stack.enter_context(_started(python, scratch / "python.log")),
            scratch,
        )
