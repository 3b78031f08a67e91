"""TPC-H's figures count only if a wrong answer is turned away."""

import pyarrow as pa
import pytest

from benchmarks.model import WrongResultError
from benchmarks.tpch import check_answer


def test_only_the_rounding_of_floats_may_differ():
    expected = pa.table({"name": ["a", "b"], "share": [0.3, None]})
    check_answer(1, pa.table({"name": ["a", "b"], "share": [0.1 + 0.2, None]}), expected)
    for wrong in (
        expected.slice(1),
        expected.take([1, 0]),
        expected.rename_columns(["name", "part"]),
        pa.table({"name": ["a", "b"], "share": [0.3001, None]}),
    ):
        with pytest.raises(WrongResultError, match="query 1"):
            check_answer(1, wrong, expected)
