"""Making the next schema from an alter's changes to columns and options.

Columns keep their ids, so no stored row is touched. `stored_rules` says which options must keep their values.
"""

import itertools
import re
from dataclasses import replace

from rtd.errors import InvalidInputError
from rtd.format.definition import TableDefinition, check_schema, refuse_unknown_options
from rtd.format.foreign_options import column_of
from rtd.format.options import TableOptions
from rtd.format.retention import RETENTION_OPTIONS, TIME_FIELD, check_retention
from rtd.format.schema import TableSchema
from rtd.format.stored_rules import check_stored_rules
from rtd.format.tagging import TAGGING_OPTIONS, check_tagging
from rtd.format.types import BINARIES, INTEGERS, TEXTS, TIMESTAMPS, DataType, Field, parse_field

_INTEGER_DIGITS = dict(zip(INTEGERS, (3, 5, 10, 19), strict=True))
_LEVELS = "num-levels"
# Java refuses a table whose index names a column that it lacks, and Flink one whose watermark does.
COLUMN_LISTS = re.compile(r"file-index\.[^.]+\.columns|schema\.watermark\.[0-9]+\.rowtime")


def altered(schema: TableSchema, changes: object, now_ms: int) -> TableSchema:
    """The next schema, with all of the changes applied in order.

    Only the result is checked, because two options may be valid only together.
    """
    if not isinstance(changes, list) or not changes:
        raise InvalidInputError('"changes" must be a list of at least one change')
    result = schema
    for change in changes:
        result = _apply(result, change)
    result = _with_defaults(schema, result)
    check_stored_rules(schema, result)
    check_schema(_without_inherited_faults(schema, result), schema)
    return replace(result, id=schema.id + 1, time_ms=now_ms)


def _apply(schema: TableSchema, change: object) -> TableSchema:
    match change:
        case {"add": dict() as column, **rest} if not rest:
            return _add(schema, parse_field(column))
        case {"rename": {"from": str() as old, "to": str() as new}, **rest} if not rest:
            return _swap_column(schema, old, replace(_changeable(schema, old, "renamed"), name=new))
        case {"drop": str() as name, **rest} if not rest:
            return _swap_column(schema, _changeable(schema, name, "dropped").name)
        case {"retype": dict() as column, **rest} if not rest:
            return _retype(schema, parse_field(column))
        case {"set": {"option": str() as key, "value": str() | int() as value}, **rest} if not rest:
            return _set(schema, key, value if isinstance(value, str) else str(value).lower())
        case {"reset": str() as key, **rest} if not rest:
            return _reset(schema, key)
    raise InvalidInputError(
        f'{str(change)[:200]} is not one of {{"add": {{"name", "type"}}}}, {{"rename": {{"from", "to"}}}}, '
        '{"drop": name}, {"retype": {"name", "type"}}, {"set": {"option", "value"}}, {"reset": option}'
    )


def _set(schema: TableSchema, key: str, value: str) -> TableSchema:
    if schema.raw_options.get(key) != value:
        _refuse_unknown(schema, key, value)
    return replace(schema, raw_options={**schema.raw_options, key: value})


def _reset(schema: TableSchema, key: str) -> TableSchema:
    # The options of single columns are not among the known ones until they are set.
    if key not in schema.raw_options and key not in schema.options.known and column_of(key) not in schema.by_name:
        _refuse_unknown(schema, key, "")
    return replace(schema, raw_options={name: value for name, value in schema.raw_options.items() if name != key})


def _refuse_unknown(schema: TableSchema, key: str, value: str) -> None:
    """Raise if rtd does not honour this option. Those that another engine has put on the table are left aside."""
    honoured = {name: text for name, text in schema.raw_options.items() if name not in schema.options.unread}
    refuse_unknown_options(TableOptions({**honoured, key: value}))


def _with_defaults(before: TableSchema, after: TableSchema) -> TableSchema:
    """Give each option that was reset the value that it would have in a new table."""
    definition = TableDefinition(after.fields, after.primary_keys, after.partition_keys, after.raw_options)
    defaults = {key: value for key, value in definition.default_options().items() if key in before.raw_options}
    options = {**after.raw_options, **{key: value for key, value in defaults.items() if key not in after.raw_options}}
    # An unstated number of levels follows the trigger, and must not follow it down to below the stored files.
    is_unstated = _LEVELS not in before.raw_options and _LEVELS not in options
    if before.primary_keys and is_unstated and TableOptions(options).top_level < before.options.top_level:
        options[_LEVELS] = str(before.options.top_level + 1)
    return replace(after, raw_options=options)


def _without_inherited_faults(before: TableSchema, after: TableSchema) -> TableSchema:
    """Leave out the settings of another engine that rtd could not follow before either, so that they block nothing."""
    options = dict(after.raw_options)
    for keys, check in ((RETENTION_OPTIONS, check_retention), (TAGGING_OPTIONS, check_tagging)):
        try:
            check(before)
        except InvalidInputError:
            if all(options[key] == before.raw_options.get(key) for key in keys if key in options):
                options = {key: value for key, value in options.items() if key not in keys}
    return replace(after, raw_options=options)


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
    if keeps_options:
        return column
    if name in (*options.sequence_fields, *grouped):
        raise InvalidInputError(
            f"column {name!r} is named by sequence.field or a sequence-group, so it cannot be {verb}"
        )
    for key, value in schema.raw_options.items():
        # An index on one entry of a map names it as `column[key]`.
        if COLUMN_LISTS.fullmatch(key) and name in (item.partition("[")[0].strip() for item in value.split(",")):
            raise InvalidInputError(f"column {name!r} is named by {key}, so it cannot be {verb} until that is reset")
    return column


def _swap_column(schema: TableSchema, name: str, new: Field | None = None) -> TableSchema:
    """Put another column, or none, in the place of one. The options that name it follow."""
    if new and new.name != name and new.name in schema.by_name:
        raise InvalidInputError(f"there is a column {new.name!r} already")
    fields = (new if column.name == name else column for column in schema.fields)
    options = {}
    for key, value in schema.raw_options.items():
        if column_of(key) != name:
            options[key] = value
        elif new:
            options[f"fields.{new.name}{key.removeprefix(f'fields.{name}')}"] = value
    if options.get(TIME_FIELD) == name:
        if not new:
            raise InvalidInputError(f"column {name!r} is named by {TIME_FIELD}, so it cannot be dropped")
        options[TIME_FIELD] = new.name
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
