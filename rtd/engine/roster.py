"""Which tables there are."""

from collections.abc import Awaitable, Callable


class Roster:
    """Which tables the warehouse holds, as far as this process knows without asking storage.

    It is the last listing, corrected by every table that the engine has since made, opened or dropped. Only the engine
    and its directory change it. It is for listings alone, since what others do to the warehouse reaches it late.
    """

    def __init__(self) -> None:
        self.tables: dict[str, str | None] = {}
        """For each table, why the last attempt to open it failed, if it did."""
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
        self.tables = {name: self.tables.get(name) for name in exists if exists[name]}
        return listed

    def note_present(self, name: str, unreadable: str | None = None) -> None:
        self.tables[name] = unreadable
        for news in self._news.values():
            news[name] = True

    def note_gone(self, name: str) -> None:
        self.tables.pop(name, None)
        for news in self._news.values():
            news[name] = False
