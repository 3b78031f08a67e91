"""The daemon's settings. Flags beat `RTD_*` variables, which beat the TOML file."""

import difflib
import ipaddress
import os
import re
import tomllib
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, PrivateAttr, ValidationError, model_validator

from rtd.engine import EngineSettings
from rtd.errors import InvalidInputError
from rtd.sources.kinds import parse_source
from rtd.sources.source import SourceSettings
from rtd.units import GIB, MIB, format_size, parse_duration, parse_size

# The settings that systemd's `LoadCredential=` can supply, and the credential's name for each.
_CREDENTIALS = {"tokens_file": "tokens", "tls_cert": "tls_cert", "tls_key": "tls_key"}


class Address(NamedTuple):
    host: str
    port: int

    @property
    def is_loopback(self) -> bool:
        try:
            return ipaddress.ip_address(self.host).is_loopback
        except ValueError:
            return self.host == "localhost"

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


def _address(value: object) -> Address:
    match = re.fullmatch(r"(?:\[([0-9a-f:.]+)\]|([a-z0-9._-]+)):([0-9]{1,5})", str(value).lower())
    if not match or int(match[3]) > 65535:
        raise ValueError(f"{value!r} is not an address; write it like 127.0.0.1:8470 or [::1]:8470")
    return Address(match[1] or match[2], int(match[3]))


def _size(least: int) -> Callable[[object], int]:
    def parse(value: object) -> int:
        size = parse_size(str(value))
        if size < least:
            raise ValueError(f"{value!r} is too small; give at least {format_size(least)}")
        return size

    return parse


def _duration(value: object) -> float:
    return parse_duration(str(value))


def _period(value: object) -> float:
    if not (seconds := _duration(value)):
        raise ValueError("cannot be zero; write it like 500ms or 10s")
    return seconds


def _lower(value: object) -> str:
    return str(value).lower()


def _place(value: object) -> str:
    if not isinstance(value, str | Path) or not value or "\0" in str(value):
        raise ValueError('must be a path, such as "/var/lib/rtd/data"')
    return str(value) if "://" in str(value) else os.path.abspath(os.path.expanduser(value))


def _local_path(value: object) -> str:
    if "://" in (place := _place(value)):
        raise ValueError("must be a path on this machine, not a URL")
    return place


def _host_names(value: object) -> tuple[str, ...]:
    names = value.split(",") if isinstance(value, str) else value
    if not isinstance(names, list | tuple) or not all(re.fullmatch(r" *[\w.-]+ *", str(name)) for name in names):
        raise ValueError('must be host names without ports, such as ["rtd.internal"]')
    return tuple(str(name).strip().lower() for name in names)


def _sources(value: object) -> dict[str, SourceSettings]:
    if not isinstance(value, Mapping):
        raise ValueError("must be [sources.NAME] tables in the configuration file")
    return {name: parse_source(name, document) for name, document in value.items()}


_LocalPath = Annotated[Path, BeforeValidator(_local_path)]
_Period = Annotated[float, BeforeValidator(_period)]
_LogLevel = Annotated[Literal["debug", "info", "warning", "error"], BeforeValidator(_lower)]


class Config(BaseModel):
    """The keys of docs/configuration.md. Once parsed, sizes are bytes and durations are seconds."""

    model_config = ConfigDict(extra="forbid", frozen=True, hide_input_in_errors=True)

    warehouse: Annotated[str, BeforeValidator(_place)] = Field("rtd-data/warehouse", validate_default=True, repr=False)
    state_dir: _LocalPath = Field(Path("rtd-data/state"), validate_default=True)
    storage: dict[str, Any] = Field(default_factory=dict, repr=False)
    sources: Annotated[dict[str, SourceSettings], BeforeValidator(_sources)] = Field(default_factory=dict, repr=False)

    memory: Annotated[int, BeforeValidator(_size(16 * MIB))] = GIB
    commit_interval: _Period = 10.0
    wal_limit: Annotated[int, BeforeValidator(_size(MIB))] = 4 * GIB
    changes_retention: Annotated[float, BeforeValidator(_duration)] = 3600.0
    write_wait: _Period = 10.0
    stop_timeout: _Period = 60.0
    iceberg: Annotated[Literal["v3", "v2", "off"], BeforeValidator(_lower)] = "off"

    listen: Annotated[Address, BeforeValidator(_address)] = Address("127.0.0.1", 8470)
    postgres_listen: Annotated[Address | None, BeforeValidator(_address)] = None
    client_timeout: _Period = 30.0
    tokens_file: _LocalPath | None = None
    tls_cert: _LocalPath | None = None
    tls_key: _LocalPath | None = None
    allow_open: bool = False
    allowed_hosts: Annotated[tuple[str, ...], BeforeValidator(_host_names)] = ()
    log_level: _LogLevel = "info"

    _path: Path | None = PrivateAttr(None)
    _flags: Mapping[str, str | bool | None] = PrivateAttr(default_factory=dict)

    @model_validator(mode="after")
    def _check_together(self) -> Self:
        for key, address in (("listen", self.listen), ("postgres_listen", self.postgres_listen)):
            if address and not (address.is_loopback or self.tokens_file or self.allow_open):
                raise _KeyedError(
                    key,
                    f"anyone who can reach {address} could read and drop every table; "
                    "set tokens_file, or listen on 127.0.0.1, or accept that with allow_open = true",
                )
        if bool(self.tls_cert) != bool(self.tls_key):
            given, missing = ("tls_cert", "tls_key") if self.tls_cert else ("tls_key", "tls_cert")
            raise _KeyedError(given, f"is half of a pair; set {missing} as well")
        return self

    def engine_settings(self) -> EngineSettings:
        return EngineSettings(
            warehouse=self.warehouse,
            state_dir=self.state_dir,
            memory_bytes=self.memory,
            commit_interval_s=self.commit_interval,
            log_bytes_max=self.wal_limit,
            changes_retention_s=self.changes_retention,
            write_wait_s=self.write_wait,
            stop_timeout_s=self.stop_timeout,
            iceberg=self.iceberg,
            storage_options=self.storage,
        )

    def read_again(self) -> "Config":
        """The settings as their sources have them now."""
        return load_config(self._path, self._flags)


class _KeyedError(ValueError):
    """A fault between several settings, laid at the door of one."""

    def __init__(self, key: str, message: str) -> None:
        super().__init__(message)
        self.key = key


class _Setting(NamedTuple):
    value: object
    origin: str


def load_config(path: Path | None, flags: Mapping[str, str | bool | None]) -> Config:
    """Gather the settings. A flag that is None was not given. An `InvalidInputError` names the place and the fix."""
    if path is None and os.environ.get("RTD_CONFIG"):
        path = Path(os.environ["RTD_CONFIG"])
    settings = _from_credentials() | (_from_file(path) if path else {}) | _from_environment() | _from_flags(flags)
    try:
        config = Config.model_validate({key: setting.value for key, setting in settings.items()})
    except ValidationError as invalid:
        raise InvalidInputError("\n".join(_explain(error, settings) for error in invalid.errors())) from None
    config._path = path
    config._flags = dict(flags)
    return config


def _from_credentials() -> dict[str, _Setting]:
    if not (folder := os.environ.get("CREDENTIALS_DIRECTORY")):
        return {}
    files = {key: Path(folder, name) for key, name in _CREDENTIALS.items()}
    return {key: _Setting(file, f"the credential {file.name}") for key, file in files.items() if file.exists()}


def _from_file(path: Path) -> dict[str, _Setting]:
    try:
        document = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise InvalidInputError(f"cannot read the configuration {path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise InvalidInputError(f"{path}: not UTF-8; save it in that encoding") from None
    except tomllib.TOMLDecodeError as error:
        raise InvalidInputError(f'{path}: {error}; write each setting like memory = "1GiB"') from None
    storage = document.get("storage")
    if isinstance(storage, dict) and (misplaced := sorted(storage.keys() & Config.model_fields.keys())):
        raise InvalidInputError(f"{path}: storage.{misplaced[0]}: not a storage option; move it above [storage]")
    return {key: _Setting(value, f"{path}: {key}") for key, value in document.items()}


def _from_environment() -> dict[str, _Setting]:
    # Other RTD_* names are left alone: the client has some, and Kubernetes makes more for a service named rtd.
    names = {key: f"RTD_{key.upper()}" for key in Config.model_fields}
    return {key: _Setting(os.environ[name], name) for key, name in names.items() if os.environ.get(name)}


def _from_flags(flags: Mapping[str, str | bool | None]) -> dict[str, _Setting]:
    return {key: _Setting(value, "--" + key.replace("_", "-")) for key, value in flags.items() if value is not None}


def _explain(error: Mapping[str, Any], settings: Mapping[str, _Setting]) -> str:
    cause = error.get("ctx", {}).get("error")
    key = cause.key if isinstance(cause, _KeyedError) else error["loc"][0]
    match error["type"]:
        case "extra_forbidden":
            close = difflib.get_close_matches(key, Config.model_fields, n=1)
            hint = f"did you mean {close[0]}?" if close else f"the settings are {', '.join(Config.model_fields)}"
            fix = f"no such setting; {hint}"
        case "bool_parsing" | "bool_type":
            fix = "must be true or false"
        case "dict_type":
            fix = f"must be a [{key}] table in the configuration file"
        case _:
            fix = str(cause or error["msg"].removeprefix("Input "))
    return f"{settings[key].origin}: {fix}"
