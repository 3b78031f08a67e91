"""Real clients. Each test runs against rtd and against PostgreSQL, which shows that it asks for the right thing."""

import json
import shutil
import subprocess
from pathlib import Path

import pytest

from tests.support.prerequisites import require
from tests.support.twins import postgres_twin, rtd_twin

JDBC = Path("/usr/share/java/postgresql.jar")


@pytest.fixture(scope="session", params=["rtd", "postgres"])
def twin(request, tmp_path_factory):
    """A server with `twins.TABLES`. A test that makes more tables must drop them, since others list all that exist."""
    with rtd_twin(tmp_path_factory.mktemp("twin")) if request.param == "rtd" else postgres_twin() as running:
        yield running


@pytest.fixture(scope="session")
def java(tmp_path_factory):
    """Runs a task of Jdbc.java against a twin, and gives the JSON that it prints."""
    require(shutil.which("javac") and JDBC.exists(), "needs default-jdk-headless and libpostgresql-jdbc-java")
    classes = tmp_path_factory.mktemp("classes")
    sources = Path(__file__).parent.glob("*.java")
    subprocess.run(["javac", "-encoding", "UTF-8", "-cp", JDBC, "-d", classes, *sources], check=True)

    def run(twin, task):
        command = ["java", "-XX:TieredStopAtLevel=1", "-cp", f"{classes}:{JDBC}", "Jdbc", twin.jdbc_url, task]
        done = subprocess.run(command, capture_output=True, text=True, timeout=300, check=False)
        assert done.returncode == 0, done.stderr
        return json.loads(done.stdout)

    return run
