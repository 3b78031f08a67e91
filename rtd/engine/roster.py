"""Which tables the warehouse holds, as far as this process knows without asking storage."""

from collections.abc import Awaitable, Callable


class Roster:
    """The last listing of the warehouse, corrected by every table that the engine has since made, opened or dropped.

    Only the engine changes it. It is for people to look at: what others do to the warehouse reaches it late, so no
    request is decided by it.
    """

    def __init__(self) -> None:
        self.names: set[str] = set()
        self.is_listed = False
        """Until the first listing, `names` holds only the tables that have been used."""
        self.unreadable: dict[str, str] = {}
        """Why the last attempt to open a table failed, for each one where it did."""
        self._news: dict[object, dict[str, bool]] = {}
        """For each listing under way, whether the tables that were noted meanwhile exist."""

    async def relist(self, list_names: Callable[[], Awaitable[list[str]]]) -> list[str]:
        """Take in a new listing, and return it as storage gave it."""
        listing = object()
        self._news[listing] = {}
        try:
            listed = await list_names()
        finally:
            news = self._news.pop(listing)
        # A listing takes many requests, so it may have missed a table that came or went while it ran.
        exists = dict.fromkeys(listed, True) | news
        self.names = {name for name in exists if exists[name]}
        self.unreadable = {name: cause for name, cause in self.unreadable.items() if name in self.names}
        self.is_listed = True
        return listed

    def note_present(self, name: str) -> None:
        self.names.add(name)
        self.unreadable.pop(name, None)
        self._tell_listings(name, exists=True)

    def note_unreadable(self, name: str, cause: str) -> None:
        self.note_present(name)
        self.unreadable[name] = cause

    def note_gone(self, name: str) -> None:
        self.names.discard(name)
        self.unreadable.pop(name, None)
        self._tell_listings(name, exists=False)

    def _tell_listings(self, name: str, *, exists: bool) -> None:
        for news in self._news.values():
            news[name] = exists
