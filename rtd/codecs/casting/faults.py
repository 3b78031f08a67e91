"""Finding the value that cannot be stored, and saying where it is."""

import reprlib
from collections.abc import Callable

import pyarrow as pa
import pyarrow.compute as pc

from rtd.codecs.remedies import OptionError, Remedy, as_arguments
from rtd.errors import InvalidInputError
from rtd.format.types import DataType

Place = Callable[[int], str]
"""Names the row at an index as its author would find it, such as `line 12`."""

_SHOWN_MAX = 80


def row_number(index: int) -> str:
    return f"row {index + 1}"


class BadValueError(Exception):
    """The value at `index` of an array is refused. Whoever knows the column and the place calls `located`."""

    def __init__(self, index: int, problem: str, *remedies: Remedy, path: str = "") -> None:
        super().__init__(OptionError(problem, *remedies).worded(as_arguments))
        self.index = index
        self.problem = problem
        self.remedies = remedies
        self.path = path

    def inside(self, index: int, step: str) -> "BadValueError":
        """The same fault, seen from the list, map or row that holds the value."""
        return BadValueError(index, self.problem, *self.remedies, path=step + self.path)

    def located(self, column: str, place: Place) -> InvalidInputError:
        message = f"{place(self.index)}, column {show(column + self.path)}: {self.problem}"
        return OptionError(message, *self.remedies) if self.remedies else InvalidInputError(message)


def show(value: object) -> str:
    """A value for a message: short, and with no control characters."""
    if isinstance(value, int) and value.bit_length() > 256:
        return f"an integer of {value.bit_length()} bits"
    if isinstance(value, str | bytes):
        text = repr(value[: _SHOWN_MAX + 1])
    else:
        text = reprlib.repr(value) if isinstance(value, list | tuple | dict) else repr(str(value))[1:-1]
    return text if len(text) <= _SHOWN_MAX else text[:_SHOWN_MAX] + "..."


def bad_value(array: pa.Array, index: int, problem: str, *remedies: Remedy) -> BadValueError:
    value = array.slice(index, 1)
    try:
        shown = show(value[0].as_py())
    except (ValueError, ArithmeticError, LookupError, pa.ArrowException):  # Python has no such date, zone or text.
        shown = value.to_string(skip_new_lines=True)[1:-1][:_SHOWN_MAX]
    return BadValueError(index, f"{shown} {problem}", *remedies)


def wrong_type(array: pa.Array, kind: DataType, *remedies: Remedy) -> BadValueError:
    wanted = str(kind).removesuffix(" NOT NULL")
    return bad_value(array, first_true(array.is_valid()) or 0, f"is {str(array.type)[:200]}, not {wanted}", *remedies)


def first_true(mask: pa.Array) -> int | None:
    return int(pc.indices_nonzero(mask)[0].as_py()) if mask.true_count else None


def refuse_where(array: pa.Array, mask: pa.Array, problem: str, *remedies: Remedy) -> None:
    if (index := first_true(mask)) is not None:
        raise bad_value(array, index, problem, *remedies)


def cast_or_refuse(array: pa.Array, target: pa.DataType, problem: str, *remedies: Remedy) -> pa.Array:
    """Arrow's checked cast, with an error that says which value failed."""
    try:
        return array.cast(target)
    except pa.ArrowInvalid:
        raise bad_value(array, first_failing(array, lambda part: part.cast(target)), problem, *remedies) from None


def first_failing(array: pa.Array, attempt: Callable[[pa.Array], object]) -> int:
    """The first value for which `attempt` raises. Arrow's errors give no index, so halving finds it."""
    low = 0
    high = len(array)
    while high - low > 1:
        middle = (low + high) // 2
        try:
            attempt(array.slice(low, middle - low))
        except pa.ArrowInvalid:
            high = middle
        else:
            low = middle
    return low
