"""`cute.compile`, to a shared library. Only this module and `kernels/` import the compiler."""

import contextlib
import importlib
import os
import sys
from pathlib import Path
from types import ModuleType
from typing import Any

import cutlass
import cutlass.cute as cute
from cutlass.cute.runtime import make_fake_stream

from dsv4_cute.jit.errors import KernelError
from dsv4_cute.jit.instantiate import instantiate
from dsv4_cute.jit.key import OPTIONS
from dsv4_cute.jit.linker import link
from dsv4_cute.jit.spec import KernelSpec


def require_cuda(cuda: int) -> None:
    """The DSL takes the newest installed flavour that the driver can run, and has no setting for it."""
    chosen = cutlass.CUDA_VERSION.major
    if chosen > cuda:
        remedy = f"pip uninstall nvidia-cutlass-dsl-libs-cu{chosen}"
    elif chosen < cuda:
        remedy = f"pip install 'nvidia-cutlass-dsl[cu{cuda}]', with a driver for CUDA {cuda} or with none"
    else:
        return
    raise KernelError(f"it is needed for CUDA {cuda}, but the compiler here builds for CUDA {chosen}. Run: {remedy}")


def compile_kernel(spec: KernelSpec, arch: str, folder: Path, *, keep_assembly: bool = False) -> Path:
    """Write `kernel.o` and `kernel.so` into `folder`, and with `keep_assembly` the PTX and the cubin too.

    Returns the library or, where none can be linked, the object file.
    """
    kernel = instantiate(_kernel_module(spec.name), spec)
    options = f"{OPTIONS} --gpu-arch {arch}"
    if keep_assembly:
        options += f" --keep-ptx --keep-cubin --dump-dir {folder}"
    stream = make_fake_stream(use_tvm_ffi_env_stream=True)  # torch's current stream at each call
    compiled = cute.compile(kernel, *kernel.arguments(), stream, options=options)
    compiled.export_to_c(str(folder / "kernel.o"), function_name="run")
    return link(folder / "kernel.o", cutlass.CUDA_VERSION.major)


def load_object(path: str) -> Any:
    """The function in an object file that was never linked."""
    return cute.runtime.load_module(path, enable_tvm_ffi=True)["run"]


def _kernel_module(kernel: str) -> ModuleType:
    """Import from the source that the key stands for: Python would trust old bytecode if size and mtime matched."""
    with contextlib.ExitStack() as restore:
        for setting, value in ("pycache_prefix", os.devnull), ("dont_write_bytecode", True):
            restore.callback(setattr, sys, setting, getattr(sys, setting))
            setattr(sys, setting, value)
        return importlib.import_module(f"dsv4_cute.kernels.{kernel.rpartition('.')[0]}")
