"""Choosing the reader for a text format."""

from collections.abc import Iterator
from concurrent.futures import Executor
from functools import partial

from rtd.codecs import media
from rtd.codecs.casting.target import target_of
from rtd.codecs.decoding.delimited import read_delimited
from rtd.codecs.decoding.documents import read_documents
from rtd.codecs.decoding.inference import Survey
from rtd.codecs.decoding.options import ReadOptions
from rtd.codecs.decoding.parts import Part
from rtd.codecs.decoding.plain_json import parse_objects
from rtd.codecs.decoding.streams import TextWindow
from rtd.format.schema import TableSchema


def read_text(
    blocks: Iterator[bytes],
    media_type: str,
    columns: TableSchema | Survey,
    options: ReadOptions,
    helper: Executor | None = None,
) -> Iterator[Part]:
    """The caller shows a survey each part before it asks for the next, and JSON is parsed by what it has learnt."""
    window = TextWindow(blocks, options.encoding)
    if isinstance(columns, Survey):
        types = None
        parse = columns.parse_objects
    else:
        types = target_of(columns).types
        parse = partial(parse_objects, types=types)
    if media_type in (media.JSON, media.NDJSON):
        return read_documents(window, parse, options, helper)
    return read_delimited(window, types, options, "\t" if media_type == media.TSV else ",")
