"""A match of both hash and fingerprint may mark a row dead, so keys that resemble each other must not share them."""

import itertools

import numpy as np
import pyarrow as pa
import pytest

from rtd.rows import keys
from rtd.rows.keys import SortedKeys

NUMBERS = np.arange(2**14)
PIECES = [b"", b"\0", b"\0" * 8, b"a", b"a\0", b"\0a", b"a" * 8, b"a" * 9, b"\0" * 7 + b"\x80"]
SIMILAR_KEYS = {
    "counted text": [pa.array([f"customer-{number:012}" for number in NUMBERS])],
    "a grid": [pa.array(NUMBERS // 128), pa.array(NUMBERS % 128)],
    "high bits": [pa.array(NUMBERS // 128 << 57), pa.array(NUMBERS % 128 << 57)],
    "padding and borders": [pa.array(column) for column in zip(*itertools.product(PIECES, repeat=3), strict=True)],
}


@pytest.mark.parametrize("columns", SIMILAR_KEYS.values(), ids=SIMILAR_KEYS)
def test_similar_keys_have_different_fingerprints(columns):
    assert len(np.unique(SortedKeys(columns).fingerprints())) == len(columns[0])


@pytest.mark.parametrize("columns", SIMILAR_KEYS.values(), ids=SIMILAR_KEYS)
def test_a_fingerprint_does_not_depend_on_the_keys_beside_it(columns):
    whole = SortedKeys(columns)
    for row in range(0, len(whole), len(whole) // 20):
        assert whole.take(np.array([row])).fingerprints()[0] == whole.fingerprints()[row]


def test_both_halves_of_a_fingerprint_depend_on_the_secret(monkeypatch):
    columns = SIMILAR_KEYS["counted text"]
    before = SortedKeys(columns).fingerprints().view(np.uint32)
    monkeypatch.setattr(keys, "_FINGERPRINT_SECRET", bytes(32))
    monkeypatch.setattr(keys, "_factors", keys._factors.__wrapped__)
    assert np.count_nonzero(SortedKeys(columns).fingerprints().view(np.uint32) == before) < 10
