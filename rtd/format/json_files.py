"""Reading Paimon's JSON files into typed values, with errors that say what is wrong with a damaged one."""

import json
from collections.abc import Collection
from typing import Any, TypeVar

import msgspec

from rtd.errors import CorruptionError

T = TypeVar("T")


def decode_json(data: bytes, shape: type[T], what: str, *, checked_keys: Collection[str] = ()) -> T:
    """Decode a file that holds one JSON object. `what` says what the file should be, as in "a Paimon schema".

    A member that is null counts as absent, as it does in Java. A misspelling of one of `checked_keys` is refused.
    """
    try:
        # Unlike msgspec's parser, this one takes a byte-order mark and NaN, and gives the line of a fault.
        members = msgspec.convert(json.loads(data), dict[str, Any])
        check_spelling(members, checked_keys)
        return msgspec.convert({key: value for key, value in members.items() if value is not None}, shape)
    except json.JSONDecodeError as error:
        fault = f"its JSON is broken at line {error.lineno}, column {error.colno}" if data else "it is empty"
        raise CorruptionError(f"not {what}: {fault}") from error
    except UnicodeError as error:
        raise CorruptionError(f"not {what}: it is not UTF-8 text") from error
    except (ValueError, RecursionError) as error:
        raise CorruptionError(f"not {what}: {error}") from error


def check_spelling(given: Collection[str], known: Collection[str]) -> None:
    """Refuse a key that is one letter away from a known key that is absent, since that is what a flipped bit makes.

    Other unknown keys are ignored, because later versions of Paimon add some.
    """
    for other in sorted(set(given).difference(known)):
        for key in sorted(set(known).difference(given)):
            if len(other) == len(key) and sum(ours != theirs for ours, theirs in zip(key, other, strict=True)) == 1:
                raise CorruptionError(f"it has {other!r} in place of {key!r}")
