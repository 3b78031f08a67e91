"""Working out how a table's columns must change to hold some input. Nothing here changes a table."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any, TypeAlias

import pyarrow as pa
import pyarrow.compute as pc

from rtd.codecs.casting.arrays import cast_array
from rtd.codecs.casting.faults import BadValueError, show
from rtd.codecs.casting.names import fold, match_names
from rtd.codecs.casting.objects import cast_objects
from rtd.codecs.casting.spelling import Spelling
from rtd.codecs.casting.tables import target_of
from rtd.codecs.decoding.inference import Inference, refuse_nameless
from rtd.codecs.decoding.options import DEFAULT_OPTIONS, ReadOptions
from rtd.codecs.decoding.parts import Part
from rtd.codecs.remedies import OptionError, Remedy
from rtd.errors import InvalidInputError
from rtd.format.alteration import altered, widens
from rtd.format.iceberg_rules import allowed_type
from rtd.format.schema import TableSchema
from rtd.format.types import INTEGERS, TIMESTAMPS, DataType

# More than this is likelier a mistake, such as data in the place of names, than a change of shape.
NEW_COLUMNS_MAX = 100
_DIGITS_MAX = 38
_DOUBLE = DataType("DOUBLE")
_WIDER = {
    **dict.fromkeys(INTEGERS, tuple(map(DataType, INTEGERS))),
    **dict.fromkeys(("CHAR", "VARCHAR"), (DataType("STRING"),)),
    **dict.fromkeys(("BINARY", "VARBINARY"), (DataType("BYTES"),)),
    # Nanoseconds reach only from 1677 to 2262, so they might not hold the values that the column has already.
    **{root: (DataType(root, precision=3), DataType(root, precision=6)) for root in TIMESTAMPS},
    "FLOAT": (_DOUBLE,),
    "DECIMAL": (),
}

Values: TypeAlias = pa.Array | list[Any]


class Evolution:
    """Sees every part of the input, and then gives the changes. One thread gives it all parts, in order.

    A new column gets its type from `chosen`, or else from an `Inference`. One that has neither a value nor a type is
    not added, since a guess could not be taken back. A value that no wider type holds is left for the cast to refuse.
    """

    def __init__(
        self, schema: TableSchema, options: ReadOptions = DEFAULT_OPTIONS, chosen: Mapping[str, DataType] | None = None
    ) -> None:
        if options.ignore_unknown:
            raise OptionError(
                "new columns cannot be both added and left out",
                Remedy("adds them", evolve=True),
                Remedy("leaves them out; give only one of the two", ignore_unknown=True),
            )
        self._schema = schema
        self._options = options
        self._chosen = {fold(name): kind for name, kind in (chosen or {}).items()}
        self._types = dict(target_of(schema).types)
        self._folded = {fold(name) for name in self._types}
        self._spellings: dict[str, Spelling] = {}
        self._inference = Inference(reads_digits=True, evolving=True)

    @property
    def options(self) -> ReadOptions:
        """How to cast the input afterwards. The columns that the table then lacks hold nothing but nulls."""
        return replace(self._options, ignore_unknown=True)

    def see(self, part: Part) -> None:
        refuse_nameless(part)
        known = [at for at, name in enumerate(part.names) if fold(name) in self._folded]
        for name, position in match_names([part.names[at] for at in known], self._types).items():
            if self._types[name].root in _WIDER:
                self._widen(name, part.columns[known[position]], part.spelling)
        if new := sorted(set(range(len(part.names))).difference(known)):
            names = [part.names[at] for at in new]
            # Names that differ only in case are one column, as they would be if the table had it already.
            match_names(names, {fold(name): name for name in reversed(names)}.values())
            # The table's own columns show whether the first row is a second header, so the inference need not guess.
            columns = [part.columns[at] for at in new]
            self._inference.see(replace(part, names=names, columns=columns, header_line=None))

    def changes(self) -> list[dict[str, Any]]:
        """The changes as an alter takes them. There are none if the table fits the input as it is."""
        added = self._inference.fields_with_values()
        if len(added) > NEW_COLUMNS_MAX:
            raise InvalidInputError(
                f"the input has {len(added)} new columns, such as {show(added[0].name)} and {show(added[-1].name)}; "
                f"evolve adds at most {NEW_COLUMNS_MAX} at a time, so if they are meant, add them with an alter"
            )
        widened = [field.name for field in self._schema.fields if self._types[field.name] != field.type]
        changes = [{"retype": {"name": name, "type": self._types[name].to_json()}} for name in widened]
        for field in added:
            inferred = allowed_type(field.type) if self._schema.options.iceberg else field.type
            kind = self._chosen.get(fold(field.name), inferred)
            changes.append({"add": {"name": field.name, "type": kind.to_json()}})
        return changes

    def evolved(self) -> TableSchema:
        """The schema after the changes. This raises if an alter would refuse them."""
        changes = self.changes()
        return altered(self._schema, changes, 0) if changes else self._schema

    def _widen(self, name: str, values: Values, spelling: Spelling) -> None:
        """Widen the column for each value that does not fit, so that it grows no further than it must."""
        if name not in self._spellings:
            self._spellings[name] = replace(spelling, time_unit=self._options.time_unit_of(name))
        spelling = self._spellings[name]
        while (index := _first_misfit(values, self._types[name], spelling)) is not None:
            wider = next(_wider_types(self._types[name], values[index : index + 1], spelling), None)
            if wider is None:
                return
            self._types[name] = wider


def evolution_for(parts: Iterable[Part], schema: TableSchema, options: ReadOptions = DEFAULT_OPTIONS) -> Evolution:
    evolution = Evolution(schema, options)
    for part in parts:
        evolution.see(part)
    return evolution


def _wider_types(old: DataType, value: Values, spelling: Spelling) -> Iterator[DataType]:
    """The types that hold both the column's values and this one, the narrowest first."""

    def fits(kind: DataType) -> bool:
        return _first_misfit(value, kind, replace(spelling)) is None

    def decimals() -> Iterator[DataType]:
        """An integer column that meets a fraction becomes a decimal, since a double would round its large values."""
        if old.root == "DECIMAL" or old.root in INTEGERS:
            widest = (DataType("DECIMAL", precision=_DIGITS_MAX, scale=scale) for scale in _up_from(old.scale))
            if found := next(filter(fits, widest), None):
                yield from (replace(found, precision=digits) for digits in _up_from(found.scale or 1))

    for kinds in (_WIDER.get(old.root, ()), decimals()):
        for kind in kinds:
            new = replace(kind, nullable=old.nullable)
            if new != old and widens(old, new) and fits(new):
                yield new


def _up_from(digits: int) -> range:
    return range(digits, _DIGITS_MAX + 1)


def _first_misfit(values: Values, kind: DataType, spelling: Spelling) -> int | None:
    """The index of a value that the type refuses, or from which it would take digits."""
    try:
        array = _cast(values, kind, spelling)
        return _first_rounded(array, _cast(values, _DOUBLE, spelling)) if kind.root == "FLOAT" else None
    except BadValueError as fault:
        return fault.index
    except (pa.ArrowException, UnicodeError):  # No one value is at fault. The cast names the column and the cause.
        return 0


def _first_rounded(floats: pa.Array, doubles: pa.Array) -> int | None:
    """A float keeps 0.1, since it is printed as 0.1 again, but it does not keep 0.123456789."""
    printed = floats.cast(pa.string()).cast(pa.float64())
    differs = pc.and_(pc.not_equal(printed, doubles), pc.not_equal(floats.cast(pa.float64()), doubles))
    index: int = pc.index(pc.and_(differs, pc.is_finite(doubles)), True).as_py()
    return None if index < 0 else index


def _cast(values: Values, kind: DataType, spelling: Spelling) -> pa.Array:
    return cast_objects(values, kind, spelling) if isinstance(values, list) else cast_array(values, kind, spelling)
