"""Private: keys, the disk cache, compiling and loading."""

from dsv4_cute.jit.overlap import Overlap
from dsv4_cute.jit.runtime import gpu_of, launch, launch_with
from dsv4_cute.jit.spec import Gpu, KernelSpec, kernel_spec, portable_kernels, uses_wgmma

__all__ = [
    "Gpu",
    "KernelSpec",
    "Overlap",
    "gpu_of",
    "kernel_spec",
    "launch",
    "launch_with",
    "portable_kernels",
    "uses_wgmma",
]
