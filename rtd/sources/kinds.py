"""The kinds of source. Each is imported on first use, since its driver is an extra."""

import difflib
import importlib
import re
from collections.abc import Mapping
from typing import Any

from pydantic import ValidationError

from rtd.errors import InvalidInputError, UnsupportedError
from rtd.sources.source import Source, SourceSettings

# Each value of the `type` setting, which also names the extra, has a module and a class.
_KINDS = {
    "postgres": ("rtd.sources.postgres.source", "PostgresSource"),
    "kafka": ("rtd.sources.kafka.source", "KafkaSource"),
}


def source_class(kind: object) -> type[Source[Any]]:
    if not isinstance(kind, str) or kind not in _KINDS:
        raise InvalidInputError(f"type: must be {' or '.join(map(repr, _KINDS))}")
    module, name = _KINDS[kind]
    try:
        found: type[Source[Any]] = getattr(importlib.import_module(module), name)
    except ModuleNotFoundError as error:
        raise UnsupportedError(f"type: {error.name} is missing; run pip install 'rtd-lake[{kind}]'") from None
    return found


def parse_source(name: str, document: object) -> SourceSettings:
    """One source's settings. An `InvalidInputError` names the key and the fix, and repeats no value."""
    if not re.fullmatch(r"[a-z][a-z0-9_]{0,39}", name):
        raise InvalidInputError(f"{name[:80]!r} cannot name a source: use up to 40 of a-z, 0-9 and _, from a letter")
    if not isinstance(document, Mapping):
        raise InvalidInputError(f'source {name}: must be a table of settings, such as type = "postgres"')
    try:
        model: type[SourceSettings] = source_class(document.get("type")).settings_type
        return model.model_validate(document)
    except ValidationError as invalid:
        problems = "; ".join(_explain(error, model) for error in invalid.errors())
        raise InvalidInputError(f"source {name}: {problems}") from None
    except InvalidInputError as error:
        raise type(error)(f"source {name}: {error}") from None


def _explain(error: Mapping[str, Any], model: type[SourceSettings]) -> str:
    key = ".".join(map(str, error["loc"]))
    if error["type"] == "extra_forbidden":
        close = difflib.get_close_matches(key, model.model_fields, n=1)
        return f"{key}: no such setting" + "".join(f", did you mean {near}?" for near in close)
    fix = "must be given" if error["type"] == "missing" else error.get("ctx", {}).get("error") or error["msg"]
    return f"{key}: {fix}" if key else str(fix)
