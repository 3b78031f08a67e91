"""Choosing the reader for a text format."""

from collections.abc import Iterator
from concurrent.futures import Executor

from rtd.codecs import media
from rtd.codecs.casting.tables import target_of
from rtd.codecs.decoding.arrow_json import ArrowParser
from rtd.codecs.decoding.delimited import read_delimited
from rtd.codecs.decoding.documents import JsonReader
from rtd.codecs.decoding.inference import Inference
from rtd.codecs.decoding.options import ReadOptions
from rtd.codecs.decoding.parts import Part
from rtd.codecs.decoding.streams import TextWindow
from rtd.format.schema import TableSchema


def read_text(
    blocks: Iterator[bytes],
    media_type: str,
    columns: TableSchema | Inference,
    options: ReadOptions,
    threads: Executor | None = None,
) -> Iterator[Part]:
    """The caller shows an inference each part before it asks for the next, since JSON is parsed as the types so far."""
    window = TextWindow(blocks, options.encoding)
    types = {} if isinstance(columns, Inference) else target_of(columns).types
    if media_type in (media.CSV, media.TSV):
        return read_delimited(window, types, options, "\t" if media_type == media.TSV else ",")
    new_parser = columns.json_parser if isinstance(columns, Inference) else lambda: ArrowParser(types)
    return JsonReader(window, new_parser, options, threads).parts()
