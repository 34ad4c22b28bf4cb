"""The hyper-connection's kernels for warm-up, and their cases for `dsv4-cute check`."""

from collections.abc import Iterator
from typing import Any

import torch

from dsv4_cute.jit import KernelSpec
from dsv4_cute.ops.common.model import Manifest
from dsv4_cute.ops.common.warmup import BF16, FP32, Inputs, Target, Workload, forms
from dsv4_cute.ops.mhc.api import mhc_head, mhc_kernels, mhc_post, mhc_post_pre, mhc_pre, mhc_rmsnorm_quantize_nvfp4

_FourTensors = tuple[torch.Tensor, torch.Tensor, torch.Tensor, torch.Tensor]


def kernels(model: Manifest, target: Target) -> set[KernelSpec]:
    return mhc_kernels(target.arch, model.streams) if model.streams else set()


def workloads(model: Manifest, compute: str | None) -> Iterator[Workload]:
    if model.streams:
        # A last-bit difference can move a value to the next 4-bit code.
        yield from forms(model, _mhc_rmsnorm_quantize_nvfp4, 5e-2, gates=(BF16, FP32), weight=(BF16, FP32))
        yield from forms(model, _mhc_pre, 4e-3, weight=(BF16, FP32))
        yield from forms(model, _mhc_post, 4e-3)
        yield from forms(model, _mhc_post_pre, 4e-3)
        yield from forms(model, _mhc_head, 4e-3)


def _mhc_rmsnorm_quantize_nvfp4(
    model: Manifest, inputs: Inputs, tokens: int, gates: torch.dtype, weight: torch.dtype
) -> Any:
    assert model.streams
    streams, mix = inputs.normal(tokens, model.streams, model.hidden), inputs.normal(tokens, model.streams, dtype=gates)
    return mhc_rmsnorm_quantize_nvfp4(streams, mix, inputs.normal(model.hidden, dtype=weight))


def _mhc_pre(model: Manifest, inputs: Inputs, tokens: int, weight: torch.dtype) -> Any:
    return mhc_pre(inputs.normal(tokens, 4, model.hidden), *_parameters(model, inputs, 24, 3, weight))


def _mhc_post(model: Manifest, inputs: Inputs, tokens: int) -> Any:
    return mhc_post(*_block_output(model, inputs, tokens))


def _mhc_post_pre(model: Manifest, inputs: Inputs, tokens: int) -> Any:
    return mhc_post_pre(*_block_output(model, inputs, tokens), *_parameters(model, inputs, 24, 3, BF16))


def _mhc_head(model: Manifest, inputs: Inputs, tokens: int) -> Any:
    return mhc_head(inputs.normal(tokens, 4, model.hidden), *_parameters(model, inputs, 4, 1, BF16))


def _block_output(model: Manifest, inputs: Inputs, tokens: int) -> _FourTensors:
    """y, X, post and comb."""
    post, comb = inputs.normal(tokens, 4, dtype=FP32), inputs.normal(tokens, 4, 4, dtype=FP32)
    return inputs.normal(tokens, model.hidden), inputs.normal(tokens, 4, model.hidden), post, comb


def _parameters(model: Manifest, inputs: Inputs, rows: int, scales: int, weight: torch.dtype) -> _FourTensors:
    """fn, scale, base and the norm's weight."""
    fn = inputs.normal(rows, 4 * model.hidden, dtype=FP32, std=0.01)
    scale, base = inputs.normal(scales, dtype=FP32), inputs.normal(rows, dtype=FP32)
    return fn, scale, base, inputs.normal(model.hidden, dtype=weight)
