"""A snapshot, as `snapshot/snapshot-N` and tags hold it. Its appearance is the commit."""

import json
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Literal

from rtd.errors import CorruptionError

CommitKind = Literal["APPEND", "COMPACT", "OVERWRITE", "ANALYZE"]


@dataclass(frozen=True)
class Snapshot:
    id: int
    schema_id: int
    base_list: str
    delta_list: str
    commit_user: str
    commit_identifier: int
    kind: CommitKind
    time_ms: int
    total_rows: int | None = None
    delta_rows: int | None = None
    changelog_list: str | None = None
    changelog_rows: int | None = None
    index_manifest: str | None = None
    watermark: int | None = None
    statistics: str | None = None
    properties: Mapping[str, str] = field(default_factory=dict)

    def encode(self) -> bytes:
        document = {key: value for name, key in _KEYS.items() if (value := getattr(self, name)) is not None}
        return json.dumps({"version": 3, **document}, indent=2).encode()

    @classmethod
    def decode(cls, data: bytes) -> "Snapshot":
        try:
            document = json.loads(data)
            check_spelling(document, _KEYS.values())
            snapshot = cls(**{name: document[key] for name, key in _KEYS.items() if document.get(key) is not None})
            snapshot._check_types()
        except (ValueError, TypeError, AttributeError) as error:
            raise CorruptionError(f"not a Paimon snapshot: {error!r}") from error
        return snapshot

    def _check_types(self) -> None:
        for name, key in _KEYS.items():
            value = getattr(self, name)
            if value is not None and type(value) is not _TYPES.get(name, int):
                raise TypeError(f"{key} is {value!r}")
        if not all(isinstance(text, str) for text in self.properties.values()):
            raise TypeError("a property is not a string")


def check_spelling(given: Collection[str], known: Collection[str]) -> None:
    """Unknown keys are ignored, for later versions' sake. But one a letter away from an absent key is damage."""
    unknown = set(given).difference(known)
    for key in known:
        for other in () if key in given else sorted(unknown):
            if len(other) == len(key) and sum(ours != theirs for ours, theirs in zip(key, other, strict=True)) == 1:
                raise CorruptionError(f"it has {other!r} in place of {key!r}")


_TYPES: dict[str, type] = {
    **dict.fromkeys(("base_list", "delta_list", "changelog_list", "index_manifest"), str),
    **dict.fromkeys(("commit_user", "kind", "statistics"), str),
    "properties": dict,
}
_KEYS = {
    "id": "id",
    "schema_id": "schemaId",
    "base_list": "baseManifestList",
    "delta_list": "deltaManifestList",
    "changelog_list": "changelogManifestList",
    "index_manifest": "indexManifest",
    "commit_user": "commitUser",
    "commit_identifier": "commitIdentifier",
    "kind": "commitKind",
    "time_ms": "timeMillis",
    "total_rows": "totalRecordCount",
    "delta_rows": "deltaRecordCount",
    "changelog_rows": "changelogRecordCount",
    "watermark": "watermark",
    "statistics": "statistics",
    "properties": "properties",
}
