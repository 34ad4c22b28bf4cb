"""Launching: from a spec and a device to a loaded function."""

import contextlib
import functools
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from dsv4_cute.jit.spec import Gpu, KernelSpec

_ARCHS = {(9, 0): "sm_90a", (10, 0): "sm_100a", (10, 3): "sm_103a", (12, 0): "sm_120a"}


Launch = tuple[KernelSpec, tuple[Any, ...]]
_recordings: list[tuple[Gpu, list[Launch]]] = []


@contextlib.contextmanager
def recording(gpu: Gpu) -> Iterator[list[Launch]]:
    """Let the meta device stand for `gpu`: its launches are listed instead of run."""
    launches: list[Launch] = []
    _recordings.append((gpu, launches))
    try:
        yield launches
    finally:
        _recordings.pop()


def gpu_of(device: torch.device) -> Gpu:
    if _recordings and device.type == "meta":
        return _recordings[-1][0]
    return _real_gpu(device)


@functools.cache
def _real_gpu(device: torch.device) -> Gpu:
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
    if _recordings and device.type == "meta":
        _recordings[-1][1].append((spec, arguments))
        return
    with torch.cuda.device(device):
        _function(spec, gpu_of(device).arch)(*arguments)
