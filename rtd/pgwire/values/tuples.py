"""Finding the rows and the cells of COPY's binary format."""

import numpy as np

from rtd.pgwire.values.cells import Vector, cut_cells, int32_at_each
from rtd.pgwire.values.splitting import Rows, malformed
from rtd.sql.statement import StatementError

SIGNATURE = b"PGCOPY\n\xff\r\n\0"
TRAILER = b"\xff\xff"

_HEADER_BYTES = len(SIGNATURE) + 8


def header_size(data: bytes) -> int | None:
    """The size of the header with its extension, or `None` until all of it is there."""
    if not SIGNATURE.startswith(data[: len(SIGNATURE)]):
        raise StatementError("COPY file signature not recognized", "22P04")
    if len(data) < _HEADER_BYTES:
        return None
    if any(data[len(SIGNATURE) : len(SIGNATURE) + 2]):
        raise StatementError("unrecognized critical flags in COPY file header", "22P04")
    size = _HEADER_BYTES + int.from_bytes(data[_HEADER_BYTES - 4 : _HEADER_BYTES])
    return size if size <= len(data) else None


def split_tuples(data: bytes, width: int) -> Rows:
    """The whole rows at the start of `data`, each of `width` fields."""
    octets = np.frombuffer(data, np.uint8)
    sizes_at = int32_at_each(octets)
    starts, ends = _whole_rows(octets, sizes_at, width)
    end = int(ends[-1]) if len(ends) else 0
    is_last = _check_rest(data, end, width, len(starts))
    columns = []
    positions = starts + 2
    for _ in range(width if len(starts) else 0):
        sizes = sizes_at[positions]
        following = positions + 4 + np.maximum(sizes, 0)
        columns.append(cut_cells(octets, positions + 4, following, sizes < 0))
        positions = following
    return Rows(columns, ends - starts, np.arange(len(starts) + 1), end + len(TRAILER) * is_last, is_last)


def _whole_rows(octets: Vector, sizes_at: Vector, width: int) -> tuple[Vector, Vector]:
    """Where rows start and end.

    Only a row tells where the next one starts. So every place that looks like a start is followed through its fields,
    all at once. The true rows are then those that are chained to the first.
    """
    high, low = divmod(width, 256)
    starts = np.flatnonzero((octets[:-1] == high) & (octets[1:] == low))
    ends = starts + 2
    for _ in range(width):
        is_inside = ends < len(sizes_at)
        starts = starts[is_inside]
        ends = ends[is_inside]
        if not len(starts) or starts[0]:
            return starts[:0], ends[:0]
        sizes = sizes_at[ends].astype(np.int64)
        ends = ends + 4 + np.where(sizes < -1, len(octets), np.maximum(sizes, 0))
    is_whole = ends <= len(octets)
    starts = starts[is_whole]
    ends = ends[is_whole]
    if not len(starts) or starts[0]:
        return starts[:0], ends[:0]

    # Each round doubles both the chain and the length of the jumps. A jump to `nowhere` ends the chain.
    nowhere = len(starts)
    following = np.searchsorted(starts, ends)
    jumps = np.append(np.where(starts.take(following, mode="clip") == ends, following, nowhere), nowhere)
    chain = np.zeros(1, np.int64)
    while chain[-1] != nowhere:
        chain = np.concatenate([chain, jumps[chain]])
        jumps = jumps[jumps]
    chain = chain[chain != nowhere]
    return starts[chain], ends[chain]


def _check_rest(data: bytes, position: int, width: int, line: int) -> bool:
    """Whether the trailer follows the whole rows. Anything else must be the start of a row."""
    head = data[position : position + 2]
    if head == TRAILER:
        return True
    if len(head) == 2 and int.from_bytes(head) != width:
        raise malformed(line, f"row field count is {int.from_bytes(head, signed=True)}, expected {width}")
    position += 2
    while position + 4 <= len(data):
        size = int.from_bytes(data[position : position + 4], signed=True)
        if size < -1:
            raise malformed(line, "invalid field size")
        position += 4 + max(size, 0)
    return False
