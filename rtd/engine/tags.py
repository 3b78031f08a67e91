"""A running table's tags: those that callers ask for, and those that its options make and remove by age.

While a daemon owns the table, only that daemon changes its tags. No other could commit the rows in the owner's log, or
keep the owner's expiry from a snapshot while it is being tagged.
"""

import logging
import math
from collections.abc import Sequence
from datetime import datetime
from typing import TYPE_CHECKING, Any

import anyio

from rtd.engine.commands import Claim
from rtd.engine.ownership import Foreign, Owned, check_free, check_version
from rtd.engine.session import TableSession
from rtd.errors import ConflictError, InvalidInputError, NotFoundError, RtdError, UnavailableError
from rtd.format.tagging import (
    Periods,
    automatic_periods,
    check_tagging,
    default_retention_s,
    expires_tags,
    has_tagging,
    parse_retention,
)
from rtd.lake.compaction import needs_lift
from rtd.lake.tags import Tag, check_new_name, create_tag, delete_tag, list_tags, read_tag
from rtd.lake.time_travel import hides_rows, lifted, version_as_of
from rtd.lake.version import no_change
from rtd.lake.version_set import StaleError
from rtd.tasks import Reply

if TYPE_CHECKING:
    from rtd.engine.table import Table

log = logging.getLogger(__name__)

_SNAPSHOT_WAIT_S = 600.0
_FOREIGN_RECHECK_S = 900.0
_TAGS_PER_PASS = 24


class Tags:
    """A handle that holds no state. Its methods run in the caller's task, and each is harmless to repeat."""

    def __init__(self, table: "Table") -> None:
        self._table = table
        self._versions = table.running.versions

    async def create(self, name: str, as_of: int | str | None = None, retain: str | None = None) -> dict[str, Any]:
        """Tag what `as_of` names, or else every acknowledged row. `retain` is a duration such as `7d`.

        A tag never moves. If it exists and agrees with the arguments that are given, it is returned with `created`
        false, even if rows have come since: a retry cannot be told from a new request.
        """
        check_new_name(name)
        retain_s = _parse_retain(retain)
        await self._check_ours()
        existing = await read_tag(self._versions.files, name)
        if existing is None:
            kept_for_s = retain_s or default_retention_s(self._table.schema)
            if kept_for_s and not self._versions.write_obstacle():  # Only a table's owner removes its tags.
                await self._table.perform(Claim())
            chosen = await _snapshot_of_now(self._table) if as_of is None else as_of
            if tag := await _tag(self._table, name, chosen, kept_for_s):
                if tag.expires_ms is not None:
                    self._table.running.shared.new_timed_tags.add(self._table.name)
                await self._table.running.published()
                return _describe(tag) | {"created": True}
            existing = await read_tag(self._versions.files, name)
        if existing is None:
            raise ConflictError(f"tag {name!r} of {self._table.name} is being changed by someone else; try again")
        await self._check_agrees(existing, as_of, retain_s)
        self._table.running.publisher.note_tags()
        await self._table.running.published()
        return _describe(existing) | {"created": False}

    async def delete(self, name: str) -> dict[str, Any]:
        """`deleted` is false if there was no such tag. A scan that has begun on the tag still ends with its rows."""
        await self._check_ours()
        try:
            is_deleted = await delete_tag(self._versions.files, name)
        finally:
            self._table.running.publisher.note_tags()
        await self._table.running.published()
        return {"name": name, "deleted": is_deleted}

    async def list(self) -> Sequence[dict[str, Any]]:
        """Every tag, by snapshot and then by name."""
        await self._table.running.serving()
        return [_describe(tag) for tag in await list_tags(self._versions.files)]

    async def _check_ours(self) -> None:
        session = await self._table.running.serving()
        check_version(self._versions)
        check_free(session.ownership, self._table.name)

    async def _check_agrees(self, tag: Tag, as_of: int | str | None, retain_s: float | None) -> None:
        exists = f"table {self._table.name} has a tag {tag.name!r} already"
        if retain_s is not None and retain_s != tag.retain_s:
            raise ConflictError(f"{exists}, with another time to be retained; delete it first")
        if as_of is not None:
            async with version_as_of(self._versions, as_of) as version:
                if tag.snapshot not in (version.snapshot, (await lifted(self._versions, version)).snapshot):
                    raise ConflictError(f"{exists}, of snapshot {tag.snapshot.id}; delete it first")


async def keep_tags(table: "Table") -> float:
    """Make the automatic tags that are due, remove those that are too old or many, and return the seconds until more.

    It does what it can before it raises for an option that rtd cannot honour. Make one call at a time for a table.
    """
    session = await table.running.serving()
    versions = table.running.versions
    runtime = versions.files.runtime
    schema = session.schema
    if isinstance(session.ownership, Foreign):
        return _FOREIGN_RECHECK_S if has_tagging(schema) else math.inf
    if session.writer is None:  # The engine that can write the table keeps its tags.
        return math.inf
    check_version(versions)

    tags = await list_tags(versions.files)
    now_ms = runtime.steady_ms()
    due_ms = math.inf
    doomed: list[Tag] = []
    if periods := automatic_periods(schema):
        retain_s = default_retention_s(schema)
        missing = _missing_periods(periods, tags, now_ms, retain_s) if versions.version.id else []
        for period in missing[:_TAGS_PER_PASS]:
            if tag := await _tag_period(table, periods, period, tags, retain_s):
                tags.append(tag)
        due_ms = now_ms if missing[_TAGS_PER_PASS:] else periods.next_due_ms(now_ms)
        if periods.kept_max:
            doomed = _automatic(periods, tags)[: -periods.kept_max]
    if expires_tags(schema):
        for tag in tags:
            if tag.expires_ms is not None and tag.expires_ms <= now_ms:
                doomed.append(tag)
            elif tag.expires_ms is not None:
                due_ms = min(due_ms, tag.expires_ms)
    for tag in doomed:
        # Meanwhile a caller may have given the name to a new tag, or changed the options to keep more.
        is_doomed = await read_tag(versions.files, tag.name) == tag and table.schema.raw_options == schema.raw_options
        if is_doomed and await delete_tag(versions.files, tag.name):
            log.info("table %s: removed tag %r, which its retention has let go", table.name, tag.name)
    table.running.publisher.note_tags()
    check_tagging(schema)
    return max(0, (due_ms - runtime.steady_ms()) / 1000)


def _automatic(periods: Periods, tags: Sequence[Tag]) -> list[Tag]:
    return [tag for tag in tags if periods.named(tag.name)]


def _missing_periods(periods: Periods, tags: Sequence[Tag], now_ms: int, retain_s: float | None) -> list[datetime]:
    """The periods to tag, oldest first, and at most one more than a pass takes."""
    last = periods.last_due(now_ms)
    tagged = max(filter(None, (periods.named(tag.name) for tag in tags)), default=None)
    if tagged and tagged >= last:
        return []
    count = max(1, (last - tagged) // periods.length) if tagged and periods.completes else 1
    count = min(count, periods.kept_max or count)
    if retain_s:  # A period whose tag may have come and expired does not get a second one.
        left_s = retain_s - (now_ms - periods.due_ms(last)) / 1000
        count = min(count, math.ceil(left_s / periods.length.total_seconds()))
    return [last - back * periods.length for back in range(count)[::-1][: _TAGS_PER_PASS + 1]]


async def _tag_period(
    table: "Table", periods: Periods, period: datetime, tags: Sequence[Tag], retain_s: float | None
) -> Tag | None:
    """Java's writers fail on a snapshot that has two automatic tags, so each gets a snapshot of its own."""
    taken = max((tag.snapshot.id for tag in _automatic(periods, tags)), default=0)
    return await _tag(table, periods.name(period), await _snapshot_of_now(table, after=taken), retain_s)


async def _tag(table: "Table", name: str, as_of: int | str, retain_s: float | None) -> Tag | None:
    """Tag a version, or its lift. Returns `None` if the name is taken."""
    versions = table.running.versions
    async with version_as_of(versions, as_of) as version:
        visible = await lifted(versions, version)
        if hides_rows(versions, visible):
            if needs_lift(versions):
                await table.commit()  # This waits for a lift that is under way.
            visible = await lifted(versions, version)
        assert visible.snapshot
        try:
            return await create_tag(versions.files, name, visible.snapshot, retain_s)
        finally:  # The tag may exist even if this has failed, or its caller has left.
            table.running.publisher.note_tags()


async def _snapshot_of_now(table: "Table", after: int = 0) -> int:
    """The id of a snapshot that has every acknowledged row and today's columns, and is later than snapshot `after`."""
    versions = table.running.versions
    await table.commit()
    session = await table.running.serving()
    latest = versions.version.snapshot
    if latest is None or latest.id <= after or (session.writer and latest.schema_id != session.schema.id):
        await _add_empty_snapshot(table, session)
    return versions.version.id


async def _add_empty_snapshot(table: "Table", session: TableSession) -> None:
    """`session` must be serving. A claim is itself an empty snapshot."""
    if isinstance(session.ownership, Owned):
        reply: Reply[int | None] = Reply()
        session.tasks.start_soon(_commit_nothing, session, reply)
    else:
        claim = Claim()
        reply = claim.reply
        table.running.post(claim)
    await reply.wait(_SNAPSHOT_WAIT_S, lambda: UnavailableError(f"table {table.name} cannot commit a snapshot to tag"))


async def _commit_nothing(session: TableSession, reply: Reply[int | None]) -> None:
    """This runs among the session's tasks, so that it cannot outlive the lock, and a lost race restarts the table."""
    versions = session.context.versions
    try:
        reply.succeed(await session.writable_stages().upkeep.commit(no_change))
    except (StaleError, NotFoundError, anyio.get_cancelled_exc_class()):
        reply.fail(UnavailableError(f"table {versions.name} was restarted before it could be tagged; try again"))
        raise
    except RtdError as error:
        reply.fail(error)


def _parse_retain(retain: str | None) -> float | None:
    try:
        return None if retain is None else parse_retention(str(retain))
    except ValueError as error:
        raise InvalidInputError(f"retain: {error}") from None


def _describe(tag: Tag) -> dict[str, Any]:
    return {
        "name": tag.name,
        "snapshot_id": tag.snapshot.id,
        "schema_id": tag.snapshot.schema_id,
        "time_ms": tag.snapshot.time_ms,
        "expires_ms": tag.expires_ms,
    }
