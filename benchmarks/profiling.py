"""py-spy, attached for just the timed part of a measurement."""

import os
import re
import signal
import subprocess
import sys
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

_VIEWS = {
    # Unwinding native stacks pauses the process, hence the low rate.
    "native": ["--native", "--rate", "30"],
    "gil": ["--gil", "--nonblocking", "--rate", "200"],
}
_HOTTEST = 30
# py-spy can take a thread that waits for work for a busy one.
_IDLE = re.compile(r"_worker \(concurrent/futures/thread\.py|wait \(threading\.py")


@contextmanager
def profiled(folder: Path | None, name: str, pid: int | None = None) -> Iterator[None]:
    """Write `NAME.VIEW.stacks`, which speedscope opens, and `NAME.VIEW.txt`, with the hottest functions."""
    with ExitStack() as stack:
        if folder is not None:
            folder.mkdir(parents=True, exist_ok=True)
            for view, options in _VIEWS.items():
                stack.enter_context(_recording(folder / f"{name}.{view}.stacks", pid or os.getpid(), options))
        yield


@contextmanager
def _recording(stacks: Path, pid: int, options: list[str]) -> Iterator[None]:
    program = Path(sys.executable).with_name("py-spy")
    command = [str(program), "record", "--pid", str(pid), "--format", "raw", "--output", str(stacks), *options]
    log = stacks.with_suffix(".log")
    stacks.unlink(missing_ok=True)
    with log.open("w") as errors, subprocess.Popen(command, stdout=subprocess.PIPE, stderr=errors, text=True) as spy:
        try:
            if not any("Sampling" in line for line in spy.stdout or ()):
                raise RuntimeError(f"py-spy could not attach to process {pid}: {log.read_text()}")
            yield
        finally:
            spy.send_signal(signal.SIGINT)
            spy.communicate()
    if not stacks.exists():
        raise RuntimeError(f"py-spy wrote no profile: {log.read_text()}")
    log.unlink()
    stacks.with_suffix(".txt").write_text(_summary(stacks.read_text()))


def _summary(stacks: str) -> str:
    innermost = Counter[str]()
    lines = Counter[str]()
    within = Counter[str]()
    for line in stacks.splitlines():
        stack, _, samples = line.rpartition(" ")
        frames = stack.split(";")
        count = int(samples)
        python = next((frame for frame in reversed(frames) if ".py:" in frame), "(no Python frame)")
        if _IDLE.search(python) or "model.py:" in stack:  # The latter is the harness, checking an answer.
            continue
        functions = [re.sub(r":\d+\)$", ")", frame) for frame in frames]
        innermost[functions[-1]] += count
        lines[python] += count
        within.update({function: count for function in functions if ".py)" in function})
    total = innermost.total()
    text = [f"{total} samples"]
    for title, counts in (("Innermost frame", innermost), ("Innermost Python line", lines), ("With callees", within)):
        text += ["", title, *(f"{count / total:6.1%}  {name}" for name, count in counts.most_common(_HOTTEST))]
    return "\n".join(text) + "\n"
