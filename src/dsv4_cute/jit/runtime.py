"""Launching: from a spec and a device to a loaded function."""

import contextlib
import functools
import operator
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch

from dsv4_cute.jit import cache, loader
from dsv4_cute.jit.errors import UnsupportedGpu
from dsv4_cute.jit.key import parameters_of
from dsv4_cute.jit.overlap import Overlap, check_overlap
from dsv4_cute.jit.spec import ARCHS, Gpu, KernelSpec, check_arch
from dsv4_cute.jit.store import Entry
from dsv4_cute.jit.toolchain import CUDA_FLAVOURS, default_cuda

Launch = tuple[KernelSpec, dict[str, Any] | None]  # None: only loaded


class Recording(list[Launch]):
    """Launches that were listed instead of run."""

    def __init__(self, gpu: Gpu) -> None:
        self.gpu = gpu
        self.previous: Overlap | None = None  # of the last kernel on the stream

    def add(self, spec: KernelSpec, overlap: Overlap | None, arguments: dict[str, Any]) -> None:
        check_overlap(spec.name, overlap, self.previous)
        self.append((spec, arguments))
        self.previous = overlap


class _Launcher(NamedTuple):
    function: Any
    in_order: Callable[[dict[str, Any]], Sequence[Any]]
    arity: int


_recordings: list[Recording] = []
_by_arch: dict[tuple[KernelSpec, str], Any] = {}
_by_device: dict[tuple[KernelSpec, torch.device], _Launcher] = {}  # the same functions, one lookup from a launch
_loading = threading.Lock()
# `torch.cuda.current_device` first checks that CUDA has started, which a tensor on the GPU already proves.
_current_device = getattr(torch._C, "_cuda_getDevice", torch.cuda.current_device)


@contextlib.contextmanager
def recording(gpu: Gpu) -> Iterator[Recording]:
    """Let the meta device stand for `gpu`: its launches are listed instead of run."""
    launches = Recording(gpu)
    _recordings.append(launches)
    try:
        yield launches
    finally:
        _recordings.pop()


def gpu_of(device: torch.device) -> Gpu:
    if _recordings and device.type == "meta":
        return _recordings[-1].gpu
    return _real_gpu(device)


@functools.cache
def _real_gpu(device: torch.device) -> Gpu:
    if device.type != "cuda":
        raise ValueError(f"tensors on {device} are not supported: dsv4_cute runs on CUDA devices and on the CPU")
    properties = torch.cuda.get_device_properties(device)
    arch = ARCHS.get((properties.major, properties.minor))
    if arch is None or torch.version.hip:
        raise UnsupportedGpu(
            f"{properties.name} (compute capability {properties.major}.{properties.minor}) is not supported: "
            f"dsv4_cute runs on {', '.join(ARCHS.values())}"
        )
    transfers = 2000 * properties.memory_clock_rate  # two for each tick of a clock that is given in kHz
    return Gpu(arch, properties.multi_processor_count, transfers * properties.memory_bus_width / 8)


def current_gpu() -> torch.device | None:
    if not torch.cuda.is_available():
        return None
    return torch.device("meta") if _recordings else torch.device("cuda", torch.cuda.current_device())


def arch_of(device: torch.device) -> str | None:
    """None for a GPU that we have no kernels for."""
    try:
        return gpu_of(device).arch
    except UnsupportedGpu:
        return None


def resolve_target(arch: str | None, cuda: int | None, device: torch.device | None) -> tuple[str, int]:
    """Check an architecture and a CUDA flavour, taking the device's and torch's for those left out."""
    if cuda is None:
        cuda = default_cuda()
    if type(cuda) is not int or cuda not in CUDA_FLAVOURS:
        raise ValueError(f"cuda must be 12 or 13, but is {cuda!r}")
    if arch is None:
        if device is None:
            raise ValueError(f"there is no GPU here, so name the arch to build for: {', '.join(ARCHS.values())}")
        arch = gpu_of(device).arch
    check_arch(arch)
    return arch, cuda


def record_loads(specs: Iterable[KernelSpec], device: torch.device | None) -> bool:
    """If launches on `device` are being recorded, list `specs` too, without arguments, and return True."""
    if not (_recordings and device and device.type == "meta"):
        return False
    _recordings[-1].extend((spec, None) for spec in specs)
    return True


def launch(spec: KernelSpec, device: torch.device, overlap: Overlap | None = None, /, **arguments: Any) -> None:
    """Run a kernel on the current stream of `device`. `arguments` are those of its `__call__`, by name.

    `overlap` is needed where this kernel, or the next, reads memory before its wait: see overlap.py.
    """
    launch_with(spec, device, overlap, arguments)


def launch_with(spec: KernelSpec, device: torch.device, overlap: Overlap | None, arguments: dict[str, Any]) -> None:
    """`launch` from a dict, which for twenty arguments takes Python two microseconds less than keywords do."""
    launcher = _by_device.get((spec, device))
    if launcher is None:
        if _recordings and device.type == "meta":
            _recordings[-1].add(spec, overlap, arguments)
            return
        function, names = load(spec, gpu_of(device).arch), parameters_of(spec.name)
        launcher = _by_device[spec, device] = _Launcher(function, operator.itemgetter(*names), len(names))
    function, in_order, arity = launcher
    if len(arguments) != arity:
        raise TypeError(f"{spec.name} takes {', '.join(parameters_of(spec.name))}, but got {', '.join(arguments)}")
    if device.index == _current_device():
        function(*in_order(arguments))
    else:
        with torch.cuda.device(device):
            function(*in_order(arguments))


def load(spec: KernelSpec, arch: str, entry: Entry | None = None) -> Any:
    """The kernel's function, loaded once a process: from `entry`, or else from the caches or the compiler."""
    if (spec, arch) not in _by_arch:
        entry = entry or cache.obtain(spec, arch, default_cuda())[0]
        with _loading:
            if (spec, arch) not in _by_arch:
                loader.share_cuda_runtime(entry.toolchain.cuda)
                _by_arch[spec, arch] = loader.load(entry)
    return _by_arch[spec, arch]
