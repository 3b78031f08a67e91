"""The files of a load: opening them so that each can be read more than once, and choosing the reader for each."""

import io
import os
import re
import shutil
import stat
import sys
import tempfile
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager, nullcontext
from dataclasses import dataclass
from hashlib import file_digest, sha256
from itertools import chain
from pathlib import PurePath
from typing import NamedTuple, TypeVar

import pyarrow as pa

from rtd.cli.progress import read_ahead
from rtd.codecs import media
from rtd.codecs.decoding.inference import Inference
from rtd.codecs.decoding.ipc import ARROW_ERRORS, CUT_SHORT, END_OF_STREAM
from rtd.codecs.decoding.options import ReadOptions
from rtd.codecs.decoding.parts import Part, parts_of
from rtd.codecs.decoding.sizes import check_shape
from rtd.codecs.decoding.streams import blocks_of, charset_of, compression_of
from rtd.codecs.decoding.text import read_text
from rtd.codecs.remedies import placed
from rtd.errors import InvalidInputError
from rtd.format.schema import TableSchema

T = TypeVar("T")


class _BinaryFormat(NamedTuple):
    name: str
    magic: tuple[bytes, ...]
    suffixes: tuple[str, ...]
    open: Callable[[io.BufferedIOBase], tuple[pa.Schema, Iterator[pa.RecordBatch]]]


def _open_parquet(file: io.BufferedIOBase) -> tuple[pa.Schema, Iterator[pa.RecordBatch]]:
    from rtd.codecs.decoding.parquet import open_parquet  # It is slow to import, and most input is text.

    return open_parquet(file)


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


_BINARY = {
    media.ARROW: _BinaryFormat(
        "Arrow", (b"ARROW1\0\0", END_OF_STREAM[:4]), (".arrow", ".arrows", ".feather", ".ipc"), _open_arrow
    ),
    media.PARQUET: _BinaryFormat("Parquet", (b"PAR1\x15",), (".parquet",), _open_parquet),
}
_BY_SUFFIX = {
    ".csv": media.CSV,
    **dict.fromkeys((".tsv", ".tab"), media.TSV),
    **dict.fromkeys((".json", ".jsonl", ".ndjson"), media.JSON),
    **{suffix: media_type for media_type, form in _BINARY.items() for suffix in form.suffixes},
}
_FOREIGN = {
    b"PK\x03\x04": "a zip archive or an Excel workbook; unpack it, or save it as CSV",
    b"\xd0\xcf\x11\xe0": "an old Excel workbook; save it as CSV",
    b"Obj\x01": "an Avro file, which rtd does not read",
    b"%PDF-": "a PDF document",
    b"SQLite format 3\0": "an SQLite database; export a table as CSV",
}
_JSON_START = re.compile(r'\ufeff?\s*(\{\s*["}]|\[\s*(\{\s*["}]|\]\s*$))')


@dataclass(frozen=True)
class Input:
    name: str
    copy: io.BufferedIOBase | None
    """A temporary copy of what a pipe held. Files have none, and are opened when needed, as there may be thousands."""
    options: ReadOptions
    media_type: str | None

    def _open(self) -> AbstractContextManager[io.BufferedIOBase]:
        return open(self.name, "rb") if self.copy is None else nullcontext(self.copy)

    def parts(self, doing: str, columns: TableSchema | Inference) -> AbstractContextManager[Iterator[Part]]:
        """The rows for a table that exists, or for an inference, which sees each part before the caller does."""

        def read(file: io.BufferedIOBase) -> Generator[Part]:
            for part in read_parts(file, self.name, columns, self.options, self.media_type):
                if isinstance(columns, Inference):
                    columns.see(part)
                yield part

        return self.reading(doing, read)

    @contextmanager
    def reading(self, doing: str, read: Callable[[io.BufferedIOBase], Generator[T]]) -> Iterator[Iterator[T]]:
        """Runs `read` in a thread, and shows progress. Its errors, and those of the block, get the file's name."""
        with self._open() as file, closing(read(file)) as pieces:
            try:
                with read_ahead(pieces, f"{doing} {self.name}", file.tell, file.seek(0, os.SEEK_END)) as ahead:
                    yield ahead
            except InvalidInputError as error:
                raise placed(error, self.name) from None

    def digest(self) -> bytes:
        with self._open() as file:
            file.seek(0)
            return file_digest(file, sha256).digest()


@contextmanager
def open_inputs(paths: Sequence[str], options: ReadOptions, media_type: str | None) -> Iterator[list[Input]]:
    if paths.count("-") > 1:
        raise InvalidInputError("standard input can be read only once")
    if "-" in paths and sys.stdin.isatty():
        raise InvalidInputError("name a file, or pipe one in")
    with ExitStack() as stack:
        inputs = []
        for path in paths:
            copy = None
            if path == "-" or not _is_regular(path):
                copy = stack.enter_context(tempfile.TemporaryFile())
                shutil.copyfileobj(sys.stdin.buffer if path == "-" else stack.enter_context(open(path, "rb")), copy)
            inputs.append(Input("standard input" if path == "-" else path, copy, options, media_type))
        yield inputs


def _is_regular(path: str) -> bool:
    try:
        mode = os.stat(path).st_mode
    except FileNotFoundError:
        raise InvalidInputError(f"{path}: there is no such file") from None
    if stat.S_ISDIR(mode):
        raise InvalidInputError(f"{path} is a folder; name the files in it, as in {os.path.join(path, '*')}")
    return stat.S_ISREG(mode)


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
    if media_type in media.TEXT:
        with ThreadPoolExecutor(2, "rtd-parse") as threads:
            yield from read_text(chain([head], blocks), media_type, columns, options, threads)
        return
    file.seek(0)
    if compression_of(file.read(16)):
        with tempfile.TemporaryFile() as inflated:  # The readers of these formats need to seek.
            inflated.writelines(blocks_of(file))
            yield from _read_binary(inflated, _BINARY[media_type], options)
    else:
        yield from _read_binary(file, _BINARY[media_type], options)


def _detect(head: bytes, name: str, options: ReadOptions) -> str:
    """The media type of a file.

    filetype and puremagic do not tell Parquet and Arrow, and take a CSV whose first column is BMI or ID3 for a picture
    or a song.
    """
    for media_type, form in _BINARY.items():
        if head.startswith(form.magic):
            return media_type
    for magic, what in _FOREIGN.items():
        if head.startswith(magic):
            raise InvalidInputError(f"this is {what}")
    if head[257:262] == b"ustar":
        raise InvalidInputError("this is a tar archive; unpack it")
    if _JSON_START.match(head[:4096].decode(charset_of(head, options.encoding), "replace")):
        return media.JSON
    named = (_BY_SUFFIX.get(suffix.lower()) for suffix in reversed(PurePath(name).suffixes[-2:]))
    return next(filter(None, named), media.CSV)


def _read_binary(file: io.BufferedIOBase, form: _BinaryFormat, options: ReadOptions) -> Iterator[Part]:
    try:
        schema, batches = form.open(file)
        check_shape(schema)
        yield from parts_of(schema, batches, options)
    except ARROW_ERRORS as error:
        raise InvalidInputError(f"this is not a sound {form.name} file: {error}") from None
