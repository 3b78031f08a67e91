"""The examples of docs/iceberg.md run as they are written, by folder and through the catalog."""

import re
import subprocess
from pathlib import Path

import pyarrow as pa
import pytest

from tests.support.daemon import RTD, clean_environment, running_server
from tests.support.iceberg_readers import plain_rows
from tests.support.prerequisites import ROOT

pytestmark = pytest.mark.iceberg

PAGE = (ROOT / "docs/iceberg.md").read_text()
ORDERS = plain_rows(pa.table({"id": [1, 2], "status": ["new", "paid"]}))


def first_block_under(heading):
    return re.search(rf"(?ms)^#+ {heading}\n.*?^```\w+\n(.*?)^```$", PAGE)[1]


@pytest.fixture(scope="module")
def example(tmp_path_factory):
    """Gives an engine's example, for a daemon that has the table of the page's first block."""
    with running_server(tmp_path_factory.mktemp("manual")) as server:
        variables = clean_environment() | {"RTD_URL": server.url, "PATH": str(Path(RTD).parent)}
        subprocess.run(["/bin/bash", "-euo", "pipefail", "-c", first_block_under("Iceberg")], env=variables, check=True)
        yield (
            lambda heading: (
                first_block_under(heading)
                .replace("/srv/lake", server.warehouse)
                .replace("http://127.0.0.1:8470", server.url)
            )
        )


@pytest.mark.parametrize(
    ("engine", "results"),
    [("pyiceberg", ["by_folder", "by_tag", "by_catalog"]), ("Polars", ["by_folder", "by_catalog"])],
)
def test_the_examples_in_python(example, engine, results):
    names = {}
    exec(example(engine), names)
    assert [plain_rows(pa.table(names[name])) for name in results] == [ORDERS] * len(results)


@pytest.mark.parametrize(("engine", "detach"), [("DuckDB", "DETACH rtd"), ("ClickHouse", "DROP DATABASE rtd")])
def test_the_examples_in_sql(example, engine, detach, iceberg_readers):
    reader = iceberg_readers[engine.lower()]
    statements = [statement.strip() for statement in example(engine).split(";")[:-1]]
    results = {statement: reader.sql(statement) for statement in statements}
    reader.sql(detach)  # The reader outlives the daemon, and would go on asking for its catalog.
    assert [plain_rows(rows) for statement, rows in results.items() if statement.startswith("SELECT")] == [ORDERS] * 2
