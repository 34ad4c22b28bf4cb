"""For `compat`: block scales that were swizzled expert by expert, and global scales by expert, back to rows."""

import functools

import torch

from dsv4_cute import jit
from dsv4_cute.formats.swizzle import TILE_ROWS
from dsv4_cute.jit import KernelSpec, kernel_spec
from dsv4_cute.ops.common.views import dense
from dsv4_cute.ops.quantize import expert_scales_reference as reference


def gather_expert_scales(
    swizzled: torch.Tensor, ends: torch.Tensor, global_scales: list[torch.Tensor], rows: int, columns: int
) -> tuple[torch.Tensor, torch.Tensor]:
    """Scale bytes (rows, columns), and the product of up to two `global_scales` (E,) as (rows, 1).

    `ends` is (E,). The caller checks the arguments, and calls this from an opaque function.
    """
    swizzled = swizzled.view(torch.uint8)
    if swizzled.device.type == "cpu":
        return reference.gather_expert_scales(swizzled, ends, global_scales, rows, columns)
    scales, row_scales = swizzled.new_empty((rows, columns)), swizzled.new_empty(rows, dtype=torch.float32)
    if rows:
        tiles = dense(swizzled, 1).view(len(swizzled) // TILE_ROWS, TILE_ROWS * swizzled.shape[1])
        first, second = [dense(scale, 4) for scale in global_scales] + [row_scales[:0]] * (2 - len(global_scales))
        spec = _spec(ends.dtype == torch.int64)
        jit.launch(
            spec,
            swizzled.device,
            tiles=tiles,
            ends=dense(ends, ends.itemsize),
            first=first,
            second=second,
            scales=scales,
            row_scales=row_scales,
        )
    return scales, row_scales[:, None]


def expert_scales_kernels(arch: str) -> set[KernelSpec]:
    return {_spec(False), _spec(True)}


@functools.cache
def _spec(wide_offsets: bool) -> KernelSpec:
    return kernel_spec("quantize.expert_scales.GatherExpertScales", wide_offsets=wide_offsets)
