"""The compiler's process, run as a script by `worker.py`: one JSON line in, one kernel built, one JSON line out."""

import json
import os
import queue
import shutil
import signal
import sys
import threading
import traceback
import types
from pathlib import Path
from typing import Any, NoReturn

IDLE_S = 30  # the compiler holds hundreds of megabytes, so it leaves once misses stop


class Parent:
    """Its requests. They are read in a thread, so that its death is noticed in the middle of a compile too."""

    def __init__(self) -> None:
        self.requests: queue.SimpleQueue[dict[str, Any]] = queue.SimpleQueue()
        self.replies = os.fdopen(os.dup(1), "w")
        os.dup2(2, 1)  # whatever the compiler prints is not a reply
        self.folder: str | None = None  # of the latest request
        threading.Thread(target=self._listen, daemon=True).start()

    def reply(self, reply: dict[str, Any]) -> None:
        try:
            print(json.dumps(reply), file=self.replies, flush=True)
        except BrokenPipeError:
            self.abandon()

    def abandon(self, status: int = 0) -> NoReturn:
        """Leave at once, with the temporary folder that a dead parent cannot remove."""
        if self.folder:
            shutil.rmtree(self.folder, ignore_errors=True)
        os._exit(status)

    def _listen(self) -> None:
        # Unbuffered, because Python cannot exit while a thread holds a buffer's lock.
        with open(0, "rb", buffering=0, closefd=False) as pipe:
            while (line := pipe.readline()).endswith(b"\n"):
                request = json.loads(line)
                self.folder = request["folder"]
                self.requests.put(request)
        self.abandon()


def main() -> None:
    parent = Parent()
    for number in signal.SIGINT, signal.SIGTERM:  # a service manager signals every process, the parent among them
        signal.signal(number, lambda number, _: parent.abandon(128 + number))

    # Kernels need no torch. Leaving it out, and the `__init__` files that import it, halves the start-up time.
    sys.modules["torch"] = None  # type: ignore[assignment]
    for name, folder in ("dsv4_cute", Path(__file__).parent.parent), ("dsv4_cute.jit", Path(__file__).parent):
        sys.modules[name] = types.ModuleType(name)
        sys.modules[name].__path__ = [str(folder)]

    while True:
        try:
            request = parent.requests.get(timeout=IDLE_S)
        except queue.Empty:
            return
        parent.reply(compile_one(request))


def compile_one(request: dict[str, Any]) -> dict[str, Any]:
    from dsv4_cute.jit.errors import InvalidSpec, KernelError
    from dsv4_cute.jit.key import spec_from_json

    try:
        from dsv4_cute.jit import compiler

        compiler.require_cuda(request["cuda"])
        spec = spec_from_json(request["kernel"], request["settings"])
        return {"path": str(compiler.compile_kernel(spec, request["arch"], Path(request["folder"])))}
    except Exception as error:
        return {
            "error": str(error) if isinstance(error, KernelError) else f"{type(error).__name__}: {error}",
            "invalid_spec": isinstance(error, InvalidSpec),
            "traceback": traceback.format_exc(),
        }


if __name__ == "__main__":
    main()
