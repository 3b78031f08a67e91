"""The placeholder that Debezium sends for a large value that did not change, and that its database did not log."""

import base64
import hashlib
import json
import re
import uuid
from functools import lru_cache
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rtd.format.types import BINARIES, DataType
from rtd.rows.order import Mask
from rtd.sources.debezium.events import Values
from rtd.sources.debezium.options import EventOptions
from rtd.sources.debezium.schemas import Declared, member

# The hex digits of a shorter placeholder could be an ordinary text, so they count only in the mode that writes them.
_UNMISTAKABLE_BYTES_MIN = 8
# The elements of the PostgreSQL arrays that have a placeholder: by their column's type, and by their schema.
_ELEMENT_ROOTS = ("STRING", "VARCHAR", "CHAR", "BYTES", "INT", "BIGINT", "DATE")
_ELEMENT_TYPES = ("string", "bytes", "int32", "int64")
_ELEMENT_NAMES = ("", "io.debezium.data.Json", "io.debezium.data.Uuid", "io.debezium.time.Date")


def lacks_placeholder(kind: DataType, declared: Declared | None, options: EventOptions) -> bool:
    """Whether Debezium has no placeholder for the column's type, so that it sends null in place of one."""
    if kind.root in BINARIES:
        # Bytes lack one if they are sent as base64 text. Without a schema, the default mode looks just like `base64`.
        is_text = declared.type == "string" if declared else options.binary_mode == "base64-url-safe"
        return is_text and options.binary_mode in ("base64", "base64-url-safe")
    if kind.root != "ARRAY":
        return False
    if items := member(declared, "items"):
        return items.type not in _ELEMENT_TYPES or items.name not in _ELEMENT_NAMES
    return kind.children[0].type.root not in _ELEMENT_ROOTS


def without_placeholders(values: Values, options: EventOptions) -> tuple[Values, Mask]:
    """The values with null for each placeholder, and where those were."""
    texts, lists, maps = _forms(options)
    if isinstance(values, list):
        forms = (*texts, *lists, *maps)
        marks = [value in forms for value in values]
        return [None if mark else value for mark, value in zip(marks, values, strict=True)], np.array(marks, np.bool_)
    found = np.zeros(len(values), np.bool_)
    if pa.types.is_string(values.type):
        found = np.asarray(pc.is_in(values, pa.array(texts)))
    elif pa.types.is_list(values.type) and not pa.types.is_nested(values.type.value_type):
        joined = pc.binary_join(values.cast(pa.list_(pa.string())), ",")
        lengths = pc.list_value_length(values)
        for form in lists:
            same = pc.and_(pc.equal(joined, ",".join(map(str, form))), pc.equal(lengths, len(form)))
            found |= np.asarray(same.fill_null(False))
    return values.take(pa.array(np.arange(len(values)), mask=found)) if found.any() else values, found


@lru_cache(maxsize=16)
def _forms(options: EventOptions) -> tuple[list[str], list[list[Any]], list[dict[str, str]]]:
    """The placeholder as each type has it: the scalars, PostgreSQL's arrays, and hstore as a map."""
    data = options.placeholder_bytes
    text = data.decode(errors="replace")
    encoded = base64.b64encode(data).decode()
    named = uuid.UUID(bytes=hashlib.md5(data, usedforsecurity=False).digest(), version=3)
    texts = [text, _as_hstore(text)]
    # Oracle's and SQL Server's connectors take a setting that starts with `hex:` as it stands.
    for binary in (data, options.placeholder.encode()):
        texts += base64.b64encode(binary).decode(), base64.urlsafe_b64encode(binary).decode()
        if options.binary_mode == "hex" or len(binary) >= _UNMISTAKABLE_BYTES_MIN:
            texts.append(binary.hex())
    texts.append(options.placeholder)
    lists: list[list[Any]] = [[text], [encoded], np.frombuffer(data, np.int8).tolist(), [str(named)]]
    return list(dict.fromkeys(texts)), lists, [{text: text}]


def _as_hstore(text: str) -> str:
    """Debezium's JSON writer escapes control characters with capital hex digits."""
    document = json.dumps({text: text}, separators=(",", ":"), ensure_ascii=False)
    return re.sub(r"\\\\|\\u(00..)", lambda found: rf"\u{found[1].upper()}" if found[1] else found[0], document)
