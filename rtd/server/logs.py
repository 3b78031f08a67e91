"""Logging to standard error, without secrets, and in the journal's form when that is where it goes."""

import logging
import os
import re
import sys
from collections.abc import Iterator, Mapping
from datetime import UTC, datetime
from typing import Any

from rtd.server.config import Config

_SYSLOG_PRIORITIES = {logging.DEBUG: 7, logging.INFO: 6, logging.WARNING: 4, logging.ERROR: 3, logging.CRITICAL: 2}
# Messages quote users' text, which must neither forge a line nor steer a terminal.
_ESCAPES = {code: repr(chr(code))[1:-1] for code in (*range(0x20), *range(0x7F, 0xA0), 0x2028, 0x2029)}

_SECRET_NAME = re.compile(r"secret|token|password|passphrase|credential|connection_string|key$", re.IGNORECASE)
_SECRET_VARIABLES = ("AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN")
_URL_PASSWORD = r"(?<=://)[^/\s:@]*:[^/\s]*(?=@)"
# Hiding anything shorter would garble ordinary words.
_SECRET_LENGTH_MIN = 8


class Redactor:
    """Hides storage credentials in logs and replies, where other libraries' error messages might put them."""

    def __init__(self, config: Config) -> None:
        secrets = {*_secret_options(config.storage), *(os.environ.get(name, "") for name in _SECRET_VARIABLES)}
        secrets |= set(re.findall(r"=([^&]+)", config.warehouse.partition("?")[2]))
        literals = [re.escape(secret) for secret in secrets if len(secret) >= _SECRET_LENGTH_MIN]
        self._pattern = re.compile("|".join([_URL_PASSWORD, *sorted(literals, key=len, reverse=True)]))

    def __call__(self, text: str) -> str:
        return self._pattern.sub("***", text)


def _secret_options(options: Mapping[str, Any]) -> Iterator[str]:
    for name, value in options.items():
        if isinstance(value, Mapping):
            yield from _secret_options(value)
        elif isinstance(value, str) and _SECRET_NAME.search(name):
            yield value


class LineFormatter(logging.Formatter):
    def __init__(self, redact: Redactor, *, journal: bool) -> None:
        super().__init__()
        self._redact = redact
        self._journal = journal

    def format(self, record: logging.LogRecord) -> str:
        lines = [self._redact(f"{record.name}: {record.getMessage()}")]
        if record.exc_info:
            lines += ["  " + line for line in self._redact(self.formatException(record.exc_info)).split("\n")]
        if self._journal:
            prefix = f"<{_SYSLOG_PRIORITIES.get(record.levelno, 6)}>"
        else:
            time = datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds")
            prefix = f"{time.replace('+00:00', 'Z')} {record.levelname:<7} "
        return "\n".join(prefix + line.translate(_ESCAPES) for line in lines)


def start_logging(config: Config) -> None:
    handler = logging.StreamHandler(sys.stderr)
    handler.setFormatter(LineFormatter(Redactor(config), journal=_stderr_is_journal()))
    # Other libraries stay at warning, since botocore's debug messages hold credentials.
    logging.basicConfig(level=logging.WARNING, handlers=[handler], force=True)
    logging.captureWarnings(True)
    set_log_level(config.log_level)


def set_log_level(level: str) -> None:
    for package in ("rtd", "rtd_backends"):
        logging.getLogger(package).setLevel(level.upper())


def _stderr_is_journal() -> bool:
    if "JOURNAL_STREAM" not in os.environ:
        return False
    # The variable is inherited even when standard error has been redirected.
    stream = os.fstat(sys.stderr.fileno())
    return os.environ["JOURNAL_STREAM"] == f"{stream.st_dev}:{stream.st_ino}"
