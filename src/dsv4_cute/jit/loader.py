"""From an entry's bytes to a function.

The library is loaded from a private copy of the bytes that passed the checksum. Pruning, a rewritten file, a stale NFS
handle or a `noexec` mount therefore cannot touch a running process.
"""

import ctypes
import functools
import itertools
import os
import tempfile
from typing import Any

from dsv4_cute.jit.errors import KernelError
from dsv4_cute.jit.store import Entry

_libraries: list[Any] = []  # never unloaded: a captured graph may still hold their kernels
_serial = itertools.count(1)


def load(entry: Entry) -> Any:
    try:
        with open(os.memfd_create(entry.recipe["kernel"]), "wb") as file:
            file.write(entry.binary)
            file.flush()
            # dlopen answers a path that it has seen with the same library, and descriptors are reused: so spell
            # each path differently.
            padding = f"{next(_serial):b}".replace("0", "/").replace("1", "./")
            return _open(f"/proc/self/fd/{padding}{file.fileno()}", entry)
    except (AttributeError, OSError, RuntimeError):  # no memfd, no /proc, or a policy against running either
        with tempfile.NamedTemporaryFile(prefix=f"dsv4-cute-{next(_serial)}-") as copy:
            copy.write(entry.binary)
            copy.flush()
            return _open(copy.name, entry)


def _open(path: str, entry: Entry) -> Any:
    if not entry.toolchain.linked:
        from dsv4_cute.jit.compiler import load_object

        function = load_object(path)
        _libraries.append(function)
        return function
    import tvm_ffi

    # `tvm_ffi.load_module` finds this loader by the path's extension, and ours has none.
    library = tvm_ffi.get_global_func("ffi.Module.load_from_file.so")(path, "so")
    _libraries.append(library)
    return library["run"]


@functools.cache
def share_cuda_runtime(cuda: int) -> None:
    """Make the symbols of libcudart, normally the copy that torch has loaded, visible to the kernels' libraries."""
    try:
        runtime = ctypes.CDLL(f"libcudart.so.{cuda}", mode=ctypes.RTLD_GLOBAL)
    except OSError:
        from cuda.pathfinder import load_nvidia_dynamic_lib

        runtime = ctypes.CDLL(load_nvidia_dynamic_lib("cudart").abs_path, mode=ctypes.RTLD_GLOBAL)
    if not hasattr(runtime, "cudaLibraryLoadData"):  # a missing symbol would end the process at the first launch
        raise KernelError("the CUDA runtime is older than 12.8: install a torch built for CUDA 12.8 or newer")
