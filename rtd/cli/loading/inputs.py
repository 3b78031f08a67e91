"""The files of a load, each of which can be read more than once."""

import io
import os
import shutil
import stat
import sys
import tempfile
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager, nullcontext
from dataclasses import dataclass
from hashlib import file_digest, sha256
from typing import TypeVar

from rtd.cli.loading.files import read_parts
from rtd.cli.loading.progress import read_ahead
from rtd.codecs.decoding import Inference, Part, ReadOptions
from rtd.codecs.remedies import placed
from rtd.errors import InvalidInputError
from rtd.format.schema import TableSchema

T = TypeVar("T")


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
