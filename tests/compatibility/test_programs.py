"""Programs that use a release as a library run unchanged on today's code.

Each also runs on the release, which shows that it asks for nothing that the release did not give.
"""

from pathlib import Path

import pytest

from tests.compatibility.running import TODAY, run, run_program
from tests.support.prerequisites import ROOT

pytestmark = pytest.mark.compatibility


@pytest.fixture(params=["release", "today"])
def version(request, release):
    return release if request.param == "release" else TODAY


def test_each_version_imports_its_own_code(release, monkeypatch, tmp_path):
    script = "import rtd, rtd_backends; print(rtd.__file__); print(rtd_backends.__file__)"
    todays = run(TODAY, TODAY.python, "-c", script, cwd=tmp_path).splitlines()
    assert [Path(path).is_relative_to(ROOT) for path in todays] == [True, True]

    monkeypatch.setenv("PYTHONPATH", f"{ROOT}:{ROOT / 'backends'}")
    released = run(release, release.python, "-c", script, cwd=ROOT).splitlines()
    assert [Path(path).is_relative_to(release.folder) for path in released] == [True, True]


def test_the_embedded_database(version, tmp_path):
    assert run_program(version, "client_tour.py", "data", cwd=tmp_path) == "done\n"


def test_a_storage_plugin(version, tmp_path):
    assert run_program(version, "vault_plugin.py", cwd=tmp_path) == "done\n"


def test_the_realtime_library(version, tmp_path):
    for part in ("first", "second"):
        assert run_program(version, "realtime_consumer.py", part, cwd=tmp_path) == "done\n"


def test_the_realtime_library_goes_on_from_the_offsets_of_a_release(release, tmp_path):
    assert run_program(release, "realtime_consumer.py", "first", cwd=tmp_path) == "done\n"
    assert run_program(TODAY, "realtime_consumer.py", "second", cwd=tmp_path) == "done\n"
