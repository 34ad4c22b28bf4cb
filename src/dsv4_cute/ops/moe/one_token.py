"""Planning Hopper's two kernels for an expert layer of one token. small_batch.py launches them."""

import functools
from typing import NamedTuple

import torch

from dsv4_cute.jit import Gpu, KernelSpec, kernel_spec
from dsv4_cute.kernels.grouped_gemm.layout import K_TILE_BYTES
from dsv4_cute.kernels.moe.geometry import MAX_DOWN_TILES, ONE_TOKEN_WARPS, one_token_shared_bytes
from dsv4_cute.ops.common.rows import TYPE_NAMES

_TILES_IN_A_SLAB = 4
# Of a warp's ring, by `in_order`. More delay its first piece, but in order few warps have work, and each needs more.
_STAGES = {False: 2, True: 6}
# Over half of an SM's. Blocks of the second kernel start early, and would otherwise pair up on the SMs that are idle.
_LONE_BLOCK_BYTES = 115 << 10


class Launch(NamedTuple):
    spec: KernelSpec
    arguments: dict[str, int]  # those that size it


@functools.lru_cache(maxsize=4096)
def plan_one_token(
    gpu: Gpu, layout: str, dtype: torch.dtype, top_k: int, in_order: bool, *shapes: torch.Size
) -> tuple[Launch, Launch] | None:
    """`shapes` are those of both GEMMs' packed weights. None where the kernels cannot serve."""
    specs = one_token_specs(layout, dtype, in_order)
    if specs is None:
        return None
    (_, slabs, k_tiles, _), (_, down_slabs, down_k_tiles, _) = shapes
    stages = _STAGES[in_order]
    first_bytes = one_token_shared_bytes(K_TILE_BYTES[layout], stages, k_tiles)
    second_bytes = one_token_shared_bytes(K_TILE_BYTES[layout], stages, top_k * down_k_tiles)
    if max(first_bytes, second_bytes) > gpu.shared_bytes:
        return None
    blocks = max(gpu.sms, -(-top_k * _TILES_IN_A_SLAB * slabs // ONE_TOKEN_WARPS))
    down_tiles, most = _TILES_IN_A_SLAB * down_slabs, 2 if in_order else MAX_DOWN_TILES
    tile_bits = (min(-(-down_tiles // gpu.sms), most) - 1).bit_length()
    if down_tiles >> tile_bits <= gpu.sms:
        second_bytes = max(second_bytes, _LONE_BLOCK_BYTES)
    first = Launch(specs[0], {"sms": gpu.sms, "blocks": blocks, "shared_bytes": first_bytes})
    return first, Launch(specs[1], {"tile_bits": tile_bits, "shared_bytes": second_bytes})


def one_token_specs(layout: str, dtype: torch.dtype, in_order: bool) -> list[KernelSpec] | None:
    if in_order and (layout == "mxfp4_fp8" or dtype != torch.bfloat16):
        return None
    name = "moe.in_order_sm90.{}InOrder" if in_order else "moe.one_token_sm90.{}"
    settings = {"layout": layout, "dtype": TYPE_NAMES[dtype]}
    return [kernel_spec(name.format(each), **settings, stages=_STAGES[in_order]) for each in ("GateUp", "Down")]
