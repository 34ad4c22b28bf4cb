"""One launch of the grouped GEMM, on rows that are already as the kernel reads them."""

import itertools
import math

import torch

from dsv4_cute import jit
from dsv4_cute.formats.packed import LAYOUTS, PackedWeights
from dsv4_cute.formats.swiglu import SwiGLU
from dsv4_cute.jit import Gpu, KernelSpec, Overlap
from dsv4_cute.jit.occupancy import resident_clusters
from dsv4_cute.ops.common.activation import activation_arguments
from dsv4_cute.ops.common.invariance import is_batch_invariant
from dsv4_cute.ops.grouped_gemm import plans
from dsv4_cute.ops.grouped_gemm.rows import Operand

_FORMS = {key: plans.Form(*key) for key in itertools.product(LAYOUTS.values(), (False, True), (False, True))}


def launch_gemm(
    rows: Operand,
    weights: PackedWeights,
    ends: torch.Tensor | None,
    swiglu: SwiGLU | None,
    out: torch.Tensor,
    *,
    out_scales: torch.Tensor | None = None,
    expected_rows: int,
    zero_tail: bool,
    settled_ends: bool = False,
    capacity: int = 0,
) -> None:
    """All tensors are dense, and there is at least one row.

    With `out_scales`, the SwiGLU epilogue rounds to bf16, quantizes that to FP8, and writes bytes to `out`.
    `expected_rows` only picks the plan. Without `zero_tail`, rows past the last end are left as they are.
    With `settled_ends` the kernel reads `ends` before its wait.
    With `capacity`, each expert has so many rows, and `ends` holds how many of them are live.
    """
    values, row_scales, sources = rows
    data, factors, device = weights._data, weights._factors, out.device
    gpu = jit.gpu_of(device)
    experts, slabs, k_tiles, _ = data.shape
    row_scale = weights.compute == "fp8_fast" and row_scales is not None and row_scales.shape[1] == 1
    form = _FORMS[weights._layout, out_scales is not None, row_scale]
    spec, tiling = plans.choose_plan(gpu, gpu.wgmma, form, experts, slabs, k_tiles, expected_rows, is_batch_invariant())
    blocks = gpu.sms & -2 if tiling.paired else gpu.sms  # as many as run at once
    if out_scales is not None and tiling.cluster > 1:
        blocks = max(1, resident_clusters(device, tiling.cluster)) * tiling.cluster
    end_words, words_each_end = offset_words(ends, weights)
    fp16 = out.dtype == torch.float16
    # `factors` stands in for tensors that the kernel is told not to read, which spares compiling it twice.
    arguments = {
        "x": values,
        "row_scales": factors if row_scales is None else row_scales,
        "weights": data,
        "factors": factors,
        "ends": end_words,
        "out": out.view(torch.bfloat16) if fp16 else out,
        "out_scales": factors if out_scales is None else out_scales,
        "sources": 0 if sources is None else sources.data_ptr(),
        "capacity": capacity,
        "blocks": blocks,
        "settled_ends": 1 if settled_ends else 0,
        "words_each_end": words_each_end,
        "has_row_factors": 0 if row_scales is None else 1,
        "zero_tail": 1 if zero_tail else 0,
        "fp16": 1 if fp16 else 0,
        "has_swiglu": 0 if swiglu is None else 1,
        **activation_arguments(swiglu),
    }
    jit.launch_with(spec, device, Overlap((ends,) if settled_ends else (), (out, out_scales)), arguments)


def offset_words(ends: torch.Tensor | None, weights: PackedWeights) -> tuple[torch.Tensor, int]:
    """The offsets as 32-bit words, and how many make one. For one expert that is 0, and the words are never read."""
    if ends is None:
        return weights._factors[0].view(torch.int32), 0
    return (ends.view(torch.int32), 2) if ends.dtype == torch.int64 else (ends, 1)


def gemm_kernels(
    arch: str, format: str, compute: str, quantize_out: bool = False, max_width: float = math.inf
) -> set[KernelSpec]:
    """Every kernel that `launch_gemm` may pick for "nvfp4" or "mxfp4" weights, whatever the shapes."""
    layout, shared_bytes = LAYOUTS[format, compute], Gpu(arch, 0).shared_bytes
    forms = [plans.Form(layout, quantize_out, row_scale) for row_scale in {False, compute == "fp8_fast"}]
    by_load = [plan for form in forms for plan in plans.plans_for(form, shared_bytes, jit.uses_wgmma(arch)).values()]
    brief = [plans.brief_plan(layout, shared_bytes)] if compute == "bf16" else []
    return {plan.spec for plan in (*by_load, *brief) if plan.tiling.width <= max_width}
