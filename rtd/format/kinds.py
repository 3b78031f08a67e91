"""Row kinds, and the names of system columns."""

from enum import IntEnum

SEQUENCE_NUMBER = "_SEQUENCE_NUMBER"
VALUE_KIND = "_VALUE_KIND"
KEY_PREFIX = "_KEY_"
REALTIME_OFFSET = "_REALTIME_OFFSET"

KIND_COLUMN = "_kind"
"""The column in which users spell a row's kind."""
OFFSET_COLUMN = "_offset"
"""The column in which followers of changes see a row's offset."""


class RowKind(IntEnum):
    """The odd kinds are retractions."""

    INSERT = 0
    UPDATE_BEFORE = 1
    UPDATE_AFTER = 2
    DELETE = 3


KIND_SPELLINGS = ("+I", "-U", "+U", "-D")
