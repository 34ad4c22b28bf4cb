"""The grouped GEMM with compute="fp4", in up to three launches: quantize the rows, lay them out in tiles, multiply."""

import torch

from dsv4_cute import jit
from dsv4_cute.formats.packed import PackedWeights
from dsv4_cute.formats.swiglu import SwiGLU
from dsv4_cute.formats.tensors import NVFP4_BLOCK, Nvfp4Tensor
from dsv4_cute.jit import KernelSpec, Overlap, kernel_spec
from dsv4_cute.jit.errors import UnsupportedGpu
from dsv4_cute.kernels.fp4_gemm.layout import ENTRY_WORDS, ROW_BYTES, SCALE_BYTES, TILE_ROWS
from dsv4_cute.ops.common.activation import activation_arguments
from dsv4_cute.ops.common.rows import scales_by_row
from dsv4_cute.ops.common.views import dense
from dsv4_cute.ops.common.workspace import Buffer, carve, workspace_bytes
from dsv4_cute.ops.grouped_gemm.launch import offset_words
from dsv4_cute.ops.quantize.api import quantize_nvfp4_into

NATIVE_GEMMS = dict.fromkeys(("sm_100a", "sm_103a"), kernel_spec("fp4_gemm.sm100.Fp4Gemm"))
ARRANGE_ROWS = kernel_spec("fp4_gemm.arrange_rows.ArrangeRows")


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
    sources: torch.Tensor | None = None,
) -> None:
    """There is at least one row. `ends` and `out` are dense, and `out` may overlap x.

    Without `zero_tail`, rows past the last end are left as they are. `scratch` is aligned and holds
    `fp4_scratch_bytes`. By default there is a block for each SM. With `sources`, sorted row i is row
    `sources[i]` of a quantized x.
    """
    gpu = jit.gpu_of(out.device)
    codes, scales, factors, schedule, tiled_codes, tiled_scales, sorted_factors = carve(
        _scratch(weights, len(out)), scratch, out.device
    )
    if isinstance(x, Nvfp4Tensor):
        codes, scales = dense(x.codes, align=8), dense(x.scales.view(torch.uint8), align=1)
        factors = scales_by_row(x.global_scale, x.shape)
    else:
        quantize_nvfp4_into(x, codes, scales, factors)
    end_words, words_each_end = offset_words(ends, weights)
    jit.launch(
        ARRANGE_ROWS,
        out.device,
        codes=codes,
        scales=scales,
        ends=end_words,
        schedule=schedule,
        tiled_codes=tiled_codes,
        tiled_scales=tiled_scales,
        factors=factors,
        sorted_factors=sorted_factors,
        sources=0 if sources is None else sources.data_ptr(),
        words_each_end=words_each_end,
        experts=weights._sizes[0],
    )
    jit.launch(
        native_gemm(gpu.arch),
        out.device,
        Overlap(writes=[out]),
        schedule=schedule,
        codes=tiled_codes,
        scales=tiled_scales,
        weights=weights._data,
        out=out.view(torch.bfloat16),
        row_factors=sorted_factors,
        factors=weights._factors,
        blocks=blocks or gpu.sms,
        zero_tail=int(zero_tail),
        fp16=int(out.dtype == torch.float16),
        has_swiglu=int(swiglu is not None),
        **activation_arguments(swiglu),
    )


def fp4_scratch_bytes(weights: PackedWeights, rows: int) -> int:
    return workspace_bytes(_scratch(weights, rows))


def max_row_tiles(experts: int, rows: int) -> int:
    """That any offsets can make: each expert that has a row may pad its last tile with 127."""
    tiles: int = (rows + (TILE_ROWS - 1) * torch.sym_min(experts, rows)) // TILE_ROWS
    return tiles


def _scratch(weights: PackedWeights, rows: int) -> list[Buffer]:
    """The quantizer's three results, and then the four of `ArrangeRows`."""
    (experts, _, k), k_tiles = weights._sizes, weights._data.shape[2]
    tiles = max_row_tiles(experts, rows)
    return [
        (torch.uint8, (rows, k // 2)),
        (torch.uint8, (rows, k // NVFP4_BLOCK)),
        (torch.float32, (rows,)),
        (torch.int32, (1 + tiles, ENTRY_WORDS)),
        (torch.uint8, (k_tiles, rows, ROW_BYTES)),
        (torch.uint8, (tiles, k_tiles, SCALE_BYTES)),
        (torch.float32, (rows,)),
    ]
