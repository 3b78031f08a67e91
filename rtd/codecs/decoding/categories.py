"""What kind of value a column of texts holds. When in doubt it is text, which loses nothing."""

from dataclasses import dataclass, replace
from decimal import Decimal
from functools import partial

import pyarrow as pa
import pyarrow.compute as pc

from rtd.codecs.casting.dates import read_temporal
from rtd.codecs.casting.faults import BadValueError, first_true
from rtd.codecs.casting.numbers import read_number
from rtd.codecs.casting.spelling import Spelling, all_match, any_match, read_distinct, read_plain, tidy
from rtd.format.types import DataType

# A category is the type that a column of such values gets. Only the type of a NUMBER depends on more: its `Digits`.
BOOLEAN = DataType("BOOLEAN")
NUMBER = DataType("DOUBLE")
TIME = DataType("TIME", precision=3)
DATE = DataType("DATE")
TIMESTAMP = DataType("TIMESTAMP", precision=6)
INSTANT = DataType("TIMESTAMP_LTZ", precision=6)
TEXT = DataType("STRING")
MOMENTS = (DATE, TIMESTAMP, INSTANT)

EXACT_DIGITS = 15
"""A double holds every number of this many digits."""

_INTEGER = r"^-?(0|[1-9][0-9]*)$"
_NUMBER = r"^([-+]?((0|[1-9][0-9]*)(\.[0-9]+)?|\.[0-9]+)([eE][-+]?[0-9]{1,3})?|(?i:[-+]?(nan|inf|infinity)))$"
# These are postal codes, phone numbers and the like, which a number would change.
_CODE = r"^[-+(]?0[0-9]|^\+[0-9]+$|[0-9] [0-9]|^\([0-9]+\)$|^[0-9]+[-.]$"
_NUMBER_LIKE = r"^[-+(\x{2212}]?[.,]?\p{Nd}[\p{Nd}.,'\x{2019}\p{Zs}\x{ff0c}\x{ff0e}]*([eE][-+]?[0-9]+)?[-)]?$"
_DATE_LIKE = (
    r"^(\d{4}[-/.]\d\d?[-/.]\d|\d\d?[-/.]\d\d?[-/.]\d{4}"
    r"|.{0,6}\d[- ][A-Za-z.]{3,9}[- ]\d{4}|[A-Za-z.]{3,9} \d\d?,? \d{4})"
)
_ZONED = r":\d\d([.,]\d+)? ?(?i:z|utc|gmt|[-+]\d\d(:?\d\d)?)$"


def widest(one: DataType | None, other: DataType | None) -> DataType | None:
    if one is None or other is None or one is other:
        return one or other
    return max(one, other, key=MOMENTS.index) if one in MOMENTS and other in MOMENTS else TEXT


@dataclass
class Digits:
    """What a type must hold to keep every number that a column has had so far. Its `Inference` alone changes it."""

    whole: int = 1
    scale: int = 0
    fit_bigint: bool = True
    fit_double: bool = True
    are_floats: bool = False
    """Whether any number has an exponent or is not finite."""
    are_all_seen: bool = True
    """False once Arrow has parsed some numbers as doubles, so that their digits were not counted."""

    def see_integers(self, integers: pa.Array) -> None:
        extremes = pc.min_max(integers).as_py()
        length = len(str(max(-extremes["min"], extremes["max"])))
        self.whole = max(self.whole, length)
        if length > EXACT_DIGITS and self.fit_double:
            self.fit_double = are_doubles(integers.drop_null().cast(pa.string()))

    def see(self, texts: pa.Array) -> None:
        floats = pc.match_substring_regex(texts, "[eEnN]")
        if floats.true_count:
            self.are_floats = True
            self.fit_bigint = False
            texts = texts.filter(pc.invert(floats))
        if not len(texts):
            return
        self.fit_bigint = self.fit_bigint and read_plain(texts, pa.int64()) is not None
        texts = pc.ascii_ltrim(texts, "+-")
        lengths = pc.binary_length(texts).to_numpy()
        points = pc.find_substring(texts, ".").to_numpy()
        self.whole = max(self.whole, int(points.max()), int(lengths[points < 0].max(initial=0)))
        self.scale = max(self.scale, int((lengths - points - 1)[points >= 0].max(initial=0)))
        if self.fit_double and len(long := texts.filter(pa.array(lengths > EXACT_DIGITS))):
            self.fit_double = are_doubles(long)

    def type(self, *, exact: bool) -> DataType:
        if self.fit_bigint:
            return DataType("BIGINT")
        if self.are_floats:
            return NUMBER if self.fit_double else TEXT
        if self.scale and self.fit_double and not exact:
            return NUMBER
        return DataType("DECIMAL", precision=38, scale=self.scale) if self.whole + self.scale <= 38 else TEXT


def are_doubles(numbers: pa.Array) -> bool:
    """Whether each of these texts is the shortest spelling of a double, but for trailing zeros."""
    changed = numbers.filter(pc.not_equal(numbers.cast(pa.float64()).cast(pa.string()), numbers))
    return all(Decimal(repr(float(text))) == Decimal(text) for text in changed.to_pylist())


def plain_integers(texts: pa.Array) -> pa.Array | None:
    """The texts as integers, if each is just as a program would print it: no 007, no 0x1F and no spaces."""
    integers = read_plain(texts, pa.int64())
    return integers if integers is not None and integers.cast(pa.string()).equals(texts) else None


def category_of_texts(texts: pa.Array, spelling: Spelling, delimiter: str | None, digits: Digits) -> DataType | None:
    """The category, or None if all texts are null. Numbers are also counted in `digits`.

    Without a delimiter the texts are JSON strings, which are never numbers or booleans.
    """
    texts = tidy(texts.unique(), spelling, keep_nan=False).drop_null()
    if not len(texts):
        return None
    if delimiter:
        if _all(texts, "(?i)^(true|false)$"):
            return BOOLEAN
        if (numbers := _plain_numbers(texts, spelling, delimiter)) is not None:
            digits.see(numbers)
            return NUMBER
    if _all(texts, r"^([01]\d|2[0-3]):[0-5]\d:[0-5]\d(\.\d{1,3})?$"):
        return TIME
    return _category_of_moments(texts, spelling) if _all(texts, _DATE_LIKE) else TEXT


def _all(texts: pa.Array, pattern: str) -> bool:
    """Most columns fail at their first text, so that is tried alone."""
    return all_match(texts.slice(0, 1), pattern) and all_match(texts, pattern)


def _plain_numbers(texts: pa.Array, spelling: Spelling, delimiter: str) -> pa.Array | None:
    """The texts as programs write numbers. Which of two readings is right is for the cast to settle, or to refuse."""
    if _all(texts, _INTEGER):
        return texts
    if spelling.decimal != "," and _all(texts, _NUMBER):
        return None if any_match(texts, r"^\+[0-9]+$") else texts
    if not _all(texts, f"{_NUMBER_LIKE}|{_NUMBER}") or any_match(texts, _CODE):
        return None
    # Between commas, a quoted 1,2 is more often a list than a number.
    for mark in spelling.decimal or ("." if delimiter == "," else ",."):
        try:
            return read_distinct(texts, pa.string(), partial(_respell, replace(spelling, decimal=mark)))
        except BadValueError:
            continue
    return None


def _respell(spelling: Spelling, text: str) -> str:
    return str(read_number(text, spelling))


def _category_of_moments(texts: pa.Array, spelling: Spelling) -> DataType:
    category = DATE
    if any_match(texts, r"\d:\d"):
        category = INSTANT if spelling.time_zone or any_match(texts, _ZONED) else TIMESTAMP
    for order in (spelling.date_order,) if spelling.date_order else ("dmy", "mdy"):
        try:
            read_temporal(texts, category, replace(spelling, date_order=order, time_zone="UTC"))
        except BadValueError:
            continue
        return category
    return TEXT


def first_odd_one(texts: pa.Array, spelling: Spelling, before: DataType | None) -> int | None:
    """In a column that turned out to be text, the value that made it so, if most are numbers or dates."""
    texts = tidy(texts, spelling, keep_nan=False)
    for pattern in (f"{_NUMBER_LIKE}|{_NUMBER}", _DATE_LIKE):
        fits = pc.match_substring_regex(texts, pattern)
        if fits.true_count > fits.false_count or (fits.true_count and before is not None):
            odd = first_true(pc.invert(fits))
            return odd if odd is not None else first_true(pc.match_substring_regex(texts, f"{_CODE}|,"))
    return None
