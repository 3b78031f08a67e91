"""Daemons for tests: `Daemon` is a real `rtd serve` process, `running_server` the same server on a thread.

Settings are the keys of docs/configuration.md, such as `memory="256MiB"`. The commit interval is an hour unless it
is given, so that a test decides when rows leave memory. With `postgres=True`, either also speaks PostgreSQL's protocol,
at its `postgres_url`.
"""

import os
import signal
import socket
import subprocess
import sys
import time
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from anyio.from_thread import BlockingPortal, start_blocking_portal

from tests.support.http import Http

RTD = str(Path(sys.executable).with_name("rtd"))


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def eventually(condition, timeout_s=30):
    """The first true result of `condition`."""
    deadline = time.monotonic() + timeout_s
    while not (result := condition()):
        assert time.monotonic() < deadline, f"still false after {timeout_s} s"
        time.sleep(0.01)
    return result


def clean_environment():
    """This process's variables, without those that would steer a daemon."""
    steering = ("RTD_", "NOTIFY_SOCKET", "WATCHDOG_", "CREDENTIALS_DIRECTORY", "JOURNAL_STREAM")
    return {name: value for name, value in os.environ.items() if not name.startswith(steering)}


def _with_defaults(folder, settings):
    defaults = {"warehouse": folder / "warehouse", "state_dir": folder / "state", "commit_interval": "1h"}
    return {key: str(value) for key, value in (defaults | settings).items() if value is not None}


class Daemon:
    """`with Daemon(tmp_path) as daemon:` starts it, and kills it at the end. The URL stays the same over restarts.

    It runs today's code, or `release` from tests/support/releases.py. That attribute may change between runs.
    """

    def __init__(self, folder, *arguments, env=None, tls=None, release=None, postgres=False, **settings):
        self.release = release
        self.folder = Path(folder)
        self.folder.mkdir(parents=True, exist_ok=True)
        self.arguments = list(map(str, arguments))
        self.env = dict(env or {})
        if postgres:
            settings = {"postgres_listen": f"127.0.0.1:{free_port()}"} | settings
        self.settings = _with_defaults(self.folder, {"listen": f"127.0.0.1:{free_port()}"} | settings)
        self.warehouse = self.settings.get("warehouse")
        self.state_dir = self.settings.get("state_dir")
        self.url = f"{'https' if tls else 'http'}://{self.settings['listen']}"
        self.http = Http(self.url, tls=tls)
        self.postgres_url = f"postgresql://rtd@{settings['postgres_listen']}/rtd" if postgres else None
        self.process = None

    @property
    def log(self):
        """What it has printed, over all its runs."""
        return (self.folder / "daemon.log").read_text()

    def start(self, *, wait=True):
        variables = {f"RTD_{key.upper()}": value for key, value in self.settings.items()}
        program = RTD
        environment = clean_environment() | {"AWS_EC2_METADATA_DISABLED": "true"} | variables | self.env
        if self.release is not None:
            program = self.release.rtd
            environment = self.release.environment(environment)
        with (self.folder / "daemon.log").open("ab") as log:
            self.process = subprocess.Popen(
                [program, "serve", *self.arguments],
                cwd=self.folder,
                env=environment,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
            )
        if wait:
            eventually(self._is_ready, timeout_s=120)
        return self

    def kill(self):
        """`kill -9`."""
        self.process.kill()
        self.process.wait()

    def restart(self):
        """`kill -9` if it is running, then start again and wait for recovery."""
        self.kill()
        return self.start()

    def stop(self):
        """SIGTERM. Returns the exit status."""
        self.process.terminate()
        return self.process.wait(120)

    def reload(self):
        self.process.send_signal(signal.SIGHUP)

    def _is_ready(self):
        assert self.process.poll() is None, f"rtd serve ended with status {self.process.returncode}:\n{self.log}"
        try:
            return self.http.get("/readyz").status == 200
        except ConnectionError:
            return False

    def __enter__(self):
        try:
            return self.start()
        except BaseException:
            self.__exit__()
            raise

    def __exit__(self, *_):
        if self.process is not None:
            self.kill()


@dataclass
class RunningServer:
    url: str
    http: Http
    warehouse: str
    engine: Any  # Belongs to the server's event loop: call its coroutines through `portal`.
    portal: BlockingPortal
    postgres_url: str | None


@contextmanager
def running_server(folder, *, postgres=False, **settings):
    """A server in this process, on a loop of its own, so that blocking and async tests alike can call it."""
    from rtd.server import Config
    from rtd.server.daemon import open_server

    if postgres:
        settings = {"postgres_listen": "127.0.0.1:0"} | settings
    config = Config(**_with_defaults(Path(folder), {"listen": "127.0.0.1:0"} | settings))
    with (
        start_blocking_portal(backend_options={"use_uvloop": True}) as portal,
        portal.wrap_async_context_manager(open_server(config)) as server,
    ):
        portal.call(server.engine.recovered)
        postgres_url = server.postgres_url and server.postgres_url.replace("://", "://rtd@") + "/rtd"
        yield RunningServer(server.url, Http(server.url), config.warehouse, server.engine, portal, postgres_url)
