"""The files of a load, each of which can be read more than once."""

import io
import os
import shutil
import stat
import sys
import tempfile
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager
from dataclasses import dataclass
from hashlib import file_digest, sha256
from typing import TypeVar

from rtd.cli.loading.display import progress_bar
from rtd.cli.loading.files import read_parts
from rtd.cli.loading.threads import read_ahead
from rtd.codecs.decoding import Part, ReadOptions, Survey
from rtd.codecs.decoding.streams import blocks_of, compression_of
from rtd.codecs.remedies import placed
from rtd.errors import InvalidInputError
from rtd.format.schema import TableSchema
from rtd.sources.debezium import Records, read_records

T = TypeVar("T")


@dataclass(frozen=True)
class Input:
    name: str
    copy: io.BufferedIOBase | None
    """What a pipe held. Files are opened when needed, since there may be thousands."""
    options: ReadOptions
    media_type: str | None

    @contextmanager
    def _open(self) -> Iterator[io.BufferedIOBase]:
        if self.copy is not None:
            self.copy.seek(0)
            yield self.copy
        else:
            with open(self.name, "rb") as file:
                yield file

    def parts(self, doing: str, columns: TableSchema | Survey) -> AbstractContextManager[Iterator[Part]]:
        """The rows for a table that exists, or for a survey, which has seen each part by the time that it is given."""

        def read(file: io.BufferedIOBase) -> Iterator[Part]:
            for part in read_parts(file, self.name, columns, self.options, self.media_type):
                if isinstance(columns, Survey):
                    columns.see(part)
                yield part

        return self._reading(doing, read)

    def events(self, doing: str) -> AbstractContextManager[Iterator[Records]]:
        def read(file: io.BufferedIOBase) -> Iterator[Records]:
            file.seek(0)
            compression = compression_of(file.read(16))
            file.seek(0)
            return read_records(blocks_of(file, compression))

        return self._reading(doing, read)

    @contextmanager
    def _reading(self, doing: str, read: Callable[[io.BufferedIOBase], Iterator[T]]) -> Iterator[Iterator[T]]:
        """Reads in a thread, and shows progress. Errors in the block, too, get the file's name."""
        with self._open() as file, progress_bar(f"{doing} {self.name}", file.seek(0, os.SEEK_END)) as show:

            def pieces() -> Generator[T]:
                for piece in read(file):
                    yield piece
                    show(file.tell())

            try:
                with closing(pieces()) as opened, read_ahead(opened) as ahead:
                    yield ahead
            except InvalidInputError as error:
                raise placed(error, self.name) from None

    def digest(self) -> bytes:
        with self._open() as file:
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
