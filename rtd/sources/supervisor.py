"""Keeps one source running."""

import logging
import traceback
from dataclasses import asdict
from typing import Any

import anyio

from rtd.errors import OverloadedError, RtdError, UnavailableError
from rtd.sources.source import Source, SourceState

log = logging.getLogger(__name__)

_DELAY_MIN_S = 0.25
_DELAY_MAX_S = 15.0
# A run that lasts this long ends the outage, so that the next one starts with short delays.
_HEALTHY_S = 30.0
# Hiding anything shorter would garble ordinary words.
_SECRET_LENGTH_MIN = 4


class SourceSupervisor:
    def __init__(self, source: Source[Any]) -> None:
        self.source = source
        self._scope = anyio.CancelScope()
        self._ended = anyio.Event()

    async def run(self) -> None:
        """Returns after a lasting fault or `stop`. It raises nothing, so that a source cannot take the daemon down."""
        try:
            with self._scope:
                await self._keep_running()
        finally:
            self.source.status.state = SourceState.STOPPED
            self._ended.set()

    async def stop(self) -> None:
        self._scope.cancel()
        await self._ended.wait()

    def describe(self) -> dict[str, Any]:
        source = self.source
        identity = {"name": source.name, "type": source.settings.type, "upstream": source.upstream}
        return identity | {"tables": source.tables} | asdict(source.status)

    def redact(self, text: str) -> str:
        for secret in sorted(self.source.settings.secrets(), key=len, reverse=True):
            if len(secret) >= _SECRET_LENGTH_MIN:
                text = text.replace(secret, "***")
        return text

    async def _keep_running(self) -> None:
        name = self.source.name
        status = self.source.status
        delay_s = _DELAY_MIN_S
        await self.source.engine.recovered()
        while True:
            began = anyio.current_time()
            try:
                await self.source.run()
                return
            except (UnavailableError, OverloadedError) as error:
                if anyio.current_time() - began > _HEALTHY_S:
                    delay_s = _DELAY_MIN_S
                status.state = SourceState.RETRYING
                status.last_error = self.redact(str(error))
                log.warning("source %s will try again in %.2g s: %s", name, delay_s, status.last_error)
            except Exception as error:
                expected = isinstance(error, RtdError)
                status.last_error = self.redact(str(error) if expected else f"an unexpected {error!r}")
                trace = "" if expected else "\n" + self.redact(traceback.format_exc())
                log.error("source %s has stopped: %s%s", name, status.last_error, trace)
                return
            finally:
                status.lag_s = status.backlog = status.progress = None
            await anyio.sleep(delay_s)
            delay_s = min(2 * delay_s, _DELAY_MAX_S)
            status.restarts += 1
