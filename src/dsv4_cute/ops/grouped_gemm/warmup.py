"""The grouped GEMM's kernels for warm-up, and their cases for `dsv4-cute check`."""

from collections.abc import Iterator
from typing import Any

import torch

from dsv4_cute.formats.experts import Experts
from dsv4_cute.formats.packed import LAYOUTS
from dsv4_cute.formats.shards import shard_columns
from dsv4_cute.formats.swiglu import SwiGLU
from dsv4_cute.jit import KernelSpec
from dsv4_cute.ops.common.model import ExpertShapes, Manifest
from dsv4_cute.ops.common.warmup import BF16, BOTH, FP16, Inputs, Target, Workload, forms
from dsv4_cute.ops.grouped_gemm.api import grouped_gemm_kernels, run_grouped_gemm

QUANTIZED_ROWS = {
    "bf16": ("fp8", "nvfp4", "mxfp4", "fp8 by 12"),
    "fp8": ("fp8",),
    "fp8_fast": ("fp8", "fp8 by row"),
    "fp4": ("nvfp4",),
}


def expert_modes(experts: ExpertShapes | None, compute: str | None) -> list[tuple[str, str]]:
    """The pairs of weight format and arithmetic to warm."""
    if experts is None:
        return []
    possible = [(format, mode) for format, mode in LAYOUTS if format in experts.formats]
    chosen = [(format, mode) for format, mode in possible if mode == compute or (compute is None and mode != "fp4")]
    if not chosen:
        modes = " or ".join(sorted({repr(mode) for _, mode in possible}))
        raise ValueError(f"compute must be {modes} for {' and '.join(experts.formats)} experts, but is {compute!r}")
    return chosen


def depths(model: Manifest, format: str, compute: str, tp: int) -> set[int]:
    """Every K that a rank's GEMMs may have."""
    assert model.experts
    whole = model.experts.intermediate
    return {model.hidden, whole, *(len(shard_columns(whole, format, compute, rank, tp)) for rank in range(tp))}


def kernels(model: Manifest, target: Target) -> set[KernelSpec]:
    return {
        spec
        for format, mode in expert_modes(model.experts, target.compute)
        for k in depths(model, format, mode, target.tp)
        for spec in grouped_gemm_kernels(target.arch, format, mode, k)
    }


def workloads(model: Manifest, compute: str | None) -> Iterator[Workload]:
    for format, mode in expert_modes(model.experts, compute):
        rows = BF16, FP16, *QUANTIZED_ROWS[mode]
        yield from forms(model, _run_grouped_gemm, 6e-3, format=[format], compute=[mode], rows=rows, down=BOTH)


def random_experts(model: Manifest, inputs: Inputs, format: str, compute: str) -> Experts:
    assert model.experts
    count, hidden, intermediate = model.experts.count, model.hidden, model.experts.intermediate
    gate_up = inputs.packed(format, compute, count, 2 * intermediate, hidden, model.experts.bias)
    return Experts(gate_up, inputs.packed(format, compute, count, hidden, intermediate, model.experts.bias), SwiGLU(10))


def _run_grouped_gemm(
    model: Manifest, inputs: Inputs, tokens: int, format: str, compute: str, rows: str | torch.dtype, down: bool
) -> Any:
    experts = random_experts(model, inputs, format, compute)
    weights, swiglu = (experts.down, None) if down else (experts.gate_up, experts.swiglu)
    ends = torch.arange(1, experts.num_experts + 1, device=inputs.device) * tokens // experts.num_experts
    x = inputs.rows(rows, tokens, weights.shape[-1])
    return run_grouped_gemm(x, weights, ends, swiglu=swiglu)
