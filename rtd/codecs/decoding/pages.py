"""What a Parquet file's pages will really inflate to.

The footer says so too, but Arrow goes by the pages' own headers. Those it does not show, and asking it about a
malformed column chunk aborts the process. So both are read here: Thrift structs in the compact protocol, with the field
numbers of parquet.thrift.
"""

from dataclasses import dataclass

from rtd.errors import InvalidInputError, TooLargeError
from rtd.format.thrift import I32, I64, LIST, STRUCT, ThriftReader
from rtd.units import MIB, format_size

_PAGES_MAX = 1 << 16
_FOOTER_BYTES_MAX = 4 * MIB

# A field is its number and its type, since Thrift skips one of another type.
_ROW_GROUPS = (4, LIST)
_CHUNKS = (1, LIST)
_CHUNK_METADATA = (3, STRUCT)
_CHUNK_BYTES = (7, I64)
_FIRST_DATA_PAGE = (9, I64)
_DICTIONARY_PAGE = (11, I64)
_INFLATED_BYTES = (2, I32)
_STORED_BYTES = (3, I32)
_VALUES = (1, I32)
_ENCODING_OF_DATA_PAGE = {(5, STRUCT): (2, I32), (8, STRUCT): (4, I32)}
_DELTA_STRING_ENCODINGS = (6, 7)


@dataclass
class Pages:
    """Of one column, over all row groups."""

    inflated_bytes: int = 0
    values: int = 0
    largest_delta_bytes: int = 0
    """The largest page of delta-encoded strings, any value of which can be as long as the page."""


def survey_pages(body: bytes, column_count: int) -> list[Pages]:
    if (footer_bytes := int.from_bytes(body[-8:-4], "little")) > _FOOTER_BYTES_MAX:
        raise TooLargeError(f"the Parquet footer is larger than the limit of {format_size(_FOOTER_BYTES_MAX)}")
    cursor = ThriftReader(body, len(body) - 8 - footer_bytes)
    columns = [Pages() for _ in range(column_count)]
    count = 0
    try:
        for group in cursor.struct()[_ROW_GROUPS]:
            for pages, chunk in zip(columns, group[_CHUNKS], strict=True):
                metadata = chunk[_CHUNK_METADATA]
                start = metadata[_FIRST_DATA_PAGE]
                if 0 < metadata.get(_DICTIONARY_PAGE, 0) < start:
                    start = metadata[_DICTIONARY_PAGE]
                cursor.position = start
                while start > 0 and cursor.position < start + metadata[_CHUNK_BYTES] and count <= _PAGES_MAX:
                    _add_page(pages, cursor)
                    count += 1
    except (LookupError, ValueError, TypeError) as error:
        raise InvalidInputError(f"the Parquet file is malformed near byte {cursor.position}: {error!r}") from None
    if count > _PAGES_MAX:
        raise TooLargeError(f"the Parquet file has more than the limit of {_PAGES_MAX} pages")
    return columns


def _add_page(pages: Pages, cursor: ThriftReader) -> None:
    header = cursor.struct()
    inflated = _size(header[_INFLATED_BYTES])
    stored = _size(header[_STORED_BYTES])
    pages.inflated_bytes += max(inflated, stored)
    cursor.position += stored
    for version, encoding in _ENCODING_OF_DATA_PAGE.items():
        if version in header:
            pages.values += _size(header[version][_VALUES])
            if header[version][encoding] in _DELTA_STRING_ENCODINGS:
                pages.largest_delta_bytes = max(pages.largest_delta_bytes, inflated, stored)


def _size(number: int) -> int:
    if not 0 <= number < 2**31:
        raise ValueError(f"a size of {number}")
    return number
