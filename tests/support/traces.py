"""Searching every path and every file for a value, also below the compression of Parquet and Avro."""

import io

import fastavro
import pyarrow.parquet as pq


def files_below(folder):
    """The bytes of each file by its path. Folders count too, as empty files."""
    return {str(path.relative_to(folder)): path.read_bytes() if path.is_file() else b"" for path in folder.rglob("*")}


def files_in_bucket(bucket):
    return {key: bucket.get(key) for key in bucket.keys()}  # noqa: SIM118 (it is no dictionary)


def traces(value, files):
    """The paths of the files that hold a text, in their name, their bytes or their decoded content."""
    return sorted(path for path, data in files.items() if value in path + _decoded(data) or value.encode() in data)


def _decoded(data):
    if data.startswith(b"Obj\x01"):
        return repr(list(fastavro.reader(io.BytesIO(data))))
    if data.startswith(b"PAR1"):
        return repr(pq.ParquetFile(io.BytesIO(data)).read(use_threads=False).to_pylist())
    return ""
