"""One launch of the grouped GEMM, on rows that are already as the kernel reads them."""

import torch

from dsv4_cute import jit
from dsv4_cute.formats.packed import LAYOUTS, PackedWeights
from dsv4_cute.formats.swiglu import SwiGLU, limits_of
from dsv4_cute.jit import Gpu, KernelSpec
from dsv4_cute.ops.grouped_gemm import plans


def launch_gemm(
    rows: torch.Tensor,
    row_scales: torch.Tensor | None,
    weights: PackedWeights,
    ends: torch.Tensor | None,
    swiglu: SwiGLU | None,
    out: torch.Tensor,
    *,
    out_scales: torch.Tensor | None = None,
    expected_rows: int,
    zero_tail: bool,
    settled_ends: bool = False,
) -> None:
    """All tensors are dense, and there is at least one row.

    `rows` is bf16, with `row_scales` None or (T or 1, 1); for FP8 it is bytes, with scales (T, K / 128).
    With `out_scales`, the SwiGLU epilogue rounds to bf16, quantizes that to FP8, and writes bytes to `out`.
    `expected_rows` only picks the plan. Without `zero_tail`, rows past the last end are left as they are.
    `settled_ends` promises that `ends` was final before the previous kernel, another GEMM, passed its own wait.
    """
    data, factors, device = weights._data, weights._factors, rows.device
    gpu = jit.gpu_of(device)
    experts, slabs, k_tiles, _ = data.shape
    spec, blocks = plans.choose_plan(
        gpu, gpu.wgmma, weights._layout, out_scales is not None, experts, slabs, k_tiles, expected_rows
    )
    ends, words_each_end = offset_words(ends, weights)
    fp16 = out.dtype == torch.float16
    activation = swiglu or _UNUSED
    # `factors` stands in for tensors that the kernel is told not to read, which spares compiling it twice.
    jit.launch(
        spec,
        device,
        rows,
        factors if row_scales is None else row_scales,
        data,
        factors,
        ends,
        out.view(torch.bfloat16) if fp16 else out,
        factors if out_scales is None else out_scales,
        blocks,
        int(settled_ends),
        words_each_end,
        int(row_scales is not None),
        int(zero_tail),
        int(fp16),
        int(swiglu is not None),
        *limits_of(activation),
        float(activation.alpha),
        float(activation.up_offset),
    )


_UNUSED = SwiGLU()


def offset_words(ends: torch.Tensor | None, weights: PackedWeights) -> tuple[torch.Tensor, int]:
    """The offsets as 32-bit words, and how many make one. For one expert that is 0, and the words are never read."""
    if ends is None:
        return weights._factors[0].view(torch.int32), 0
    return (ends.view(torch.int32), 2) if ends.dtype == torch.int64 else (ends, 1)


def gemm_kernels(arch: str, format: str, compute: str, quantize_out: bool = False) -> set[KernelSpec]:
    """Every kernel that `launch_gemm` may pick for "nvfp4" or "mxfp4" weights, whatever the shapes."""
    layout, shared_bytes = LAYOUTS[format, compute], Gpu(arch, 0).shared_bytes
    by_load = plans.plans_for(layout, quantize_out, shared_bytes, jit.uses_wgmma(arch))
    brief = [plans.brief_plan(layout, shared_bytes)] if compute == "bf16" else []
    return {plan.spec for plan in (*by_load.values(), *brief)}
