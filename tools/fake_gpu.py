"""A GPU that computes nothing: inside `fake_gpu`, "cuda" means the meta device, whose tensors read as zeros."""

import contextlib
import sys
from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import Any
from unittest import mock

import numpy
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from dsv4_cute.jit import Gpu

aten = torch.ops.aten
META = torch.device("meta")
_MEMORY_BYTES = 80 << 30
_PROJECT = ("__main__", "benchmarks", "dsv4_cute", "examples", "testkit", "tests")
_Generator = torch.Generator


def _zeros_like(tensor: torch.Tensor) -> torch.Tensor:
    """CPU zeros whose pages cost nothing until they are touched."""
    if tensor.numel() == 0:
        return torch.empty(tensor.shape, dtype=tensor.dtype)
    return torch.from_numpy(numpy.zeros(tensor.nbytes, numpy.uint8)).view(tensor.dtype).view(tensor.shape)


def _is_cuda(value: object) -> bool:
    return isinstance(value, str | torch.device) and str(value).partition(":")[0] == "cuda"


class _CudaIsMeta(TorchFunctionMode):
    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = dict(kwargs or {})
        if _is_cuda(kwargs.get("device")):
            kwargs["device"] = META
        if function is torch.Tensor.cuda:
            return args[0].to(META)
        if function in (torch.Tensor.record_stream, torch.Tensor.pin_memory):
            return args[0]
        if function in (torch.Tensor.to, torch._C._nn._parse_to):
            args = tuple(META if _is_cuda(value) else value for value in args)
        if function is torch.Tensor.__format__ and args[0].is_meta and args[0].dim() == 0:
            return format(args[0].item(), args[1])
        if function is torch.Tensor.tolist and args[0].is_meta:
            return args[0].cpu().tolist()
        result = function(*args, **kwargs)
        if function in (torch.all, torch.Tensor.all) and result.is_meta:
            result.reads_as_true = True  # so that "all is well" checks pass, as "any fault" checks do on zeros
        return result


class _ValuesAreZeros(TorchDispatchMode):
    """Answers the operations that need values, which meta tensors lack."""

    capturing = False

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = dict(kwargs or {})
        inputs = [value for value in tree_leaves((args, kwargs)) if isinstance(value, torch.Tensor)]
        if not any(tensor.is_meta for tensor in inputs) and kwargs.get("device") != META:
            return op(*args, **kwargs)
        if "generator" in kwargs:
            kwargs["generator"] = None
        answer = self._read(op, args, kwargs)
        if answer is not NotImplemented:
            if self.capturing:
                raise RuntimeError(f"{op} waits for the GPU, which a graph capture forbids")
            return answer
        try:
            return op(*args, **kwargs)
        except NotImplementedError:
            return self._on_cpu(op, args, kwargs)

    def _read(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if op in (aten._local_scalar_dense.default, aten.item.default, aten.is_nonzero.default):
            value = torch.full((), getattr(args[0], "reads_as_true", False), dtype=args[0].dtype).item()
            return bool(value) if op is aten.is_nonzero.default else value
        if op in (aten.equal.default, aten.allclose.default):
            return True
        if op is aten._to_copy.default and kwargs.get("device") == torch.device("cpu"):
            return _zeros_like(op(*args, **{**kwargs, "device": META}))
        if op is aten.copy_.default and not args[0].is_meta:
            return args[0].zero_()
        if op is aten.nonzero.default:
            return torch.empty(0, args[0].dim(), dtype=torch.int64, device=META)
        if op is aten.index.Tensor:
            if not any(index is not None and index.dtype == torch.bool for index in args[1]):
                return NotImplemented
            return op(args[0], [each for index in args[1] for each in self._positions(index)])
        if op is aten.repeat_interleave.Tensor and kwargs.get("output_size") is not None:
            return NotImplemented
        if torch.Tag.dynamic_output_shape in op.tags or torch.Tag.data_dependent_output in op.tags:
            return self._on_cpu(op, args, kwargs)
        return NotImplemented

    @staticmethod
    def _positions(index: torch.Tensor | None) -> list[torch.Tensor | None]:
        """A mask on the GPU selects everything, since most code cannot go on with an empty selection."""
        if index is None or index.dtype != torch.bool:
            return [index]
        count = index.numel() if index.is_meta else int(index.sum())
        return [torch.empty(count, dtype=torch.int64, device=META)] * index.dim()

    @staticmethod
    def _on_cpu(op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        args, kwargs = tree_map_only(torch.Tensor, lambda t: _zeros_like(t) if t.is_meta else t, (args, kwargs))
        return tree_map_only(torch.Tensor, lambda t: t.to(META), op(*args, **kwargs))


def _nothing(*args: Any, **kwargs: Any) -> None:
    return None


def _constant(value: object) -> Callable[..., Any]:
    return lambda *args, **kwargs: value


class _Idle(contextlib.nullcontext):
    """Stands in for a stream, an event, a graph or a device guard."""

    cuda_stream = 0
    elapsed_time = _constant(1.0)
    query = _constant(True)

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(self)

    def __getattr__(self, name: str) -> Callable[..., None]:
        return _nothing


class _CpuGenerator(_Generator):
    def __new__(cls, device: Any = None) -> Any:
        return _Generator()


def _for_project_only(value: object, original: Callable[[], Any]) -> Callable[[], Any]:
    """Other libraries must not hear of the GPU, or they would call the driver."""
    return lambda: value if sys._getframe(1).f_globals["__name__"].partition(".")[0] in _PROJECT else original()


def _cuda_module(gpu: Gpu, values: _ValuesAreZeros) -> dict[str, Any]:
    major, minor = divmod(int(gpu.arch.removeprefix("sm_").rstrip("af")), 10)
    properties = SimpleNamespace(
        name=f"dry run of {gpu.arch}",
        major=major,
        minor=minor,
        multi_processor_count=gpu.sms,
        memory_clock_rate=2_619_000,
        memory_bus_width=5120,
        total_memory=_MEMORY_BYTES,
        L2_cache_size=50 << 20,
    )
    idle = "CUDAGraph Event Stream current_stream default_stream device graph_pool_handle stream"
    ignored = "_sleep empty_cache reset_peak_memory_stats set_device set_stream set_sync_debug_mode synchronize"
    zero = (
        "current_device get_sync_debug_mode max_memory_allocated max_memory_reserved memory_allocated memory_reserved"
    )
    return {
        **dict.fromkeys(idle.split(), _Idle),
        **dict.fromkeys(ignored.split(), _nothing),
        **dict.fromkeys(zero.split(), _constant(0)),
        "device_count": _for_project_only(1, torch.cuda.device_count),
        "get_device_capability": _constant((major, minor)),
        "get_device_name": _constant(properties.name),
        "get_device_properties": _constant(properties),
        "get_sync_debug_mode": _constant(0),
        "graph": lambda *args, **kwargs: mock.patch.object(values, "capturing", True),
        "is_available": _for_project_only(True, torch.cuda.is_available),
        "is_current_stream_capturing": lambda: values.capturing,
        "mem_get_info": _constant((_MEMORY_BYTES, _MEMORY_BYTES)),
    }


def _uncompiled(function: Any = None, **options: Any) -> Any:
    """A compiled function launches the same kernels as the function itself."""
    return _uncompiled if function is None else function


@contextlib.contextmanager
def fake_gpu(gpu: Gpu) -> Iterator[None]:
    import torch._dynamo  # it reads torch.cuda's classes at import, and meta operations import it late

    values = _ValuesAreZeros()
    with (
        mock.patch.multiple(torch.cuda, **_cuda_module(gpu, values)),
        mock.patch.multiple(torch, compile=_uncompiled, Generator=_CpuGenerator),
        _CudaIsMeta(),
        values,
    ):
        yield
