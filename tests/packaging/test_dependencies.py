"""pyproject.toml declares all that the product imports, and not only what happens to bring it along."""

import ast
import sys
from importlib.metadata import packages_distributions

from tests.packaging.floors import PROJECT, name_of, pins
from tests.support.prerequisites import ROOT

# The files that may import from each extra.
USERS_OF_EXTRAS = {
    "kafka": "rtd/sources/kafka/",
    "pandas": "rtd/client/",
    "polars": "rtd/client/",
    "postgres": "rtd/sources/postgres/",
    "spark": "rtd/spark/",
    "sql": "rtd/sql/",
}
# `compression` is in the standard library from Python 3.14, and only there does rtd import it.
NEEDS_NO_DECLARATION = {*sys.stdlib_module_names, "compression", "rtd", "rtd_backends"}


def imported_packages(file):
    """Imports inside functions and conditions count too."""
    modules = []
    for node in ast.walk(ast.parse(file.read_text())):
        if isinstance(node, ast.Import):
            modules += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom) and node.level == 0:
            modules.append(node.module)
    return {module.partition(".")[0] for module in modules}


def requirements_for(path):
    requirements = list(PROJECT["dependencies"])
    for extra, folder in USERS_OF_EXTRAS.items():
        if path.startswith(folder):
            requirements += PROJECT["optional-dependencies"][extra]
    return requirements


def test_all_that_is_imported_is_declared_with_a_floor():
    # From Python 3.14 the backport is not installed, so its name cannot be looked up.
    distributions = packages_distributions() | {"backports": ["backports.zstd"]}
    files = [*ROOT.glob("rtd/**/*.py"), *ROOT.glob("backends/rtd_backends/**/*.py")]
    assert ROOT / "backends/rtd_backends/s3.py" in files
    undeclared = []
    for file in files:
        path = file.relative_to(ROOT).as_posix()
        declared = {name_of(requirement) for requirement in requirements_for(path) if ">=" in requirement}
        for package in imported_packages(file) - NEEDS_NO_DECLARATION:
            if declared.isdisjoint(map(name_of, distributions.get(package, [package]))):
                undeclared.append(f"{path} imports {package}")
    assert undeclared == []


def test_each_floor_becomes_a_pin():
    project = {
        "dependencies": ["zlib_ng>=1.0,<2", "backports.zstd>=1.1; python_version < '3.14'"],
        "optional-dependencies": {
            "postgres": ["psycopg[binary] >= 3.3"],
            "dev": ["rtd-lake[postgres]", "pytest", "ruff; python_version >= '3.12'"],
        },
    }
    assert pins(project) == ["backports-zstd==1.1", "psycopg==3.3", "zlib-ng==1.0"]
