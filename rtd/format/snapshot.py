"""A snapshot, as `snapshot/snapshot-N` and tags hold it. A commit takes effect at the moment that this file appears."""

import json
from collections.abc import Mapping

import msgspec

from rtd.format.json_files import decode_json


class Snapshot(msgspec.Struct, frozen=True, kw_only=True, rename="camel"):
    """The members of the file, in the order in which they are written."""

    id: int
    schema_id: int
    base_list: str = msgspec.field(name="baseManifestList")
    """The list of the manifests that add up to the table as it was before this commit."""
    delta_list: str = msgspec.field(name="deltaManifestList")
    """The list of the manifests that this commit added."""
    changelog_list: str | None = msgspec.field(name="changelogManifestList", default=None)
    index_manifest: str | None = None
    commit_user: str
    commit_identifier: int
    kind: str = msgspec.field(name="commitKind")
    """APPEND, COMPACT or OVERWRITE. Other engines have further kinds."""
    time_ms: int = msgspec.field(name="timeMillis")
    total_rows: int | None = msgspec.field(name="totalRecordCount", default=None)
    delta_rows: int | None = msgspec.field(name="deltaRecordCount", default=None)
    changelog_rows: int | None = msgspec.field(name="changelogRecordCount", default=None)
    watermark: int | None = None
    statistics: str | None = None
    properties: Mapping[str, str] = {}

    def encode(self) -> bytes:
        members = {key: value for key, value in msgspec.to_builtins(self).items() if value is not None}
        return json.dumps({"version": 3, **members}, indent=2).encode()

    @classmethod
    def decode(cls, data: bytes) -> "Snapshot":
        return decode_json(data, cls, "a Paimon snapshot", checked_keys=_SNAPSHOT_KEYS)


_SNAPSHOT_KEYS = [member.encode_name for member in msgspec.structs.fields(Snapshot)]
