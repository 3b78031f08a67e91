"""What a statement can learn of the session that runs it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from rtd.access import Grant
from rtd.sql import Sql
from rtd.sql.listing import DEFAULT_DATABASE


class Peer(NamedTuple):
    """A session, as those with the same token see it."""

    process_id: int
    user: str
    database: str
    application_name: str


@dataclass(frozen=True)
class Context:
    """One session at one moment."""

    sql: Sql
    grant: Grant
    user: str
    database: str
    """The name that the client connected with. Any name gives the same tables."""
    process_id: int
    settings: Mapping[str, str]
    """Every setting as SHOW gives it, by its name in lower case."""
    search_path: Sequence[str] = (DEFAULT_DATABASE,)
    time_zone: str = "UTC"
    may_write: bool = True
    set_config: Callable[[str, str | None, bool], str] = lambda name, value, is_local: value or ""
    """Changes a setting, for the transaction alone if the third argument is true, and returns its new value."""
    cancel_backend: Callable[[int, bool], bool] = lambda process_id, terminate: False
    """Cancels the statement of a session with the same token, or ends the session. Returns whether there was one."""
    before_commit: Callable[[], None] = lambda: None
    """Called before a write may take effect."""
    peers: Callable[[], Sequence[Peer]] = tuple
    """The sessions with the same token, this one included. Every call gives the same answer."""
