"""Making the next schema from an alter's changes. Columns keep their ids, so no stored row is touched."""

import itertools
from dataclasses import replace

from rtd.errors import InvalidInputError
from rtd.format.definition import check_schema
from rtd.format.schema import TableSchema
from rtd.format.types import BINARIES, INTEGERS, TEXTS, TIMESTAMPS, DataType, Field, parse_field

_INTEGER_DIGITS = dict(zip(INTEGERS, (3, 5, 10, 19), strict=True))


def altered(schema: TableSchema, changes: object, now_ms: int) -> TableSchema:
    """The next schema, with all of the changes applied in order."""
    if not isinstance(changes, list) or not changes:
        raise InvalidInputError('"changes" must be a list of at least one change')
    for change in changes:
        match change:
            case {"add": dict() as column} if len(change) == 1:
                schema = _add(schema, parse_field(column))
            case {"rename": {"from": str() as old, "to": str() as new}} if len(change) == 1:
                schema = _swap_column(schema, old, replace(_changeable(schema, old, "renamed"), name=new))
            case {"drop": str() as name} if len(change) == 1:
                schema = _swap_column(schema, _changeable(schema, name, "dropped").name)
            case {"retype": dict() as column} if len(change) == 1:
                schema = _retype(schema, parse_field(column))
            case _:
                raise InvalidInputError(
                    f'{str(change)[:200]} is not one of {{"add": {{"name", "type"}}}}, {{"rename": {{"from", "to"}}}}, '
                    '{"drop": name}, {"retype": {"name", "type"}}'
                )
        check_schema(schema)
    return replace(schema, id=schema.id + 1, time_ms=now_ms)


def _add(schema: TableSchema, column: Field) -> TableSchema:
    if column.name in schema.by_name:
        raise InvalidInputError(f"there is a column {column.name!r} already")
    if not column.type.nullable:
        raise InvalidInputError(f"the new column {column.name!r} cannot be NOT NULL, since old rows lack it")
    ids = itertools.count(schema.highest_field_id + 1)
    column = replace(column, id=next(ids), type=column.type.numbered(ids))
    return replace(schema, fields=(*schema.fields, column), highest_field_id=next(ids) - 1)


def _retype(schema: TableSchema, wanted: Field) -> TableSchema:
    column = _changeable(schema, wanted.name, "retyped", keeps_options=True)
    if not widens(column.type, wanted.type):
        raise InvalidInputError(f"column {column.name!r}: {wanted.type} cannot hold every value of {column.type}")
    options = schema.options
    function = options.functions.get(column.name, options.default_function)
    if function in ("sum", "product"):
        raise InvalidInputError(
            f"column {column.name!r} cannot be retyped: its stored partial {function}s would change"
        )
    # As in Java, a retype that does not mention NOT NULL keeps it.
    return _swap_column(schema, column.name, replace(column, type=replace(wanted.type, nullable=column.type.nullable)))


def _changeable(schema: TableSchema, name: str, verb: str, keeps_options: bool = False) -> Field:
    """The column, if neither the table's layout nor its merging depends on its name."""
    column = schema.field(name)
    options = schema.options
    if name in (*schema.primary_keys, *schema.partition_keys, *options.bucket_key):
        raise InvalidInputError(f"column {name!r} is part of a key or of the partitioning, so it cannot be {verb}")
    grouped = itertools.chain(*options.sequence_groups, *options.sequence_groups.values())
    if not keeps_options and name in (*options.sequence_fields, *grouped):
        raise InvalidInputError(
            f"column {name!r} is named by sequence.field or a sequence-group, so it cannot be {verb}"
        )
    return column


def _swap_column(schema: TableSchema, name: str, new: Field | None = None) -> TableSchema:
    """Put another column, or none, in the place of one. Its `fields.<name>.*` options follow."""
    if new and new.name != name and new.name in schema.by_name:
        raise InvalidInputError(f"there is a column {new.name!r} already")
    fields = (new if column.name == name else column for column in schema.fields)
    options = {}
    for key, value in schema.raw_options.items():
        head, _, suffix = key.rpartition(".")
        if head != f"fields.{name}":
            options[key] = value
        elif new:
            options[f"fields.{new.name}.{suffix}"] = value
    return replace(schema, fields=tuple(column for column in fields if column), raw_options=options)


def widens(old: DataType, new: DataType) -> bool:
    """Whether the new type holds every value of the old one."""
    if old.is_nested or (old.nullable and not new.nullable):
        return False
    if old.root in INTEGERS and new.root in INTEGERS:
        return INTEGERS.index(old.root) <= INTEGERS.index(new.root)
    if new.root == "DECIMAL" and (old.root == "DECIMAL" or old.root in INTEGERS):
        whole_digits = _INTEGER_DIGITS.get(old.root, old.precision - old.scale)
        return new.scale >= old.scale and new.precision - new.scale >= whole_digits
    if new.root == "DOUBLE":
        return old.root in ("TINYINT", "SMALLINT", "INT", "FLOAT", "DOUBLE")
    if new.root == "FLOAT":
        return old.root in ("TINYINT", "SMALLINT", "FLOAT")
    for unbounded, _, varying in (TEXTS, BINARIES):
        if new.root == unbounded:
            return bool(old.arrow == new.arrow)
        if new.root == varying:
            return old.arrow == new.arrow and 0 < old.precision <= new.precision
    keeps_digits = old.precision <= new.precision if old.root in TIMESTAMPS else old.precision == new.precision
    return old.root == new.root and keeps_digits
