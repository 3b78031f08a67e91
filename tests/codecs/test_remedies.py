"""Each front end names an option as its own caller would write it."""

import re
from pathlib import Path

import pytest

import rtd
from rtd.codecs.remedies import OptionError, Remedy, as_arguments, as_flags, as_parameters, placed


@pytest.mark.parametrize(
    ("wording", "expected"),
    [
        (as_flags, ["--skip-rows 1 --names 'a b,c&d'", "--no-quotes", "--time-zone", "--null ''"]),
        (as_parameters, ["?skip-rows=1&names=a%20b,c%26d", "?no-quotes=true", "?time-zone=...", "?null="]),
        (as_arguments, ["skip_rows=1 with names='a b,c&d'", "no_quotes=True", "time_zone=...", "null=''"]),
    ],
)
def test_remedies_keep_their_options_when_the_error_is_placed(wording, expected):
    options = [{"skip_rows": 1, "names": "a b,c&d"}, {"no_quotes": True}, {"time_zone": ...}, {"null": ""}]
    error = placed(OptionError("it is odd", *(Remedy("helps", **given) for given in options)), "line 2")
    assert error.worded(wording).split("; ") == ["line 2: it is odd", *(f"{text} helps" for text in expected)]


def test_no_codec_spells_out_a_flag():
    files = (Path(rtd.__file__).parent / "codecs").rglob("*.py")
    assert [file.name for file in files if re.search(r"[ \"(]--[a-z]", file.read_text())] == []
