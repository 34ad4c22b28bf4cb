"""The expert layer's kernels for warm-up, and their cases for `dsv4-cute check`."""

import dataclasses
from collections.abc import Iterator
from typing import Any

import torch

from dsv4_cute.formats.tensors import Fp8Tensor
from dsv4_cute.jit import KernelSpec
from dsv4_cute.ops.common.model import Manifest
from dsv4_cute.ops.common.warmup import (
    BF16,
    FLOAT_TYPES,
    FP16,
    FP32,
    Inputs,
    Target,
    Workload,
    forms,
    in_invariant_mode,
)
from dsv4_cute.ops.grouped_gemm.warmup import QUANTIZED_ROWS, expert_modes, random_experts
from dsv4_cute.ops.moe.api import run_moe
from dsv4_cute.ops.moe.launch import moe_kernels
from dsv4_cute.ops.moe.masked import run_moe_masked

# Where the intermediate rows are quantized, a last-bit difference between the two sides can move them to other codes.
# Hopper's short accumulator moves so many that, at worst, the two sides round independently, each by up to 4%.
_TOLERANCES = {"bf16": 1e-2, "fp8": 3e-2, "fp8_fast": 6e-2, "fp4": 1e-1}


def kernels(model: Manifest, target: Target) -> set[KernelSpec]:
    modes = expert_modes(model.experts, target.compute)
    return set().union(*(moe_kernels(target.arch, *each, model.hidden, target.max_tokens) for each in modes))


def workloads(model: Manifest, compute: str | None) -> Iterator[Workload]:
    for format, mode in expert_modes(model.experts, compute):
        kind, tolerance = {"format": [format], "compute": [mode]}, _TOLERANCES[mode]
        yield from forms(model, _run_moe, tolerance, **kind, rows=(BF16, FP16), weights=FLOAT_TYPES)
        yield from forms(model, _run_moe, tolerance, **kind, rows=QUANTIZED_ROWS[mode], weights=[FP32])
        if mode == "bf16":
            yield from in_invariant_mode(forms(model, _run_moe, tolerance, **kind, rows=[BF16], weights=[FP32]))
        if model.experts and mode != "fp4":  # the first GEMM gathers the rows of narrow experts, after a conversion
            narrow = dataclasses.replace(model, experts=dataclasses.replace(model.experts, intermediate=256, count=16))
            yield from forms(narrow, _run_moe, tolerance, **kind, rows=(BF16, FP16), weights=[BF16])
            yield from forms(model, _run_moe_masked, tolerance, **kind, rows=(BF16, "fp8"))


def _run_moe(
    model: Manifest,
    inputs: Inputs,
    tokens: int,
    format: str,
    compute: str,
    rows: str | torch.dtype,
    weights: torch.dtype,
) -> Any:
    assert model.experts
    slots = tokens, model.experts.top_k
    ids = inputs.integers(0, model.experts.count, *slots, dtype=torch.int32)
    experts = random_experts(model, inputs, format, compute)
    return run_moe(inputs.rows(rows, tokens, model.hidden), experts, ids, (32 * inputs.scales(*slots)).to(weights))


def _run_moe_masked(
    model: Manifest, inputs: Inputs, tokens: int, format: str, compute: str, rows: str | torch.dtype
) -> Any:
    experts = random_experts(model, inputs, format, compute)
    local, live = experts.num_experts, -(-tokens // experts.num_experts)
    x = inputs.rows(rows, local, live + 3, model.hidden)
    if isinstance(x, Fp8Tensor):  # with its scales as DeepEP lays them out
        x = Fp8Tensor(x.values, x.scales.mT.contiguous().mT)
    counts = inputs.integers(live, live + 1, local, dtype=torch.int32)
    return run_moe_masked(x, experts, counts, expected_rows=tokens)[:, :live].flatten(0, 1)
