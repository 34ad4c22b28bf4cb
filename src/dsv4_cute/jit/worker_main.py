"""The compiler's process, run as a script by `worker.py`: one JSON line in, one kernel built, one JSON line out."""

import json
import os
import select
import signal
import sys
import traceback
import types
from pathlib import Path

IDLE_S = 30  # the compiler holds hundreds of megabytes, so it leaves once misses stop


def main() -> None:
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # Ctrl-C reaches us too, and needs no traceback from each
    replies = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # whatever the compiler prints is not a reply

    # Kernels need no torch. Leaving it out, and the `__init__` files that import it, halves the start-up time.
    sys.modules["torch"] = None  # type: ignore[assignment]
    for name, folder in ("dsv4_cute", Path(__file__).parent.parent), ("dsv4_cute.jit", Path(__file__).parent):
        sys.modules[name] = types.ModuleType(name)
        sys.modules[name].__path__ = [str(folder)]
    from dsv4_cute.jit import compiler
    from dsv4_cute.jit.errors import KernelError
    from dsv4_cute.jit.key import spec_from_json

    while select.select([sys.stdin], [], [], IDLE_S)[0] and (line := sys.stdin.readline()):
        request = json.loads(line)
        try:
            compiler.require_cuda(request["cuda"])
            spec = spec_from_json(request["kernel"], request["settings"])
            reply = {"path": str(compiler.compile_kernel(spec, request["arch"], Path(request["folder"])))}
        except KernelError as error:
            reply = {"error": str(error)}
        except Exception:
            reply = {"error": traceback.format_exc()}
        print(json.dumps(reply), file=replies, flush=True)


if __name__ == "__main__":
    main()
