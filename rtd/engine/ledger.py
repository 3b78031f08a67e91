"""How far each producer and each source has got, so that a retry is recognised and a source can resume.

Each log record carries what its writes add to this, and each commit stores all of it in the snapshot's properties.
"""

import json
import re
from collections.abc import Mapping

from rtd.engine.commands import JobResult, Sequences, WriteResult
from rtd.errors import CorruptionError
from rtd.format.snapshot import CLIENTS_PROPERTY
from rtd.wal import LastWrite, LogRecord

PRODUCER_IDLE_S = 7 * 86400
PRODUCERS_MAX = 4096
# A client retries for a minute or so. So invented producers are forgotten after an idle hour, but for the latest few.
_LASTING_CLIENTS_MAX = 256
_CLIENT_IDLE_S = 3600

LOSS_PROPERTY = "rtd.source-rows-lost"
"""Set by a repair of a table that has a source's position, since the source will not send the rows again."""

_PRODUCERS = "rtd.producers"
_POSITIONS = "rtd.positions"
_UNCOUNTED = -1
"""This stands for the rows of a job that did not count them."""
_INVENTED = re.compile(r"[0-9a-f]{32}")


class Ledger:
    """The last write of each producer, and the position of each source, as of the watermark.

    Only the pipeline adds to it, as it publishes a record, and only whoever commits has it forget idle producers. Both
    mappings of producers are in order of their last write, so the first entry is the one to forget when one is full.

    A client invents a producer of 32 hex digits for its own retries. Those are counted apart, so that short-lived
    clients never push out a producer that somebody has named, and are stored apart, so that snapshots stay small.
    """

    def __init__(self, properties: Mapping[str, str]) -> None:
        self._named: dict[str, LastWrite] = {}
        self._invented: dict[str, LastWrite] = {}
        try:
            for key in (CLIENTS_PROPERTY, _PRODUCERS):
                for name, last in json.loads(properties.get(key, "{}")).items():
                    self._remember(name, LastWrite(*last))
            self.positions = stored_positions(properties)
        except (ValueError, TypeError, AttributeError) as error:
            raise CorruptionError(f"the snapshot's {_PRODUCERS} or {_POSITIONS} is damaged: {error!r}") from error

    def last_write(self, producer: str) -> LastWrite | None:
        return self._invented.get(producer) or self._named.get(producer)

    @property
    def horizon(self) -> int:
        """No named producer that wrote at or after this offset has been forgotten to make room for others."""
        return next(iter(self._named.values())).end if len(self._named) >= PRODUCERS_MAX else 0

    def earlier_job(self, sequences: Sequences, snapshot_id: int) -> JobResult | None:
        """The result of a job that repeats an earlier one. Only the rows of a producer's latest sequence are known."""
        last = self.last_write(sequences.producer)
        if last is None or sequences.first > last.sequence:
            return None
        is_counted = sequences.last == last.sequence and last.rows != _UNCOUNTED
        return JobResult(last.rows if is_counted else None, last.end, snapshot_id, duplicate=True)

    def with_job(self, sequences: Sequences, rows: int | None, end: int, now_ms: int) -> "Ledger":
        """A copy that has a job's sequence too, for the snapshot that makes the job's change."""
        ledger = Ledger(self.properties(now_ms))
        last = LastWrite(sequences.last, _UNCOUNTED if rows is None else rows, end, now_ms)
        ledger._remember(sequences.producer, last)
        return ledger

    def note(self, record: LogRecord) -> None:
        for name, last in record.producers.items():
            self._remember(name, last)
        self.positions.update(record.positions)

    def _remember(self, name: str, last: LastWrite) -> None:
        producers = self._invented if is_invented(name) else self._named
        producers.pop(name, None)
        producers[name] = last
        if len(producers) > PRODUCERS_MAX:
            del producers[next(iter(producers))]

    def properties(self, now_ms: int) -> dict[str, str]:
        """Forget the producers that have been idle for too long, and give the rest for a commit to record."""
        lasting = set(list(self._invented)[-_LASTING_CLIENTS_MAX:])
        self._named = _recent(self._named, now_ms, PRODUCER_IDLE_S)
        recent = _recent(self._invented, now_ms, _CLIENT_IDLE_S)
        self._invented = {
            name: last
            for name, last in _recent(self._invented, now_ms, PRODUCER_IDLE_S).items()
            if name in lasting or name in recent
        }
        stored = {_PRODUCERS: self._named, CLIENTS_PROPERTY: self._invented, _POSITIONS: self.positions}
        return {key: json.dumps(entries, separators=(",", ":")) for key, entries in stored.items()}


def stored_positions(properties: Mapping[str, str]) -> dict[str, str]:
    """Each source's position, as a snapshot with these properties has it."""
    return dict(json.loads(properties.get(_POSITIONS, "{}")))


def is_invented(producer: str) -> bool:
    """Whether the name has the form that clients invent, which is also that of a job's id."""
    return bool(_INVENTED.fullmatch(producer))


def duplicate_of(sequences: Sequences, latest: LastWrite | None, set_aside_count: int) -> WriteResult | None:
    """The result of a write, if it repeats an earlier one. Only the rows of a producer's latest write are known."""
    if latest is None or sequences.first > latest.sequence:
        return None
    is_counted = sequences.last == latest.sequence and latest.rows != _UNCOUNTED
    return WriteResult(latest.rows if is_counted else 0, latest.end, True, set_aside_count)


def _recent(producers: Mapping[str, LastWrite], now_ms: int, idle_s: float) -> dict[str, LastWrite]:
    """The producers that have written within `idle_s`.

    A write that is dated in the future, or is long overdue to be forgotten, counts from now. Either its clock or ours
    may be wrong, and to remember a producer for too long does no harm.
    """
    plausible = range(now_ms - 2 * 1000 * PRODUCER_IDLE_S, now_ms + 1)
    return {
        name: last if last.time_ms in plausible else last._replace(time_ms=now_ms)
        for name, last in producers.items()
        if last.time_ms > now_ms - 1000 * idle_s or last.time_ms not in plausible
    }
