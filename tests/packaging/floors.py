"""Prints pip constraints that hold each dependency in pyproject.toml at its floor. It needs nothing installed."""

import re
import tomllib
from pathlib import Path

PROJECT = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]


def name_of(requirement):
    """The distribution's name, in the form in which names are compared."""
    name = re.match(r"[\w.-]+", requirement)[0]
    return re.sub(r"[-_.]+", "-", name).lower()


def pins(project):
    requirements = list(project["dependencies"])
    for extra in project["optional-dependencies"].values():
        requirements += extra
    found = set()
    for requirement in requirements:
        # A constraint installs nothing, so it needs no marker, and pip allows it no extras.
        versions = requirement.partition(";")[0]
        if floor := re.search(r">=\s*([\w.]+)", versions):
            found.add(f"{name_of(requirement)}=={floor[1]}")
    return sorted(found)


if __name__ == "__main__":
    print("\n".join(pins(PROJECT)))
