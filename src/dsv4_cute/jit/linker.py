"""From the DSL's object file to a library that needs only libc, libcudart and tvm-ffi."""

import ctypes
import os
import re
import shutil
import subprocess
from importlib.metadata import distribution
from pathlib import Path

LINK_LOG = "link.log"  # beside an object file that could not be linked: why not
_ERROR_HOOK = b"CuteDSLRT_TVMFFISetRaisedCudaError"
# DSL 4.8 calls this on the host when a launch fails, but leaves it out of its static runtime.
_ERROR_HOOK_SOURCE = """
const char *cudaGetErrorString(int code);
__attribute__((visibility("hidden")))
void CuteDSLRT_TVMFFISetRaisedCudaError(void (*raise)(const char *, const char **, int), int code) {
    const char *message[] = {"CUDA error: ", cudaGetErrorString(code)};
    raise("RuntimeError", message, 2);
}
"""


def link(object_file: Path, cuda: int) -> Path:
    """The library, beside `object_file`; or `object_file` itself, which only the DSL can load, if none can be made."""
    package = distribution(f"nvidia-cutlass-dsl-libs-cu{cuda}")
    runtime = Path(str(package.locate_file(f"nvidia_cutlass_dsl/cu{cuda}/lib/libcuda_dialect_runtime_static.a")))
    library, obstacles = object_file.with_suffix(".so"), []
    for cc in filter(None, map(shutil.which, ("cc", "gcc", "clang"))):
        try:
            _link_with(cc, object_file, runtime, library)
            return library
        except OSError as error:
            obstacles.append(f"{cc} could not link it: {error}")
    object_file.with_name(LINK_LOG).write_text("\n".join(obstacles) or "there is no cc, gcc or clang")
    return object_file


def _link_with(cc: str, object_file: Path, runtime: Path, library: Path) -> None:
    """Raises OSError unless it leaves a library that can be loaded."""
    inputs = [object_file, runtime]
    if _ERROR_HOOK not in runtime.read_bytes():
        inputs.append(object_file.with_name("error_hook.c"))
        inputs[-1].write_text(_ERROR_HOOK_SOURCE)
    environment = {**os.environ, "TMPDIR": str(library.parent)}
    command = [cc, "-shared", "-fPIC", "-o", str(library), *map(str, inputs)]
    result = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, env=environment)
    if result.returncode or not library.is_file():
        raise OSError(result.stderr.decode(errors="replace").strip() or f"exit status {result.returncode}")
    if symbols := _unresolved_symbols(library):
        raise OSError(f"nothing provides {', '.join(symbols)}")


def _unresolved_symbols(library: Path) -> list[str]:
    """Symbols bind at their first call, so one that nothing provides would end the process at a launch."""
    if not shutil.which("nm"):
        return []
    listing = subprocess.run(["nm", "-D", "--undefined-only", library], capture_output=True, text=True).stdout
    libc = ctypes.CDLL("libc.so.6")
    needed = re.findall(r" U (\w+)", listing)
    return [name for name in needed if not re.match("cuda[A-Z]|TVMFFI", name) and not hasattr(libc, name)]
