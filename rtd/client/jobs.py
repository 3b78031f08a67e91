"""Seeing a long job through. It may outlast any connection, so it is started without waiting and then polled."""

import asyncio
import logging
import uuid
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import anyio

from rtd.backoff import Backoff
from rtd.client.session import Session, pause_after
from rtd.client.transport import Document, TableCall, UnreachableError, error_of
from rtd.errors import CorruptionError, NotFoundError, RtdError, UnavailableError

log = logging.getLogger(__name__)

_POLL_S_MIN = 0.002
POLL_S_MAX = 1.0
# The pause between polls is this share of the job's age, so that polling adds little to a short job or a long one.
_POLL_SHARE = 0.1
_ENDED = ("done", "failed", "cancelled")


def job_call(job_id: str) -> TableCall[Document]:
    return TableCall("jobs.get", "GET /jobs/{job_id}", {"job_id": job_id}, is_prompt=True)


def cancel_call(job_id: str) -> TableCall[Document]:
    return TableCall("jobs.cancel", "DELETE /jobs/{job_id}", {"job_id": job_id})


def once_only() -> Document:
    """The arguments that make a job take effect only once, however often it is started.

    The producer is the job's alone. A later write under a shared one would make the job look like a duplicate.
    """
    return {"producer": uuid.uuid4().hex, "sequence": 1}


class JobRun:
    """One caller's job on a table. Only the caller's task uses it, except that closing the session may `cancel` it."""

    def __init__(self, session: Session, table: str, what: str) -> None:
        self.id: str | None = None
        """The latest job that was started, unless it is known to have ended."""
        self._session = session
        self._table = table
        self._what = what
        self._starting: asyncio.Task[Document | None] | None = None

    @asynccontextmanager
    async def cancelled_on_error(self) -> AsyncIterator["JobRun"]:
        """Cancel the job if the block raises or is cancelled, or if the database is closed during it."""
        async with self._session.undone_on_error(self.cancel):
            yield self

    async def start(self, call: TableCall[Document]) -> Document | None:
        """Make one attempt. It goes on if the caller is cancelled, because only its reply names the job to cancel."""

        async def attempt() -> Document | None:
            if job := await self._session.transport.call(self._table, call):
                self.id = job["id"]
            return job

        self._starting = self._session.start(attempt())
        return await asyncio.shield(self._starting)

    async def finish(self, call: TableCall[Document], *, proves_failure: type[RtdError] | None = None) -> Document:
        """Make a call that is harmless to repeat until its job is done, and return that job's document.

        As with a write, a refusal after an attempt of unknown outcome proves nothing, unless it is `proves_failure`.
        """
        backoff = Backoff(self._session.retry_policy)
        doubt: RtdError | None = None
        while True:
            outcome: Document | RtdError
            try:
                job = await self.start(call)
            except RtdError as error:
                outcome = error
            else:
                assert job  # Only an alter may do without a job.
                outcome = await self.outcome(job)
            if not isinstance(outcome, RtdError):
                return outcome
            if outcome.status >= 500 and not isinstance(outcome, UnreachableError):
                doubt = outcome
            if await pause_after(outcome, backoff):
                continue
            if doubt is None or type(outcome) in (CorruptionError, proves_failure):
                raise outcome
            causes = str(outcome) if outcome is doubt else f"{doubt}; and then: {outcome}"
            raise UnavailableError(f"the {self._what} may or may not have taken effect: {causes}") from outcome

    async def outcome(self, job: Document) -> Document | RtdError:
        """Poll a job. Returns its document once it is done, or else why it was not. Raises if it cannot be watched."""
        began = anyio.current_time()
        call = job_call(job["id"])
        while job["state"] not in _ENDED:
            await anyio.sleep(min(_POLL_S_MIN + _POLL_SHARE * (anyio.current_time() - began), POLL_S_MAX))
            try:
                job = await self._session.retry(lambda transport: transport.call(self._table, call))
            except NotFoundError as error:
                self.id = None
                return UnavailableError(f"the {self._what}'s outcome is unknown: {error}")
            except RtdError as error:
                raise UnavailableError(
                    f"the {self._what} may or may not take effect, as job {job['id']} cannot be watched: {error}"
                ) from error
            if job["error"]:  # A replace that could not be finished has an error, and is still open.
                break
        if job["state"] in _ENDED:
            self.id = None
        return error_of(500, job["error"]["code"], job["error"]["message"]) if job["error"] else job

    async def cancel(self) -> None:
        """Stop the job if that can be done. A failure is logged, since the caller has an error of its own to raise."""
        if self._starting is not None:
            await asyncio.wait([self._starting])
            if not self._starting.cancelled() and (failure := self._starting.exception()):
                log.debug("the %s of %s has no job that is known: %s", self._what, self._table, failure)
        job_id = self.id
        if job_id is None:
            return
        try:
            job = await self._session.transport.call(self._table, cancel_call(job_id))
        except NotFoundError:
            pass  # A job that the daemon has forgotten has been stopped already.
        except RtdError as error:
            log.warning("job %s of %s could not be cancelled, and may go on: %s", job_id, self._table, error)
        else:
            if job["state"] == "done":
                log.warning("the %s of %s has taken effect, as it was too late to cancel it", self._what, self._table)
        self.id = None
