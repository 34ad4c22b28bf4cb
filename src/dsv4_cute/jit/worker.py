"""Compiling in child processes.

A server thus never imports the compiler, survives its crashes, and may miss from any thread or inside a graph capture.
These are plain subprocesses: `multiprocessing` would run the user's main module again, and fails inside a daemon.
"""

import atexit
import contextlib
import importlib.util
import json
import os
import platform
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from dsv4_cute.jit.errors import KernelError
from dsv4_cute.jit.spec import KernelSpec
from dsv4_cute.jit.toolchain import Toolchain, installed_version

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
        )

    def ask(self, request: dict[str, object]) -> dict[str, str] | None:
        """The reply, or None if the process ended first."""
        assert self.process.stdin and self.process.stdout
        try:
            self.process.stdin.write(json.dumps(request).encode() + b"\n")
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
        self.process.kill()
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


def compile_in_worker(spec: KernelSpec, arch: str, cuda: int, spare_folder: Path) -> tuple[Toolchain, bytes]:
    """Compile one kernel. `spare_folder` takes the compiler's files if the usual temporary folders cannot."""
    with _scratch(spare_folder) as folder:
        request = {"kernel": spec.name, "settings": dict(spec.settings), "arch": arch, "cuda": cuda, "folder": folder}
        reply = _ask_a_worker(request)
        if "error" in reply:
            raise KernelError(f"compiling {spec} for {arch} failed: {reply['error']}")
        path = Path(reply["path"])
        dsl, tvm_ffi = (str(installed_version(name)) for name in ("nvidia-cutlass-dsl", "apache-tvm-ffi"))
        return Toolchain(cuda, platform.machine(), dsl, tvm_ffi, linked=path.suffix == ".so"), path.read_bytes()


def _ask_a_worker(request: dict[str, object]) -> dict[str, str]:
    while True:
        try:
            worker, is_new = _idle.pop(), False
        except IndexError:
            worker, is_new = _Worker(), True
        if reply := worker.ask(request):
            _idle.append(worker)
            return reply
        if is_new:  # an old one may have left for want of work, or been killed while idle
            return {"error": f"the compiler's process ended with status {worker.process.returncode}"}


@contextlib.contextmanager
def _scratch(spare_folder: Path) -> Iterator[str]:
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
