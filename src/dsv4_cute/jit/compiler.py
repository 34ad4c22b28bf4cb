"""`cute.compile`, to a shared library. Only this module and `kernels/` import the compiler."""

import importlib
import subprocess
from importlib.metadata import distribution
from pathlib import Path

import cutlass.cute as cute
from cutlass.cute.runtime import make_fake_stream

from dsv4_cute.jit.spec import KernelSpec


def compile_kernel(spec: KernelSpec, arch: str, folder: Path, *, keep_assembly: bool = False) -> Path:
    """Write `kernel.o` and `kernel.so` into `folder`, and with `keep_assembly` the PTX and the cubin too."""
    module, _, name = spec.name.rpartition(".")
    kernel = getattr(importlib.import_module(f"dsv4_cute.kernels.{module}"), name)(**dict(spec.settings))
    options = f"--enable-tvm-ffi --gpu-arch {arch}"
    if keep_assembly:
        options += f" --keep-ptx --keep-cubin --dump-dir {folder}"
    stream = make_fake_stream(use_tvm_ffi_env_stream=True)  # torch's current stream at each call
    compiled = cute.compile(kernel, *kernel.arguments(), stream, options=options)
    compiled.export_to_c(str(folder / "kernel.o"), function_name="run")
    libraries = distribution("nvidia-cutlass-dsl-libs-cu13")
    runtime = libraries.locate_file("nvidia_cutlass_dsl/cu13/lib/libcuda_dialect_runtime_static.a")
    subprocess.run(["cc", "-shared", "-o", folder / "kernel.so", folder / "kernel.o", str(runtime)], check=True)
    return folder / "kernel.so"
