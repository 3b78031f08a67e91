"""Keeps storage credentials out of logs and replies, where other libraries' error messages might put them."""

import os
import re
from collections.abc import Iterator, Mapping
from typing import Any

from rtd.server.config import Config

_SECRET_NAME = re.compile(r"secret|token|password|passphrase|credential|connection_string|key$", re.IGNORECASE)
_SECRET_VARIABLES = ("AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN")
_URL_PASSWORD = r"(?<=://)[^/\s:@]*:[^/\s]*(?=@)"
# Hiding anything shorter would garble ordinary words.
_SECRET_LENGTH_MIN = 8


class Redactor:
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
