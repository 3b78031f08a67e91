"""The statements that concern the session or the protocol, parsed. Any other is a `Query` for the dialect."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import chain, pairwise

from rtd.errors import UnsupportedError
from rtd.pgwire.errors import SYNTAX_ERROR
from rtd.pgwire.lexer import Reader, tokenize
from rtd.pgwire.settings import offset_zone
from rtd.sql.names import quote
from rtd.sql.statement import Reference, StatementError

Assignments = Sequence[tuple[str, str | None]]
"""Names of settings with their values, in which `None` stands for the default."""
Options = dict[str, str | Sequence[str] | None]

_READING = frozenset({"select", "values", "table", "with", "explain", "("})
_WRITING = re.compile(r"\b(?:into|update|delete)\b", re.IGNORECASE)
_PLAIN_NAME = re.compile(r"[a-z_][a-z0-9_]*")
_SPELLED_OUT = {
    "time zone": "timezone",
    "transaction isolation level": "transaction_isolation",
    "session authorization": "session_authorization",
}


class Command:
    """One statement."""


class Empty(Command):
    pass


@dataclass
class Query(Command):
    text: str
    may_write: bool


@dataclass
class Set(Command):
    assignments: Assignments
    is_local: bool = False
    tag: str = "SET"


class ResetAll(Command):
    pass


@dataclass
class Show(Command):
    name: str | None
    """`None` stands for ALL, here and in the commands below."""


@dataclass
class Begin(Command):
    modes: Assignments
    tag: str


@dataclass
class End(Command):
    commits: bool
    chains: bool


@dataclass
class Savepoint(Command):
    name: str


@dataclass
class Release(Command):
    name: str


@dataclass
class RollbackTo(Command):
    name: str


class DiscardAll(Command):
    pass


@dataclass
class Needless(Command):
    """Asks for what is so already, as UNLISTEN does where nobody can listen."""

    tag: str


@dataclass
class Prepare(Command):
    name: str
    types: list[str]
    query: Query


@dataclass
class Execute(Command):
    name: str
    arguments: list[str]


@dataclass
class Deallocate(Command):
    name: str | None


@dataclass
class Declare(Command):
    name: str
    query: Query
    is_binary: bool
    with_hold: bool


@dataclass
class Fetch(Command):
    name: str
    count: int | None
    only_moves: bool


@dataclass
class Close(Command):
    name: str | None


@dataclass
class CopyFrom(Command):
    table: Reference
    columns: list[str] | None
    options: Options


@dataclass
class CopyTo(Command):
    query: Query
    options: Options


def parse(statement: str) -> Command:
    """Parse one of the statements that `lexer.split` gives."""
    reader = Reader(statement)
    keyword = reader.take().keyword or ""
    if keyword not in _PARSERS:
        return _query(statement)
    command = _PARSERS[keyword](reader)
    if not reader.is_at_end:
        raise reader.error()
    return command


def _query(text: str) -> Query:
    return Query(text, _may_write(text))


def _may_write(text: str) -> bool:
    tokens = tokenize(text)
    if (first := next(tokens, None)) is None:
        raise StatementError('syntax error at or near ")"', SYNTAX_ERROR)
    if first.keyword not in _READING:
        return True
    if not _WRITING.search(text):
        return False
    # A query may have an INTO, and a WITH or an EXPLAIN may lead up to a write.
    signs = ("into", "set", "delete") if first.keyword in ("with", "explain") else ("into",)
    pairs = pairwise(token.keyword for token in chain([first], tokens))
    return any(keyword in signs and before not in ("as", ".") for before, keyword in pairs)


def _set(reader: Reader) -> Command:
    if reader.accept("session characteristics as transaction"):
        return Set([(f"default_{name}", value) for name, value in _modes(reader)])
    if reader.accept("constraints"):
        raise UnsupportedError("SET CONSTRAINTS is not supported: each statement is checked by itself")
    is_local = False
    if reader.peek(1).keyword not in ("authorization", ".", "=", "to"):
        is_local = reader.accept("session", "local") == "local"
    if reader.accept("transaction snapshot"):
        raise UnsupportedError("SET TRANSACTION SNAPSHOT is not supported: each statement sees a moment of its own")
    if reader.accept("transaction"):
        return Set(_modes(reader), is_local=True)
    if reader.accept("time zone"):
        return Set([("timezone", _time_zone(reader))], is_local)
    name = _setting_name(reader)
    if not reader.accept("to", "="):
        if name not in ("names", "schema", "role", "session_authorization"):
            raise reader.error()
        name = {"names": "client_encoding", "schema": "search_path"}.get(name, name)
    if reader.peek(1).kind == "end" and reader.accept("default"):
        return Set([(name, None)], is_local)
    values = [reader.constant()]
    while reader.accept(","):
        values.append(reader.constant())
    if name == "search_path":
        values = [value if _PLAIN_NAME.fullmatch(value) and value != "default" else quote(value) for value in values]
    return Set([(name, ", ".join(values))], is_local)


def _setting_name(reader: Reader) -> str:
    if phrase := reader.accept(*_SPELLED_OUT):
        return _SPELLED_OUT[phrase]
    return ".".join(reader.names(".")).lower()


def _time_zone(reader: Reader) -> str | None:
    if reader.accept("local", "default"):
        return None
    if not reader.accept("interval"):
        return reader.constant()
    offset = reader.constant()
    reader.accept("hour to minute", "hour")
    if not (clock := re.fullmatch(r"([-+]?)([0-9]{1,2})(?::([0-5][0-9])(?::00)?| hours?)?", offset)):
        raise UnsupportedError(f"the time zone {offset!r} is not supported; name one, such as 'Asia/Kolkata'")
    minutes = 60 * int(clock[2]) + int(clock[3] or 0)
    return offset_zone(-minutes if clock[1] == "-" else minutes)


def _modes(reader: Reader) -> Assignments:
    modes = []
    while not reader.is_at_end:
        if reader.accept("isolation level"):
            level = reader.expect("read committed", "read uncommitted", "repeatable read", "serializable")
            modes.append(("transaction_isolation", level))
        elif mode := reader.accept("read only", "read write"):
            modes.append(("transaction_read_only", "on" if mode == "read only" else "off"))
        else:
            mode = reader.expect("deferrable", "not deferrable")
            modes.append(("transaction_deferrable", "on" if mode == "deferrable" else "off"))
        reader.accept(",")
    return modes


def _reset(reader: Reader) -> Command:
    return ResetAll() if reader.accept("all") else Set([(_setting_name(reader), None)], tag="RESET")


def _begin(reader: Reader) -> Command:
    reader.accept("work", "transaction")
    return Begin(_modes(reader), "BEGIN")


def _start(reader: Reader) -> Command:
    reader.expect("transaction")
    return Begin(_modes(reader), "START TRANSACTION")


def _end(reader: Reader, *, commits: bool) -> Command:
    if reader.accept("prepared"):
        raise _no_two_phases()
    reader.accept("work", "transaction")
    if not commits and reader.accept("to"):
        return RollbackTo(_savepoint_name(reader))
    return End(commits, reader.accept("and chain", "and no chain") == "and chain")


def _savepoint_name(reader: Reader) -> str:
    if reader.peek(1).kind != "end":
        reader.accept("savepoint")
    return reader.name()


def _no_two_phases() -> UnsupportedError:
    return UnsupportedError("two-phase commit is not supported: each statement takes effect at once")


def _discard(reader: Reader) -> Command:
    what = reader.expect("all", "plans", "sequences", "temp", "temporary")
    return DiscardAll() if what == "all" else Needless(f"DISCARD {what.upper().removesuffix('ORARY')}")


def _unlisten(reader: Reader) -> Command:
    if not reader.accept("*"):
        reader.name()
    return Needless("UNLISTEN")


def _listen(reader: Reader) -> Command:
    raise UnsupportedError("LISTEN and NOTIFY are not supported; follow a table's changes with rtd's own client")


def _prepare(reader: Reader) -> Command:
    if reader.peek().keyword == "transaction" and reader.peek(1).is_string:
        raise _no_two_phases()
    name = reader.name()
    types = reader.enclosed() if reader.accept("(") else []
    reader.expect("as")
    return Prepare(name, types, _query(reader.rest()))


def _execute(reader: Reader) -> Command:
    return Execute(reader.name(), reader.enclosed() if reader.accept("(") else [])


def _deallocate(reader: Reader) -> Command:
    if reader.peek(1).kind != "end":
        reader.accept("prepare")
    return Deallocate(None if reader.accept("all") else reader.name())


def _declare(reader: Reader) -> Command:
    name = reader.name()
    traits = set(iter(lambda: reader.accept("binary", "asensitive", "insensitive", "no scroll", "scroll"), None))
    if "scroll" in traits:
        raise UnsupportedError("SCROLL is not supported: a cursor only moves forward")
    reader.expect("cursor")
    with_hold = reader.accept("with hold", "without hold") == "with hold"
    reader.expect("for")
    if (query := _query(reader.rest())).may_write:
        raise StatementError("a cursor takes a query that only reads", "42P11")
    return Declare(name, query, "binary" in traits, with_hold)


def _fetch(reader: Reader, *, only_moves: bool) -> Command:
    count: int | None = 1
    if reader.peek(1).kind != "end":
        if direction := reader.accept("prior", "first", "last", "absolute", "relative", "backward", "-"):
            raise StatementError(f"cursor can only scan forward, by NEXT, FORWARD or ALL, not by {direction}", "55000")
        reader.accept("next", "forward")
        if reader.accept("all"):
            count = None
        elif reader.peek().kind == "number":
            if not re.fullmatch(r"[0-9]{1,18}", reader.peek().text):
                raise reader.error()
            count = int(reader.take().text)
        reader.accept("from", "in")
    if count == 0:
        raise StatementError("cursor can only scan forward, so it cannot fetch its current row again", "55000")
    return Fetch(reader.name(), count, only_moves)


def _copy(reader: Reader) -> Command:
    if reader.accept("("):
        query = _query(",".join(reader.enclosed()))
        reader.expect("to")
        return CopyTo(query, _copy_options(reader, []))
    given: list[tuple[str, str | Sequence[str] | None]] = [("format", "binary")] if reader.accept("binary") else []
    table = reader.names(".")
    if len(table) > 3:
        raise StatementError("improper qualified name (too many dotted names)", SYNTAX_ERROR)
    columns = _column_list(reader) if reader.accept("(") else None
    if reader.expect("from", "to") == "from":
        return CopyFrom(tuple(table[-2:]), columns, _copy_options(reader, given))
    text = f"SELECT {', '.join(map(quote, columns)) if columns else '*'} FROM {'.'.join(map(quote, table))}"
    return CopyTo(Query(text, may_write=False), _copy_options(reader, given))


def _column_list(reader: Reader) -> list[str]:
    columns = reader.names(",")
    reader.expect(")")
    return columns


def _copy_options(reader: Reader, given: list[tuple[str, str | Sequence[str] | None]]) -> Options:
    if reader.peek().is_string or reader.accept("program"):
        raise StatementError("COPY cannot use the daemon's files or programs; use STDIN, STDOUT or \\copy", "42501")
    reader.expect("stdin", "stdout")
    if reader.accept("using delimiters", "delimiters"):
        given.append(("delimiter", reader.constant()))
    reader.accept("with")
    if reader.accept("("):
        given.append(_copy_option(reader))
        while reader.expect(",", ")") == ",":
            given.append(_copy_option(reader))
    else:
        while not reader.is_at_end and reader.peek().keyword != "where":
            given.append(_old_copy_option(reader))
    if reader.accept("where"):
        raise UnsupportedError("COPY with WHERE is not supported; leave the rows out before they are sent")
    if len(options := dict(given)) < len(given):
        raise StatementError("conflicting or redundant options", SYNTAX_ERROR)
    return options


def _copy_option(reader: Reader) -> tuple[str, str | Sequence[str] | None]:
    name = reader.name()
    if reader.peek().text in (",", ")"):
        return name, None
    if reader.accept("("):
        return name, _column_list(reader)
    return name, reader.accept("*") or reader.constant()


def _old_copy_option(reader: Reader) -> tuple[str, str | Sequence[str] | None]:
    if name := reader.accept("binary", "csv"):
        return "format", name
    if name := reader.accept("header", "freeze"):
        return name, None
    if name := reader.accept("force quote", "force not null", "force null"):
        return name.replace(" ", "_"), reader.accept("*") or reader.names(",")
    name = reader.expect("delimiter", "null", "quote", "escape", "encoding")
    reader.accept("as")
    return name, reader.constant()


_PARSERS: dict[str, Callable[[Reader], Command]] = {
    "set": _set,
    "reset": _reset,
    "show": lambda reader: Show(None if reader.accept("all") else _setting_name(reader)),
    "begin": _begin,
    "start": _start,
    "commit": lambda reader: _end(reader, commits=True),
    "end": lambda reader: _end(reader, commits=True),
    "rollback": lambda reader: _end(reader, commits=False),
    "abort": lambda reader: _end(reader, commits=False),
    "savepoint": lambda reader: Savepoint(reader.name()),
    "release": lambda reader: Release(_savepoint_name(reader)),
    "discard": _discard,
    "listen": _listen,
    "notify": _listen,
    "unlisten": _unlisten,
    "prepare": _prepare,
    "execute": _execute,
    "deallocate": _deallocate,
    "declare": _declare,
    "fetch": lambda reader: _fetch(reader, only_moves=False),
    "move": lambda reader: _fetch(reader, only_moves=True),
    "close": lambda reader: Close(None if reader.accept("all") else reader.name()),
    "copy": _copy,
}
