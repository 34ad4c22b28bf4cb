"""The grouped GEMM with compute="fp4", in up to three launches: quantize the rows, lay them out in tiles, multiply."""

import math

import torch

from dsv4_cute import jit
from dsv4_cute.formats.packed import PackedWeights
from dsv4_cute.formats.swiglu import SwiGLU, limits_of
from dsv4_cute.formats.tensors import NVFP4_BLOCK, Nvfp4Tensor
from dsv4_cute.jit import KernelSpec, kernel_spec
from dsv4_cute.jit.errors import UnsupportedGpu
from dsv4_cute.kernels.fp4_gemm.layout import ENTRY_WORDS, ROW_BYTES, SCALE_BYTES, TILE_ROWS
from dsv4_cute.ops.common.rows import scales_by_row
from dsv4_cute.ops.common.views import dense
from dsv4_cute.ops.grouped_gemm.launch import offset_words
from dsv4_cute.ops.quantize.api import quantize_nvfp4_into

NATIVE_GEMMS = dict.fromkeys(("sm_100a", "sm_103a"), kernel_spec("fp4_gemm.sm100.Fp4Gemm"))
ARRANGE_ROWS = kernel_spec("fp4_gemm.arrange_rows.ArrangeRows")

_ALIGN = 256  # of each buffer in the scratch space


def native_gemm(arch: str) -> KernelSpec:
    if arch not in NATIVE_GEMMS:
        raise UnsupportedGpu(
            f'compute="fp4" needs the block-scaled tensor cores of {" or ".join(NATIVE_GEMMS)}, but the GPU is {arch}: '
            'pack the weights with compute="bf16"'
        )
    return NATIVE_GEMMS[arch]


def launch_fp4_gemm(
    x: torch.Tensor | Nvfp4Tensor,
    weights: PackedWeights,
    ends: torch.Tensor | None,
    swiglu: SwiGLU | None,
    out: torch.Tensor,
    *,
    zero_tail: bool,
    scratch: torch.Tensor | None = None,
    blocks: int | None = None,
) -> None:
    """There is at least one row. `ends` and `out` are dense, and `out` may overlap x.

    Without `zero_tail`, rows past the last end are left as they are. `scratch` is aligned and holds
    `fp4_scratch_bytes`. By default there is a block for each SM.
    """
    gpu = jit.gpu_of(out.device)
    codes, scales, factors, schedule, tiled_codes, tiled_scales = _carve(weights, out.shape[0], scratch)
    if isinstance(x, Nvfp4Tensor):
        codes, scales = dense(x.codes, align=8), dense(x.scales.view(torch.uint8), align=1)
        factors = scales_by_row(x.global_scale, x.shape)
    else:
        factors = factors.view(torch.float32)
        quantize_nvfp4_into(x, codes, scales, factors)
    schedule = schedule.view(torch.int32)
    words, words_each_end = offset_words(ends, weights)
    tiles = schedule, tiled_codes, tiled_scales
    jit.launch(ARRANGE_ROWS, out.device, codes, scales, words, *tiles, words_each_end, weights._sizes[0])
    activation = swiglu or SwiGLU()
    jit.launch(
        native_gemm(gpu.arch),
        out.device,
        *tiles,
        weights._data,
        out.view(torch.bfloat16),
        factors,
        weights._factors,
        blocks or gpu.sms,
        int(zero_tail),
        int(out.dtype == torch.float16),
        int(swiglu is not None),
        *limits_of(activation),
        float(activation.alpha),
        float(activation.up_offset),
    )


def fp4_scratch_bytes(weights: PackedWeights, rows: int) -> int:
    return sum(map(_aligned_bytes, _scratch_shapes(weights, rows)))


def max_row_tiles(experts: int, rows: int) -> int:
    """That any offsets can make: each expert that has a row may pad its last tile with 127."""
    tiles: int = (rows + (TILE_ROWS - 1) * torch.sym_min(experts, rows)) // TILE_ROWS
    return tiles


def _scratch_shapes(weights: PackedWeights, rows: int) -> list[tuple[int, ...]]:
    """In bytes: the quantizer's three results, and then the three of `ArrangeRows`."""
    (experts, _, k), k_tiles = weights._sizes, weights._data.shape[2]
    tiles = max_row_tiles(experts, rows)
    quantized = (rows, k // 2), (rows, k // NVFP4_BLOCK), (4 * rows,)
    return [*quantized, (1 + tiles, 4 * ENTRY_WORDS), (k_tiles, rows, ROW_BYTES), (tiles, k_tiles, SCALE_BYTES)]


def _aligned_bytes(shape: tuple[int, ...]) -> int:
    return (math.prod(shape) + _ALIGN - 1) // _ALIGN * _ALIGN


def _carve(weights: PackedWeights, rows: int, scratch: torch.Tensor | None) -> list[torch.Tensor]:
    if scratch is None:
        scratch = torch.empty(fp4_scratch_bytes(weights, rows), dtype=torch.uint8, device=weights.device)
    buffers, start = [], 0
    for shape in _scratch_shapes(weights, rows):
        buffers.append(scratch.narrow(0, start, math.prod(shape)).view(shape))
        start += _aligned_bytes(shape)
    return buffers
