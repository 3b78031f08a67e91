"""Numbers, from other numbers and from text as people and spreadsheets write it."""

import math
import re
import unicodedata
from decimal import Context, Decimal, DecimalException, Inexact, InvalidOperation

import pyarrow as pa
import pyarrow.compute as pc

from rtd.codecs.casting.faults import cast_or_refuse, refuse_where, wrong_type
from rtd.codecs.casting.spelling import (
    Spelling,
    UnreadableError,
    all_match,
    any_match,
    read_distinct,
    read_plain,
    text_bytes,
)
from rtd.codecs.remedies import Remedy
from rtd.format.types import FLOATS, INTEGERS, DataType, is_number

NUMBERS = (*INTEGERS, *FLOATS, "DECIMAL")

_LENGTH_MAX = 1100  # The longest exact spelling of a double.
_NOT_FINITE = r"(?i)^[+-]?(nan|inf|infinity)$"
_POINT_OR_THOUSANDS = r"^[+-]?[1-9][0-9]{0,2}\.[0-9]{3}$"
_EXACT = Context(prec=38, traps=[Inexact, InvalidOperation])


def _grammar(mark: str, group: str) -> re.Pattern[str]:
    """An unsigned number with this decimal mark. Its digits may be grouped by `group`, a space or an apostrophe."""
    grouped = rf"[1-9][0-9]{{0,2}}(?P<group>[{group} '])(?:[0-9]{{2,3}}(?P=group))*[0-9]{{3}}"
    return re.compile(
        rf"(?P<whole>{grouped}|[0-9]+|(?=[{mark}][0-9]))(?:[{mark}](?P<fraction>[0-9]*))?(?P<power>[eE][+-]?[0-9]{{1,4}})?"
    )


_GRAMMARS = {".": _grammar(".", ","), ",": _grammar(",", ".")}


def cast_numbers(array: pa.Array, kind: DataType, spelling: Spelling) -> pa.Array:
    """Numbers or tidied texts as `kind.arrow`. Only a float may round, and only to another float."""
    source = array.type
    if pa.types.is_string(source):
        return read_numbers(array, kind, spelling)
    if not is_number(source):
        raise wrong_type(array, kind)
    if pa.types.is_decimal(source) or kind.root == "DECIMAL":
        # By its shortest text, the double 0.1 is the decimal 0.1, as its author meant.
        return read_numbers(array.cast(pa.string()), kind, Spelling(decimal="."))
    if pa.types.is_integer(source) and kind.root in INTEGERS:
        return cast_or_refuse(array, kind.arrow, f"is out of range for {kind.root}")
    if pa.types.is_integer(source):
        return cast_or_refuse(array, kind.arrow, f"is too large for {kind.root} to hold exactly")
    if kind.root in INTEGERS:
        whole = cast_or_refuse(array, kind.arrow, f"is not a whole number in the range of {kind.root}")
        refuse_large_floats(array)
        return whole
    rounded = array.cast(kind.arrow)
    refuse_where(array, pc.and_(pc.is_inf(rounded), pc.is_finite(array)), f"is out of range for {kind.root}")
    return rounded


def refuse_large_floats(floats: pa.Array) -> None:
    exact_below = 2.0 ** (53 if floats.type == pa.float64() else 24)
    problem = "is a float too large to be sure of its last digits; send integers"
    refuse_where(floats, pc.greater_equal(pc.abs(floats), exact_below), problem)


def read_numbers(texts: pa.Array, kind: DataType, spelling: Spelling) -> pa.Array:
    if (numbers := _read_plain(texts, kind, spelling)) is not None:
        return numbers
    settle_decimal_mark(texts, spelling)
    return read_distinct(texts, kind.arrow, lambda text: _fit(read_number(text, spelling), kind))


def _read_plain(texts: pa.Array, kind: DataType, spelling: Spelling) -> pa.Array | None:
    """Arrow's reading of the texts, if it is sure to be the one that `read_number` gives."""
    data = text_bytes(texts).to_pybytes()
    if b"x" in data or b"X" in data or b"(" in data:  # Arrow reads 0xFF as the TINYINT -1, and nan(1) as NaN.
        return None
    has_point = b"." in data
    if spelling.decimal == ",":
        if has_point:
            return None
        texts = pc.replace_substring(texts, ",", ".")
    elif has_point and not spelling.decimal and spelling.doubts_point and any_match(texts, _POINT_OR_THOUSANDS):
        return None
    if kind.root in INTEGERS:
        numbers = read_plain(pc.replace_substring_regex(texts, r"\.0*$", "") if has_point else texts, kind.arrow)
    elif kind.root in FLOATS:
        numbers = read_plain(texts, kind.arrow)
        infinite = None if numbers is None else pc.is_inf(numbers)
        if infinite is not None and infinite.true_count and not all_match(texts.filter(infinite), _NOT_FINITE):
            return None
    else:
        # Arrow's decimal parser wraps around silently, so it gets only what is sure to fit.
        whole = kind.precision - kind.scale
        fits = rf"^-?(0|[0-9]{{{min(1, whole)},{whole}}})(\.[0-9]{{0,{kind.scale}}})?$"
        numbers = read_plain(texts, kind.arrow) if all_match(texts, fits) else None
    if numbers is not None and has_point and spelling.settles:
        spelling.decimal = "."
    return numbers


def settle_decimal_mark(texts: pa.Array, spelling: Spelling) -> None:
    """Take an open mark from the first text that only one mark can read. An unreadable text ends the search."""
    if spelling.decimal is None and spelling.settles:
        for text in texts.filter(pc.match_substring_regex(texts, "[.,]")).unique().to_pylist():
            readings = _readings(text)
            if len(readings) == 1:
                [spelling.decimal] = readings
            if len(readings) < 2:
                return


def _readings(text: str) -> dict[str, Decimal]:
    """What the text means under each decimal mark that can read it."""
    if len(text) > _LENGTH_MAX:
        return {}
    if not text.isascii():  # Read full-width characters, and typographic spaces, minus signs and apostrophes.
        wide = "".join(unicodedata.normalize("NFKC", c) if c.isspace() or c >= "\uff00" else c for c in text)
        text = wide.replace("\u2212", "-").replace("\u2019", "'")
    if re.fullmatch(_NOT_FINITE, text, re.ASCII):
        return dict.fromkeys(_GRAMMARS, Decimal(text))
    sign, text = _split_sign(text)
    readings = {}
    for mark, grammar in _GRAMMARS.items():
        if match := grammar.fullmatch(text):
            whole = match["whole"].replace(match["group"] or " ", "")
            readings[mark] = Decimal(f"{sign}{whole or 0}.{match['fraction'] or ''}{match['power'] or ''}")
    return readings


def _split_sign(text: str) -> tuple[str, str]:
    """Accounts write a negative number as `(12)` or `12-`."""
    if text.startswith("(") and text.endswith(")"):
        return "-", text[1:-1]
    if text.endswith("-"):
        return "-", text[:-1]
    return (text[0], text[1:]) if text.startswith(("+", "-")) else ("", text)


def read_number(text: str, spelling: Spelling) -> Decimal:
    readings = _readings(text)
    if not readings:
        raise UnreadableError("is not a number")
    if spelling.decimal is not None:
        if spelling.decimal not in readings:
            raise UnreadableError(
                f"is not a number in a column whose decimal mark is {spelling.decimal!r}",
                Remedy("sets the mark", decimal=...),
            )
        return readings[spelling.decimal]
    if not spelling.settles and "." in text and "." not in readings:
        # This value is clear, but the same sender's 2.500 would be read as 2.5 in silence.
        raise UnreadableError("has points between its thousands", Remedy("reads all numbers so", decimal=","))
    # Nobody groups thousands in front of an exponent, so the point in 1.234e5 is never in doubt.
    is_point_in_doubt = spelling.doubts_point and "." in text and "e" not in text.lower()
    if len(readings) == 2 and ("," in text or is_point_in_doubt):
        remedies = (Remedy(f"reads it as {number}", decimal=mark) for mark, number in readings.items())
        raise UnreadableError("is ambiguous", *remedies)
    return next(iter(readings.values()))


def _fit(number: Decimal, kind: DataType) -> int | float | Decimal:
    if kind.root in FLOATS:
        # From halfway between the greatest FLOAT and 2**128, a number rounds to infinity.
        largest = 2.0**128 - 2.0**103 if kind.root == "FLOAT" else math.inf
        if number.is_finite() and abs(float(number)) >= largest:
            raise UnreadableError(f"is out of range for {kind.root}")
        return float(number)
    if not number.is_finite():
        raise UnreadableError(f"cannot be stored as {kind.root}")
    if kind.root in INTEGERS:
        if number != number.to_integral_value():
            raise UnreadableError(f"is not a whole number, as {kind.root} needs")
        bound = 1 << (kind.arrow.bit_width - 1)
        if not -bound <= number < bound:
            raise UnreadableError(f"is out of range for {kind.root}")
        return int(number)
    name = f"DECIMAL({kind.precision}, {kind.scale})"
    if number.copy_abs() >= 10 ** (kind.precision - kind.scale):
        raise UnreadableError(f"is out of range for {name}")
    try:
        return number.quantize(Decimal(f"1e-{kind.scale}"), context=_EXACT)
    except DecimalException:
        raise UnreadableError(f"has more decimal places than {name} keeps") from None
