"""The FP8 projections' kernels for warm-up, and their cases for `dsv4-cute check`."""

import dataclasses
from collections.abc import Iterator
from typing import Any

import torch

from dsv4_cute.formats.fp8_weight import Fp8Weight
from dsv4_cute.formats.swiglu import SwiGLU
from dsv4_cute.jit import KernelSpec
from dsv4_cute.ops.common.model import Manifest
from dsv4_cute.ops.common.warmup import BF16, BOTH, FLOAT_TYPES, Inputs, Target, Workload, forms, in_invariant_mode
from dsv4_cute.ops.linear.api import (
    fp8_gemv,
    fp8_gemv_kernels,
    fp8_linear,
    quantize_fp8_weight,
    quantize_fp8_weight_kernels,
)
from dsv4_cute.ops.linear.launch import linear_kernels


def kernels(model: Manifest, target: Target) -> set[KernelSpec]:
    specs = linear_kernels(target.arch) if model.fp8_linear else set()
    if not model.vocabulary:
        return specs
    specs |= quantize_fp8_weight_kernels(target.arch)
    # The head, whole or shared out; and the model's other FP8 projections, which are about as wide as it.
    for outputs in model.vocabulary, model.vocabulary // target.tp, -(-model.vocabulary // target.tp), model.hidden:
        specs |= fp8_gemv_kernels(target.arch, outputs)
    return specs


def workloads(model: Manifest, compute: str | None) -> Iterator[Workload]:
    if model.vocabulary:
        outputs = model.hidden, model.vocabulary
        yield from forms(model, _quantize_fp8_weight, 0, dtype=FLOAT_TYPES, residual=BOTH)
        yield from forms(model, _fp8_gemv, 6e-3, outputs=outputs, rows=(BF16, "fp8"), residual=BOTH)
    if model.fp8_linear:
        # With SwiGLU, 448 rows lie across their block scales, which the skinny kernel takes for any number of tokens.
        yield from forms(model, _fp8_linear, 6e-3, outputs=(448,), form=("swiglu", "grouped"), rows=(BF16, "fp8"))
        yield from forms(model, _fp8_linear, 6e-3, outputs=(2048, 8192, 16384), form=("plain",), rows=(BF16,))
        long = dataclasses.replace(model, hidden=4096)
        yield from in_invariant_mode(forms(long, _fp8_linear, 6e-3, outputs=(2048,), form=("plain",), rows=(BF16,)))


def _fp8_linear(model: Manifest, inputs: Inputs, tokens: int, outputs: int, form: str, rows: str | torch.dtype) -> Any:
    k = model.hidden
    block_scales = inputs.scales(-(-outputs // 128), k // 128)
    weight = Fp8Weight(inputs.normal(outputs, k, dtype=torch.float8_e4m3fn), None, block_scales)
    x = inputs.rows(rows, tokens, 7, k) if form == "grouped" else inputs.rows(rows, tokens, k)
    return fp8_linear(x, weight, swiglu=SwiGLU(10.0) if form == "swiglu" else None)


def _quantize_fp8_weight(model: Manifest, inputs: Inputs, tokens: int, dtype: torch.dtype, residual: bool) -> Any:
    return quantize_fp8_weight(inputs.rows(dtype, 256, model.hidden), residual=residual)


def _fp8_gemv(
    model: Manifest, inputs: Inputs, tokens: int, outputs: int, rows: str | torch.dtype, residual: bool
) -> Any:
    k = model.hidden
    weight = Fp8Weight(
        inputs.normal(outputs, k, dtype=torch.float8_e4m3fn),
        inputs.scales(outputs),
        residual=inputs.integers(0, 256, outputs, k // 2) if residual else None,
        residual_scales=inputs.scales(outputs, k // 128) / 8 if residual else None,
    )
    return fp8_gemv(inputs.rows(rows, tokens, k), weight)
