"""Showing the progress of a command's job, and telling what came of an interrupt.

The client starts the job, polls it, and cancels it if its call is interrupted. A command learns what the daemon says
meanwhile from the replies that pass through the client's transport.
"""

import logging
from collections.abc import Callable
from typing import TypeVar

from rtd.cli.connection import RETRY_S
from rtd.cli.progress import Show, progress_bar
from rtd.cli.terminal import remark, terminate_as_interrupt
from rtd.client.blocking import BlockingTable, blocking
from rtd.client.connection import Connection
from rtd.client.database import Database
from rtd.client.http import HttpTransport, connection_to
from rtd.client.transport import Document, TableCall, UnreachableError
from rtd.errors import RtdError, UnavailableError

T = TypeVar("T")

# The client logs what came of a cancellation, which a command says in its own words.
logging.getLogger("rtd.client").addHandler(logging.NullHandler())


class JobWatcher(HttpTransport):
    """A transport for one job. Only the client's event loop changes it, so read it once the client has been closed."""

    def __init__(self, connection: Connection, show: Show) -> None:
        super().__init__(connection)
        self.job: Document = {}
        """What the daemon last said about the job. It is empty until there is one."""
        self.has_taken_effect = False
        self._show = show
        self._unanswered = 0
        """How many requests that set the change off have had neither a reply nor a refusal."""
        self._open_jobs: set[str] = set()
        """The jobs that were set off and not seen to end. After a restart of the daemon, a retry is a second job."""
        self._has_met_outage = False
        """Storage may have taken a snapshot for which it reported an error."""

    @property
    def is_in_doubt(self) -> bool:
        return bool(self._unanswered or self._open_jobs or self._has_met_outage)

    async def call(self, table: str, operation: TableCall[T]) -> T:
        sets_off = "wait" in operation.arguments
        self._unanswered += sets_off
        try:
            reply = await super().call(table, operation)
        except RtdError as error:
            self._unanswered -= sets_off and (error.status < 500 or isinstance(error, UnreachableError))
            raise
        self._unanswered -= sets_off
        if isinstance(reply, dict) and (sets_off or operation.engine_method.startswith("jobs.")):
            self._see(reply, sets_off=sets_off)
        elif sets_off:  # This alter needed no job.
            self.has_taken_effect = True
        return reply

    def _see(self, job: Document, *, sets_off: bool) -> None:
        self.job = job
        self.has_taken_effect |= job["state"] == "done"
        if sets_off:
            self._open_jobs.add(job["id"])
        if job["error"] and job["error"]["code"] == UnavailableError.code:
            self._has_met_outage = True
        if job["state"] in ("failed", "cancelled"):
            self._open_jobs.discard(job["id"])
        if job["total"] and job["state"] != "staging":
            self._show(job["done"], job["total"])


def run_job(url: str | None, table: str, label: str, work: Callable[[BlockingTable, Show], object]) -> Document:
    """Do `work`, which runs one job, under a progress bar. Returns the job's document once it has taken effect.

    An interrupt cancels the job. It is raised on, unless it came too late for that.
    """
    watcher = None
    try:
        with terminate_as_interrupt(), progress_bar(label, None) as show:
            watcher = JobWatcher(connection_to(url, None, None), show)
            with blocking(Database(watcher, RETRY_S)) as db:
                work(db.table(table), show)
    except KeyboardInterrupt:
        if watcher is None:
            raise
        if not watcher.has_taken_effect:
            remark(_after_interrupt(watcher, table))
            raise
        remark("it is too late to cancel: the change has taken effect")
    return watcher.job


def _after_interrupt(watcher: JobWatcher, table: str) -> str:
    if watcher.is_in_doubt:
        return f"the change may or may not take effect; `rtd jobs` and `rtd snapshots` show what became of {table}"
    if watcher.job.get("state") == "cancelled":
        return stopped_in_time(watcher.job, table)
    return f"interrupted before the change took effect; the rows of {table} are as they were"


def stopped_in_time(job: Document, table: str) -> str:
    """What a job that was cancelled has left behind."""
    if job["kind"] == "purge":
        return (
            f"the purge was cancelled; the live rows of {table} are as they were, "
            "but some of its history may be gone, and deleted rows may remain"
        )
    return f"the {job['kind']} was cancelled before it took effect; the rows of {table} are as they were"
