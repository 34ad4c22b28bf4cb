"""Compiling in child processes.

A server thus never imports the compiler, survives its crashes, and may miss from any thread or inside a graph capture.
These are plain subprocesses: `multiprocessing` would run the user's main module again, and fails inside a daemon.
"""

import atexit
import contextlib
import importlib.util
import json
import logging
import os
import platform
import select
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from dsv4_cute.jit.errors import Cancelled, InvalidSpec, KernelError
from dsv4_cute.jit.linker import LINK_LOG
from dsv4_cute.jit.spec import KernelSpec
from dsv4_cute.jit.toolchain import Toolchain, installed_version

log = logging.getLogger("dsv4_cute")

_SCRATCH_BYTES = 32 << 20


class _Worker:
    def __init__(self) -> None:
        # The DSL's variables can change the code that it makes, and keys do not cover them.
        environment = {name: value for name, value in os.environ.items() if not name.startswith("CUTE_DSL_")}
        environment["PYTHONPATH"] = os.pathsep.join(map(str, sys.path))
        self.process = subprocess.Popen(
            [sys.executable, "-P", Path(__file__).with_name("worker_main.py")],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=environment,
            bufsize=0,
            process_group=0,  # Ctrl-C is for the parent, which then stops the compiler and its linker together
        )

    def ask(self, request: dict[str, object], cancelled: threading.Event) -> dict[str, Any] | None:
        """The reply, or None if the process ended first."""
        assert self.process.stdin and self.process.stdout
        replies = select.poll()
        replies.register(self.process.stdout, select.POLLIN)
        try:
            self.process.stdin.write(json.dumps(request).encode() + b"\n")
            while not replies.poll(50):
                if cancelled.is_set():
                    raise Cancelled
            line = self.process.stdout.readline()
        except BrokenPipeError:
            line = b""
        except BaseException:
            self.stop()
            raise
        if line.endswith(b"\n"):
            return json.loads(line)
        self.process.communicate()
        return None

    def stop(self) -> None:
        if self.process.poll() is None:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self.process.pid, signal.SIGKILL)
        self.process.communicate()


_idle: list[_Worker] = []
os.register_at_fork(after_in_child=_idle.clear)


@atexit.register
def stop_idle_workers() -> None:
    with contextlib.suppress(IndexError):
        while True:
            _idle.pop().stop()


def compiler_installed() -> bool:
    return importlib.util.find_spec("cutlass") is not None and installed_version("nvidia-cutlass-dsl") is not None


def compile_in_worker(
    spec: KernelSpec, arch: str, cuda: int, spare_folder: Path | None, cancelled: threading.Event
) -> tuple[Toolchain, bytes]:
    """Compile one kernel. `spare_folder` takes the compiler's files if the usual temporary folders cannot."""
    request = {"kernel": spec.name, "settings": dict(spec.settings), "arch": arch, "cuda": cuda}
    while True:
        with _scratch(spare_folder) as folder:
            if not (reply := _ask_a_worker({**request, "folder": folder}, cancelled)):
                continue
            if "error" in reply:
                raise _failure(f"compiling {spec} for {arch} failed", reply)
            path = Path(reply["path"])
            with contextlib.suppress(FileNotFoundError):
                log.info("keeping the object file of %s: %s", spec, path.with_name(LINK_LOG).read_text().strip())
            dsl, tvm_ffi = (str(installed_version(name)) for name in ("nvidia-cutlass-dsl", "apache-tvm-ffi"))
            return Toolchain(cuda, platform.machine(), dsl, tvm_ffi, linked=path.suffix == ".so"), path.read_bytes()


def _ask_a_worker(request: dict[str, object], cancelled: threading.Event) -> dict[str, Any] | None:
    """None if the worker was an old one, and is gone: it may have left for want of work, or been killed while idle."""
    try:
        worker, is_new = _idle.pop(), False
    except IndexError:
        worker, is_new = _Worker(), True
    if reply := worker.ask(request, cancelled):
        _idle.append(worker)
        return reply
    return {"error": f"the compiler's process ended with status {worker.process.returncode}"} if is_new else None


def _failure(what: str, reply: dict[str, Any]) -> KernelError:
    error = (InvalidSpec if reply.get("invalid_spec") else KernelError)(f"{what}: {reply['error']}")
    if "traceback" in reply:  # as a note, it shows in a traceback of ours but is no part of the message
        error.add_note(f"In the compiler's process:\n{reply['traceback']}")
    return error


@contextlib.contextmanager
def _scratch(spare_folder: Path | None) -> Iterator[str]:
    for parent in None, "/dev/shm", spare_folder:
        try:
            if shutil.disk_usage(parent or tempfile.gettempdir()).free < _SCRATCH_BYTES:
                continue
            scratch = tempfile.TemporaryDirectory(prefix="dsv4-cute-", dir=parent, ignore_cleanup_errors=True)
        except OSError:
            continue
        with scratch as folder:
            yield folder
        return
    raise KernelError("there is no writable folder with room to compile in: set TMPDIR to one")
