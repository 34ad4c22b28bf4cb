"""Launching conversions of rows (E, M, K), of which only expert e's first `counts[e]` are live."""

import torch

from dsv4_cute import jit
from dsv4_cute.formats.packed import FP8_MODES
from dsv4_cute.jit import KernelSpec, Overlap, kernel_spec
from dsv4_cute.kernels.moe.geometry import LIVE_ROW_WARPS
from dsv4_cute.ops.common.views import flat

_SPECS = {
    conversion: kernel_spec("moe.live_rows.ConvertLiveRows", conversion=conversion)
    for conversion in ("quantize_groups", "quantize_rows", "dequantize", "gather_scales")
}
_BLOCKS_AN_SM = 8
QUANTIZERS = {"fp8": "quantize_groups", "fp8_fast": "quantize_rows"}


def convert_live_rows(
    conversion: str,
    x: torch.Tensor,
    counts: torch.Tensor,
    *,
    scales: torch.Tensor | None = None,
    out: torch.Tensor | None = None,
    out_scales: torch.Tensor | None = None,
) -> None:
    """All tensors are dense but `scales`, which is an FP8 x's: one for each 128 columns, or one for the row."""
    experts, capacity, _ = x.shape
    expert_stride, row_stride, group_stride = (0, 0, 0) if scales is None else scales.stride()
    filling = -(-_BLOCKS_AN_SM * jit.gpu_of(x.device).sms // experts)
    jit.launch(
        _SPECS[conversion],
        x.device,
        Overlap(writes=[out, out_scales]),
        x=x,
        counts=flat(counts).view(torch.int32),
        out=out,
        out_scales=out_scales,
        scales=0 if scales is None else scales.data_ptr(),
        expert_stride=4 * expert_stride,
        row_stride=4 * row_stride,
        group_stride=0 if scales is None or scales.shape[2] == 1 else 4 * group_stride,
        count_words=counts.itemsize // 4,
        blocks=min(filling, -(-capacity // LIVE_ROW_WARPS)),
    )


def live_row_kernels(compute: str) -> set[KernelSpec]:
    conversions = (QUANTIZERS[compute], "gather_scales") if compute in FP8_MODES else ("dequantize",)
    return {_SPECS[conversion] for conversion in conversions}
