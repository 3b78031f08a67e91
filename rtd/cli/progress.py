"""Progress bars on standard error, and working through a long stream with a second core kept busy."""

import sys
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import TypeVar

from rtd.cli.terminal import printable

T = TypeVar("T")
Show = Callable[[int, int], None]
"""Takes the amount done and the total."""


@contextmanager
def read_ahead(items: Iterator[T], label: str, done: Callable[[], int], total: int) -> Iterator[Iterator[T]]:
    """The same items, of which a thread makes the next while the caller works on this one. No item may be None.

    The bar shows how much of `total` is `done` after each item. The thread has ended when the block has.
    """
    with progress_bar(label, total) as show, ThreadPoolExecutor(1, "rtd-read") as thread:

        def ahead() -> Iterator[T]:
            coming = thread.submit(next, items, None)
            while (item := coming.result()) is not None:
                coming = thread.submit(next, items, None)
                yield item
                show(done(), total)

        yield ahead()


@contextmanager
def progress_bar(label: str, total: int | None) -> Iterator[Show]:
    """Only a terminal gets a bar, and pays for importing rich. Any thread may move it."""
    if not sys.stderr.isatty():
        yield lambda *_: None
        return
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeRemainingColumn

    columns = TextColumn("{task.description}", markup=False), BarColumn(), TaskProgressColumn(), TimeRemainingColumn()
    with Progress(*columns, console=Console(stderr=True), transient=True) as progress:
        task = progress.add_task(printable(label), total=total)
        yield lambda done, total: progress.update(task, completed=done, total=total)
