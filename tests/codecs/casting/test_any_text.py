"""Any text gives a value or an error that says where it is, and Arrow's quick reading never differs from ours."""

from random import Random

import pyarrow as pa
import pytest

from rtd.codecs.casting.faults import row_number
from rtd.codecs.casting.spelling import Spelling
from rtd.codecs.casting.tables import cast_column
from rtd.errors import InvalidInputError
from rtd.format.types import parse_type
from tests.codecs.casting.texts import random_moment_text, random_number_text

OPTIONS = {
    "decimal": [None, ".", ","],
    "date_order": [None, "dmy", "mdy"],
    "time_zone": [None, "Europe/Paris", "Pacific/Apia"],
    "time_unit": [None, None, "s", "ns"],
    "doubts_point": [False, True],
    "cut_digits": [False, True],
}


def first_value(texts, kind, options):
    """The first text's stored value, or None if it is refused."""
    try:
        values = cast_column(pa.array(texts), "v", kind, Spelling(**options, settles=False), row_number)
    except InvalidInputError as error:
        problem = str(error)
    else:
        values.validate(full=True)
        assert (values.type, values.null_count) == (kind.arrow, 0)
        return str(values.cast(pa.string())[0])
    assert problem.startswith("row 1, column 'v': ")
    return None


@pytest.mark.parametrize(
    ("kind", "make", "unusual"),
    [
        *((kind, random_number_text, "(0)") for kind in ("TINYINT", "BIGINT", "FLOAT", "DOUBLE", "DECIMAL(38, 3)")),
        ("TIMESTAMP(3)", random_number_text, "1 Jan 2024"),
        ("TIME(3)", random_moment_text, "1:00 PM"),
        *(
            (kind, random_moment_text, "1 Jan 2024")
            for kind in ("DATE", "TIMESTAMP(0)", "TIMESTAMP(6)", "TIMESTAMP(9)")
        ),
        *((kind, random_moment_text, "1 Jan 2024 0:00Z") for kind in ("TIMESTAMP_LTZ(3)", "TIMESTAMP_LTZ(9)")),
    ],
)
def test_a_text_is_read_or_refused_alike_with_and_without_arrow(kind, make, unusual):
    random = Random(kind)
    read = 0
    for _ in range(300):
        text = make(random)
        options = {name: random.choice(choices) for name, choices in OPTIONS.items()}
        alone = first_value([text], parse_type(kind), options)
        # Arrow cannot read the unusual text, so the whole column goes to our own grammar.
        beside = first_value([text, unusual], parse_type(kind), options)
        # Only Arrow reads a float of thousands of digits, or the year 0 with an offset that takes it into the year 1.
        may_be_refused = len(text) > 1000 or text.startswith("0000-")
        assert beside == alone or (beside is None and may_be_refused), (text[:80], options)
        read += alone is not None
    assert 5 < read < 295
