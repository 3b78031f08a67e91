"""The `rtd` command. Its modules import anything heavy inside their functions, so that `rtd --help` is quick."""

import os
import signal
import sys
from typing import NoReturn

import typer

from rtd.cli.app import app
from rtd.cli.terminal import printable
from rtd.codecs.remedies import OptionError, as_flags
from rtd.errors import RtdError

__all__ = ["main"]


def main() -> NoReturn:
    # rtd does no linear algebra, but NumPy's BLAS would start threads that spin on the other cores for a while.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    try:
        status = _run()
        sys.stdout.flush()
    except BrokenPipeError:
        # The reader has what it wanted. Python would report the pipe again when it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        status = 0
    except (KeyboardInterrupt, typer.Abort):
        status = 128 + signal.SIGINT
    except typer.TyperException as error:
        status = _fail(f"{error.format_message()} (see --help)", error.exit_code)
    except OptionError as error:
        status = _fail(error.worded(as_flags), 1)
    except (RtdError, OSError) as error:
        status = _fail(str(error), 1)
    except UnicodeEncodeError as error:
        status = _fail(f"{error.object!a} is not valid text in {error.encoding}", 1)
    sys.exit(status)


def _run() -> int:
    """Typer's own entry point would print errors in its own way, and take a closed pipe for one."""
    command = typer.main.get_command(app)
    try:
        with command.make_context("rtd", sys.argv[1:] or ["--help"]) as context:
            command.invoke(context)
    except typer.Exit as leaving:
        return leaving.exit_code
    return 0


def _fail(message: str, status: int) -> int:
    print("rtd:", printable("; ".join(line.strip() for line in message.splitlines() if line.strip())), file=sys.stderr)
    return status
