"""Released versions of rtd, each installed from this repository's history into an environment of its own."""

import fcntl
import os
import shutil
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

from tests.support.prerequisites import ROOT

# Full hashes, oldest first. Today's code must stay compatible with each of them.
RELEASES = ["b74ce5b740f7511e7f498d8f868012f71cc9c5b8"]

EXTRAS = ("kafka", "postgres", "sql")
INSTALL_TIMEOUT_S = 900


@dataclass(frozen=True)
class Release:
    """An installed commit. Give its programs `environment()`, or they may import today's code."""

    commit: str
    folder: Path

    @property
    def python(self):
        return self.folder / "venv/bin/python"

    @property
    def rtd(self):
        return self.folder / "venv/bin/rtd"

    @property
    def source(self):
        """The commit's files, such as its documents."""
        return self.folder / "source"

    def environment(self, variables=None):
        """`variables`, by default this process's, changed so that Python finds only what the release installed."""
        variables = os.environ if variables is None else variables
        kept = {name: value for name, value in variables.items() if not name.startswith("PYTHON")}
        # Without this, `python -c` and `python -m` would import the `rtd` of the working directory.
        return kept | {"PYTHONSAFEPATH": "1"}


def install(commit):
    """The release at `commit`. The first call installs it under ~/.cache/rtd-releases, and later ones find it there."""
    commit = _run("git", "-C", ROOT, "rev-parse", "--verify", f"{commit}^{{commit}}").strip()
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "rtd-releases"
    cache.mkdir(parents=True, exist_ok=True)
    name = "-".join([commit, sys.implementation.cache_tag, *EXTRAS])
    release = Release(commit, cache / name)

    # An environment cannot be moved, so it is built in place, and a mark tells a whole one from an interrupted one.
    finished = release.folder / "finished"
    with (cache / f"{name}.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (finished.exists() and release.python.exists()):
            _build(release)
            finished.touch()
    return release


def _build(release):
    if release.folder.exists():
        shutil.rmtree(release.folder)
    release.source.mkdir(parents=True)
    with tempfile.NamedTemporaryFile(suffix=".tar") as archive:
        _run("git", "-C", ROOT, "archive", "--output", archive.name, release.commit)
        _run("tar", "-xf", archive.name, "-C", release.source)

    environment = release.environment()
    _run(sys.executable, "-m", "venv", release.folder / "venv", env=environment)
    requirement = f"{release.source}[{','.join(EXTRAS)}]"
    _run(release.python, "-m", "pip", "install", "--quiet", "--no-compile", requirement, env=environment)


def _run(*command, env=None):
    ran = subprocess.run(command, env=env, capture_output=True, text=True, timeout=INSTALL_TIMEOUT_S)
    if ran.returncode != 0:
        raise RuntimeError(
            f"Cannot install the release, which takes this repository's whole history and a package index. "
            f"`{' '.join(map(str, command))}` failed:\n{ran.stdout}{ran.stderr}"
        )
    return ran.stdout
