"""Choosing the reader for a text format."""

from collections.abc import Iterator

from rtd.codecs import media
from rtd.codecs.casting.target import target_of
from rtd.codecs.decoding.delimited import read_delimited
from rtd.codecs.decoding.documents import read_documents
from rtd.codecs.decoding.options import ReadOptions
from rtd.codecs.decoding.parts import Part
from rtd.codecs.decoding.streams import TextWindow
from rtd.format.schema import TableSchema


def read_text(
    blocks: Iterator[bytes], media_type: str, schema: TableSchema | None, options: ReadOptions
) -> Iterator[Part]:
    window = TextWindow(blocks, options.encoding)
    types = target_of(schema).types if schema else None
    if media_type in (media.JSON, media.NDJSON):
        return read_documents(window, types, options)
    return read_delimited(window, types, options, "\t" if media_type == media.TSV else ",")
