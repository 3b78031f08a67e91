"""The options of COPY."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from rtd.sql.statement import StatementError

Option = str | Sequence[str] | None

_CSV_ONLY = ("quote", "escape", "force_quote", "force_null", "force_not_null")
_NOT_BINARY = ("delimiter", "null", *_CSV_ONLY)
_KNOWN = ("format", "header", "encoding", "freeze", "on_error", *_NOT_BINARY)
_UNSUPPORTED = ("default", "log_verbosity", "reject_limit", "oids")
_FLAGS = {"true": True, "on": True, "1": True, "false": False, "off": False, "0": False}
_MEANINGFUL_AFTER_BACKSLASH = b"\\.abcdefghijklmnopqrstuvwxyz0123456789"


@dataclass(frozen=True)
class CopyOptions:
    """The options of a COPY, checked. In a list of columns, `None` stands for them all."""

    format: str = "text"
    header: bool = False
    match_header: bool = False
    delimiter: bytes = b"\t"
    null: bytes = b"\\N"
    quote: bytes = b'"'
    escape: bytes = b'"'
    force_quote: tuple[str, ...] | None = ()
    force_null: tuple[str, ...] | None = ()
    force_not_null: tuple[str, ...] | None = ()

    @property
    def is_binary(self) -> bool:
        return self.format == "binary"

    @property
    def is_csv(self) -> bool:
        return self.format == "csv"

    @classmethod
    def of(cls, options: Mapping[str, Option]) -> "CopyOptions":
        """Names are in lower case, as in `format`, `header` and `force_null`. One without a value has `None`.

        A list of columns is a sequence of their names, or the string `*`.
        """
        form = _text(options, "format", "text").lower()
        _check_names(options, form)
        is_csv = form == "csv"
        match_header = str(options.get("header")).lower() == "match"
        quote = _character(options, "quote", '"')
        checked = cls(
            form,
            match_header or _flag(options, "header"),
            match_header,
            _character(options, "delimiter", "," if is_csv else "\t"),
            _text(options, "null", "" if is_csv else "\\N").encode(),
            quote,
            _character(options, "escape", quote.decode()),
            *(_columns(options, name) for name in ("force_quote", "force_null", "force_not_null")),
        )
        checked._check_together()
        return checked

    def _check_together(self) -> None:
        if self.is_binary and self.header:
            raise StatementError("cannot specify HEADER in BINARY mode", "0A000")
        if b"\n" in self.null or b"\r" in self.null:
            raise StatementError("COPY null representation cannot use newline or carriage return", "22023")
        if not self.is_csv and self.delimiter in _MEANINGFUL_AFTER_BACKSLASH:
            raise StatementError(f'COPY delimiter cannot be "{self.delimiter.decode()}"', "22023")
        if self.is_csv and self.delimiter == self.quote:
            raise StatementError("COPY delimiter and quote must be different", "22023")
        if self.delimiter in self.null:
            raise StatementError("COPY delimiter must not appear in the NULL specification", "0A000")
        if self.is_csv and self.quote in self.null:
            raise StatementError("CSV quote character must not appear in the NULL specification", "0A000")


def chosen_columns(option: str, chosen: Sequence[str] | None, names: Sequence[str]) -> list[bool]:
    """Whether an option such as FORCE_QUOTE names each column."""
    for name in chosen or ():
        if name not in names:
            raise StatementError(f'{option} column "{name}" not referenced by COPY', "42P10")
    return [chosen is None or name in chosen for name in names]


def _check_names(options: Mapping[str, Option], form: str) -> None:
    if form not in ("text", "csv", "binary"):
        raise StatementError(f'COPY format "{form}" not recognized', "22023")
    for name in options:
        if name in _UNSUPPORTED:
            raise StatementError(f"COPY's option {name.upper()} is not supported", "0A000")
        if name not in _KNOWN:
            raise StatementError(f'option "{name}" not recognized', "42601")
        if name in _CSV_ONLY and form != "csv":
            raise StatementError(f"COPY {name.upper()} is available only in CSV mode", "0A000")
        if name in _NOT_BINARY and form == "binary":
            raise StatementError(f"cannot specify {name.upper()} in BINARY mode", "42601")
    if _text(options, "encoding", "utf8").lower().replace("-", "") not in ("utf8", "unicode"):
        raise StatementError("COPY's ENCODING can only be UTF8", "0A000")
    if _text(options, "on_error", "stop").lower() != "stop":
        raise StatementError("COPY's ON_ERROR can only be stop", "0A000")
    # FREEZE only spares PostgreSQL a later vacuum, so there is nothing to do for it.
    _flag(options, "freeze")


def _text(options: Mapping[str, Option], name: str, default: str) -> str:
    value = options.get(name, default)
    if not isinstance(value, str):
        raise StatementError(f"{name} requires a parameter", "42601")
    return value


def _flag(options: Mapping[str, Option], name: str) -> bool:
    value = options.get(name, "false")
    flag = True if value is None else _FLAGS.get(str(value).lower())
    if flag is None:
        raise StatementError(f"{name} requires a Boolean value", "42601")
    return flag


def _character(options: Mapping[str, Option], name: str, default: str) -> bytes:
    character = _text(options, name, default).encode()
    if len(character) != 1:
        raise StatementError(f"COPY {name} must be a single one-byte character", "0A000")
    if character in b"\r\n\0":
        raise StatementError(f"COPY {name} cannot be newline, carriage return or NUL", "22023")
    return character


def _columns(options: Mapping[str, Option], name: str) -> tuple[str, ...] | None:
    value = options.get(name, ())
    if value == "*":
        return None
    if value is None or isinstance(value, str):
        raise StatementError(f'argument to option "{name}" must be a list of column names', "22023")
    return tuple(value)
