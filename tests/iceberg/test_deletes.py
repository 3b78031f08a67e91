"""The bytes of delete files, taken apart as Iceberg's specifications describe them."""

import json
import re
import zlib

import pyarrow as pa
import pyarrow.parquet as pq
from pyroaring import BitMap, BitMap64

from rtd.iceberg.deletes import encode_positions, encode_puffin

RUNS = BitMap(range(5, 300_000))
RUNS.run_optimize()
VECTORS = {"file:///t/é b": BitMap([0, 70_000, 2**31 + 1]), "file:///t/a": RUNS}


def test_a_puffin_file_has_a_checked_blob_for_each_vector():
    data, entries = encode_puffin("file:///d.puffin", VECTORS)

    footer_size = int.from_bytes(data[-12:-8], "little")
    footer_start = len(data) - 12 - footer_size
    assert data[:4] == data[footer_start - 4 : footer_start] == data[-4:] == b"PFA1"
    assert data[-8:-4] == bytes(4)
    footer = json.loads(data[footer_start:-12])
    assert re.fullmatch(r"rtd version [0-9].*", footer["properties"]["created-by"])
    blobs = footer["blobs"]
    for (data_file, dead), described, entry in zip(VECTORS.items(), blobs, entries, strict=True):
        blob = data[described["offset"] :][: described["length"]]
        assert int.from_bytes(blob[:4]) == len(blob) - 8
        assert blob[4:8] == bytes.fromhex("d1d33964")
        assert list(BitMap64.deserialize(blob[8:-4])) == list(dead)
        assert int.from_bytes(blob[-4:]) == zlib.crc32(blob[4:-4])
        assert (described["type"], described["snapshot-id"], described["sequence-number"]) == (
            "deletion-vector-v1",
            -1,
            -1,
        )
        assert described["properties"] == {"referenced-data-file": data_file, "cardinality": str(len(dead))}
        assert entry == {
            "content": 1,
            "file_path": "file:///d.puffin",
            "file_format": "PUFFIN",
            "file_size_in_bytes": len(data),
            "record_count": len(dead),
            "referenced_data_file": data_file,
            "content_offset": described["offset"],
            "content_size_in_bytes": len(blob),
        }


def test_position_deletes_are_sorted_by_path_and_position():
    data, (entry,) = encode_positions("file:///d.parquet", VECTORS)

    rows = pq.read_table(pa.BufferReader(data))
    ids = [(field.name, field.type, field.nullable, field.metadata[b"PARQUET:field_id"]) for field in rows.schema]
    assert ids == [("file_path", pa.string(), False, b"2147483546"), ("pos", pa.int64(), False, b"2147483545")]
    assert rows["file_path"].to_pylist() == ["file:///t/a"] * len(RUNS) + ["file:///t/é b"] * 3
    assert rows["pos"].to_pylist() == [*RUNS, 0, 70_000, 2**31 + 1]
    assert (entry["record_count"], entry["file_size_in_bytes"]) == (len(rows), len(data))
    assert entry["lower_bounds"] == [{"key": 2147483546, "value": b"file:///t/a"}]
    assert entry["upper_bounds"] == [{"key": 2147483546, "value": "file:///t/é b".encode()}]
    assert entry["referenced_data_file"] is None


def test_position_deletes_of_one_file_name_it():
    _, (entry,) = encode_positions("file:///d.parquet", {"file:///t/a": BitMap([1])})
    assert entry["referenced_data_file"] == "file:///t/a"
