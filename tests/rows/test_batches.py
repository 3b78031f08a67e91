import pyarrow as pa
import pytest

from rtd.rows.batches import size_of


@pytest.mark.parametrize("value", [7, "text", ["a", "b"], {"name": "text", "numbers": [1, 2]}], ids=str)
@pytest.mark.parametrize(("start", "count"), [(0, 0), (5, 0), (0, 10), (1001, 10), (0, 20_000)])
def test_the_size_of_a_slice_is_that_of_its_own_rows(value, start, count):
    rows = pa.record_batch({"v": [value] * 20_000}).slice(start, count)
    assert rows.nbytes - 8 <= size_of(rows) <= rows.nbytes + 512
