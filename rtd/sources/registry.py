"""The daemon's sources: those of its configuration, and those added while it runs, which it keeps in a file."""

import json
import logging
from collections.abc import AsyncIterator, Callable, Iterable, Iterator, Mapping
from contextlib import asynccontextmanager, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import anyio
from anyio.abc import TaskGroup

from rtd.engine import Engine
from rtd.errors import ConflictError, CorruptionError, NotFoundError, RtdError, UnavailableError, UnsupportedError
from rtd.sources.kinds import parse_source, source_class
from rtd.sources.source import Source, SourceSettings, SourceState
from rtd.tasks import task_group
from rtd.wal import Disk

log = logging.getLogger(__name__)

_VERSION = 1
_UPSTREAM_TIMEOUT_S = 25.0


@asynccontextmanager
async def open_sources(
    engine: Engine, declared: Mapping[str, SourceSettings], redact: Callable[[str], str] = str
) -> AsyncIterator["Sources"]:
    """Run the sources during the block, once the engine has recovered. `redact` hides the daemon's own secrets."""
    path = engine.settings.state_dir / "sources.json"
    added = await engine.runtime.block(partial(_load, path))
    async with task_group() as tasks:
        yield Sources(engine, tasks, path, declared, added, redact)
        tasks.cancel_scope.cancel()


class Sources:
    """The sources by name, each with a task in `tasks`. Whatever adds, replaces or removes one holds `_changing`.

    `declared` are those of the configuration file. `added` holds the settings of the others, as `path` stores them.
    """

    def __init__(
        self,
        engine: Engine,
        tasks: TaskGroup,
        path: Path,
        declared: Mapping[str, SourceSettings],
        added: dict[str, Any],
        redact: Callable[[str], str],
    ) -> None:
        self._engine = engine
        self._tasks = tasks
        self._path = path
        self._redact = redact
        self._declared = set(declared)
        self._added = added
        self._running: dict[str, Source[Any]] = {}
        self._mirrors: dict[str, Source[Any]] = {}
        """Those of `_running` that are the sole writers of their tables."""
        self._changing = anyio.Lock()
        stored = {name: parse_source(name, document) for name, document in added.items() if name not in declared}
        for name, settings in {**declared, **stored}.items():
            self._start(self._build(name, settings))

    def describe(self, table: str | None = None) -> list[dict[str, Any]]:
        """Describe every source, or those that write one table."""
        names = [name for name, running in self._running.items() if table is None or running.may_write(table)]
        return [self.describe_one(name, table) for name in sorted(names)]

    def describe_one(self, name: str, table: str | None = None) -> dict[str, Any]:
        """Describe a source. With a `table`, the troubles of its other tables are left out."""
        description = self._find(name).describe(table)
        error = description["last_error"]
        return description | {
            "last_error": error and self._redact(error),
            "stale": {stale: self._redact(cause) for stale, cause in description["stale"].items()},
            "warnings": [self._redact(warning) for warning in description["warnings"]],
            "declared": name in self._declared,
        }

    def problems(self, table: str | None = None) -> dict[str, str]:
        """The problems that `Source.problems` gives, for all sources together."""
        found: dict[str, str] = {}
        for source in self._running.values():
            for name, problem in source.problems(table).items():
                found[name] = f"{found[name]}; {problem}" if name in found else problem
        return {name: self._redact(problem) for name, problem in found.items()}

    def mirror_of(self, table: str) -> Source[Any] | None:
        """The source that alone may write this table. Every write asks, so this makes one lookup for each mirror."""
        for mirror in self._mirrors.values():
            if mirror.may_write(table):
                return mirror
        return None

    def with_table(self, spelling: str) -> list[dict[str, Any]]:
        """Describe the sources that have a table of this name, in rtd or in their upstream."""
        found = {name: source.find_table(spelling) for name, source in sorted(self._running.items())}
        return [self.describe_one(name, table) for name, table in found.items() if table]

    async def add(self, name: str, document: Mapping[str, Any]) -> None:
        """Check the source, store it and start it. One that is there takes the new settings, if its upstream stays."""
        async with self._changing:
            present = self._running.get(name)
            if present and name in self._declared:
                raise ConflictError(f"source {name} is in the configuration file; change it there")
            whole = present.settings.replaced_by(document) if present else dict(document)
            await self._put(name, whole, asked=document)

    async def amend(self, name: str, changes: Mapping[str, Any]) -> None:
        """Add to a source's settings, store them and restart it. Only taking tables out needs no upstream."""
        async with self._changing:
            present = self._find(name)
            document = present.settings.amended_by(changes)
            if name not in self._declared:
                await self._put(name, document, asked=changes, checks=changes.keys() != {"without"})
            elif edits := _edits(present.settings, await self._parse(name, document)):
                raise ConflictError(
                    f"source {name} is in the configuration file; under [sources.{name}] there, {', '.join(edits)}, "
                    "and restart the daemon"
                )

    async def _put(self, name: str, document: dict[str, Any], asked: Mapping[str, Any], checks: bool = True) -> None:
        """Run the source with the settings in `document`, which come of the request `asked`."""
        settings = await self._parse(name, document)
        present = self._running.get(name)
        if present and present.settings == settings and present.status.state != SourceState.STOPPED:
            return
        wanted = self._build(name, settings)
        if present:
            _check_succession(present, wanted, asked.get("without") or ())
        if checks:
            async with _asking_upstream(wanted):
                await wanted.check(present)
        with anyio.CancelScope(shield=True):
            await self._store(self._added | {name: document})
            if present:
                await present.stop()
            self._declared.discard(name)
            self._start(wanted)

    async def _parse(self, name: str, document: dict[str, Any]) -> SourceSettings:
        """This takes a thread, since the first source of a kind imports its driver."""
        return await self._engine.runtime.block(partial(parse_source, name, document))

    async def recopy(self, name: str, spelling: str) -> None:
        source = self._find(name)
        with _hiding_secrets(source):
            await source.recopy(_table_of(source, spelling))

    async def verify(self, name: str, spelling: str) -> dict[str, Any]:
        source = self._find(name)
        with _hiding_secrets(source):
            return await source.verify(_table_of(source, spelling))

    async def restart(self, name: str) -> None:
        async with self._changing:
            present = self._find(name)
            with anyio.CancelScope(shield=True):
                await present.stop()
                self._start(self._build(name, present.settings))

    async def remove(self, name: str, *, force: bool = False) -> str | None:
        """Stop a source and drop what it keeps upstream. With `force` that may fail, and the failure is returned."""
        async with self._changing:
            present = self._find(name)
            failure = None
            with anyio.CancelScope(shield=True):
                await present.stop()
                try:
                    async with _asking_upstream(present):
                        await present.release()
                except RtdError as error:
                    if not force:
                        self._start(self._build(name, present.settings))
                        raise type(error)(f"source {name} is kept, as its removal failed: {error}") from None
                    failure = self._redact(str(error))
                    log.warning("source %s is removed, but not what it keeps upstream: %s", name, failure)
                await self._store({other: document for other, document in self._added.items() if other != name})
                del self._running[name]
                self._mirrors.pop(name, None)
            return failure

    def _find(self, name: str) -> Source[Any]:
        if name not in self._running:
            raise NotFoundError(f"there is no source {name[:80]!r}")
        return self._running[name]

    def _build(self, name: str, settings: SourceSettings) -> Source[Any]:
        source = source_class(settings.type)(name, settings, self._engine)
        for other, running in self._running.items():
            # Streams may share a table, but a mirror replaces its tables' rows and relies on what they hold.
            if other != name and (source.is_sole_writer or running.is_sole_writer):
                _check_apart(source, running)
        return source

    def _start(self, source: Source[Any]) -> None:
        self._running[source.name] = source
        if source.is_sole_writer:
            self._mirrors[source.name] = source
        self._tasks.start_soon(source.supervise)

    async def _store(self, added: dict[str, Any]) -> None:
        try:
            await self._engine.runtime.block(partial(_save, self._path, added))
        except OSError as error:
            raise UnavailableError(f"cannot write {self._path}: {error.strerror}") from error
        self._added = added


def _table_of(source: Source[Any], spelling: str) -> str:
    if table := source.find_table(spelling):
        return table
    raise NotFoundError(f"source {source.name} has no table {spelling[:300]!r}")


def _check_apart(new: Source[Any], other: Source[Any]) -> None:
    """Raise if the two share a table, or could come to."""
    if shared := set(new.settings.databases).intersection(other.settings.databases):
        raise ConflictError(
            f"source {new.name} cannot mirror the schema {min(shared)}, since source {other.name} fills that database"
        )
    for table in sorted({*new.tables, *other.tables}):
        if new.writes(table) and other.writes(table):
            raise ConflictError(f"source {new.name} cannot write {table}, since source {other.name} does")
        if new.takes(table) and other.takes(table):
            writer, mirror = (new, other) if new.writes(table) else (other, new)
            raise ConflictError(
                f"{table} of source {writer.name} falls in a schema that source {mirror.name} mirrors; "
                f"give the table another name, or give {mirror.name} `--without {table}`"
            )


def _check_succession(present: Source[Any], wanted: Source[Any], taken_out: Iterable[str]) -> None:
    """Raise if new settings would abandon anything but the tables that were taken out by name."""
    name = present.name
    if present.upstream != wanted.upstream:
        raise ConflictError(f"source {name} reads {present.upstream}; remove it, or choose another name")
    if schemas := set(present.settings.databases).difference(wanted.settings.databases):
        raise ConflictError(
            f"source {name} also mirrors the schema {min(schemas)}; name it too, or choose another name"
        )
    for table in sorted(set(present.tables).difference(map(present.find_table, taken_out))):
        if not wanted.takes(table):
            raise ConflictError(
                f"source {name} also writes {table}; name it too, choose another name, "
                f"or first take it out with `rtd mirror --without {table}`"
            )


def _edits(before: SourceSettings, after: SourceSettings) -> list[str]:
    """How to turn the first settings into the second in a TOML file. No secret is repeated."""
    quoted = partial(json.dumps, ensure_ascii=False)
    edits = []
    for key, field in type(before).model_fields.items():
        old = getattr(before, key)
        new = getattr(after, key)
        if isinstance(new, tuple | dict):
            edits += [f"take {quoted(item)} out of {key}" for item in old if item not in new]
        if isinstance(new, tuple):
            edits += [f"add {quoted(item)} to {key}" for item in new if item not in old]
        elif isinstance(new, dict):
            edits += [f"set {key}.{quoted(item)} = {quoted(new[item])}" for item in new if old.get(item) != new[item]]
        elif old != new:
            edits.append(f"set {key} = {quoted(new)}" if field.repr else f"change {key}")
    return edits


@asynccontextmanager
async def _asking_upstream(source: Source[Any]) -> AsyncIterator[None]:
    """Give the block a deadline, and keep the source's secrets out of its errors."""
    try:
        with _hiding_secrets(source), anyio.fail_after(_UPSTREAM_TIMEOUT_S):
            yield
    except TimeoutError:
        raise UnavailableError(f"{source.upstream} did not answer in {_UPSTREAM_TIMEOUT_S:g} s") from None


@contextmanager
def _hiding_secrets(source: Source[Any]) -> Iterator[None]:
    try:
        yield
    except RtdError as error:
        error.args = (source.settings.redact(str(error)),)
        raise


def _load(path: Path) -> dict[str, Any]:
    try:
        document = json.loads(path.read_bytes())
        version = document["version"]
        sources = dict(document["sources"])
    except FileNotFoundError:
        return {}
    except OSError as error:
        raise UnavailableError(f"cannot read {path}: {error.strerror}") from error
    except (ValueError, KeyError, TypeError) as error:
        # The error's own text could quote a password.
        raise CorruptionError(f"{path} is damaged ({type(error).__name__}); mend it, or remove it") from None
    if version != _VERSION:
        raise UnsupportedError(f"{path} has version {version}, so a newer rtd wrote it")
    return sources


def _save(path: Path, sources: Mapping[str, Any]) -> None:
    """The file holds passwords. `Disk` makes it for its owner alone."""
    disk = Disk()
    draft = path.with_suffix(".tmp")
    disk.remove(draft)
    file = disk.create(draft)
    try:
        file.write(0, [json.dumps({"version": _VERSION, "sources": sources}, indent=2).encode()])
        file.sync()
    finally:
        file.close()
    disk.rename(draft, path)
    disk.sync_folder(path.parent)
