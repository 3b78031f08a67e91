"""Choosing column types that hold every value of the input without loss."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from datetime import date, datetime, time
from decimal import Decimal
from itertools import chain
from types import NoneType
from typing import Any

import numpy as np
import pyarrow as pa

from rtd.codecs.casting.arrays import plain
from rtd.codecs.casting.faults import show
from rtd.codecs.casting.names import NameMatchError, check_column_count, fold, match_names
from rtd.codecs.casting.objects import JsonNumber, is_missing
from rtd.codecs.casting.spelling import VALUE_NULLS, Spelling, any_match, read_plain
from rtd.codecs.decoding.arrow_json import ArrowParser
from rtd.codecs.decoding.categories import (
    BOOLEAN,
    DATE,
    INSTANT,
    MOMENTS,
    NUMBER,
    TEXT,
    TIME,
    TIMESTAMP,
    Digits,
    category_of_texts,
    first_odd_one,
    plain_integers,
    widest,
)
from rtd.codecs.decoding.parts import Part
from rtd.codecs.remedies import OptionError, Remedy
from rtd.errors import InvalidInputError, TooLargeError, UnsupportedError
from rtd.format.kinds import KIND_COLUMN
from rtd.format.types import NESTING_MAX, DataType, Field, type_from_arrow

_JSON_TYPES = {NoneType, bool, int, JsonNumber, str, list, dict}
_BIGINT_DIGITS = 19
_BYTES = DataType("BYTES")


@dataclass
class _Guess:
    """What the values of one column, or of one member of it, have been so far. Its `Inference` alone changes it."""

    evolving: bool = False
    """Whether the type must leave room for values of other shapes, as `Inference` explains."""
    has_values: bool = False
    """Whether the column has had anything but nulls. Even a blank text counts, since a text column keeps it."""
    category: DataType | None = None
    digits: Digits = field(default_factory=Digits)
    declared: DataType | None = None
    """The type that an Arrow or Parquet file gave the column."""
    element: "_Guess | None" = None
    members: "dict[str, _Guess] | None" = None

    def see_texts(self, texts: pa.Array, spelling: Spelling, delimiter: str | None) -> None:
        if self.category == TEXT or (self.category in MOMENTS and _are_plain_moments(texts, self.category)):
            return
        # The user may have named a number, such as -999, as a spelling of null.
        if delimiter and spelling.nulls.issubset(VALUE_NULLS) and (integers := plain_integers(texts)) is not None:
            self._see_integers(integers)
        else:
            self.category = widest(self.category, category_of_texts(texts, spelling, delimiter, self.digits))

    def _see_integers(self, integers: pa.Array) -> None:
        if integers.null_count < len(integers):
            self.digits.see_integers(integers)
            self.category = widest(self.category, NUMBER)

    def see_parsed(self, values: pa.Array, spelling: Spelling) -> None:
        """See JSON values that Arrow has parsed as the type that this guess gave."""
        if self.declared is not None:
            return
        if pa.types.is_string(values.type):
            self.see_texts(values, spelling, None)
        elif pa.types.is_integer(values.type):
            self._see_integers(values)
        elif pa.types.is_floating(values.type):
            self.digits.are_all_seen = False
        elif self.element is not None:
            self.element.see_parsed(values.flatten(), spelling)
        elif self.members:
            for member, array in zip(values.type, values.flatten(), strict=True):
                self.members[member.name].see_parsed(array, spelling)

    @property
    def is_conclusive(self) -> bool:
        """False if the column needs a DECIMAL after all, whose scale depends on digits that were not counted."""
        inner = [self.element] if self.element else (self.members or {}).values()
        is_counted = self.digits.are_all_seen or self.digits.fit_double or self.category != NUMBER
        return is_counted and all(guess.is_conclusive for guess in inner)

    def see_objects(self, values: list[Any], spelling: Spelling, depth: int) -> None:
        """See JSON values that Python has parsed, or a program's own values."""
        if depth > NESTING_MAX:
            raise TooLargeError(f"the JSON nests deeper than the limit of {NESTING_MAX} levels")
        if not _JSON_TYPES.issuperset(map(type, values)):
            values = [value if type(value) in _JSON_TYPES else self._as_parsed(value) for value in values]
        by_type: dict[type, list[Any]] = {kind: [] for kind in set(map(type, values))}
        for value in values:
            by_type[type(value)].append(value)
        if bool in by_type:
            self.category = widest(self.category, BOOLEAN)
        if numbers := by_type.get(int, []) + by_type.get(JsonNumber, []):
            self.digits.see(pa.array(map(str, numbers), pa.string()))
            self.category = widest(self.category, NUMBER)
        if str in by_type:
            texts = pa.array((text.encode(errors="replace") for text in by_type[str]), pa.string())
            self.see_texts(texts, spelling, None)
        if list in by_type:
            self.element = self.element or _Guess(self.evolving)
            self.element.see_objects(list(chain.from_iterable(by_type[list])), spelling, depth + 1)
        if dict in by_type:
            self._see_members([] if self.evolving else by_type[dict], spelling, depth + 1)

    def _as_parsed(self, value: Any) -> Any:
        """A Python value as parsed JSON would have it. If JSON has no such value, its category is noted instead."""
        if is_missing(value):
            return None
        if isinstance(value, np.datetime64):
            return str(value)
        if isinstance(value, np.generic | np.ndarray):
            value = value.tolist()
        if isinstance(value, Decimal) and value.is_finite():
            self.digits.fit_bigint = False
            self.digits.fit_double = False
            return JsonNumber(format(value, "f") if abs(value.adjusted()) < 100 else value)
        if isinstance(value, float | Decimal):
            return JsonNumber(float(value))
        if isinstance(value, list | tuple):
            return list(value)
        if isinstance(value, int):
            return value if isinstance(value, bool) else int(value)
        self.category = widest(self.category, _category_of_object(value))
        return None

    def _see_members(self, objects: list[dict[str, Any]], spelling: Spelling, depth: int) -> None:
        self.members = self.members or {}
        by_name: dict[str, list[Any]] = {}
        for name, value in chain.from_iterable(map(dict.items, objects)):
            by_name.setdefault(name, []).append(value)
        for name, values in by_name.items():
            self.members.setdefault(name, _Guess()).see_objects(values, spelling, depth)
            check_column_count(len(self.members))

    def _needs_json(self) -> bool:
        """Whether only JSON text can hold the values, and those that may follow, just as they are."""
        if sum(seen is not None for seen in (self.category, self.element, self.members)) > 1:
            return True
        if (element := self.element) is not None:
            is_always_empty = element.category is None and element.element is None
            return element._needs_json() or (self.evolving and is_always_empty)
        return self.evolving and self.members is not None

    def type(self, is_key: bool = False) -> DataType:
        if self._needs_json():
            return TEXT
        if self.declared is not None:
            return self.declared
        if self.element is not None:
            return DataType("ARRAY", children=(Field(-1, "element", self.element.type()),))
        if self.members:
            members = (Field(-1, key, guess.type()) for key, guess in self.members.items())
            return DataType("ROW", children=tuple(members))
        if self.members is not None:
            return DataType("MAP", children=(Field(-1, "key", TEXT), Field(-1, "value", TEXT)))
        if self.category == NUMBER:
            kind = self.digits.type(exact=is_key)
            if self.evolving and kind.root == "DECIMAL":
                precision = max(self.digits.whole, _BIGINT_DIGITS) + kind.scale
                return replace(kind, precision=min(precision, kind.precision))
            return kind
        return self.category or TEXT


def refuse_nameless(part: Part) -> None:
    if "" in part.names:
        raise OptionError(
            f"{part.place_of_name('')}column {part.names.index('') + 1} has values but no name",
            Remedy("names the columns", skip_rows=1, names="a,b,c"),
        )


def _has_values(column: pa.Array | list[Any]) -> bool:
    return not all(map(is_missing, column)) if isinstance(column, list) else column.null_count < len(column)


def _category_of_object(value: object) -> DataType:
    if isinstance(value, datetime):
        return TIMESTAMP if value.tzinfo is None else INSTANT
    if isinstance(value, date):
        return DATE
    if isinstance(value, time):
        return TIME
    return _BYTES if isinstance(value, bytes | bytearray | memoryview) else TEXT


def _are_plain_moments(texts: pa.Array, category: DataType) -> bool:
    # Arrow also reads an hour without minutes, which is not enough to take a text for a timestamp.
    is_whole = category == DATE or any_match(texts.drop_null()[:1], ":")
    return is_whole and read_plain(texts, category.arrow) is not None


class Inference:
    """Sees every part of the input, and then gives its columns. Only `see` changes it, on the thread that reads.

    `fixed` are the types that the user chose. The columns in `exact` are never DOUBLE, since a float cannot be a key.
    With `reads_digits` it reads each JSON number as it is written, which is slow, and always conclusive.
    With `evolving` it leaves room for later input. Objects, and arrays that hold objects or nothing, are JSON text,
    since a nested type can never change. A DECIMAL has fewer than the most digits, so that it can gain decimal places.
    """

    def __init__(
        self,
        fixed: Mapping[str, DataType] | None = None,
        exact: Collection[str] = (),
        *,
        reads_digits: bool = False,
        evolving: bool = False,
    ) -> None:
        self._fixed = fixed or {}
        self._exact = exact
        self._evolving = evolving
        self._reads_digits = reads_digits
        self.first_fields: tuple[Field, ...] | None = None
        """The columns as the first part showed them, or none if it made no table. Once set, any thread may read it."""
        self._guesses: dict[str, _Guess] = {}
        self.notes: list[str] = []
        """Why columns that look like something else are text."""

    def see(self, part: Part) -> None:
        try:
            match_names(part.names, dict.fromkeys(part.names))
        except NameMatchError as error:
            raise InvalidInputError(f"{part.place_of_name(error.name)}{error}") from None
        if part.header_line is not None and not self._guesses and not self._fixed:
            self._refuse_units(part)
        earlier = {fold(name): name for name in self._guesses}
        refuse_nameless(part)
        for given, column in zip(part.names, part.columns, strict=True):
            name = given if given in self._guesses else earlier.get(fold(given), given)
            guess = self._guesses.setdefault(name, _Guess(self._evolving))
            guess.has_values = guess.has_values or _has_values(column)
            if name not in self._fixed:
                self._see_column(guess, name, column, part)
        check_column_count(len(self._guesses))
        if self.first_fields is None:
            self.first_fields = self._fields_so_far()

    def _fields_so_far(self) -> tuple[Field, ...]:
        try:
            return self.fields()
        except InvalidInputError:  # A later part may mend it. If none does, `fields` raises this at the end.
            return ()

    def json_parser(self) -> ArrowParser | None:
        """A parser for the types so far, if Arrow can parse those without hiding a value that would change one."""
        types = {field.name: field.type for field in self._fields_so_far()}
        guessed = {inner.root for name in types.keys() - self._fixed.keys() for inner in types[name].walk()}
        # A type that the user chose under another spelling of the name is not one that was guessed here.
        if self._reads_digits or not types or "DECIMAL" in guessed or not self._fixed.keys() <= types.keys():
            return None
        if KIND_COLUMN in self._guesses:
            types[KIND_COLUMN] = TEXT
        return ArrowParser(types, keeps_digits="DOUBLE" in guessed)

    @property
    def is_conclusive(self) -> bool:
        """If this is false, an inference that reads digits must see the input again."""
        return all(guess.is_conclusive for guess in self._guesses.values())

    def _refuse_units(self, part: Part) -> None:
        """A second header line, such as one of units, would turn every column into text."""
        pairs = [
            [category_of_texts(texts, part.spelling, part.delimiter, Digits()) for texts in (column[:1], column[1:100])]
            for column in part.columns
            if isinstance(column, pa.Array)
        ]
        above_values = [first for first, later in pairs if later not in (None, TEXT)]
        if len(above_values) > 1 and set(above_values) - {None} == {TEXT} and part.rows > 2:
            raise OptionError(
                f"{part.place(0)} has text where later lines have numbers or dates, and looks like part of the header",
                Remedy("leaves it out", skip_rows=(part.header_line or 0) + 1, names="a,b,c"),
                Remedy("keeps it", type="COLUMN=STRING"),
            )

    def _see_column(self, guess: _Guess, name: str, column: pa.Array | list[Any], part: Part) -> None:
        if isinstance(column, list):
            guess.see_objects(column, part.spelling, 0)
        elif part.is_json:
            guess.see_parsed(column, part.spelling)
        elif part.delimiter:
            before = guess.category
            guess.see_texts(column, part.spelling, part.delimiter)
            if guess.category == TEXT and before != TEXT:
                index = first_odd_one(column, part.spelling, before)
                if index is not None:
                    self.notes.append(f"{name} is STRING, since {part.place(index)} has {show(column[index].as_py())}")
        elif guess.declared is None and not pa.types.is_null(column.type):
            try:
                guess.declared = type_from_arrow(plain(column.slice(0, 0)).type)
            except (UnsupportedError, UnicodeError) as error:
                raise UnsupportedError(f"column {show(name)}: {error}") from None

    def fields_with_values(self) -> list[Field]:
        """The columns whose types rest on a value or on a declaration."""
        guesses = self._guesses.items()
        return [Field(-1, name, guess.type()) for name, guess in guesses if guess.has_values or guess.declared]

    def fields(self) -> tuple[Field, ...]:
        names = [name for name in self._guesses if name != KIND_COLUMN]
        if not names:
            raise InvalidInputError("the input is empty, or has no columns to make a table of")
        chosen = list(self._fixed)
        fixed = {name: self._fixed[chosen[at]] for name, at in match_names(chosen, names).items()}
        keys = match_names(list(dict.fromkeys(self._exact)), names)
        return tuple(
            Field(at, name, fixed.get(name) or self._guesses[name].type(name in keys)) for at, name in enumerate(names)
        )
