"""What Debezium sends for a large value that an update left alone, and PostgreSQL therefore did not log."""

import base64
import hashlib
import json
import uuid
from functools import lru_cache
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from rtd.sources.debezium.runs import Values


def without_placeholders(values: Values, placeholder: str) -> tuple[Values, NDArray[np.bool_]]:
    """The values with null for each placeholder, and where those were."""
    texts, lists = _forms(placeholder)
    if isinstance(values, list):
        forms = (*texts, *lists, {placeholder: placeholder})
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
def _forms(text: str) -> tuple[list[str], list[list[Any]]]:
    """For text, bytea and hstore; and for arrays of text, bytea, integers and UUIDs."""
    data = text.encode()
    encoded = base64.b64encode(data).decode()
    hstore = json.dumps({text: text}, separators=(",", ":"), ensure_ascii=False)
    named = uuid.UUID(bytes=hashlib.md5(data, usedforsecurity=False).digest(), version=3)
    return [text, encoded, hstore], [[text], [encoded], np.frombuffer(data, np.int8).tolist(), [str(named)]]
