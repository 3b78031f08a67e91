"""Thrift's compact protocol, as far as Parquet's footers and page headers need it.

Arrow does not show page headers, and Thrift's own package needs classes that are generated from parquet.thrift.
"""

from typing import Any

from rtd.errors import InvalidInputError

_STOP = 0
_TRUE = 1
_FALSE = 2
_BYTE = 3
_I16 = 4
I32 = 5
I64 = 6
_DOUBLE = 7
_BINARY = 8
LIST = 9
STRUCT = 12

_FIELDS_MAX = 32
_DEPTH_MAX = 10
_ITEMS_MAX = 1 << 16


class ThriftReader:
    """Reads some bytes from a position, which its one user may move. Malformed bytes raise `InvalidInputError`."""

    def __init__(self, body: bytes | memoryview, position: int) -> None:
        self.position = position
        self._body = body

    def struct(self, depth: int = 0) -> dict[tuple[int, int], Any]:
        """The fields of the struct that begins here, by number and type."""
        fields: dict[tuple[int, int], Any] = {}
        number = 0
        while True:
            # A field's first byte has its type, and its distance from the last field's number if that is small.
            distance, kind = divmod(self._byte(), 16)
            if kind == _STOP:
                return fields
            number = number + distance if distance else self._signed()
            if (number, kind) in fields or len(fields) > _FIELDS_MAX or not 0 <= number < 2**15:
                raise InvalidInputError(f"a Thrift struct has field {number} twice, or too many fields")
            fields[number, kind] = kind == _TRUE if kind in (_TRUE, _FALSE) else self._value(kind, depth + 1)

    def _value(self, kind: int, depth: int) -> Any:
        if kind in (_I16, I32, I64):
            return self._signed()
        if kind in (_TRUE, _FALSE, _BYTE):
            return self._byte()
        if kind in (_DOUBLE, _BINARY):  # No caller needs these values, so they are skipped.
            length = 8 if kind == _DOUBLE else self._unsigned()
            self.position += length
            return None
        if kind == STRUCT and depth < _DEPTH_MAX:
            return self.struct(depth)
        if kind == LIST and depth < _DEPTH_MAX:
            short_count, item_kind = divmod(self._byte(), 16)
            count = short_count if short_count < 15 else self._unsigned()
            if count > _ITEMS_MAX:
                raise InvalidInputError(f"a Thrift list has {count} items")
            return [self._value(item_kind, depth + 1) for _ in range(count)]
        raise InvalidInputError(f"a Thrift value of type {kind} is unknown or nests too deeply")

    def _byte(self) -> int:
        try:
            byte = self._body[self.position]
        except IndexError:
            raise InvalidInputError("a Thrift value is cut short") from None
        self.position += 1
        return byte

    def _unsigned(self) -> int:
        number = 0
        for shift in range(0, 70, 7):
            byte = self._byte()
            number |= (byte & 127) << shift
            if byte < 128:
                return number
        raise InvalidInputError("a Thrift integer does not end")

    def _signed(self) -> int:
        number = self._unsigned()
        return (number >> 1) ^ -(number & 1)
