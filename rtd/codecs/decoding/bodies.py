"""Decoding the body of a request, which is whole in memory and may come from anyone."""

from collections.abc import Iterable, Iterator
from dataclasses import replace

import pyarrow as pa

from rtd.codecs import media
from rtd.codecs.casting.faults import row_number, show
from rtd.codecs.casting.objects import JSON_DECODER
from rtd.codecs.casting.tables import target_of
from rtd.codecs.decoding.evolution import evolution_for
from rtd.codecs.decoding.ipc import decode_stream, plain_batch
from rtd.codecs.decoding.options import DEFAULT_OPTIONS, ReadOptions
from rtd.codecs.decoding.parts import Caster, Part
from rtd.codecs.decoding.sizes import Allowance
from rtd.codecs.decoding.streams import BLOCK_BYTES, compression_of, inflate
from rtd.codecs.decoding.text import read_text
from rtd.errors import InvalidInputError, TooLargeError, UnsupportedError
from rtd.format.schema import TableSchema
from rtd.units import KIB, format_size

_SMALL_BYTES = 8 * KIB
_VALIDATED_BYTES_MAX = 128 * KIB
_COMPRESSIONS = {"gzip": "gzip", "x-gzip": "gzip", "zstd": "zstd"}


def decode(
    body: bytes,
    media_type: str,
    schema: TableSchema,
    *,
    limit_bytes: int,
    encoding: str | None = None,
    options: ReadOptions = DEFAULT_OPTIONS,
    evolve: bool = False,
) -> pa.Table:
    """The rows of a body, for `casting.conform`. `encoding` is its Content-Encoding.

    Text takes the schema's types. `limit_bytes` bounds the body, what it decompresses to, and the rows in memory.
    With `evolve`, the rows have the columns and types that the table would need to hold them.
    """
    body = unpacked(body, encoding, limit_bytes)
    if media_type not in media.READABLE:
        media_type, options = _without_parameters(media_type, options)
    allowance = Allowance(limit_bytes)
    if media_type in media.TEXT:
        if evolve:
            evolution = evolution_for(_text_parts(body, media_type, schema, options), schema, options)
            return _decode_text(body, media_type, evolution.evolved(), evolution.options, allowance)
        return _decode_text(body, media_type, schema, options, allowance)
    if media_type == media.ARROW:
        table = decode_stream(body, allowance, target_of(schema).plain_schemas)
    elif media_type == media.PARQUET:
        from rtd.codecs.decoding.parquet import decode_parquet  # It is slow to import, and most input is text.

        table = decode_parquet(body, allowance)
    else:
        raise UnsupportedError(f"rows cannot be read as {show(media_type)}; the types are {', '.join(media.READABLE)}")
    allowance.check(table.num_rows * target_of(schema).row_bytes)
    if options is DEFAULT_OPTIONS or not table.num_rows:
        return table
    columns = [column.combine_chunks() for column in table.columns]
    part = Part(table.column_names, columns, table.num_rows, row_number, options.spelling())
    if evolve:
        evolution = evolution_for([part], schema, options)
        return _cast([part], evolution.evolved(), evolution.options, Allowance(limit_bytes))
    return _cast([part], schema, options, Allowance(limit_bytes))


def decode_in_place(body: bytes, schema: TableSchema, *, limit_bytes: int) -> pa.RecordBatch | None:
    """An Arrow body that needs neither a copy nor a cast, or None if it is one for `decode`.

    `casting.conform` validates every value, so those of a large body are left to it. A small one is validated here
    too, since that costs nothing and it may be joined with others first.
    """
    target = target_of(schema)
    batch = plain_batch(body, target.plain_schemas)
    if batch is None or max(len(body), batch.num_rows * target.row_bytes) > limit_bytes:
        return None
    if len(body) <= _VALIDATED_BYTES_MAX:
        try:
            batch.validate(full=True)
        except pa.ArrowException:
            return None
    return batch


def unpacked(body: bytes, encoding: str | None, limit_bytes: int) -> bytes:
    """The body without its Content-Encoding. A compressed file may also be sent as it is, with none."""
    if len(body) > limit_bytes:
        raise TooLargeError(f"the body is larger than the limit of {format_size(limit_bytes)}")
    if not encoding or (encoding := encoding.strip().lower()) == "identity":
        body = bytes(body)
        compression = compression_of(body)
        return inflate(body, compression, limit_bytes) if compression else body
    if encoding not in _COMPRESSIONS:
        raise UnsupportedError(f"the Content-Encoding {show(encoding)} is not supported; gzip and zstd are")
    return inflate(body, _COMPRESSIONS[encoding], limit_bytes)


def _without_parameters(media_type: str, options: ReadOptions) -> tuple[str, ReadOptions]:
    bare, *parameters = (piece.strip().lower() for piece in media_type.split(";"))
    for parameter in parameters:
        charset = parameter.removeprefix("charset=").strip('"')
        if parameter.startswith("charset=") and charset != "utf-8" and options.encoding is None:
            options = replace(options, encoding=charset)
    return bare, options


def _decode_text(
    body: bytes, media_type: str, schema: TableSchema, options: ReadOptions, allowance: Allowance
) -> pa.Table:
    if not body and media_type == media.JSON:
        raise InvalidInputError("the body is empty; send a JSON object, or an array of them")
    is_small_json = media_type in (media.JSON, media.NDJSON) and len(body) <= _SMALL_BYTES
    if is_small_json and options is DEFAULT_OPTIONS and (batch := _few_rows(body, schema)) is not None:
        allowance.check(batch.num_rows * target_of(schema).row_bytes)
        return pa.Table.from_batches([batch])
    return _cast(_text_parts(body, media_type, schema, options), schema, options, allowance)


def _text_parts(body: bytes, media_type: str, schema: TableSchema, options: ReadOptions) -> Iterator[Part]:
    blocks = (body[start : start + BLOCK_BYTES] for start in range(0, len(body), BLOCK_BYTES))
    return read_text(blocks, media_type, schema, options)


def _few_rows(body: bytes, schema: TableSchema) -> pa.RecordBatch | None:
    """The commonest JSON body is one plain row, which costs far less to cast by value than by column."""
    try:
        rows = JSON_DECODER.decode(body.decode())
    except (ValueError, RecursionError):  # The general reader takes it, or says what is wrong.
        return None
    return target_of(schema).shortcut.batch(rows if type(rows) is list else [rows])


def _cast(parts: Iterable[Part], schema: TableSchema, options: ReadOptions, allowance: Allowance) -> pa.Table:
    caster = Caster(schema, options)
    row_bytes = target_of(schema).row_bytes
    tables = []
    for part in parts:
        batch = caster.cast(part)
        allowance.spend(max(part.rows * row_bytes, batch.get_total_buffer_size()))
        tables.append(pa.Table.from_batches([batch]))
    # Keys that some parts of a JSON text lack are null there.
    return pa.concat_tables(tables, promote_options="default") if tables else pa.table({})
