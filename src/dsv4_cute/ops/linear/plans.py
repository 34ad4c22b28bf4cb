"""Which kernel takes a dense product, and how it is spread over the GPU.

Each plan of a kernel gets an estimate of its time, in microseconds on an H100, and the lowest wins. Reading the weights
from device memory takes the same time in all of them, and is left out.
"""

import functools
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import torch

from dsv4_cute.jit import Gpu, KernelSpec, kernel_spec
from dsv4_cute.jit.occupancy import resident_clusters
from dsv4_cute.kernels.linear.geometry import (
    K_TILE_BYTES,
    RESIDENT_ROWS,
    RESIDENT_SPLIT,
    SKINNY_ROWS,
    SKINNY_WARPS,
    multicast_sharers,
)

FEW_TOKENS = max(SKINNY_WARPS)  # the most for the skinny and the resident kernel
_SPLITS = (1, 2, 4, 8)
_RESIDENT = "linear.resident_sm90.ResidentLinear"
# Of the weights, prefetched while the kernel before still runs. TMA serves a block's first loads only after these.
_EARLY_BYTES = 4 << 20

# Fitted to `python -m benchmarks.linear --plans`.
_SKINNY_K_TILE = 0.19  # of one tile, in one SM
_SKINNY_ROUND_TRIP = {8: 1.0, 16: 1.4}  # of a warp's loads and its work on them, by the tile's tokens
_SKINNY_SUMMING = 0.2, 0.9  # in a cluster: for an SM's first block, and for each further one
_L2_RATE = 55e3  # bytes into one SM, while all are loading
_SHARED_RATE = 225e3  # bytes that TMA writes and wgmma reads, in one SM
_ISSUING = 0.21  # the producer's copies for a k-tile
_PRODUCT_LATENCY = 0.04  # of a k-tile that is multiplied alone
_ROW_PAST_THE_END = 0.003  # of a k-tile
_START_AND_END = 2.5  # of a tiled block
_SUMMING = 0.6  # of a split tile, beyond sending the sums
_SENDING_RATE = 14e3  # bytes of a split tile's sums
_EPILOGUE_RATE = 256 * 128 / 1.2  # results that leave by TMA


class Shape(NamedTuple):
    tokens: int
    groups: int
    rows: int  # of one group's weights
    k_tiles: int  # of one group
    fp8_rows: bool
    aligned: bool  # the result is bf16, in rows of whole 16 bytes
    straddles: bool  # a half of a tile could lie across two block scales


class Plan(NamedTuple):
    spec: KernelSpec
    blocks: int
    split: int
    warps: int
    early_k_tiles: int

    @property
    def is_skinny(self) -> bool:
        return self.warps > 0

    @property
    def is_resident(self) -> bool:
        return self.spec.name == _RESIDENT


class Tiling(NamedTuple):
    """The settings of a tiled kernel."""

    tokens: int
    rows: int
    stages: int
    blocks_per_sm: int = 1
    tma_store: bool = False
    multicast: bool = False
    depth: int = 1
    parts: int = 1

    def spec(self, wgmma: bool, fp8: bool = True) -> KernelSpec:
        return kernel_spec(f"linear.tiled{'_sm90' * wgmma}.TiledLinear", fp8=fp8, **self._asdict())

    @property
    def sharers(self) -> tuple[int, int]:
        return multicast_sharers(self.multicast, self.tokens, self.rows)

    def tile_counts(self, tokens: int, rows: int) -> tuple[int, int]:
        """Down the tokens and across the weight rows, in whole clusters."""
        of_x, of_weights = self.sharers
        return _ceil(tokens, self.tokens * of_weights) * of_weights, _ceil(rows, self.rows * of_x) * of_x


PAIRED = Tiling(64, 64, 6, blocks_per_sm=2)  # for many waves of tiles, where one block's start hides behind another
# The others' stages fill an SM. Where two blocks fit, those that start early pair up on the SMs that are idle then.
HOPPER = (
    PAIRED,
    Tiling(64, 64, 12),
    Tiling(64, 64, 12, multicast=True, depth=2),
    Tiling(128, 64, 8),
    Tiling(128, 64, 8, multicast=True, depth=2),
    Tiling(128, 128, 6),
    Tiling(128, 128, 5, tma_store=True, multicast=True),
    Tiling(256, 128, 3, tma_store=True, multicast=True),
)
PORTABLE = (Tiling(64, 64, 3, blocks_per_sm=2), Tiling(128, 128, 3))  # within sm_120a's 99 KB
_INVARIANT_SPLIT = 4
IN_PARTS = Tiling(128, 128, 5, tma_store=True, multicast=True, parts=_INVARIANT_SPLIT)

RESIDENT_TILE, RESIDENT_BF16_TILE = 64, 32  # weight rows
_RESIDENT_FP8 = kernel_spec(_RESIDENT, fp8=True, rows=RESIDENT_TILE, stages=8, depth=2)
RESIDENT_BF16 = kernel_spec(_RESIDENT, fp8=False, rows=RESIDENT_BF16_TILE, stages=16, depth=4)


@functools.lru_cache(maxsize=4096)
def choose(gpu: Gpu, wgmma: bool, shape: Shape, device: torch.device) -> Plan:
    """The estimates of different kernels do not compare, so a rule picks the kernel."""
    if shape.straddles:
        return _best(_skinny(gpu, wgmma, shape))
    if shape.tokens > FEW_TOKENS:
        return _best(_all_tiled(gpu, wgmma, shape, device))
    tiles = shape.groups * _ceil(shape.rows, RESIDENT_TILE)
    # Few tiles need the skinny kernel's finer split of K.
    if not wgmma or 4 * tiles <= gpu.sms:
        return _best(_skinny(gpu, wgmma, shape))
    resident = _resident(gpu, shape, split=2 if 2 * tiles <= gpu.sms and shape.k_tiles >= 16 else 1)
    # The resident kernel is slow to start, which tells with several waves, or with few tokens and a very short K.
    if resident and tiles <= 2 * gpu.sms and (shape.tokens > 8 or shape.k_tiles > 4):
        return resident
    return _best(_skinny(gpu, wgmma, shape) if shape.tokens <= 8 else _all_tiled(gpu, wgmma, shape, device))


@functools.lru_cache(maxsize=4096)
def choose_invariant(gpu: Gpu, wgmma: bool, shape: Shape, device: torch.device) -> Plan:
    """The best of the plans that sum in one order, which the weights' shape alone decides.

    The order of the tiled and the resident kernel follows from the split, whatever the tile. The skinny one has an
    order of its own, so it serves only the weights that no other can, with as many warps as both of its forms may have.
    """
    split = _invariant_split(shape)
    if shape.straddles:
        warps = min(SKINNY_WARPS.values())
        found = [each for each in _skinny(gpu, wgmma, shape) if each[1].warps <= warps]
    elif wgmma and (resident := _resident(gpu, shape, split)):
        return resident
    else:
        found = list(_all_tiled(gpu, wgmma, shape, device, split))
    found = [each for each in found if each[1].split == split]
    if wgmma and split > 1 and shape.aligned and not shape.straddles:
        found += _tiled(gpu, wgmma, shape, IN_PARTS, device)
    return _best(found)


def _invariant_split(shape: Shape) -> int:
    """Only narrow and long weights are split: in decode they would otherwise use few SMs."""
    return _INVARIANT_SPLIT if shape.groups * shape.rows <= 2048 and shape.k_tiles >= 32 else 1


@functools.lru_cache(maxsize=4096)
def head_plan(gpu: Gpu, shape: Shape) -> Plan:
    """For `fp8_gemv` where its own kernel does not serve, on Hopper. One tiling, unsplit: N is large and T is not."""
    return next(_tiled(gpu, True, shape, PAIRED, None))[1]


def all_plans(gpu: Gpu, wgmma: bool, shape: Shape) -> list[Plan]:
    """The plans that suit the shape, for tests and benchmarks."""
    plans = [plan for _, plan in _skinny(gpu, wgmma, shape)] if shape.tokens <= FEW_TOKENS or shape.straddles else []
    if shape.straddles:
        return plans
    splits = [split for split in _SPLITS if wgmma and split <= min(RESIDENT_SPLIT, shape.k_tiles)]
    plans += filter(None, (_resident(gpu, shape, split) for split in splits))
    return plans + [plan for _, plan in _all_tiled(gpu, wgmma, shape, None)]


def product_kernels(wgmma: bool) -> set[KernelSpec]:
    specs = {_skinny_spec(wgmma, fp8_rows, tokens) for fp8_rows in (False, True) for tokens in SKINNY_WARPS}
    specs |= {tiling.spec(wgmma) for tiling in (HOPPER if wgmma else PORTABLE)}
    return specs | {_RESIDENT_FP8, IN_PARTS.spec(wgmma)} if wgmma else specs


def head_kernel() -> KernelSpec:
    return PAIRED.spec(wgmma=True)


def k_tile_time(tiling: Tiling, tokens: int, busy_sms: float = 1) -> float:
    """In one SM, where `busy_sms` is the share that has blocks. Moving the operands sets it, not the tensor cores."""
    of_x, of_weights = tiling.sharers
    from_l2 = min(tokens, tiling.tokens) / of_x + tiling.rows / of_weights
    through_shared = tiling.tokens + tiling.rows + tiling.tokens // 64 * (64 + tiling.rows)
    product = max(through_shared * K_TILE_BYTES / _SHARED_RATE, _ISSUING) + _PRODUCT_LATENCY * (tiling.depth == 1)
    # All but the smallest tile load x whole, and TMA is slow over rows past the end.
    past_the_end = max(0, tiling.tokens - tokens) * _ROW_PAST_THE_END if tiling.multicast or tiling.tokens > 64 else 0
    return max(product, from_l2 * K_TILE_BYTES * min(busy_sms, 1) / _L2_RATE) + past_the_end


def fits_resident(tokens: int, k_tiles: int) -> bool:
    """Whether a block of the resident kernel can keep that much of x."""
    return tokens <= FEW_TOKENS and tokens * k_tiles <= RESIDENT_ROWS


def early_k_tiles(rows_at_once: int) -> int:
    return _ceil(_EARLY_BYTES, rows_at_once * K_TILE_BYTES)


def _skinny_blocks_per_sm(wgmma: bool, tokens: int) -> int:
    """Of full blocks. Three of 16 tokens leave too few registers on the other chips."""
    return 3 if wgmma and tokens == 16 else 2


def _skinny_spec(wgmma: bool, fp8_rows: bool, tokens: int) -> KernelSpec:
    blocks_per_sm = _skinny_blocks_per_sm(wgmma, tokens)
    return kernel_spec("linear.skinny.SkinnyLinear", fp8_rows=fp8_rows, tokens=tokens, blocks_per_sm=blocks_per_sm)


def _skinny(gpu: Gpu, wgmma: bool, shape: Shape) -> Iterator[tuple[float, Plan]]:
    tokens = 8 if shape.tokens <= 8 else 16
    tiles = _ceil(shape.tokens, tokens) * shape.groups * _ceil(shape.rows, SKINNY_ROWS)
    spec = _skinny_spec(wgmma, shape.fp8_rows, tokens)
    for split in (split for split in _SPLITS if split <= max(1, shape.k_tiles // 4)):
        k_tiles, per_sm = _ceil(shape.k_tiles, split), _ceil(tiles * split, gpu.sms)
        for warps in sorted({min(k_tiles, 4), min(k_tiles, SKINNY_WARPS[tokens])}):
            resident = _skinny_blocks_per_sm(wgmma, tokens) * SKINNY_WARPS[tokens] // warps
            round_trips = _ceil(per_sm, resident) * _ceil(k_tiles, warps)
            time = per_sm * k_tiles * _SKINNY_K_TILE + round_trips * _SKINNY_ROUND_TRIP[tokens]
            time += _SKINNY_SUMMING[0] + (per_sm - 1) * _SKINNY_SUMMING[1] if split > 1 else 0
            early = early_k_tiles(min(tiles * split, resident * gpu.sms) * SKINNY_ROWS)
            yield time, Plan(spec, tiles * split, split, warps, early)


def _resident(gpu: Gpu, shape: Shape, split: int) -> Plan | None:
    if shape.fp8_rows or not fits_resident(shape.tokens, _ceil(shape.k_tiles, split)):
        return None
    blocks = shape.groups * _ceil(shape.rows, RESIDENT_TILE) * split
    return Plan(_RESIDENT_FP8, blocks, split, 0, early_k_tiles(min(blocks, 2 * gpu.sms) * RESIDENT_TILE))


def _all_tiled(
    gpu: Gpu, wgmma: bool, shape: Shape, device: torch.device | None, needed_split: int = 1
) -> Iterator[tuple[float, Plan]]:
    for tiling in HOPPER if wgmma else PORTABLE:
        if shape.aligned or not tiling.tma_store:
            yield from _tiled(gpu, wgmma, shape, tiling, device, needed_split)


def _tiled(
    gpu: Gpu, wgmma: bool, shape: Shape, tiling: Tiling, device: torch.device | None, needed_split: int = 1
) -> Iterator[tuple[float, Plan]]:
    """Splits go as far as the GPU holds all blocks at once, or up to `needed_split`.

    Without a `device`, the estimates assume that clusters can fill every SM.
    """
    sharers, spec = 2 if tiling.multicast else 1, tiling.spec(wgmma)
    down, across = tiling.tile_counts(shape.tokens, shape.rows)
    tiles = down * shape.groups * across
    if tiling.tma_store:
        blocks = min(tiles, gpu.sms // sharers * sharers)
        k_tile = k_tile_time(tiling, shape.tokens, blocks / gpu.sms)
        tile = shape.k_tiles * k_tile + tiling.tokens * tiling.rows / _EPILOGUE_RATE
        early = early_k_tiles(_ceil(blocks, down) * tiling.rows)
        yield _START_AND_END + _ceil(tiles, blocks) * tile, Plan(spec, blocks, 1, 0, early)
        return
    most = 1 if tiling.multicast else max(needed_split, min(shape.k_tiles, tiling.blocks_per_sm * gpu.sms // tiles))
    for split in (split for split in _SPLITS if split <= most):
        # Clusters of 4 or 8 leave some SMs out: on an H100, 128 such blocks take two waves.
        sms = max(1, resident_clusters(device, split)) * split if device and split > 2 else gpu.sms
        per_sm = max(_ceil(tiles * split, sms), 1.5 if tiling.blocks_per_sm > 1 else 1)
        k_tile = k_tile_time(tiling, shape.tokens, tiles * split / gpu.sms)
        time = per_sm * _ceil(shape.k_tiles, split) * k_tile + -(-per_sm // tiling.blocks_per_sm) * _START_AND_END
        summing = _SUMMING + 4 * min(shape.tokens, tiling.tokens) * tiling.rows / _SENDING_RATE if split > 1 else 0
        early = early_k_tiles(_ceil(min(tiles * split, tiling.blocks_per_sm * gpu.sms), down) * tiling.rows)
        yield time + summing, Plan(spec, tiles * split, split, 0, early)


def _best(estimates: Iterable[tuple[float, Plan]]) -> Plan:
    return min(estimates, key=lambda each: each[0])[1]


def _ceil(a: int, b: int) -> int:
    return -(-a // b)
