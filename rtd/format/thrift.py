"""Thrift's compact protocol, as far as Parquet's page headers need it. Arrow does not show those."""

from typing import Any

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
    """A position in some bytes. Malformed ones raise `ValueError` or `IndexError`."""

    def __init__(self, body: bytes | memoryview, position: int) -> None:
        self.position = position
        self._body = body

    def struct(self, depth: int = 0) -> dict[tuple[int, int], Any]:
        """The fields of the struct that begins here, by number and type."""
        fields: dict[tuple[int, int], Any] = {}
        number = 0
        while kind := (head := self._byte()) & 15:
            number = number + (head >> 4) if head >> 4 else self._signed()
            if (number, kind) in fields or len(fields) > _FIELDS_MAX or not 0 <= number < 2**15:
                raise ValueError(f"a field {number} too many")
            fields[number, kind] = kind == _TRUE if kind in (_TRUE, _FALSE) else self._value(kind, depth + 1)
        return fields

    def _value(self, kind: int, depth: int) -> Any:
        if kind in (_I16, I32, I64):
            return self._signed()
        if kind in (_TRUE, _FALSE, _BYTE):
            return self._byte()
        if kind in (_DOUBLE, _BINARY):  # Nothing here needs them.
            length = 8 if kind == _DOUBLE else self._unsigned()
            self.position += length
            return None
        if kind == STRUCT and depth < _DEPTH_MAX:
            return self.struct(depth)
        if kind == LIST and depth < _DEPTH_MAX:
            head = self._byte()
            count = self._unsigned() if head >> 4 == 15 else head >> 4
            if count > _ITEMS_MAX:
                raise ValueError(f"a list of {count}")
            return [self._value(head & 15, depth + 1) for _ in range(count)]
        raise ValueError(f"a field of type {kind}")

    def _byte(self) -> int:
        self.position += 1
        return self._body[self.position - 1]

    def _unsigned(self) -> int:
        number = 0
        for shift in range(0, 70, 7):
            byte = self._byte()
            number |= (byte & 127) << shift
            if byte < 128:
                return number
        raise ValueError("an endless integer")

    def _signed(self) -> int:
        number = self._unsigned()
        return (number >> 1) ^ -(number & 1)
