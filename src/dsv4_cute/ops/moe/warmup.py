"""The expert layer's kernels for warm-up, and their cases for `dsv4-cute check`."""

from collections.abc import Iterator
from typing import Any

import torch

from dsv4_cute.jit import KernelSpec
from dsv4_cute.ops.common.model import Manifest
from dsv4_cute.ops.common.warmup import BF16, FLOAT_TYPES, FP16, Inputs, Target, Workload, forms
from dsv4_cute.ops.grouped_gemm.warmup import expert_modes, random_experts
from dsv4_cute.ops.moe.api import moe_kernels, run_moe

# Where the intermediate rows are quantized, a last-bit difference between the two sides can move them to other codes.
_TOLERANCES = {"bf16": 1e-2, "fp8": 3e-2, "fp4": 1e-1}


def kernels(model: Manifest, target: Target) -> set[KernelSpec]:
    modes = expert_modes(model.experts, target.compute)
    return {spec for format, mode in modes for spec in moe_kernels(target.arch, format, mode, target.max_tokens)}


def workloads(model: Manifest, compute: str | None) -> Iterator[Workload]:
    for format, mode in expert_modes(model.experts, compute):
        kind = {"format": [format], "compute": [mode]}
        yield from forms(model, _run_moe, _TOLERANCES[mode], **kind, rows=(BF16, FP16), weights=FLOAT_TYPES)


def _run_moe(
    model: Manifest, inputs: Inputs, tokens: int, format: str, compute: str, rows: torch.dtype, weights: torch.dtype
) -> Any:
    assert model.experts
    slots = tokens, model.experts.top_k
    ids = inputs.integers(0, model.experts.count, *slots, dtype=torch.int32)
    experts = random_experts(model, inputs, format, compute)
    return run_moe(inputs.rows(rows, tokens, model.hidden), experts, ids, (32 * inputs.scales(*slots)).to(weights))
