"""What Iceberg's readers find in a table's folder, without the daemon."""

import json
import os
from collections import Counter
from contextlib import suppress
from pathlib import Path

from pyiceberg.table import StaticTable

from tests.support.histories import assert_same
from tests.support.iceberg_audit import Audit, live_rows

_LOOKS_MAX = 20


class Witness:
    """It remembers the rows of each snapshot that it has seen, by the URL of the manifest list.

    The daemon compacts and expires meanwhile. So a file may be missing, but only once its snapshot is no longer shown.
    """

    def __init__(self, folder, bucket):
        self.counts = Counter()
        self._bucket = bucket
        self._url = folder if bucket else f"file://{folder}"
        self._audit = Audit(self._read)
        self._rows = {}
        self._properties = bucket and {
            "s3.endpoint": bucket.endpoint,
            "s3.access-key-id": bucket.options["key"],
            "s3.secret-access-key": bucket.options["secret"],
            "s3.region": bucket.options["client_kwargs"]["region_name"],
        }

    def look(self, examine):
        """Call `examine` with the current metadata and pyiceberg's table of it, once that has passed the audit."""
        for _ in range(_LOOKS_MAX):
            url, metadata = self.current()
            try:
                self._check_whole(metadata)
                return examine(metadata, StaticTable.from_metadata(url, self._properties or {}))
            except OSError as error:
                # Arrow raises a plain OSError for an object that is deleted between its HEAD and its GET.
                if not (isinstance(error, FileNotFoundError) or "NO_SUCH_KEY" in str(error)):
                    raise
                if self.current()[0] == url:
                    raise AssertionError(f"{url} names a missing file") from error
                self._check_kept(metadata)
        raise AssertionError("the metadata keeps changing")

    def current(self):
        number = int(self._read(f"{self._url}/iceberg/metadata/version-hint.text"))
        url = f"{self._url}/iceberg/metadata/v{number}.metadata.json"
        return url, json.loads(self._read(url))

    def rows_at(self, table, snapshot):
        """The rows that the snapshot gave when it was first seen."""
        url = snapshot["manifest-list"]
        if url not in self._rows:
            self._rows[url] = table.scan(snapshot_id=snapshot["snapshot-id"]).to_arrow()
            assert self._rows[url].num_rows == live_rows(snapshot)
            self.counts["snapshots read"] += 1
        return self._rows[url]

    def has_seen(self, snapshot):
        return snapshot["manifest-list"] in self._rows

    def read_again(self, table, snapshot):
        rows = table.scan(snapshot_id=snapshot["snapshot-id"]).to_arrow()
        assert_same(rows, self.rows_at(table, snapshot).to_pylist(), f"snapshot {snapshot['snapshot-id']} has changed")
        self.counts["snapshots read again"] += 1

    def has(self, path):
        try:
            self._read(f"{self._url}/{path}")
        except FileNotFoundError:
            return False
        return True

    def sizes(self, folder=""):
        """The size of each file below a folder of the table, by its URL."""
        url = f"{self._url}/{folder}"
        if bucket := self._bucket:
            pages = bucket.client.get_paginator("list_objects_v2").paginate(Bucket=bucket.name, Prefix=self._key(url))
            return {f"s3://{bucket.name}/{it['Key']}": it["Size"] for page in pages for it in page.get("Contents", ())}
        sizes = {}
        for parent, _, names in os.walk(url.removeprefix("file://")):
            for path in (Path(parent, name) for name in names):
                with suppress(FileNotFoundError):
                    sizes[f"file://{path}"] = path.stat().st_size
        return sizes

    def _check_whole(self, metadata):
        self._audit.check(metadata)
        sizes = self.sizes()
        for snapshot in metadata["snapshots"]:
            for url, size in self._audit.needs(snapshot).items():
                if url not in sizes:
                    raise FileNotFoundError(url)
                assert sizes[url] == size, url

    def _check_kept(self, metadata):
        """A file was missing. It must not be one of a snapshot that is still shown."""
        sizes = self.sizes()
        needed = {}
        for snapshot in metadata["snapshots"]:
            with suppress(FileNotFoundError):  # The next look finds that, if the snapshot is still there.
                needed[snapshot["manifest-list"]] = self._audit.needs(snapshot).keys()
        for snapshot in self.current()[1]["snapshots"]:
            missing = needed.get(snapshot["manifest-list"], set()) - sizes.keys()
            assert not missing, f"snapshot {snapshot['snapshot-id']} names a missing file: {missing}"

    def _read(self, url):
        if not self._bucket:
            return Path(url.removeprefix("file://")).read_bytes()
        try:
            return self._bucket.get(self._key(url))
        except self._bucket.client.exceptions.NoSuchKey as error:
            raise FileNotFoundError(url) from error

    def _key(self, url):
        return url.removeprefix(f"s3://{self._bucket.name}/")
