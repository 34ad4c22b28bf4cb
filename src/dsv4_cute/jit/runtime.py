"""Launching: from a spec and a device to a loaded function."""

import functools
import tempfile
from pathlib import Path
from typing import Any

import torch

from dsv4_cute.jit.spec import Gpu, KernelSpec

_ARCHS = {(9, 0): "sm_90a", (10, 0): "sm_100a", (10, 3): "sm_103a", (12, 0): "sm_120a"}


@functools.cache
def gpu_of(device: torch.device) -> Gpu:
    properties = torch.cuda.get_device_properties(device)
    arch = _ARCHS.get((properties.major, properties.minor))
    if arch is None:
        raise RuntimeError(f"{properties.name} is not supported: dsv4_cute runs on {', '.join(_ARCHS.values())}")
    return Gpu(arch, properties.multi_processor_count)


@functools.cache
def _function(spec: KernelSpec, arch: str) -> Any:
    import tvm_ffi

    from dsv4_cute.jit.compiler import compile_kernel

    with tempfile.TemporaryDirectory() as folder:
        return tvm_ffi.load_module(str(compile_kernel(spec, arch, Path(folder))))["run"]


def launch(spec: KernelSpec, device: torch.device, *arguments: Any) -> None:
    """Run a kernel on the current stream of `device`. `arguments` match the kernel's `arguments()`."""
    with torch.cuda.device(device):
        _function(spec, gpu_of(device).arch)(*arguments)
