"""What a release loads from generated CSV and JSON, today's code loads with the same types and values."""

import json
import os
import subprocess
import sys

import pytest

import rtd
from tests.compatibility.files import generate
from tests.support.daemon import running_server

pytestmark = pytest.mark.compatibility

SEEDS = int(os.environ.get("RTD_READING_SEEDS", 150))

# One process loads all files, since starting one for each would take most of the time.
LOAD = """
import json, sys
from rtd.cli import main

url, database, *paths = sys.argv[1:]
statuses = []
for number, path in enumerate(paths):
    sys.argv = ["rtd", "write", f"{database}.t{number}", path, "--create", "--url", url]
    try:
        main()
    except SystemExit as leaving:
        statuses.append(leaving.code)
print(json.dumps(statuses))
"""


def load(python, url, database, paths, env=None):
    ran = subprocess.run([python, "-c", LOAD, url, database, *paths], env=env, capture_output=True, text=True)
    assert ran.returncode == 0, ran.stderr
    return json.loads(ran.stdout.splitlines()[-1])


def test_generated_files_are_read_as_the_release_reads_them(release, tmp_path):
    paths = []
    for seed in range(SEEDS):
        name, data = generate(seed)
        paths.append(tmp_path / name)
        paths[-1].write_bytes(data)
    with running_server(tmp_path / "daemon") as server, rtd.blocking(rtd.connect(server.url)) as db:
        released = load(release.python, server.url, "released", paths, release.environment())
        today = load(sys.executable, server.url, "today", paths)
        assert [
            path.name for path, *statuses in zip(paths, released, today, strict=True) if len(set(statuses)) > 1
        ] == []
        assert 0.7 * SEEDS < released.count(0) < SEEDS
        for number in (number for number, status in enumerate(released) if status == 0):
            old, new = (db.table(f"{database}.t{number}") for database in ("released", "today"))
            assert new.describe()["columns"] == old.describe()["columns"], paths[number].name
            # As text, NaN equals NaN and -0.0 differs from 0.0.
            old_rows, new_rows = (repr(t.read().drop_columns("filler").sort_by("n").to_pylist()) for t in (old, new))
            is_same = new_rows == old_rows
            assert is_same, paths[number].name
