"""A session's settings. Each is honoured, makes no difference, or takes only the value that rtd behaves by."""

import re
import zoneinfo
from collections.abc import Callable, Mapping, Sequence
from functools import cache, lru_cache
from typing import NamedTuple

from rtd.errors import TooLargeError, UnsupportedError
from rtd.pgwire.host import Limits
from rtd.pgwire.lexer import Token
from rtd.sql.listing import DEFAULT_DATABASE
from rtd.sql.statement import StatementError

Check = Callable[[str], str]
"""Gives a value as SHOW spells it. It raises a plain `ValueError` for one that makes no sense."""

_MILLISECONDS = {"d": 86_400_000, "h": 3_600_000, "min": 60_000, "s": 1000, "ms": 1, "us": 0.001, "": 1}
_DURATION = re.compile(r"\s*([0-9]{1,12}(?:\.[0-9]*)?)\s*(d|h|min|s|ms|us|)\s*")
_HOURS_EAST = re.compile(r"[-+]?[0-9]{1,2}(?:\.[0-9]*)?")
_POSIX_OFFSET = re.compile(r"(?:utc|gmt|<[-+][0-9:]+>)?([-+]?)([0-9]{1,2})(?::([0-5][0-9]))?")
_OFFSET_HOURS_MAX = 15
_PATH_ENTRY = re.compile(r'\s*("(?:[^"]|"")*"|[^\s,"]+)\s*(?:,|$)')
_CUSTOM_NAME = re.compile(r"[a-z_][a-z0-9_$]{0,62}(?:\.[a-z_][a-z0-9_$]{0,62}){1,3}")
_MESSAGE_LEVELS = ("debug5", "debug4", "debug3", "debug2", "debug1", "debug", "log", "notice", "warning", "error")
_OF_TRANSACTION = ("transaction_isolation", "transaction_read_only", "transaction_deferrable")


def _boolean(value: str) -> str:
    if value.lower() in ("on", "true", "t", "yes", "y", "1"):
        return "on"
    if value.lower() in ("off", "false", "f", "no", "n", "0"):
        return "off"
    raise ValueError


def _one_of(*choices: str) -> Check:
    return lambda value: choices[choices.index(value.lower())]


def _only(kept: str, spell: Check = str.lower) -> Check:
    def check(value: str) -> str:
        if spell(value) != kept:
            raise UnsupportedError(f"rtd takes only {kept!r}")
        return kept

    return check


def _milliseconds(value: str) -> int:
    if not (match := _DURATION.fullmatch(value)) or (ms := round(float(match[1]) * _MILLISECONDS[match[2]])) >= 2**31:
        raise ValueError
    return ms


def _duration(value: str) -> str:
    ms = _milliseconds(value)
    return next(f"{ms // size}{unit}" for unit, size in _MILLISECONDS.items() if not ms % size) if ms else "0"


def _encoding(value: str) -> str:
    name = re.sub("[^a-z0-9]", "", value.lower())
    if name not in ("utf8", "unicode", "sqlascii"):
        raise UnsupportedError("rtd speaks only UTF8")
    return "SQL_ASCII" if name == "sqlascii" else "UTF8"


def _date_style(value: str) -> str:
    words = re.findall(r"\w+", value.upper())
    if not set(words) <= {"ISO", "MDY", "DMY", "YMD"}:
        raise UnsupportedError("rtd writes dates only in the style ISO")
    return f"ISO, {next((word for word in words if word != 'ISO'), 'MDY')}"


def _isolation(value: str) -> str:
    if value.lower() in ("repeatable read", "serializable"):
        raise UnsupportedError("each statement sees a moment of its own, so the level is always READ COMMITTED")
    return _one_of("read committed", "read uncommitted")(value)


@cache
def time_zones() -> dict[str, str]:
    """The names of the time zones, by their lower case. The first call reads the disk."""
    return {name.lower(): name for name in zoneinfo.available_timezones() - {"localtime", "Factory"} | {"UTC"}}


def offset_zone(minutes_east: int) -> str:
    """A fixed offset as PostgreSQL names it, such as `<+05:30>-05:30`."""
    clock = "{:02}:{:02}".format(*divmod(abs(minutes_east), 60))
    return f"<-{clock}>+{clock}" if minutes_east < 0 else f"<+{clock}>-{clock}"


def _time_zone(value: str) -> str:
    """A bare number counts hours to the east. All other offsets follow POSIX, and count to the west."""
    if _HOURS_EAST.fullmatch(value) and (minutes_east := float(value) * 60).is_integer():
        value = offset_zone(int(minutes_east))
    name = value.lower()
    if offset := _POSIX_OFFSET.fullmatch(name):
        hours = int(offset[2])
        if offset[3] in (None, "00"):
            name = f"etc/gmt{offset[1] or '+'}{hours}" if hours else "utc"
        elif hours < _OFFSET_HOURS_MAX:
            return value.upper()
    if name not in time_zones():
        raise StatementError("name a time zone, such as 'Asia/Kolkata', or give hours and minutes", "22023")
    return time_zones()[name]


@lru_cache(64)
def _schemas(path: str) -> tuple[str, ...]:
    """The databases that a search path names. Tools look in `$user` and `public`, so both lead to the default one."""
    names = []
    at = 0
    while at < len(path.rstrip()):
        if not (entry := _PATH_ENTRY.match(path, at)):
            raise ValueError
        names.append(Token("name" if entry[1].startswith('"') else "word", entry[1], 0).value)
        at = entry.end()
    found = [
        DEFAULT_DATABASE if name == "$user" else name for name in names if name not in ("", "pg_catalog", "pg_temp")
    ]
    return tuple(dict.fromkeys([*found, DEFAULT_DATABASE] if "public" in found else found))


def _search_path(value: str) -> str:
    _schemas(value)
    return value


class _Setting(NamedTuple):
    name: str
    default: str
    check: Check | None = None
    """Without one, it cannot be changed."""


# The client is told of these at the start, and whenever they change.
_REPORTED = (
    _Setting("application_name", "", str),
    _Setting("client_encoding", "UTF8", _encoding),
    _Setting("DateStyle", "ISO, MDY", _date_style),
    _Setting("default_transaction_read_only", "off", _boolean),
    _Setting("in_hot_standby", "off"),
    _Setting("integer_datetimes", "on"),
    _Setting("IntervalStyle", "postgres", _only("postgres")),
    _Setting("is_superuser", "off"),
    _Setting("server_encoding", "UTF8"),
    _Setting("server_version", "16.4"),
    _Setting("session_authorization", ""),
    _Setting("standard_conforming_strings", "on", _only("on", _boolean)),
    _Setting("TimeZone", "UTC", _time_zone),
)
_HONOURED = (
    _Setting("client_min_messages", "notice", _one_of(*_MESSAGE_LEVELS)),
    _Setting("default_transaction_isolation", "read committed", _isolation),
    _Setting("idle_in_transaction_session_timeout", "0", _duration),
    _Setting("idle_session_timeout", "0", _duration),
    _Setting("search_path", f'"{DEFAULT_DATABASE}"', _search_path),
    _Setting("statement_timeout", "0", _duration),
    _Setting("transaction_isolation", "read committed", _isolation),
    _Setting("transaction_read_only", "off", _boolean),
)
_FIXED = (
    _Setting("array_nulls", "on", _only("on", _boolean)),
    _Setting("block_size", "8192"),
    _Setting("bytea_output", "hex", _only("hex")),
    _Setting("default_table_access_method", "heap", _only("heap")),
    _Setting("default_tablespace", "", _only("")),
    _Setting("default_with_oids", "off", _only("off", _boolean)),
    _Setting("lc_collate", "C"),
    _Setting("lc_ctype", "C"),
    _Setting("lc_numeric", "C", _only("C", str.upper)),
    _Setting("lc_time", "C", _only("C", str.upper)),
    _Setting("max_connections", ""),
    _Setting("max_identifier_length", "63"),
    _Setting("max_index_keys", "32"),
    _Setting("max_prepared_transactions", "0"),
    _Setting("role", "none", _only("none")),
    _Setting("server_version_num", "160004"),
    _Setting("transaction_timeout", "0", _only("0", _duration)),
    _Setting("transform_null_equals", "off", _only("off", _boolean)),
)
_HARMLESS = (
    _Setting("check_function_bodies", "on", _boolean),
    _Setting("default_transaction_deferrable", "off", _boolean),
    _Setting("escape_string_warning", "on", _boolean),
    _Setting("extra_float_digits", "1", lambda value: str(int(value))),
    _Setting("geqo", "on", _boolean),
    _Setting("jit", "off", _boolean),
    _Setting("lc_messages", "C", str),
    _Setting("lc_monetary", "C", str),
    _Setting("lock_timeout", "0", _duration),
    _Setting("maintenance_work_mem", "64MB", str),
    _Setting("max_parallel_workers_per_gather", "2", lambda value: str(int(value))),
    _Setting("plan_cache_mode", "auto", str),
    _Setting("random_page_cost", "4", str),
    _Setting("row_security", "on", _boolean),
    _Setting("synchronize_seqscans", "on", _boolean),
    _Setting("synchronous_commit", "on", str),
    _Setting("transaction_deferrable", "off", _boolean),
    _Setting("work_mem", "4MB", str),
    _Setting("xmloption", "content", _one_of("content", "document")),
    *(
        _Setting(f"enable_{plan}", "on", _boolean)
        for plan in ("bitmapscan", "hashagg", "hashjoin", "indexscan", "mergejoin", "nestloop", "seqscan", "sort")
    ),
)
_SETTINGS = {setting.name.lower(): setting for setting in (*_REPORTED, *_HONOURED, *_FIXED, *_HARMLESS)}


def spelling_of(name: str) -> str:
    """A setting's name as PostgreSQL capitalises it."""
    return _SETTINGS[name].name if name in _SETTINGS else name


class Snapshot(NamedTuple):
    """What has been set for the session, and for the transaction alone. Neither mapping is ever changed in place."""

    session: Mapping[str, str]
    local: Mapping[str, str]


class Settings:
    """Only the session's task uses it. `values` is replaced by each change, so a statement can hold on to it."""

    values: Mapping[str, str]

    def __init__(self, user: str, given: Mapping[str, str], limits: Limits) -> None:
        """`given` comes from the startup packet, and is what RESET goes back to."""
        self.is_mode_fixed = False
        """Whether a block has run a query, after which it cannot cease to be read-only."""
        self.snapshot = Snapshot({}, {})
        self._limits = limits
        self._told: Mapping[str, str] = {}
        self._defaults = {name: setting.default for name, setting in _SETTINGS.items()}
        self._defaults |= {"session_authorization": user, "max_connections": str(limits.sessions)}
        self._update()
        for name, value in given.items():
            self.set(name, value, is_local=False)
        self._defaults |= self.snapshot.session
        self.reset_all()

    @property
    def time_zone(self) -> str:
        return self.values["timezone"]

    @property
    def search_path(self) -> Sequence[str]:
        return _schemas(self.values["search_path"])

    @property
    def is_read_only(self) -> bool:
        return self.values["transaction_read_only"] == "on"

    def seconds(self, name: str) -> float:
        """A timeout, which is infinite if it is off."""
        return float("inf") if self.values[name] == "0" else _milliseconds(self.values[name]) / 1000

    def wants(self, severity: str) -> bool:
        return _MESSAGE_LEVELS.index(severity.lower()) >= _MESSAGE_LEVELS.index(self.values["client_min_messages"])

    def show(self, name: str) -> str:
        if name not in self.values:
            raise _unknown(name)
        return self.values[name]

    def set(self, name: str, value: str | None, is_local: bool) -> str:
        """Change a setting, without a value to its default, and return it as SHOW gives it."""
        name = name.lower()
        value = self._checked(name, value)
        if (name, value) == ("transaction_read_only", "off") and self.is_read_only and self.is_mode_fixed:
            raise StatementError("transaction read-write mode must be set before any query", "25001")
        session, local = self.snapshot
        if is_local or name in _OF_TRANSACTION:
            self.restore(Snapshot(session, {**local, name: value}))
        else:
            self.restore(Snapshot({**session, name: value}, {key: local[key] for key in local if key != name}))
        return value

    def reset_all(self) -> None:
        local = self.snapshot.local
        self.restore(Snapshot({}, {name: local[name] for name in _OF_TRANSACTION if name in local}))

    def fix_modes(self) -> None:
        """From here to the end of the transaction, its modes do not follow the session's defaults."""
        session, local = self.snapshot
        self.restore(Snapshot(session, {**local, **{name: self.values[name] for name in _OF_TRANSACTION}}))

    def drop_local(self) -> None:
        self.is_mode_fixed = False
        if self.snapshot.local:
            self.restore(Snapshot(self.snapshot.session, {}))

    def restore(self, snapshot: Snapshot) -> None:
        self.snapshot = snapshot
        self._update()

    def take_news(self) -> list[tuple[str, str]]:
        """The settings that the client must be told of, since it was last."""
        told = self._told
        if told is self.values:
            return []
        self._told = self.values
        names = (setting.name.lower() for setting in _REPORTED)
        return [(spelling_of(name), self.values[name]) for name in names if self.values[name] != told.get(name)]

    def _update(self) -> None:
        values = {**self._defaults, **self.snapshot.session}
        self.values = values | {name: values[f"default_{name}"] for name in _OF_TRANSACTION} | {**self.snapshot.local}

    def _checked(self, name: str, value: str | None) -> str:
        if name not in _SETTINGS:
            if not _CUSTOM_NAME.fullmatch(name):
                raise _unknown(name)
            if name not in self.values and len(self.values) - len(_SETTINGS) >= self._limits.custom_settings:
                raise TooLargeError(f"a session has at most {self._limits.custom_settings} settings of its own")
        default = self._defaults.get(name, "")
        if value is None or value == default:
            return default
        if len(value) > self._limits.setting_bytes:
            raise TooLargeError(f'the value of "{name}" passes the limit of {self._limits.setting_bytes} characters')
        if (check := _SETTINGS[name].check if name in _SETTINGS else str) is None:
            raise StatementError(f'parameter "{name}" cannot be changed', "55P02")
        try:
            return check(value)
        except UnsupportedError as error:
            raise UnsupportedError(f'"{value}" is not supported for "{spelling_of(name)}": {error}') from None
        except ValueError as error:
            hint = f"; {error}" if isinstance(error, StatementError) else ""
            message = f'invalid value for parameter "{spelling_of(name)}": "{value}"{hint}'
            raise StatementError(message, "22023") from None


def _unknown(name: str) -> StatementError:
    return StatementError(f'unrecognized configuration parameter "{name}"', "42704")
