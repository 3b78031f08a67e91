"""Parsing CREATE, ALTER, DROP and TRUNCATE. Whatever rtd would not enforce or keep is refused here, by name."""

from collections.abc import Callable
from dataclasses import replace

from rtd.format.types import Field
from rtd.sql.statement import Reference, StatementError
from rtd.sql.writing import syntax
from rtd.sql.writing.errors import RefusedError, syntax_error
from rtd.sql.writing.syntax import CreateTable
from rtd.sql.writing.tokens import Reader, Tokens, spelled, split, words
from rtd.sql.writing.type_parser import read_type

_CONSTRAINTS = ("CONSTRAINT", "PRIMARY KEY", "CHECK (", "UNIQUE", "FOREIGN KEY", "EXCLUDE (", "EXCLUDE USING", "LIKE")
_NOT_KEPT = {
    "CHECK": "CHECK constraints",
    "UNIQUE": "UNIQUE constraints other than the primary key",
    "FOREIGN KEY": "FOREIGN KEY constraints",
    "REFERENCES": "FOREIGN KEY constraints",
    "EXCLUDE": "EXCLUDE constraints",
    "DEFAULT": "DEFAULT values other than NULL",
    "GENERATED": "GENERATED columns",
    "AUTOINCREMENT": "AUTOINCREMENT",
    "AUTO_INCREMENT": "AUTO_INCREMENT",
    "COLLATE": "COLLATE on a column",
    "DEFERRABLE": "DEFERRABLE constraints",
    "LIKE": "CREATE TABLE with LIKE",
    "INHERITS": "INHERITS",
    "PARTITION OF": "PARTITION OF",
    "TABLESPACE": "TABLESPACE",
    "ON COMMIT": "ON COMMIT",
    "COMMENT": "a COMMENT on a table",
    "USING": "USING in a table's definition",
}
_MODIFIERS = ("OR REPLACE", "GLOBAL", "LOCAL", "TEMPORARY", "TEMP", "UNLOGGED", "MATERIALIZED", "UNIQUE", "FOREIGN")


def parse_table_statement(tokens: Tokens) -> syntax.TableStatement:
    reader = Reader(tokens)
    parsers: dict[str, Callable[[Reader], syntax.TableStatement]] = {
        "CREATE TABLE": _create_table,
        "ALTER TABLE": _alter_table,
        "DROP TABLE": _drop_table,
        "TRUNCATE": _truncate,
        "CREATE SCHEMA": _create_schema,
        "CREATE INDEX": _create_index,
    }
    command = reader.accept(*parsers)
    if command is None:
        named = [reader.take().word]
        while modifier := reader.accept(*_MODIFIERS):
            named.append(modifier)
        raise RefusedError(" ".join([*named, reader.name().upper()[:60]]))
    statement = parsers[command](reader)
    _end(reader)
    return statement


def _end(reader: Reader) -> None:
    if clause := reader.accept(*_NOT_KEPT):
        raise RefusedError(_NOT_KEPT[clause])
    reader.end()


def _items(tokens: Tokens) -> list[Tokens]:
    """Split at the commas, but not at those within a type such as `MAP<INT, INT>`."""
    items: list[Tokens] = []
    start = 0
    depth = 0
    for at, word in enumerate(words(tokens)):
        depth += (word == "<") - (word == ">")
        if word == "," and depth == 0:
            items.append(tokens[start:at])
            start = at + 1
    return [*items, tokens[start:]] if tokens[start:] or not items else items


# CREATE TABLE.


def _create_table(reader: Reader) -> CreateTable:
    if_not_exists = bool(reader.accept("IF NOT EXISTS"))
    create = CreateTable(reader.reference(), if_not_exists)
    for item in _items(reader.group()) if reader.sees("(") else ():
        _element(Reader(item), create)
    while clause := reader.accept("PRIMARY KEY", "PARTITIONED BY", "PARTITION BY", "WITH", "TBLPROPERTIES"):
        if clause == "PRIMARY KEY":
            _set_key(create, reader.names())
        elif clause.startswith("PARTITION"):
            create.partition_by += _partition_columns(reader)
        else:
            create.options |= _options(reader.group())
    if reader.accept("AS"):
        create.query = reader.until("WITH DATA", "WITH NO DATA") if not reader.sees("WITH") else _with_query(reader)
        create.with_data = reader.accept("WITH DATA", "WITH NO DATA") != "WITH NO DATA"
        if create.fields:
            raise RefusedError("column types in CREATE TABLE AS", "cast the columns in the query")
    elif create.query_names:
        raise syntax_error(f"the column {create.query_names[0]} lacks a type")
    return create


def _with_query(reader: Reader) -> Tokens:
    """A query that begins with WITH, whose first name may well be `data`."""
    return (reader.take(), *reader.until("WITH DATA", "WITH NO DATA"))


def _element(reader: Reader, create: CreateTable) -> None:
    if reader.sees(*_CONSTRAINTS):
        if reader.accept("CONSTRAINT"):
            create.key_name = reader.name()
        if reader.accept("PRIMARY KEY"):
            _set_key(create, reader.names())
            reader.accept("NOT ENFORCED")
        elif reader.is_done:
            reader.fail("a constraint")
        _end(reader)
        return
    name = reader.name()
    if reader.is_done:
        create.query_names.append(name)
        return
    column, is_key = _column(name, reader)
    create.fields.append(column)
    if is_key:
        _set_key(create, (name,))


def _column(name: str, reader: Reader) -> tuple[Field, bool]:
    """A column, and whether it is the primary key."""
    column = Field(-1, name, read_type(reader))
    is_key = False
    while clause := reader.accept("NOT NULL", "NULL", "DEFAULT NULL", "PRIMARY KEY", "COMMENT", "CONSTRAINT"):
        match clause:
            case "NOT NULL":
                column = replace(column, type=replace(column.type, nullable=False))
            case "PRIMARY KEY":
                is_key = True
                reader.accept("NOT ENFORCED")
            case "COMMENT":
                column = replace(column, description=reader.string())
            case "CONSTRAINT":
                reader.name()
    _end(reader)
    return column, is_key


def _set_key(create: CreateTable, columns: tuple[str, ...]) -> None:
    if create.primary_key:
        raise StatementError("a table has one primary key; for several columns, write PRIMARY KEY (a, b)", "42P16")
    create.primary_key = columns


def _partition_columns(reader: Reader) -> tuple[str, ...]:
    reader.accept("LIST")
    inner = reader.peek().inner
    if not inner or any(len(item) > 1 for item in split(inner)):
        raise RefusedError("partitions by a range, a hash or an expression", "write PARTITIONED BY (column, ...)")
    return reader.names()


def _options(tokens: Tokens) -> dict[str, str]:
    options = {}
    for item in split(tokens):
        reader = Reader(item)
        key = _option_text(reader.until("="))
        reader.expect("=")
        if key in options:
            raise StatementError(f"the option {key} is given twice", "22023")
        options[key] = _option_text(reader.until())
    return options


def _option_text(tokens: Tokens) -> str:
    """An option's name or value, which may be a string, a quoted name, or bare as in `file.format`."""
    if len(tokens) > 1:
        return "".join(token.text for token in tokens) if {".", "-"} & set(words(tokens)) else spelled(tokens)
    token = tokens[0]
    if token.string is not None:
        return token.string
    return token.word.lower() if token.word in ("TRUE", "FALSE") else token.name or token.text


# ALTER TABLE.


def _alter_table(reader: Reader) -> syntax.AlterTable:
    if_exists = bool(reader.accept("IF EXISTS"))
    reader.accept("ONLY")
    table = reader.reference()
    return syntax.AlterTable(table, if_exists, tuple(_alteration(Reader(item)) for item in _items(reader.until())))


def _alteration(reader: Reader) -> syntax.Alteration:
    verb = reader.accept("ADD", "DROP", "RENAME", "ALTER", "SET", "RESET")
    alteration: syntax.Alteration
    if verb in ("SET", "RESET"):
        reader.accept("TBLPROPERTIES")
        if not reader.sees("("):
            raise RefusedError(f"ALTER TABLE {verb} {reader.name().upper()}")
        group = reader.group()
        values = _options(group) if verb == "SET" else dict.fromkeys(map(_option_text, split(group)))
        alteration = syntax.ChangeOptions(values)
    elif verb is None:
        raise RefusedError(f"ALTER TABLE {reader.name().upper()}")
    elif verb == "RENAME" and reader.sees("TO"):
        raise RefusedError("renaming a table", "copy it with CREATE TABLE AS")
    elif reader.sees(*_CONSTRAINTS):
        raise RefusedError(f"ALTER TABLE {verb} {reader.accept('PRIMARY KEY', 'FOREIGN KEY') or reader.take().word}")
    else:
        reader.accept("COLUMN")
        alteration = _column_alteration(verb, reader)
    _end(reader)
    return alteration


def _column_alteration(verb: str, reader: Reader) -> syntax.Alteration:
    if verb == "ADD":
        if_not_exists = bool(reader.accept("IF NOT EXISTS"))
        column, is_key = _column(reader.name(), reader)
        if is_key:
            raise RefusedError("adding a PRIMARY KEY to a table")
        return syntax.AddColumn(column, if_not_exists)
    if verb == "DROP":
        if_exists = bool(reader.accept("IF EXISTS"))
        name = reader.name()
        reader.accept("CASCADE", "RESTRICT")
        return syntax.DropColumn(name, if_exists)
    name = reader.name()
    if verb == "RENAME":
        reader.expect("TO")
        return syntax.RenameColumn(name, reader.name())
    if not reader.accept("TYPE", "SET DATA TYPE"):
        raise RefusedError(f"ALTER COLUMN with {spelled(reader.until())[:60]}", "only a column's type can change")
    return syntax.RetypeColumn(name, read_type(reader))


# The rest.


def _drop_table(reader: Reader) -> syntax.DropTable:
    if_exists = bool(reader.accept("IF EXISTS"))
    table = _one_table(reader, "DROP TABLE")
    reader.accept("CASCADE", "RESTRICT")  # Nothing can depend on a table, so the two are the same.
    return syntax.DropTable(table, if_exists)


def _truncate(reader: Reader) -> syntax.Truncate:
    reader.accept("TABLE")
    reader.accept("ONLY")
    table = _one_table(reader, "TRUNCATE")
    reader.accept("RESTART IDENTITY", "CONTINUE IDENTITY")
    reader.accept("CASCADE", "RESTRICT")
    return syntax.Truncate(table)


def _one_table(reader: Reader, command: str) -> Reference:
    table = reader.reference()
    if reader.sees(","):
        raise RefusedError(f"several tables in one {command}, which would not be atomic", "give each a statement")
    return table


def _create_schema(reader: Reader) -> syntax.CreateSchema:
    if_not_exists = bool(reader.accept("IF NOT EXISTS"))
    name = "" if reader.sees("AUTHORIZATION") else reader.name()
    if reader.sees("AUTHORIZATION"):
        raise RefusedError("AUTHORIZATION", "tokens say who may use a database")
    return syntax.CreateSchema(name, if_not_exists)


def _create_index(reader: Reader) -> syntax.CreateIndex:
    reader.accept("CONCURRENTLY")
    reader.accept("IF NOT EXISTS")
    if not reader.sees("ON"):
        reader.name()
    reader.expect("ON")
    table = reader.reference()
    reader.accept("USING BTREE")
    items = split(reader.group()) if reader.sees("(") else []
    is_plain = all(set(words(item[1:])) <= {"ASC", "DESC", "NULLS", "FIRST", "LAST"} for item in items)
    if not items or not is_plain or not reader.is_done:
        raise RefusedError("indexes")
    return syntax.CreateIndex(table, tuple(Reader(item).name() for item in items))
