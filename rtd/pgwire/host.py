"""What all sessions share, and the limits on each. docs/limits.md states them."""

import ssl
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field

from rtd.access import Tokens
from rtd.sql import Sql
from rtd.units import KIB, MIB


@dataclass(frozen=True)
class Limits:
    sessions: int = 200
    startups: int = 200
    """Connections that have yet to log in. They are counted apart, so that a full server still takes cancels."""
    startup_bytes: int = 10_000
    idle_s: float = 3600
    suspended_s: float = 300
    """How long an unfinished query may go unread, since it holds memory and pins snapshots."""
    statements: int = 1000
    portals: int = 100
    unfinished_queries: int = 8
    named_bytes: int = 16 * MIB
    """The text and parameters of a session's named statements and portals."""
    savepoints: int = 1000
    custom_settings: int = 100
    setting_bytes: int = 4 * KIB
    stop_grace_s: float = 10


@dataclass
class Counters:
    sessions: int = 0
    """Those that are open now."""
    connections: Counter[str] = field(default_factory=lambda: Counter(accepted=0, refused=0))
    statements: Counter[str] = field(default_factory=lambda: Counter(ok=0, failed=0, cancelled=0))


@dataclass
class Host:
    """The daemon as its sessions see it. Only tasks on the event loop use it."""

    sql: Sql
    tokens: Callable[[], Tokens]
    """Gives the tokens of the moment, which a reload replaces."""
    tls: ssl.SSLContext | None
    client_timeout_s: float
    redact: Callable[[str], str]
    counters: Counters = field(default_factory=Counters)
    limits: Limits = field(default_factory=Limits)
    kept_bytes: int = 0
    """The part of the budget's `requests` that prepared statements and portals hold."""
