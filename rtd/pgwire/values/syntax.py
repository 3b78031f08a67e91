"""One value from its text, as PostgreSQL reads it. Dates and times are in `time_syntax`."""

import binascii
import math
import re
from decimal import Decimal
from typing import Any
from uuid import UUID

import msgspec
import pyarrow as pa

from rtd.codecs.casting.faults import show
from rtd.sql.statement import StatementError

SPACES = " \t\n\r\v\f"
DIMENSIONS_MAX = 6
ELEMENTS_MAX = 2**20
"""The limit of an array whose elements become Python's objects."""

Nested = list[Any]
"""The elements of an array, or a list of such lists for each further dimension."""

_BOOLEANS = {
    word[:length]: meaning
    for meaning, words in ((True, ("true", "yes", "on", "1")), (False, ("false", "no", "off", "0")))
    for word in words
    for length in range(2 if word.startswith("o") else 1, len(word) + 1)
}
_INTEGER = re.compile(r"[+-]?\d++", re.ASCII)
_NUMBER = re.compile(r"[+-]?(?P<digits>\d++\.?\d*+|\.\d++)(?:[eE][+-]?(?P<power>\d++))?", re.ASCII)
_NOT_FINITE = re.compile(r"nan|[+-]?inf(?:inity)?", re.ASCII | re.IGNORECASE)
_HEX = re.compile(r"(?:[ \t\n\r]*+[0-9a-fA-F]{2})*+[ \t\n\r]*+")
_ESCAPED_BYTES = re.compile(r"(?:[^\\]++|\\\\|\\[0-3][0-7]{2})*+")
_UUID = re.compile(r"(\{)?((?:[0-9a-fA-F]{4}-?){7}[0-9a-fA-F]{4})(?(1)\})")
_BOUND = re.compile(r"\s*+\[(?:([+-]?\d{1,10}):)?([+-]?\d{1,10})\]", re.ASCII)
_ARRAY_TOKEN = re.compile(
    r'\s*+(?:(?P<mark>[{},])|"(?P<quoted>(?:[^"\\]++|\\.)*+)"|(?P<bare>(?:\s*+(?:[^{},"\\\s]++|\\.))++))',
    re.ASCII | re.DOTALL,
)
_BACKSLASHED = re.compile(r"\\(.)", re.DOTALL)


def invalid(text: str, type_name: str, sqlstate: str = "22P02") -> StatementError:
    return StatementError(f"invalid input syntax for type {type_name}: {show(text)}", sqlstate)


def out_of_range(value: object, type_name: str, sqlstate: str = "22003") -> StatementError:
    return StatementError(f"value {show(value)} is out of range for type {type_name}", sqlstate)


def decode_text(data: bytes) -> str:
    if b"\0" in data:
        raise StatementError('invalid byte sequence for encoding "UTF8": 0x00', "22021")
    try:
        return data.decode()
    except UnicodeDecodeError as error:
        raise StatementError(f'invalid byte sequence for encoding "UTF8": {data[error.start]:#04x}', "22021") from None


def parse_boolean(text: str) -> bool:
    meaning = _BOOLEANS.get(text.strip(SPACES).lower())
    if meaning is None:
        raise invalid(text, "boolean")
    return meaning


def parse_integer(text: str, arrow: pa.DataType, type_name: str) -> int:
    word = text.strip(SPACES)
    if not _INTEGER.fullmatch(word):
        raise invalid(text, type_name)
    # Twenty digits are out of every range, and Python refuses thousands of them.
    number = int(word.lstrip("+-0")[:20] or 0) * (-1 if word.startswith("-") else 1)
    half = 1 << (arrow.bit_width - 1)
    is_signed = pa.types.is_signed_integer(arrow)
    if not -half <= number < (half if is_signed else 2 * half):
        raise out_of_range(text, type_name)
    return number if is_signed else number % (2 * half)


def parse_float(text: str, arrow: pa.DataType, type_name: str) -> float:
    word = text.strip(SPACES)
    if _NOT_FINITE.fullmatch(word):
        return float(word)
    match = _NUMBER.fullmatch(word)
    if not match:
        raise invalid(text, type_name)
    # By way of a double, a real would be rounded twice.
    number: float = float(word) if arrow.bit_width == 64 else pa.scalar(word).cast(arrow).as_py()
    if math.isinf(number) or (not number and match["digits"].strip("0.")):
        raise out_of_range(text, type_name)
    return number


def parse_numeric(text: str) -> Decimal:
    word = text.strip(SPACES)
    if _NOT_FINITE.fullmatch(word):
        return Decimal(word)
    match = _NUMBER.fullmatch(word)
    if not match:
        raise invalid(text, "numeric")
    if len(match["digits"]) > 150_000 or int((match["power"] or "").lstrip("0")[:7] or 0) > 150_000:
        raise out_of_range(text, "numeric")
    return Decimal(word)


def parse_bytea(text: str) -> bytes:
    if text.startswith("\\x"):
        if not _HEX.fullmatch(text, 2):
            raise StatementError(f"invalid hexadecimal data: {show(text)}", "22023")
        return binascii.unhexlify(text[2:].encode().translate(None, b" \t\n\r"))
    if not _ESCAPED_BYTES.fullmatch(text):
        raise invalid(text, "bytea")
    return text.encode().decode("unicode_escape").encode("latin-1")


def parse_uuid(text: str) -> UUID:
    match = _UUID.fullmatch(text)
    if not match:
        raise invalid(text, "uuid")
    return UUID(match[2])


def check_json(text: str) -> str:
    try:
        msgspec.json.decode(text, type=msgspec.Raw)
    except msgspec.DecodeError:
        raise invalid(text, "json") from None
    except RecursionError:
        raise StatementError("a JSON value nests too deeply", "54001") from None
    return text


def parse_array(text: str, *, is_rectangular: bool = True) -> Nested:
    """The texts of the elements of an array such as `{1,NULL,"a b"}`. It may state bounds that start at 1."""
    malformed = StatementError(f"malformed array literal: {show(text)}", "22P02")
    body = text.rstrip(SPACES)
    lengths, position = _read_bounds(body)
    whole: Nested = []
    opened = [whole]
    last = ","
    count = 1
    while position < len(body) and (len(opened) > 1 or not whole):
        token = _ARRAY_TOKEN.match(body, position)
        if not token:
            raise malformed
        mark = token["mark"] or "element"
        may_follow = ("{", "element") if last == "," else ("{", "element", "}") if last == "{" else (",", "}")
        if mark not in may_follow or (len(opened) == 1 and mark != "{"):
            raise malformed
        if mark == "{":
            if len(opened) > DIMENSIONS_MAX:
                raise StatementError(f"an array has more than the {DIMENSIONS_MAX} dimensions allowed", "54000")
            opened[-1].append([])
            opened.append(opened[-1][-1])
        elif mark == "}":
            opened.pop()
        elif mark == "element":
            opened[-1].append(_element(token))
        else:
            count += 1
            check_count(count)
        last = mark
        position = token.end()
    if position < len(body) or len(opened) > 1 or not whole:
        raise malformed
    array: Nested = whole[0]
    if is_rectangular or lengths:
        shape = _shape(array)
        if shape is None or (lengths and lengths != shape):
            raise malformed
        return array if all(shape) else []
    return array


def _read_bounds(text: str) -> tuple[list[int], int]:
    """The lengths that a start such as `[1:3]=` states, and the position after it."""
    lengths: list[int] = []
    position = 0
    while len(lengths) <= DIMENSIONS_MAX and (bound := _BOUND.match(text, position)):
        check_lower_bound(int(bound[1] or 1))
        lengths.append(int(bound[2]))
        position = bound.end()
    rest = text[position:].lstrip(SPACES)
    return (lengths, len(text) - len(rest) + 1) if lengths and rest.startswith("=") else ([], 0)


def check_count(count: int) -> None:
    if count > ELEMENTS_MAX:
        raise StatementError(f"an array has more than the {ELEMENTS_MAX} elements allowed", "54000")


def check_lower_bound(bound: int) -> None:
    if bound != 1:
        raise StatementError(f"arrays start at 1, so one that starts at {bound} is not supported", "0A000")


def _element(token: re.Match[str]) -> str | None:
    bare = token["bare"]
    if bare is not None and bare.upper() == "NULL":
        return None
    text = bare or token["quoted"]
    return _BACKSLASHED.sub(r"\1", text) if "\\" in text else text


def _shape(array: Nested) -> list[int] | None:
    """The length of each dimension, or `None` if the array is ragged."""
    if not any(isinstance(item, list) for item in array):
        return [len(array)]
    first, *others = (_shape(item) if isinstance(item, list) else None for item in array)
    return None if first is None or any(other != first for other in others) else [len(array), *first]
