"""The `dsv4-cute` command. Exit codes: 0 success, 1 failure, 2 a mistake in the arguments or the manifest."""

import contextlib
import inspect
import logging
import signal
import sys
import threading
from collections.abc import Iterator, Sequence
from typing import Annotated

import typer

from dsv4_cute import __version__
from dsv4_cute.cli import cache, check, demo, warmup
from dsv4_cute.jit.cache import log
from dsv4_cute.jit.errors import InvalidSpec

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)
app.command()(demo.demo)
app.command()(warmup.warmup)
app.command()(check.check)
app.add_typer(cache.app, name="cache", short_help=cache.app.info.help)
# In a list of commands, a summary that is given is wrapped, but one that is left to typer is cut off.
for command in *app.registered_commands, *cache.app.registered_commands:
    command.short_help = (inspect.getdoc(command.callback) or "").partition("\n\n")[0]


def _print_version(wanted: bool) -> None:
    if wanted:
        print(__version__)
        raise typer.Exit


@app.callback()
def _options(
    verbose: Annotated[bool, typer.Option("--verbose", "-v", help="Log each compile, and show tracebacks.")] = False,
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    """CuTe-DSL kernels for serving DeepSeek-V4."""
    log.setLevel(logging.INFO if verbose else logging.WARNING)


class _ToStderr(logging.Handler):
    """Looks `sys.stderr` up each time, because the progress bar stands in for it while it shows."""

    def emit(self, record: logging.LogRecord) -> None:
        print(f"{record.levelname.lower()}: {record.getMessage()}", file=sys.stderr)


@contextlib.contextmanager
def _unwinding_on_sigterm() -> Iterator[None]:
    """As Ctrl-C does, so that compilers are stopped, temporary folders removed and the terminal's cursor restored."""
    with contextlib.ExitStack() as restore:
        if threading.current_thread() is threading.main_thread():
            before = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
            restore.callback(signal.signal, signal.SIGTERM, before)
        yield


def _is_users_mistake(error: Exception) -> bool:
    wrong_kernel = isinstance(error.__cause__, InvalidSpec)
    return wrong_kernel or isinstance(error, ValueError | FileNotFoundError | ModuleNotFoundError)


def main(arguments: Sequence[str] | None = None) -> None:
    handler, level = _ToStderr(), log.level
    log.addHandler(handler)
    try:
        with _unwinding_on_sigterm():
            app(arguments, prog_name="dsv4-cute")
    except (ValueError, OSError, RuntimeError, ModuleNotFoundError) as error:
        if log.level == logging.INFO:
            raise
        print(f"error: {error}", file=sys.stderr)
        if not _is_users_mistake(error) and hasattr(error.__cause__, "__notes__"):
            print("`dsv4-cute -v ...` shows the compiler's traceback.", file=sys.stderr)
        sys.exit(2 if _is_users_mistake(error) else 1)
    finally:
        log.removeHandler(handler)
        log.setLevel(level)
