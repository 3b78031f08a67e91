"""The sd_notify protocol. Without systemd, all of it does nothing."""

import logging
import math
import os
import socket
import time

import anyio

log = logging.getLogger(__name__)

_EXTEND_EVERY_S = 5
_EXTENSION = "EXTEND_TIMEOUT_USEC=30000000"


class Notifier:
    """Tells systemd what the daemon is doing. Only the daemon's own tasks use it, on the event loop."""

    def __init__(self) -> None:
        address = os.environ.get("NOTIFY_SOCKET", "")
        self._address = "\0" + address[1:] if address.startswith("@") else address
        self._in_service = False

    def starting(self) -> None:
        self._send("STATUS=Recovering", _EXTENSION)

    def ready(self, status: str) -> None:
        self._in_service = True
        self._send("READY=1", f"STATUS={status}")

    def reloading(self) -> None:
        self._send("RELOADING=1", f"MONOTONIC_USEC={time.monotonic_ns() // 1000}")

    def stopping(self) -> None:
        self._in_service = False
        self._send("STOPPING=1", "STATUS=Committing", _EXTENSION)

    async def keep_alive(self) -> None:
        """Feed the watchdog, and ask for more time during replay and the last commit. A stuck loop does neither."""
        watchdog_s = _watchdog_s()
        while self._address:
            if watchdog_s < math.inf:
                self._send("WATCHDOG=1")
            if not self._in_service:
                self._send(_EXTENSION)
            await anyio.sleep(min(watchdog_s / 3, _EXTEND_EVERY_S))

    def _send(self, *assignments: str) -> None:
        if not self._address:
            return
        try:
            with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as channel:
                channel.sendto("\n".join(assignments).encode(), socket.MSG_DONTWAIT, self._address)
        except OSError as error:
            log.warning("cannot tell systemd %s: %s", assignments[0], error)


def _watchdog_s() -> float:
    if os.environ.get("WATCHDOG_PID", str(os.getpid())) != str(os.getpid()):
        return math.inf
    return int(os.environ.get("WATCHDOG_USEC") or 0) / 1e6 or math.inf
