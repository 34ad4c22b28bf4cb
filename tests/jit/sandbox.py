"""A copy of the package's cache code with a tiny kernel of its own, driven by real processes.

The copy leaves torch out, so a process starts in a tenth of a second, and its sources can be edited.
"""

import ctypes
import json
import os
import shutil
import subprocess
import sys
import textwrap
import time
from pathlib import Path

import dsv4_cute

PACKAGE = Path(dsv4_cute.__file__).parent

KERNEL = """
import cutlass
import cutlass.cute as cute

from dsv4_cute.kernels.common.arguments import size, tensor
from dsv4_cute.kernels.factor import FACTOR


class Scale:
    def __init__(self, index):
        self.index = index

    def arguments(self):
        return (tensor(cutlass.Int32, size()),)

    @cute.jit
    def __call__(self, x, stream):
        self.kernel(x).launch(grid=(1, 1, 1), block=(1, 1, 1), stream=stream)

    @cute.kernel
    def kernel(self, x):
        x[self.index] = x[self.index] * FACTOR
"""

# For tests in which the compiler is not the point. It notes each build, and waits while the file `hold` exists.
STAND_IN_COMPILER = """
import os, time
from pathlib import Path

ROOT = Path(os.environ["SANDBOX"])

def require_cuda(cuda):
    pass

def compile_kernel(spec, arch, folder):
    with open(ROOT / "builds", "a") as builds:
        print(os.getpid(), os.getppid(), spec, file=builds)
    while (ROOT / "hold").exists():
        time.sleep(0.01)
    index = dict(spec.settings)["index"]
    if index == "invalid":
        raise TypeError("index must be a number")
    if index == "crash":
        os._exit(11)
    (folder / "kernel.so").write_text(f"{spec} {arch} " * 100)
    return folder / "kernel.so"
"""

PRELUDE = """
import errno, fcntl, json, logging, os, sys, threading
from unittest import mock
from dsv4_cute.jit import build, cache, store
from dsv4_cute.jit.spec import kernel_spec

logging.basicConfig(level="INFO")

def spec(index=0, name="scale.Scale"):
    return kernel_spec(name, index=index)

def get(index=0, name="scale.Scale", arch="sm_90a", cuda=13):
    entry, built = cache.obtain(spec(index, name), arch, cuda)
    assert entry.binary.startswith((b"\\x7fELF", f"{spec(index, name)} {arch}".encode()))
    print("built" if built else "found", flush=True)
    return entry
"""


def _obey_file_modes():
    """Root ignores modes unless it gives up CAP_DAC_OVERRIDE."""
    pr_capbset_drop, cap_dac_override = 24, 1
    ctypes.CDLL(None).prctl(pr_capbset_drop, cap_dac_override, 0, 0, 0)


class Sandbox:
    def __init__(self, root, real_compiler=False):
        self.root, self.cache, self.package = root, root / "cache", root / "site" / "dsv4_cute"
        self.kernels = self.package / "kernels"
        shutil.copytree(PACKAGE / "jit", self.package / "jit")
        (self.kernels / "common").mkdir(parents=True)
        for folder in self.package, self.package / "jit", self.kernels, self.kernels / "common":
            (folder / "__init__.py").write_text("")
        shutil.copy(PACKAGE / "kernels/common/arguments.py", self.kernels / "common")
        (self.kernels / "scale.py").write_text(KERNEL)
        (self.kernels / "factor.py").write_text("FACTOR = 1234567\n")
        (self.kernels / "other.py").write_text("class Other: ...\n")
        if not real_compiler:
            (self.package / "jit/compiler.py").write_text(STAND_IN_COMPILER)
        self.real_compiler = real_compiler
        self.environment = {name: value for name, value in os.environ.items() if not name.startswith("DSV4_CUTE_")}
        self.environment |= {
            "PYTHONPATH": os.pathsep.join([str(root / "site"), os.environ.get("PYTHONPATH", "")]),
            "SANDBOX": str(root),
            "DSV4_CUTE_CACHE_DIR": str(self.cache),
        }

    def start(self, code="get()", **environment):
        pretend = "" if self.real_compiler else "cache.worker.compiler_installed = lambda: True\n"
        return subprocess.Popen(
            [sys.executable, "-P", "-c", PRELUDE + pretend + textwrap.dedent(code)],
            env=self.environment | {name: str(value) for name, value in environment.items()},
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
            preexec_fn=_obey_file_modes,
        )

    def finish(self, process, status=0):
        """The words that it printed. Its log is left in `self.log`."""
        output, self.log = process.communicate(timeout=120)
        assert process.returncode == status, self.log
        return output.split()

    def run(self, code="get()", status=0, **environment):
        return self.finish(self.start(code, **environment), status)

    def builds(self):
        """(compiler's pid, its parent's pid, spec) for each build that has started."""
        path = self.root / "builds"
        return [line.split(maxsplit=2) for line in path.read_text().splitlines()] if path.exists() else []

    def wait_for_builds(self, count):
        deadline = time.monotonic() + 60
        while len(self.builds()) < count:
            assert time.monotonic() < deadline, f"only {len(self.builds())} of {count} builds started"
            time.sleep(0.01)

    def entries(self, root=None):
        return sorted(path.parent for path in (root or self.cache).glob("[0-9a-f]*/*/entry.json"))

    def rewrite_record(self, folder, **toolchain):
        """Make an entry look as if another toolchain had built it."""
        from dsv4_cute.jit.toolchain import Toolchain

        record = json.loads((folder / "entry.json").read_text())
        record["toolchain"] |= toolchain
        (folder / "entry.json").write_text(json.dumps(record))
        return folder.rename(folder.with_name(str(Toolchain(**record["toolchain"]))))
