"""Whole files, of any size, as a stream of parts."""

import io
import re
import tempfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import chain
from pathlib import PurePath

import pyarrow as pa

from rtd.codecs import media
from rtd.codecs.decoding.inference import Inference
from rtd.codecs.decoding.ipc import ARROW_ERRORS, CUT_SHORT, END_OF_STREAM
from rtd.codecs.decoding.options import ReadOptions
from rtd.codecs.decoding.parts import Part, parts_of
from rtd.codecs.decoding.sizes import is_flat
from rtd.codecs.decoding.streams import blocks_of, charset_of, compression_of
from rtd.codecs.decoding.text import read_text
from rtd.errors import InvalidInputError
from rtd.format.schema import TableSchema

_BY_SUFFIX = {
    ".csv": media.CSV,
    **dict.fromkeys((".tsv", ".tab"), media.TSV),
    **dict.fromkeys((".json", ".jsonl", ".ndjson"), media.JSON),
    **dict.fromkeys((".arrow", ".arrows", ".feather", ".ipc"), media.ARROW),
    ".parquet": media.PARQUET,
}
_FOREIGN = {
    b"PK\x03\x04": "a zip archive or an Excel workbook; unpack it, or save it as CSV",
    b"\xd0\xcf\x11\xe0": "an old Excel workbook; save it as CSV",
    b"Obj\x01": "an Avro file, which rtd does not read",
    b"%PDF-": "a PDF document",
    b"SQLite format 3\0": "an SQLite database; export a table as CSV",
}
_JSON_START = re.compile(r'\ufeff?\s*(\{\s*["}]|\[\s*(\{\s*["}]|\]\s*$))')


def read_parts(
    file: io.BufferedIOBase,
    name: str,
    columns: TableSchema | Inference,
    options: ReadOptions,
    media_type: str | None = None,
) -> Iterator[Part]:
    """Read a seekable file from its start. Without a media type, its content decides, and then its name."""
    blocks = blocks_of(file)
    head = next(blocks, b"")
    media_type = media_type or _detect(head, name, options)
    if media_type not in (media.ARROW, media.PARQUET):
        with ThreadPoolExecutor(2, "rtd-parse") as threads:
            yield from read_text(chain([head], blocks), media_type, columns, options, threads)
        return
    file.seek(0)
    if compression_of(file.read(16)):
        with tempfile.TemporaryFile() as inflated:  # The readers of these formats need to seek.
            inflated.writelines(blocks_of(file))
            yield from _read_binary(inflated, media_type, options)
    else:
        yield from _read_binary(file, media_type, options)


def _detect(head: bytes, name: str, options: ReadOptions) -> str:
    """The media type of a file.

    filetype and puremagic do not tell Parquet and Arrow, and take a CSV whose first column is BMI or ID3 for a picture
    or a song.
    """
    if head.startswith(b"PAR1\x15"):
        return media.PARQUET
    if head.startswith((b"ARROW1\0\0", END_OF_STREAM[:4])):
        return media.ARROW
    for magic, what in _FOREIGN.items():
        if head.startswith(magic):
            raise InvalidInputError(f"this is {what}")
    if head[257:262] == b"ustar":
        raise InvalidInputError("this is a tar archive; unpack it")
    if _JSON_START.match(head[:4096].decode(charset_of(head, options.encoding), "replace")):
        return media.JSON
    named = (_BY_SUFFIX.get(suffix.lower()) for suffix in reversed(PurePath(name).suffixes[-2:]))
    return next(filter(None, named), media.CSV)


def _read_binary(file: io.BufferedIOBase, media_type: str, options: ReadOptions) -> Iterator[Part]:
    try:
        if media_type == media.PARQUET:
            from rtd.codecs.decoding.parquet import open_parquet  # It is slow to import, and most input is text.

            schema, batches = open_parquet(file)
        else:
            schema, batches = _open_arrow(file)
        is_flat(schema)
        yield from parts_of(schema, batches, options)
    except ARROW_ERRORS as error:
        what = "Parquet" if media_type == media.PARQUET else "Arrow"
        raise InvalidInputError(f"this is not a sound {what} file: {error}") from None


def _open_arrow(file: io.BufferedIOBase) -> tuple[pa.Schema, Iterator[pa.RecordBatch]]:
    file.seek(0)
    if file.read(6) == b"ARROW1":
        reader = pa.ipc.open_file(file)
        return reader.schema, map(reader.get_batch, range(reader.num_record_batches))
    file.seek(0)
    stream = pa.ipc.open_stream(file)

    def batches() -> Iterator[pa.RecordBatch]:
        end = file.tell()
        for batch in stream:
            end = file.tell()
            yield batch
        if file.tell() < end + len(END_OF_STREAM):
            raise InvalidInputError(CUT_SHORT)
        if file.read(1):
            raise InvalidInputError("bytes follow the end of the Arrow stream")

    return stream.schema, batches()
