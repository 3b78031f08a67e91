"""The values of a SQL statement's parameters, as JSON and back.

A value that JSON lacks is an object such as `{"type": "date", "value": "2024-01-31"}`. A plain number is read as SQL
reads a literal: it is exact, unless it has an exponent.
"""

import base64
import re
import sys
from collections.abc import Callable, Mapping, Sequence
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from typing import Any
from uuid import UUID

import msgspec
import numpy as np
import pyarrow as pa

from rtd.errors import InvalidInputError

_DIGITS_MAX = 38
_INTEGERS = range(-(2**127), 2**128)
_DEPTH_MAX = 32
_BEYOND_MICROSECONDS = re.compile(r"[.,]\d{6}0*[1-9]")
_TOO_FINE = "it is finer than a microsecond; pass it as text, and cast it in the statement"


def encode_parameters(parameters: object) -> list[Any] | dict[str, Any]:
    """Python's values, in a sequence or by name, in a form that `json.dumps` keeps exactly."""
    if isinstance(parameters, np.ndarray) and parameters.ndim:
        parameters = list(parameters)
    return _convert_all(parameters, _encode)


def decode_parameters(document: object) -> list[Any] | dict[str, Any]:
    """The values to bind. The JSON must have been parsed with `parse_float=exact_number`."""
    return _convert_all(document, _decode)


def exact_number(text: str) -> Decimal | float:
    return float(text) if "e" in text.lower() else Decimal(text)


def _convert_all(parameters: object, convert: Callable[[Any, int], object]) -> list[Any] | dict[str, Any]:
    def converted(name: int | str, value: object) -> object:
        try:
            return convert(value, 0)
        except (ValueError, ArithmeticError) as error:
            raise InvalidInputError(f"cannot bind ${name}: {error}") from None

    if parameters is None:
        return []
    if isinstance(parameters, Mapping) and all(isinstance(name, str) for name in parameters):
        return {name: converted(name, value) for name, value in parameters.items()}
    if isinstance(parameters, Sequence) and not isinstance(parameters, str | bytes | bytearray):
        return [converted(number, value) for number, value in enumerate(parameters, start=1)]
    raise InvalidInputError("the parameters must be a list of values for ? and $1, or a mapping of names for $name")


def _encode(value: Any, depth: int) -> object:
    _check_depth(depth)
    match value := _plain(value):
        case None | bool():
            return value
        case int():
            return _checked_integer(int(value))
        case str():
            return value.encode().decode()  # This refuses half of a surrogate pair, and drops a subclass.
        case list() | tuple():
            return [_encode(item, depth + 1) for item in value]
        case Mapping() if all(isinstance(name, str) for name in value):
            return {"type": "struct", "value": {name: _encode(item, depth + 1) for name, item in value.items()}}
    kind, text = _spelled(value)
    return {"type": kind, "value": text}


def _spelled(value: object) -> tuple[str, str]:
    match value:
        case float():
            return "double", repr(float(value))
        case Decimal():
            return "decimal", str(value)
        case bytes() | bytearray() | memoryview():
            return "bytes", base64.b64encode(bytes(value)).decode()
        case datetime():
            return "timestamp", value.isoformat()
        case date():
            return "date", value.isoformat()
        case time():
            return "time", value.isoformat()
        case timedelta():
            return "interval", msgspec.to_builtins(value)
        case UUID():
            return "uuid", str(value)
        case Mapping():
            raise ValueError("a dict is a struct, whose keys must be text")
    raise ValueError(f"SQL has no type for a {type(value).__name__}")


def _plain(value: Any) -> Any:
    """The Python value for one of Arrow, NumPy or pandas."""
    if isinstance(value, pa.Scalar):
        value = value.as_py()
    if isinstance(value, pa.Array | pa.ChunkedArray):
        return list(value)
    if pandas := sys.modules.get("pandas"):
        if value is pandas.NA or value is pandas.NaT:
            return None
        if isinstance(value, pandas.Series | pandas.Index):
            return list(value)
        if isinstance(value, pandas.Timedelta):
            value = value.to_timedelta64()
    if isinstance(value, np.ndarray):
        return list(value) if value.ndim else _plain(value[()])
    if isinstance(value, np.datetime64 | np.timedelta64):
        return _plain_time(value)
    return value.item() if isinstance(value, np.generic) else value


def _plain_time(value: Any) -> object:
    """NumPy gives a bare integer for any time that Python cannot hold."""
    if np.isnat(value):
        return None
    if np.datetime_data(value.dtype)[0] in ("ns", "ps", "fs", "as"):
        coarse = value.astype(f"{value.dtype.char}8[us]")
        if coarse != value:
            raise ValueError(_TOO_FINE)
        value = coarse
    if isinstance(plain := value.item(), int):
        raise ValueError(f"Python has no value for {value!r}; pass it as text, and cast it in the statement")
    return plain


def _decode(value: object, depth: int) -> object:
    _check_depth(depth)
    match value:
        case int():
            return _checked_integer(value)
        case Decimal():
            return _checked_decimal(value)
        case list():
            return [_decode(item, depth + 1) for item in value]
        case {"type": "struct", "value": dict(fields), **others} if not others:
            return {name: _decode(item, depth + 1) for name, item in fields.items()}
        case {"type": str(kind), "value": str(text), **others} if kind in _READERS and not others:
            return _read(kind, text)
        case dict():
            raise ValueError(
                'an object must be like {"type": "date", "value": "2024-01-31"}, with text for '
                f"{', '.join(_READERS)}, or an object for struct"
            )
    return value


def _read(kind: str, text: str) -> object:
    try:
        value = _READERS[kind](text)
    except (ValueError, ArithmeticError):
        raise ValueError(f"{text[:100]!r} cannot be read as {kind}") from None
    if isinstance(value, datetime | time | timedelta) and _BEYOND_MICROSECONDS.search(text):
        raise ValueError(_TOO_FINE)
    return _checked_decimal(value) if isinstance(value, Decimal) else value


_READERS: dict[str, Callable[[str], object]] = {
    "double": float,
    "decimal": Decimal,
    "bytes": lambda text: base64.b64decode(text, validate=True),
    "date": date.fromisoformat,
    "time": time.fromisoformat,
    "timestamp": datetime.fromisoformat,
    "interval": lambda text: msgspec.convert(text, timedelta),
    "uuid": UUID,
}


def _check_depth(depth: int) -> None:
    if depth > _DEPTH_MAX:
        raise ValueError(f"it is nested more than {_DEPTH_MAX} deep")


def _checked_integer(value: int) -> int:
    if value not in _INTEGERS:
        raise ValueError("an integer has at most 128 bits")
    return value


def _checked_decimal(value: Decimal) -> Decimal:
    """DuckDB would round any other to a float, in silence."""
    _, digits, exponent = value.as_tuple()
    if not isinstance(exponent, int) or max(len(digits) + max(exponent, 0), -exponent) > _DIGITS_MAX:
        raise ValueError(f"a decimal is finite and has at most {_DIGITS_MAX} digits; pass a double instead")
    return value
