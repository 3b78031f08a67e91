"""The daemon's life: start, recovery, reloads and the clean stop."""

import gc
import logging
import signal
import socket
import ssl
from collections.abc import AsyncIterator
from contextlib import AbstractAsyncContextManager, ExitStack, asynccontextmanager, nullcontext

import anyio
import pyarrow as pa

from rtd.allocator import return_unused, tune_malloc
from rtd.engine import open_engine
from rtd.errors import RtdError, UnavailableError
from rtd.pgwire.host import Host
from rtd.server.access import Access
from rtd.server.app import make_application
from rtd.server.config import Address, Config
from rtd.server.listener import accept, bind, load_certificate
from rtd.server.logs import Redactor, set_log_level, start_logging
from rtd.server.request import Service
from rtd.server.routes import ICEBERG_ROUTES, ROUTES
from rtd.server.systemd import Notifier
from rtd.sources.guard import MirrorGuard
from rtd.sources.registry import open_sources
from rtd.sql import open_sql
from rtd.tasks import task_group
from rtd.units import format_size

log = logging.getLogger(__name__)

# These may change on reload, but not come or go: that could open the daemon up, or lock its clients out.
_RELOADED_FILES = ("tokens_file", "tls_cert", "tls_key")


class Server:
    """A daemon that is serving. Only `reload` changes it, and only one task calls that."""

    def __init__(self, service: Service, url: str, postgres_url: str | None, tls: ssl.SSLContext | None) -> None:
        self.url = url
        self.postgres_url = postgres_url
        self.engine = service.engine
        self._service = service
        self._tls = tls

    async def reload(self) -> None:
        """Take up new tokens, certificate, host names and log level. After an error, nothing has changed."""
        running = self._service.config
        block = self.engine.runtime.block
        wanted = await block(running.read_again)
        files = [key for key in _RELOADED_FILES if getattr(running, key) and getattr(wanted, key)]
        config = running.model_copy(
            update={key: getattr(wanted, key) for key in (*files, "allowed_hosts", "log_level")}
        )
        access = await block(lambda: Access(config))
        load_certificate(config, self._tls)  # This runs on the loop, so that no handshake sees half a pair.
        self._service.config = config
        self._service.access = access
        set_log_level(config.log_level)
        if stale := [key for key in Config.model_fields if getattr(wanted, key) != getattr(config, key)]:
            log.warning("a change to %s takes a restart", ", ".join(stale))
        log.info("reloaded")


@asynccontextmanager
async def open_server(config: Config) -> AsyncIterator[Server]:
    """Answer requests during the block, from the start of recovery. Leaving it finishes them, and then commits."""
    access = Access(config)
    tls = load_certificate(config)
    # The ports come first, so that a daemon that cannot serve touches no table.
    with ExitStack() as ports:
        listener = ports.enter_context(bind(config.listen, config.client_timeout))
        url = _url("https" if tls else "http", config.listen, listener)
        postgres_listener = postgres_url = None
        if address := config.postgres_listen:
            postgres_listener = ports.enter_context(bind(address, config.client_timeout, "--postgres-listen"))
            postgres_url = _url("postgresql", address, postgres_listener)
        async with (
            open_engine(config.engine_settings()) as engine,
            open_sources(engine, config.sources, Redactor(config)) as sources,
            open_sql(engine, MirrorGuard(sources)) as sql,
        ):
            service = Service(config, engine, sources, sql, access, ROUTES + ICEBERG_ROUTES)
            application = make_application(service)
            async with (
                service.leases.lapsing(),
                accept(listener, application, tls, config.client_timeout),
                _accept_postgres(postgres_listener, service, tls),
            ):
                try:
                    yield Server(service, url, postgres_url, tls)
                finally:
                    service.stop()


def _url(scheme: str, address: Address, listener: socket.socket) -> str:
    return f"{scheme}://{address._replace(port=listener.getsockname()[1])}"


def _accept_postgres(
    listener: socket.socket | None, service: Service, tls: ssl.SSLContext | None
) -> AbstractAsyncContextManager[None]:
    if listener is None:
        return nullcontext()
    # The dialect is slow to import, and most daemons do without it.
    from rtd.pgwire.server import serve_postgres

    timeout_s = service.config.client_timeout
    host = Host(service.sql, lambda: service.access.tokens, tls, timeout_s, service.redact, service.metrics.postgres)
    return serve_postgres(listener, host)


def run(config: Config) -> None:
    """Serve until SIGTERM or SIGINT. Raises an `RtdError` if the daemon cannot start, or cannot stop cleanly."""
    start_logging(config)
    tune_malloc()
    # Arrow would catch SIGTERM for itself while it reads a small CSV on the event loop, and can then lose it.
    pa.enable_signal_handlers(False)
    # Modules make up most objects and never die. Left in the collector's sight, they lengthen each of its pauses.
    gc.freeze()
    try:
        anyio.run(lambda: _Daemon(config).run(), backend_options={"use_uvloop": True})
    except RtdError as error:
        error.args = (Redactor(config)(str(error)),)  # The caller prints it.
        raise


class _Daemon:
    """The process around a `Server`: its signals and its reports to systemd. It lives on the event loop."""

    def __init__(self, config: Config) -> None:
        self._config = config
        self._systemd = Notifier()
        self._starting = anyio.CancelScope()
        self._serving = anyio.CancelScope()
        self._started = False
        # One waiting reload is enough, however many signals ask for it.
        self._reload_wanted, self._reloads = anyio.create_memory_object_stream[None](1)

    async def run(self) -> None:
        with (
            anyio.open_signal_receiver(signal.SIGTERM, signal.SIGINT, signal.SIGHUP) as signals,
            self._reload_wanted,
            self._reloads,
        ):
            async with task_group() as tasks:
                tasks.start_soon(self._handle_signals, signals)
                tasks.start_soon(self._systemd.keep_alive)
                self._systemd.starting()
                with self._starting:
                    async with open_server(self._config) as server:
                        self._started = True
                        tasks.start_soon(return_unused, server.engine.runtime, server.engine.budget.total)
                        with self._serving:
                            await self._serve(server)
                tasks.cancel_scope.cancel()
        log.info("stopped")
        if self._started and (tables := server.engine.left_uncommitted):
            raise UnavailableError(f"stopped without a last commit of {', '.join(tables)}; keep the state directory")

    async def _serve(self, server: Server) -> None:
        announce(self._config, server.url, server.postgres_url)
        await server.engine.recovered()
        log.info("ready")
        self._systemd.ready(f"Serving {server.url}")
        async for _ in self._reloads:
            self._systemd.reloading()
            try:
                await server.reload()
            except RtdError as error:
                log.error("not reloaded: %s", error)
                self._systemd.ready(f"Serving {server.url}; the last reload failed")
            else:
                self._systemd.ready(f"Serving {server.url}")

    async def _handle_signals(self, signals: AsyncIterator[signal.Signals]) -> None:
        async for received in signals:
            if received is signal.SIGHUP:
                if not self._reloads.statistics().current_buffer_used:
                    self._reload_wanted.send_nowait(None)
                continue
            log.info("stopping on %s", received.name)
            self._systemd.stopping()
            # A running engine is left in good order, not cancelled: requests under way still need its tasks.
            (self._serving if self._started else self._starting).cancel()


def announce(config: Config, http_url: str, postgres_url: str | None) -> None:
    """Log where the daemon listens, and warn if that exposes it."""
    memory = format_size(config.memory)
    warehouse = config.warehouse.partition("?")[0] if "://" in config.warehouse else config.warehouse
    log.info("warehouse %s, state in %s, memory budget %s", warehouse, config.state_dir, memory)
    exposed = []
    for address, url in ((config.listen, http_url), (config.postgres_listen, postgres_url)):
        if address and url:
            log.info("listening on %s", url)
            exposed += [] if address.is_loopback else [url]
    if exposed and not config.tokens_file:
        urls = " or ".join(exposed)
        log.warning("there are no tokens: anyone who can reach %s can read and drop every table", urls)
    elif exposed and not config.tls_cert:
        log.warning("there is no TLS: tokens and rows cross the network in the clear")
