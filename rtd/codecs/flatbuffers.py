"""Just enough FlatBuffers to read the parts of an Arrow message that pyarrow does not show.

`pyarrow.ipc.Message` gives a message's header only as bytes, and only once its whole body is there. The `flatbuffers`
package reads through code that is generated from Arrow's schemas, of which there would be far more than this.
"""

from struct import unpack_from
from typing import Self


class FlatTable:
    """One table of a buffer. Fields go by their position in its declaration, in Arrow's Message.fbs and Schema.fbs.

    An offset that leads outside the buffer raises `struct.error` or `OverflowError`.
    """

    def __init__(self, data: bytes | memoryview, pointer: int) -> None:
        self._data = data
        self._start: int = pointer + unpack_from("<I", data, pointer)[0]
        # The vtable holds its own size, the table's size, and then each field's distance from the table's start.
        vtable = self._start - unpack_from("<i", data, self._start)[0]
        vtable_bytes = unpack_from("<H", data, vtable)[0]
        self._distances: tuple[int, ...] = unpack_from(f"<{vtable_bytes // 2}H", data, vtable)[2:]

    @classmethod
    def root(cls, data: bytes | memoryview) -> Self:
        return cls(data, 0)

    def has(self, field: int) -> bool:
        return field < len(self._distances) and self._distances[field] > 0

    def number(self, field: int, layout: str) -> int:
        """A field in a `struct` layout, or 0 if it is absent."""
        return int(unpack_from(layout, self._data, self._place(field))[0]) if self.has(field) else 0

    def table(self, field: int) -> "FlatTable":
        """Raises `IndexError` if the field is absent."""
        return FlatTable(self._data, self._place(field))

    def pairs(self, field: int) -> tuple[int, ...]:
        """A vector of structs that are two 64-bit numbers each, as one flat tuple."""
        first, count = self._vector(field)
        return unpack_from(f"<{2 * count}Q", self._data, first)

    def tables(self, field: int) -> list["FlatTable"]:
        first, count = self._vector(field)
        return [FlatTable(self._data, first + 4 * number) for number in range(count)]

    def text(self, field: int) -> str:
        first, count = self._vector(field)
        return str(self._data[first : first + count], "utf-8")

    def _vector(self, field: int) -> tuple[int, int]:
        """Where a vector's first item is, and how many it has."""
        if not self.has(field):
            return 0, 0
        start = self._place(field) + self.number(field, "<I")
        return start + 4, unpack_from("<I", self._data, start)[0]

    def _place(self, field: int) -> int:
        if not self.has(field):
            raise IndexError(f"field {field} is absent")
        return self._start + self._distances[field]
