"""Each line of `corpus/` must give the same names, types, parameter types, rows and errors as in PostgreSQL.

The values of a statement's parameters follow ` -- `, between bars.
"""

from pathlib import Path

import pytest

CORPUS = Path(__file__).parent / "corpus"
SLOWER = ("analytics", "functions")


def cases(path):
    for number, line in enumerate(path.read_text().splitlines(), start=1):
        text, _, listed = line.partition(" -- ") if "$1" in line else (line, "", "")
        yield number, text, [None if value == "NULL" else value for value in listed.split(" | ") if value]


@pytest.mark.parametrize(
    ("text", "values"),
    [
        pytest.param(text, values, id=f"{path.stem}:{number}", marks=[pytest.mark.sql] * (path.stem in SLOWER))
        for path in sorted(CORPUS.glob("*.sql"))
        if path.stem != "changes"
        for number, text, values in cases(path)
    ],
)
def test_a_query_is_answered_as_by_postgres(ours, theirs, text, values):
    assert ours.ask(text, values) == theirs.ask(text, values), ours.complaint


def test_changes_leave_the_same_rows_as_in_postgres(ours, theirs):
    for _, text, values in cases(CORPUS / "changes.sql"):
        assert ours.ask(text, values) == theirs.ask(text, values), (text, ours.complaint)
        assert ours.ask("table w order by id") == theirs.ask("table w order by id"), text
