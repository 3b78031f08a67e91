"""Small files in the warehouse that belong to no table."""

import re

from rtd.errors import InvalidInputError
from rtd.lake.storage import Storage

NOTES_FOLDER = ".rtd"
"""Paimon's catalogs take only a folder whose name ends in `.db` for a database."""

_PART = re.compile(r"\w[\w.-]{0,199}", re.ASCII)


class Notes:
    """Files by a name such as `mirrors/shop.json`. It remembers nothing, and any task on the event loop may call it."""

    def __init__(self, storage: Storage) -> None:
        self._storage = storage

    async def read(self, name: str) -> bytes | None:
        """The note's bytes, or `None` if there is no such note."""
        return await self._storage.read_if_present(_checked(name))

    async def write(self, name: str, data: bytes) -> None:
        """Create or replace a note. Readers see all of it or none, and it is durable on return."""
        await self._storage.write(_checked(name), data)

    async def delete(self, name: str) -> None:
        """Remove a note. A missing one is no error."""
        await self._storage.delete(_checked(name))


def _checked(name: str) -> str:
    if not all(map(_PART.fullmatch, name.split("/"))):
        raise InvalidInputError(
            f"{name[:300]!r} is not a note's name; each part between slashes has up to 200 ASCII letters, digits, "
            "_, - and ., and begins with neither of the last two"
        )
    return name
