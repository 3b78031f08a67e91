"""Who may do what to which table. These rules know no protocol, so HTTP, SQL and PostgreSQL's protocol share them."""

import hashlib
import hmac
import logging
import re
from dataclasses import dataclass
from enum import IntEnum
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from rtd.errors import ForbiddenError, InvalidInputError, NotFoundError, RtdError

log = logging.getLogger(__name__)

_TOKEN_LINE = re.compile(r"(read|write|admin)\s+([A-Za-z0-9._~+/=-]{16,})((?:\s+\S+)*)")
_PART = r"(\w[\w-]*)"
_TABLE_NAME = re.compile(rf"(?:{_PART}\.)?{_PART}")
_PATTERN = re.compile(rf"{_TABLE_NAME.pattern}|{_PART}\.\*")
_TABLE_FOLDER = re.compile(rf"(?<=/){_PART}\.db(?:/{_PART})?")


class Scope(IntEnum):
    """What a token allows. Each scope includes those before it."""

    PUBLIC = 0
    READ = 1
    WRITE = 2
    ADMIN = 3


class Rule(NamedTuple):
    """A scope on one table, on all tables of one database, or without either on everything."""

    scope: Scope
    database: str | None = None
    table: str | None = None


@dataclass(frozen=True)
class Grant:
    """All that one token allows. Tables are named as `database.name`, or as `name` in the database `default`."""

    rules: tuple[Rule, ...] = ()

    @cached_property
    def everywhere(self) -> Scope:
        """The scope that is limited to no table."""
        return max((rule.scope for rule in self.rules if rule.database is None), default=Scope.PUBLIC)

    @cached_property
    def anywhere(self) -> Scope:
        """The highest scope on any table."""
        return max((rule.scope for rule in self.rules), default=Scope.PUBLIC)

    @property
    def reads_everything(self) -> bool:
        """Only such a token is shown what concerns many tables at once, such as the sources."""
        return self.everywhere >= Scope.READ

    def scope_on(self, table: str) -> Scope:
        database, name = _parts(table)
        matching = (rule for rule in self.rules if rule.database in (None, database) and rule.table in (None, name))
        return max((rule.scope for rule in matching), default=Scope.PUBLIC)

    def may_read(self, table: str) -> bool:
        """Text that is no table's name, such as the label of a source's problem, is only for those who read all."""
        return self.reads_everything or (self.scope_on(table) >= Scope.READ and bool(_TABLE_NAME.fullmatch(table)))

    def check(self, needed: Scope, table: str) -> None:
        """Raise unless the scope on this table is enough. One that may not be read is said not to exist."""
        if not self.may_read(table):
            raise NotFoundError(f"there is no table {'.'.join(_parts(table))}")
        self.check_name(needed, table)

    def check_name(self, needed: Scope, table: str) -> None:
        """As `check`, for a table that is about to be created. The answer goes by the name, and so betrays nothing."""
        if (granted := self.scope_on(table)) < needed:
            raise self._refusal(needed, granted, ".".join(_parts(table)))

    def check_everywhere(self, needed: Scope) -> None:
        """Raise unless the token has this scope without a limit."""
        if self.everywhere < needed:
            raise self._refusal(needed, self.everywhere, "all tables")

    def check_anywhere(self, needed: Scope) -> None:
        """Raise unless the token has this scope on something."""
        if self.anywhere < needed:
            raise self._refusal(needed, self.anywhere, None)

    def message_of(self, error: RtdError) -> str:
        """What the token may be told of an error. Storage can fail at any table's folder while it lists them all."""
        if self.reads_everything or error.status < 500:
            return str(error)
        return _TABLE_FOLDER.sub(lambda at: at[0] if self.may_read(f"{at[1]}.{at[2] or ''}") else "...", str(error))

    def _refusal(self, needed: Scope, granted: Scope, place: str | None) -> ForbiddenError:
        on = f" on {place}" if place and self.everywhere < self.anywhere else ""
        has = granted.name.lower() if granted else "none"
        return ForbiddenError(f"this takes the {needed.name.lower()} scope{on}; the token has {has}")


NOTHING = Grant()
EVERYTHING = Grant((Rule(Scope.ADMIN),))


class Tokens:
    """The tokens at one moment. Making one reads their file. Without a file, everybody may do everything."""

    def __init__(self, path: Path | None) -> None:
        self.are_needed = path is not None
        self._grants = _read_grants(path) if path else {}

    def grant_of(self, token: str) -> Grant:
        """What the token allows, which is `NOTHING` if it is not known."""
        if not self.are_needed:
            return EVERYTHING
        # Digests have one length and all are compared, so the time taken says nothing about any token.
        offered = _digest(token)
        matches = [grant for digest, grant in self._grants.items() if hmac.compare_digest(digest, offered)]
        return matches[0] if matches else NOTHING


def _parts(table: str) -> tuple[str, str]:
    database, dot, name = table.partition(".")
    return (database, name) if dot else ("default", table)


def _digest(token: str) -> bytes:
    return hashlib.sha256(token.encode()).digest()


def _read_grants(path: Path) -> dict[bytes, Grant]:
    try:
        lines = path.read_text(encoding="utf-8-sig", errors="replace").splitlines()
        if path.stat().st_mode & 0o004:
            log.warning("every user of this machine can read the tokens in %s; run chmod o-r on it", path)
    except OSError as error:
        raise InvalidInputError(f"tokens_file: cannot read {path}: {error.strerror}") from None
    rules: dict[bytes, list[Rule]] = {}
    for number, line in enumerate(lines, start=1):
        if not (entry := line.partition("#")[0].strip()):
            continue
        # No error quotes the line, as it may well hold a secret.
        place = f"{path}, line {number}"
        if not (match := _TOKEN_LINE.fullmatch(entry)):
            raise InvalidInputError(
                f"{place}: write read, write or admin, a space, and a token of at least 16 letters, "
                "digits or ._~+/=- (openssl rand -hex 32 makes one)"
            )
        scope = Scope[match[1].upper()]
        limited = [_rule(scope, pattern, place) for pattern in match[3].split()]
        rules.setdefault(_digest(match[2]), []).extend(limited or [Rule(scope)])
    if not rules:
        log.warning("%s holds no token, so nobody is let in", path)
    return {digest: Grant(tuple(found)) for digest, found in rules.items()}


def _rule(scope: Scope, pattern: str, place: str) -> Rule:
    if not (match := _PATTERN.fullmatch(pattern)):
        raise InvalidInputError(f"{place}: after the token, name tables like shop.orders and databases like shop.*")
    return Rule(scope, match[3]) if match[3] else Rule(scope, match[1] or "default", match[2])
