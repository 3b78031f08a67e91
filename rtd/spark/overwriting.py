"""A job that overwrites a table, as one staged replace.

1. The driver begins the replace before any task runs.
2. Each task stages its rows, under the rules for retries that `writing` gives, and reports how many it has.
3. When Spark commits the job, the driver finishes the replace, and gives the sum of those counts. The daemon swaps only
   if it has just as many, so rows that another attempt at a task has left can never reach the table.
"""

from contextlib import suppress
from dataclasses import dataclass, field
from typing import Self

import pyarrow as pa

from rtd.client.connection import Query
from rtd.errors import ConflictError, NotFoundError, TooLargeError
from rtd.spark.daemon import DaemonClient, TableAddress
from rtd.spark.writing import Mark, TaskWriter

# Tasks may compute for long, or wait for executors, before they send a part. This only matters if the driver is killed.
_ABANDON_AFTER_S = 6 * 3600


@dataclass(frozen=True)
class Overwrite:
    """A replace that is being staged, in a form that can travel to the executors."""

    address: TableAddress
    job: str

    @classmethod
    def begin(cls, address: TableAddress, where: str | None) -> Self:
        asked = {"where": where, "abandon_after_s": _ABANDON_AFTER_S}
        return cls(
            address, address.ask(lambda daemon: daemon.call("POST", address.path("/replaces"), body=asked))["id"]
        )

    def task(self, partition: int, request_bytes: int) -> TaskWriter:
        return _StagingWriter(self.address, f"partition {partition}", None, request_bytes, job=self.job)

    def finish(self, rows: int) -> None:
        path = self.address.path(f"/replaces/{self.job}/finish")
        self.address.ask(lambda daemon: daemon.call("POST", path, body={"rows": rows}, is_slow=True))

    def cancel(self) -> None:
        path = self.address.path(f"/jobs/{self.job}")
        with suppress(NotFoundError):  # A staging does not outlast its daemon or its table.
            if self.address.ask(lambda daemon: daemon.call("DELETE", path, is_slow=True))["state"] == "done":
                raise ConflictError(f"the overwrite of {self.address.table} took effect before it could be cancelled")


@dataclass(frozen=True)
class _StagingWriter(TaskWriter):
    """One attempt at a task, whose rows go to the replace. Its producers count within that, and are never forgotten."""

    job: str = field(kw_only=True)

    async def _resume_from(self, daemon: DaemonClient) -> Mark:
        """The reply to its first part tells an attempt how far the others have come."""
        return self._start

    async def _write(self, daemon: DaemonClient, rows: pa.Table, start: Mark, end: Mark) -> Mark | None:
        query: Query = {"producer": self.name, "first_sequence": start.sequence + 1, "sequence": end.sequence}
        path = self.address.path(f"/replaces/{self.job}/rows")
        try:
            reply = await daemon.call("POST", path, query, rows, is_slow=True)
        except TooLargeError:  # The limit also applies once the rows have been widened to the table's types.
            if not (half := rows.num_rows // 2):
                raise
            middle = start.after(rows[:half])
            landed = await self._write(daemon, rows[:half], start, middle)
            return landed or await self._write(daemon, rows[half:], middle, end)
        return Mark.of(reply["sequence"]) if reply["duplicate"] else None
