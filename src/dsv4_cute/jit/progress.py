"""Showing on standard error how far a build is: a bar on a terminal, and a line now and then in a file or a pipe."""

import contextlib
import math
import sys
import time
from collections.abc import Callable, Iterator

Progress = Callable[[int, int], None]  # takes the numbers of kernels done and to do

LINE_EVERY_S = 15.0


@contextlib.contextmanager
def progress_on_stderr() -> Iterator[Progress]:
    """Shows nothing until it is first called, so a warm start is silent."""
    with contextlib.ExitStack() as stack:
        show: Progress | None = None

        def update(done: int, total: int) -> None:
            nonlocal show
            show = show or _bar(stack) or _lines()
            show(done, total)

        yield update


def _bar(stack: contextlib.ExitStack) -> Progress | None:
    """None where a line cannot be drawn over."""
    from rich import console, progress

    terminal = console.Console(stderr=True)
    if not (terminal.file.isatty() and terminal.is_interactive):
        return None
    columns = progress.BarColumn(), progress.MofNCompleteColumn(), progress.TimeElapsedColumn()
    bar = stack.enter_context(progress.Progress("Compiling", *columns, console=terminal, transient=True))
    task = bar.add_task("")
    return lambda done, total: bar.update(task, completed=done, total=total)


def _lines() -> Progress:
    start, last_line = time.monotonic(), -math.inf

    def show(done: int, total: int) -> None:
        nonlocal last_line
        now = time.monotonic()
        if sys.stderr and (done == total or now - last_line >= LINE_EVERY_S):
            last_line = now
            line = f"dsv4_cute: compiling kernels, {done} of {total} done after {now - start:.0f} s"
            with contextlib.suppress(OSError):  # a log that cannot be written must not stop the build
                print(line, file=sys.stderr, flush=True)

    return show
