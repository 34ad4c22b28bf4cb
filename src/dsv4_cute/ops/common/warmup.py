"""What a family's `warmup.py` is written with.

That module has two functions: `kernels(model, target)` lists all that the family may launch for a model, and
`workloads(model, compute)` calls its operations on seeded inputs, in every form that the list covers.
`dsv4-cute check` compares the workloads between the GPU and the CPU, and tests use them to show that the list is whole.
"""

import functools
import itertools
import zlib
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch

from dsv4_cute.formats.packed import PackedWeights, pack_weights
from dsv4_cute.formats.tensors import Fp8Tensor, Mxfp4Tensor, Nvfp4Tensor
from dsv4_cute.ops.common.invariance import batch_invariance
from dsv4_cute.ops.common.model import Manifest

FLOAT_TYPES = BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32
BOTH = False, True


class Target(NamedTuple):
    """How a model is served. `compute=None` is every mode but "fp4"."""

    arch: str
    compute: str | None
    tp: int
    max_tokens: int


class Inputs:
    """Random tensors on `device`. They depend only on what is asked for and on `source`, the device that draws them."""

    def __init__(self, device: torch.device, source: torch.device | None = None) -> None:
        self.device, self.source = device, source or device
        self.packed = functools.cache(self._packed)

    def _generator(self, *request: object) -> torch.Generator | None:
        if self.source.type == "meta":
            return None
        return torch.Generator(self.source).manual_seed(zlib.crc32(repr(request).encode()))

    def normal(self, *shape: int, dtype: torch.dtype = BF16, std: float = 1.0) -> torch.Tensor:
        values = torch.empty(shape, dtype=dtype if dtype in FLOAT_TYPES else BF16, device=self.source)
        if not values.is_meta:
            values.normal_(std=std, generator=self._generator(shape))
        return values.to(dtype).to(self.device)

    def integers(self, low: int, high: int, *shape: int, dtype: torch.dtype = torch.uint8) -> torch.Tensor:
        values = torch.empty(shape, dtype=dtype, device=self.source)
        if not values.is_meta:
            values.random_(low, high, generator=self._generator(low, high, shape))
        return values.to(self.device)

    def scales(self, *shape: int) -> torch.Tensor:
        return self.integers(1, 9, *shape, dtype=FP32) / 256

    def rows(self, kind: str | torch.dtype, *shape: int) -> Any:
        """Values of about 1 / sqrt(K), which keeps their products near 1; unquantized ones are about 1."""
        *leading, k = shape
        if isinstance(kind, torch.dtype):
            return self.normal(*shape, dtype=kind)
        if kind.startswith("fp8"):
            group = {"fp8": 128, "fp8 by row": None, "fp8 by 12": 12}[kind]
            values = self.normal(*shape, dtype=torch.float8_e4m3fn)
            return Fp8Tensor(values, self.scales(*leading, -(-k // (group or k))), group)
        codes = self.integers(0, 256, *leading, k // 2)
        if kind == "mxfp4":
            return Mxfp4Tensor(codes, self.integers(118, 121, *leading, k // 32))
        return Nvfp4Tensor(codes, self.integers(0x20, 0x38, *leading, k // 16), self.scales(*leading, 1))

    def _packed(self, format: str, compute: str, experts: int, n: int, k: int, bias: bool) -> PackedWeights:
        biases = self.normal(experts, n) if bias else None
        return pack_weights(self.rows(format, experts, n, k), bias=biases, compute=compute)


class Workload(NamedTuple):
    """`tolerance` bounds each row's relative error; for indices, the share of a row's that may differ."""

    operation: str
    form: str
    tolerance: float
    run: Callable[[Inputs, int], Any]


def forms(model: Manifest, function: Callable[..., Any], tolerance: float, **choices: Any) -> Iterator[Workload]:
    """A workload for each combination of `choices`. `function` is named for its operation, after an underscore."""
    for values in itertools.product(*choices.values()):
        form = dict(zip(choices, values, strict=True))
        text = ", ".join(f"{name}={str(value).removeprefix('torch.')}" for name, value in form.items())
        yield Workload(function.__name__[1:], text, tolerance, functools.partial(function, model, **form))


def in_invariant_mode(workloads: Iterator[Workload]) -> Iterator[Workload]:
    """For the kernels that only that mode has. The CPU keeps to the default one, which is much quicker there."""

    def run(workload: Workload, inputs: Inputs, tokens: int) -> Any:
        with batch_invariance(inputs.device.type != "cpu"):
            return workload.run(inputs, tokens)

    for workload in workloads:
        yield workload._replace(form=f"{workload.form}, batch-invariant", run=functools.partial(run, workload))
