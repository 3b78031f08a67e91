"""What a table must hold, given which requests have reached it.

A request has rows under keys of its own, in several buckets and partitions, which show whether it is there, whole and
once. It also changes a key that all of its producer's requests share, which shows whether they were applied in order.
"""

from collections import Counter
from typing import NamedTuple

import pyarrow as pa

from tests.support.tables import definition

OWN_ROWS = 3
_FIRST_OWN_KEY = 1_000_000

KINDS = {
    "append": {"compaction.min.file-num": "3"},
    "deletion-vectors": {"bucket": "2", "deletion-vectors.enabled": "true"},
    "merge-on-read": {"bucket": "2", "deletion-vectors.enabled": "false"},
    "sum": {"bucket": "2", "merge-engine": "aggregation", "fields.v.aggregate-function": "sum"},
}
JOB_KINDS = KINDS | {
    "sum with vectors": KINDS["sum"] | {"deletion-vectors.enabled": "true"},
    "first-row": {"bucket": "2", "merge-engine": "first-row"},
    "append with buckets and vectors": {"bucket": "2", "bucket-key": "k", "deletion-vectors.enabled": "true"},
}
"""Only the histories with jobs have the further ones."""


class Request(NamedTuple):
    producer: int
    sequence: int

    @property
    def number(self):
        return _FIRST_OWN_KEY * (1 + self.producer) + self.sequence

    @classmethod
    def of_key(cls, key):
        producer, sequence = divmod(key // OWN_ROWS, _FIRST_OWN_KEY)
        return cls(producer - 1, sequence)


class Model:
    def __init__(self, kind, partitioned=False):
        self.kind, self._partitioned = kind, partitioned

    def definition(self, options):
        partition = ["p"] if self._partitioned else []
        key = [] if "append" in self.kind else ["k", *partition]
        columns = {"k": "BIGINT NOT NULL", "p": "BIGINT", "v": "BIGINT"}
        return definition(columns, key, partition, JOB_KINDS[self.kind] | options)

    def producer(self, request):
        return f"p{request.producer}"

    def _deletes(self, request):
        return self.kind in ("deletion-vectors", "merge-on-read") and request.sequence % 3 == 2

    def _keys(self, request):
        return [*range(OWN_ROWS * request.number, OWN_ROWS * (request.number + 1)), request.producer]

    def rows(self, request):
        keys = self._keys(request)
        columns = {"k": keys, "p": [key % 2 for key in keys], "v": [request.number] * len(keys)}
        if self._deletes(request):
            columns["_kind"] = ["+I"] * OWN_ROWS + ["-D"]
        return pa.record_batch(columns)

    def changes(self, request):
        """The request's (k, v), with a v of `None` for a delete."""
        values = [request.number] * OWN_ROWS + [None if self._deletes(request) else request.number]
        return list(zip(self._keys(request), values, strict=True))

    def keys(self, requests):
        """Every key that these requests touch."""
        keys = sorted({key for request in requests for key in self._keys(request)})
        return pa.record_batch({"k": keys} | ({"p": [key % 2 for key in keys]} if self._partitioned else {}))

    def requests_in(self, rows):
        """The requests whose own rows are among these (k, v). Each must be there whole and once."""
        own = [(key, value) for key, value in rows if key >= _FIRST_OWN_KEY]
        doubled = [key for key, count in Counter(key for key, _ in own).items() if count > 1]
        doubled += [key for key, value in own if value != key // OWN_ROWS]
        assert not doubled, f"doubled: {sorted(set(map(Request.of_key, doubled)))}"
        counts = Counter(Request.of_key(key) for key, _ in own)
        torn = [request for request, count in counts.items() if count != OWN_ROWS]
        assert not torn, f"torn: {torn}"
        return set(counts)

    def verify(self, rows):
        """The requests in a scan's (k, v), which must be exactly what those requests make."""
        requests, shared = self.requests_in(rows), {}
        for request in sorted(requests):
            values = shared.setdefault(request.producer, [])
            if self.kind == "append":
                values.append(request.number)
            elif self.kind == "sum":
                values[:] = [sum(values) + request.number]
            else:
                values[:] = [] if self._deletes(request) else [request.number]
        expected = sorted((key, value) for key, values in shared.items() for value in values)
        found = sorted(row for row in rows if row[0] < _FIRST_OWN_KEY)
        assert found == expected, f"the shared keys are {found}, and should be {expected}"
        return requests


def pairs(batches):
    return [pair for batch in batches for pair in zip(batch["k"].to_pylist(), batch["v"].to_pylist(), strict=True)]
