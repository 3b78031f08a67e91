"""From bytes, perhaps compressed, to text."""

import bz2
import codecs
import gzip
import io
import json
import lzma
import re
import sys
import zlib
from collections.abc import Callable, Iterator
from typing import Any

from rtd.codecs.remedies import OptionError, Remedy
from rtd.errors import InvalidInputError, TooLargeError
from rtd.units import KIB, MIB, format_size

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

BLOCK_BYTES = 512 * KIB  # Arrow's JSON parser takes no document above a million bytes.
RECORD_CHARS_MAX = 16 * MIB

_OPENERS: dict[str, Callable[[Any], Any]] = {"gzip": gzip.open, "zstd": zstd.open, "bzip2": bz2.open, "xz": lzma.open}
_MAGIC = re.compile(
    rb"(?P<gzip>\x1f\x8b)|(?P<zstd>\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18)|(?P<xz>\xfd7zXZ\0)"
    rb"|(?P<bzip2>BZh[1-9](?:1AY&SY|\x17rE8P\x90))"
)
_MARKED_CHARSETS = ("utf-8-sig", "utf-16", "utf-32")


def compression_of(head: bytes) -> str | None:
    """The compression that a file's first 16 bytes announce.

    No library fits: xopen, filetype and puremagic all take a text that starts with BZh for bzip2, and only filetype
    knows the skippable frame with which pzstd starts a file.
    """
    return match.lastgroup if (match := _MAGIC.match(head)) else None


def blocks_of(file: io.BufferedIOBase, compression: str | None = None) -> Iterator[bytes]:
    """A file's content from its start, decompressed as its first bytes say, unless the caller knows better."""
    file.seek(0)
    compression = compression or compression_of(file.read(16))
    file.seek(0)
    if compression is None:
        yield from iter(lambda: file.read(BLOCK_BYTES), b"")
        return
    try:
        with _OPENERS[compression](file) as inflated:
            yield from iter(lambda: inflated.read(BLOCK_BYTES), b"")
    except (OSError, EOFError, zlib.error, lzma.LZMAError, zstd.ZstdError) as error:
        raise InvalidInputError(f"the {compression} data is damaged or cut short: {error}") from None


def inflate(body: bytes, compression: str, limit_bytes: int) -> bytes:
    inflated = io.BytesIO()
    for block in blocks_of(io.BytesIO(body), compression):
        if inflated.tell() + len(block) > limit_bytes:
            raise TooLargeError(f"the body decompresses to more than the limit of {format_size(limit_bytes)}")
        inflated.write(block)
    return inflated.getvalue()


def charset_of(head: bytes, encoding: str | None) -> str:
    """One of Unicode's encodings, or the one that the user names. Only a byte-order mark overrules the user.

    The standard library's rule for JSON goes by the mark and by zero bytes alone. The statistical detectors misread
    even when they are limited to Unicode: charset-normalizer takes UTF-8 with a control character for UTF-16, and some
    cp1252 too, and chardet misses short UTF-16.
    """
    detected = json.detect_encoding(head)
    return detected if encoding is None or detected in _MARKED_CHARSETS else encoding


def count_lines(text: str) -> int:
    return text.count("\n") + (text.count("\r") - text.count("\r\n") if "\r" in text else 0)


class TextWindow:
    """The text that has been read but not yet used, and the line on which it starts.

    It belongs to the one thread that reads the input. The text never ends between the two characters of a CRLF.
    """

    def __init__(self, blocks: Iterator[bytes], encoding: str | None) -> None:
        self._blocks = blocks
        self._next = next(blocks, b"")
        self._charset = charset_of(self._next, encoding)
        self._decoder = io.IncrementalNewlineDecoder(codecs.getincrementaldecoder(self._charset)(), translate=False)
        self.text = ""
        self.line = 1
        self.is_last = False
        """Whether the input ends where `text` does."""
        self.extend()
        self.text = self.text.removeprefix("\ufeff")

    def extend(self, chars_min: int = 0) -> None:
        """Read more: at least as much again, so that retrying a long record takes linear time."""
        if len(self.text) > RECORD_CHARS_MAX + BLOCK_BYTES:
            raise TooLargeError(
                f"line {self.line}: a row is longer than the limit of {format_size(RECORD_CHARS_MAX)}, "
                "or a quote is never closed"
            )
        wanted = min(max(2 * len(self.text), chars_min), RECORD_CHARS_MAX + BLOCK_BYTES)
        while not self.is_last:
            block = self._next
            self._next = next(self._blocks, b"")
            self.is_last = not self._next
            self.text += self._decode(block)
            if len(self.text) > wanted:
                return

    def take(self, end: int) -> str:
        """Use up the text before `end`, and return it."""
        if self.text[end - 1 : end + 1] == "\r\n":  # The two halves of a CRLF would otherwise count as two lines.
            self.line -= 1
        taken = self.text[:end]
        self.text = self.text[end:]
        self.line += count_lines(taken)
        return taken

    def line_at(self, position: int) -> int:
        return self.line + count_lines(self.text[:position])

    def _decode(self, block: bytes) -> str:
        try:
            return self._decoder.decode(block, self.is_last)
        except UnicodeDecodeError as error:
            before = self.text + error.object[: error.start].decode(self._charset, "replace")
            problem = f"line {self.line + count_lines(before)}: the byte 0x{error.object[error.start]:02X}"
        except UnicodeError:
            problem = "the input"
        raise OptionError(
            f"{problem} is not {self._charset.upper().removesuffix('-SIG')} text",
            Remedy("names the encoding, such as cp1252 for a Western spreadsheet", encoding=...),
        )
