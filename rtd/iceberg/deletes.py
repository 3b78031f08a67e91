"""A bucket's deletion vectors in Iceberg's two forms. Each encoder gives a file and its manifest entries' fields.

Vectors are given by the URL of their data file. Paimon's index files hold the same bitmaps, but most readers refuse a
file that does not begin as Puffin does.
"""

import json
import struct
import zlib
from collections.abc import Mapping
from importlib import metadata

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from pyroaring import BitMap

from rtd.format.avro import AvroRecord
from rtd.iceberg.manifests import Content

_CREATED_BY = f"rtd version {metadata.version('rtd-lake')}"
_PUFFIN_MAGIC = b"PFA1"
_VECTOR_MAGIC = b"\xd1\xd3\x39\x64"
_ROW_POSITION_ID = 2147483645
_FILE_PATH_ID = 2147483546
_POS_ID = 2147483545
_POSITION_DELETES = pa.schema(
    [
        pa.field("file_path", pa.dictionary(pa.int32(), pa.string()), False, {"PARQUET:field_id": str(_FILE_PATH_ID)}),
        pa.field("pos", pa.int64(), False, {"PARQUET:field_id": str(_POS_ID)}),
    ]
)
_GROUP_ROWS = 256 * 1024


def encode_puffin(url: str, vectors: Mapping[str, BitMap]) -> tuple[bytes, list[AvroRecord]]:
    """Version 3's form: a Puffin file, with an entry for each vector.

    DuckDB 1.5.5 reads past a blob by up to that blob's length, and then uses it in place of any blob that this covers.
    So the shortest come first, and a spare byte keeps even an equally long one from being covered.
    """
    data = bytearray(_PUFFIN_MAGIC)
    blobs = []
    entries = []
    encoded = {data_file: _encode_vector(dead) for data_file, dead in vectors.items()}
    for data_file, blob in sorted(encoded.items(), key=lambda item: len(item[1])):
        dead = vectors[data_file]
        blobs.append(
            {
                "type": "deletion-vector-v1",
                "fields": [_ROW_POSITION_ID],
                "snapshot-id": -1,
                "sequence-number": -1,
                "offset": len(data),
                "length": len(blob),
                "properties": {"referenced-data-file": data_file, "cardinality": str(len(dead))},
            }
        )
        entries.append(
            {
                "record_count": len(dead),
                "referenced_data_file": data_file,
                "content_offset": len(data),
                "content_size_in_bytes": len(blob),
            }
        )
        data += blob + b"\0"
    footer = json.dumps({"blobs": blobs, "properties": {"created-by": _CREATED_BY}}).encode()
    data += _PUFFIN_MAGIC + footer + struct.pack("<II", len(footer), 0) + _PUFFIN_MAGIC
    return bytes(data), [_file(url, "PUFFIN", len(data)) | entry for entry in entries]


def _encode_vector(dead: BitMap) -> bytes:
    # A 64-bit bitmap is a count of 32-bit ones, each after its upper half. No file has rows beyond the first.
    payload = _VECTOR_MAGIC + struct.pack("<QI", 1, 0) + dead.serialize()
    return struct.pack(">I", len(payload)) + payload + struct.pack(">I", zlib.crc32(payload))


def encode_positions(url: str, vectors: Mapping[str, BitMap]) -> tuple[bytes, list[AvroRecord]]:
    """Version 2's form: a Parquet file of paths and positions, in order, with one entry.

    Readers go by the bounds of the paths to skip it for the data files of other buckets.
    """
    paths = sorted(vectors)
    sink = pa.BufferOutputStream()
    with pq.ParquetWriter(
        sink,
        _POSITION_DELETES,
        compression="zstd",
        use_dictionary=["file_path"],
        column_encoding={"pos": "DELTA_BINARY_PACKED"},
        store_schema=False,
    ) as writer:
        for path in paths:
            dead = vectors[path]
            for start in range(0, len(dead), _GROUP_ROWS):
                positions = np.frombuffer(dead[start : start + _GROUP_ROWS].to_array(), np.uint32).astype(np.int64)
                names = pa.DictionaryArray.from_arrays(np.zeros(len(positions), np.int32), [path])
                writer.write_batch(pa.record_batch([names, positions], schema=_POSITION_DELETES))
    data = sink.getvalue().to_pybytes()
    entry = {
        "record_count": sum(map(len, vectors.values())),
        "lower_bounds": [{"key": _FILE_PATH_ID, "value": paths[0].encode()}],
        "upper_bounds": [{"key": _FILE_PATH_ID, "value": paths[-1].encode()}],
        "referenced_data_file": paths[0] if len(paths) == 1 else None,
    }
    return data, [_file(url, "PARQUET", len(data)) | entry]


def _file(url: str, file_format: str, size: int) -> AvroRecord:
    return {"content": Content.DELETES.value, "file_path": url, "file_format": file_format, "file_size_in_bytes": size}
