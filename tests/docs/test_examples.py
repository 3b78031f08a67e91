"""The manual's examples run as they are written.

Each page gets an empty folder and a daemon of its own, which stands in for the one at the default address. Its
`python` blocks, and its shell blocks that call `rtd` or `curl`, run in order. Python blocks share their names and may
use `await` at the top level. `rtd serve` only has its flags checked. To leave a block out, put this above it:

    <!-- not run: the reason -->

The walk through starts and kills its own daemon, so its `console` blocks are typed into one shell on a terminal, and
must print exactly what the page shows.
"""

import ast
import asyncio
import inspect
import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
from contextlib import suppress
from dataclasses import dataclass

import pytest

from tests.support.daemon import RTD, Daemon, clean_environment, free_port
from tests.support.prerequisites import ROOT, require

BLOCK = re.compile(
    r"^(?P<mark> *<!-- not run\b.*-->\n+)?(?P<indent> *)```(?P<language>\w*).*\n(?P<code>(?s:.*?))^ *```$", re.M
)
COMMAND = re.compile(r"(?m)^\$ ((?:.*\\\n)*.*\n)")
WALKTHROUGH = ROOT / "docs/walkthrough.md"
HINT = "If the block is not meant to run, put <!-- not run: the reason --> above it."
DEFAULT_ADDRESS = re.compile(r"(127\.0\.0\.1|localhost):8470")
# An example finds no other program, so that none can install anything or change this machine.
PROGRAMS = ("cat", "curl", "grep", "gzip", "head", "ls", "sleep", "sort", "tail", "wc")
PRELUDE = f"""
set -euo pipefail
rtd() {{ if [ "$1" = serve ]; then {shlex.quote(RTD)} "$@" --help >/dev/null; else {shlex.quote(RTD)} "$@"; fi; }}
"""


@dataclass
class Example:
    line: int
    is_python: bool
    code: str


def examples_in(text):
    for block in BLOCK.finditer(text):
        code = re.sub(rf"(?m)^{block['indent']}", "", block["code"])
        if block["language"] == "console":
            code = "".join(COMMAND.findall(code))
        is_shell = block["language"] in ("sh", "bash", "shell", "console")
        is_program = block["language"] == "python" and not code.startswith(("{", "["))
        runs = is_program or (is_shell and re.search(r"(?m)(^|[|&;(]) *(rtd|curl) ", code))
        if runs and not block["mark"]:
            yield Example(text.count("\n", 0, block.start("code")) + 1, not is_shell, code)


def link_programs(folder):
    folder.mkdir()
    for name in PROGRAMS:
        require(shutil.which(name), f"the examples need {name}")
        (folder / name).symlink_to(shutil.which(name))
    (folder / "rtd").symlink_to(RTD)
    return folder


def run_page(page, folder, monkeypatch):
    programs = link_programs(folder / "bin")
    work = folder / "work"
    work.mkdir()
    names = {"__name__": "__main__"}
    with Daemon(folder / "daemon") as daemon, asyncio.Runner(loop_factory=asyncio.new_event_loop) as runner:
        environment = clean_environment() | {"RTD_URL": daemon.url, "no_proxy": "127.0.0.1"}
        monkeypatch.setenv("RTD_URL", daemon.url)
        monkeypatch.chdir(work)
        for example in examples_in(page.read_text()):
            place = f"{page.name}:{example.line}"
            elsewhere = re.findall(
                r"(?:https?|s3|postgres\w*)://(?!127\.0\.0\.1:8470|localhost:8470)\S+",
                re.sub(r"rtd serve (.*\\\n)*.*", "", example.code),
            )
            assert not elsewhere, f"{place} would reach {elsewhere}. {HINT}"
            code = DEFAULT_ADDRESS.sub(daemon.settings["listen"], example.code)
            if example.is_python:
                compiled = compile("\n" * (example.line - 1) + code, page, "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT)
                if inspect.iscoroutine(result := eval(compiled, names)):
                    runner.run(asyncio.wait_for(result, 60))
            else:
                ran = subprocess.run(
                    [shutil.which("bash"), "-c", PRELUDE + code],
                    env=environment | {"PATH": str(programs)},
                    stdin=subprocess.DEVNULL,
                    capture_output=True,
                    text=True,
                    errors="replace",
                    timeout=120,
                )
                assert ran.returncode == 0, f"{place} failed:\n{ran.stderr}{HINT}"
                assert '{"error": {' not in ran.stdout, f"{place} was refused:\n{ran.stdout}"


def run_on_a_terminal(script, environment):
    """What a script prints to a terminal. Whatever it leaves running is killed."""
    screen, terminal = os.openpty()
    command = [shutil.which("bash"), "-euo", "pipefail", "-c", script]
    streams = {"stdin": subprocess.DEVNULL, "stdout": terminal, "stderr": terminal}
    printed = bytearray()
    with subprocess.Popen(command, env=environment, start_new_session=True, **streams) as shell:
        try:
            os.close(terminal)
            with suppress(OSError):  # Linux ends a terminal's output with EIO.
                while chunk := os.read(screen, 4096):
                    printed += chunk
            assert shell.wait() == 0, printed.decode()
        finally:
            os.close(screen)
            with suppress(ProcessLookupError):
                os.killpg(shell.pid, signal.SIGKILL)
    return printed.decode()


PAGES = [
    page
    for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")))
    if page != WALKTHROUGH and any(examples_in(page.read_text()))
]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_examples_run(page, tmp_path, monkeypatch):
    run_page(page, tmp_path, monkeypatch)


def test_the_walk_through_prints_what_it_shows(tmp_path, monkeypatch):
    address = f"127.0.0.1:{free_port()}"
    text = DEFAULT_ADDRESS.sub(address, WALKTHROUGH.read_text())
    session = "".join(block["code"] for block in BLOCK.finditer(text) if block["language"] == "console")
    environment = clean_environment() | {
        "PATH": str(link_programs(tmp_path / "bin")),
        "RTD_LISTEN": address,
        "RTD_URL": f"http://{address}",
        "no_proxy": "127.0.0.1",
        "TERM": "dumb",
        "COLUMNS": "80",
    }
    monkeypatch.chdir(tmp_path)

    printed = run_on_a_terminal("".join(COMMAND.findall(session)), environment)
    # Progress bars leave blank lines behind, and the shell remarks on the daemon that was killed.
    lines = [line for line in printed.splitlines() if line and " Killed " not in line]
    assert lines == COMMAND.sub("", session).splitlines()

    (other_engine,) = (example for example in examples_in(text) if example.is_python)
    exec(other_engine.code, {})


def test_a_wrong_example_fails_unless_it_is_marked(tmp_path, monkeypatch):
    page = tmp_path / "page.md"
    page.write_text("<!-- not run: wrong -->\n```python\n1 / 0\n```\n\n```sh\nrtd serve --colour\n```\n")
    with pytest.raises(AssertionError, match=r"(?s)page\.md:7 failed.*--colour"):
        run_page(page, tmp_path, monkeypatch)


def test_the_demo_runs(tmp_path):
    ran = subprocess.run(
        [sys.executable, ROOT / "examples/demo.py"],
        env=clean_environment() | {"TMPDIR": str(tmp_path)},
        capture_output=True,
        text=True,
        timeout=180,
    )
    assert (ran.returncode, ran.stderr) == (0, "")
    assert ran.stdout.count("exactly as written") == 4
    assert not os.listdir(tmp_path)
