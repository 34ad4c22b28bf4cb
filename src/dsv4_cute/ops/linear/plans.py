"""Which kernel takes a dense product, and how it is spread over the GPU.

Each candidate gets an estimate of its time, in microseconds on an H100, and the lowest wins. Reading the weights from
device memory takes the same time in all of them, and is left out.
"""

import functools
from collections.abc import Iterator
from typing import NamedTuple

import torch

from dsv4_cute.jit import Gpu, KernelSpec, kernel_spec
from dsv4_cute.jit.occupancy import resident_clusters
from dsv4_cute.kernels.linear.geometry import (
    K_TILE_BYTES,
    SKINNY_ROWS,
    SKINNY_WARPS,
)

SKINNY_TOKENS = max(SKINNY_WARPS)  # up to here the skinny kernel is the faster
_SPLITS = (1, 2, 4, 8)
_EARLY_BYTES = 16 << 20  # of the weights, prefetched while the kernel before still runs; more would not stay in L2

# Fitted to `python -m benchmarks.linear --plans`.
_SKINNY_K_TILE = 0.19  # of one tile, in one SM
_SKINNY_ROUND_TRIP = {8: 1.0, 16: 1.4}  # of a warp's loads and its work on them, by the tile's tokens
_SKINNY_SUMMING = 0.2, 0.9  # in a cluster: for an SM's first block, and for each further one
_L2_RATE = 55e3  # bytes into one SM, while all are loading
_PRODUCT_TIME = {64: 0.2, 128: 0.42, 256: 0.76}  # of a k-tile of 128 weight rows, by the tile's tokens
_START_AND_END = 2.5  # of a tiled block
_SUMMING = 0.6  # of a split tile, beyond sending the sums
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


class Tiling(NamedTuple):
    """The settings of a tiled kernel."""

    tokens: int
    rows: int
    stages: int
    blocks_per_sm: int = 1
    tma_store: bool = False
    multicast: bool = False

    def spec(self, wgmma: bool, fp8: bool = True) -> KernelSpec:
        return kernel_spec(f"linear.tiled{'_sm90' * wgmma}.TiledLinear", fp8=fp8, **self._asdict())


PAIRED = Tiling(64, 64, 6, blocks_per_sm=2)  # for many waves of tiles, where one block's start hides behind another
# The others' stages fill an SM. Where two blocks fit, those that start early pair up on the SMs that are idle then.
HOPPER = (
    PAIRED,
    Tiling(64, 64, 12),
    Tiling(128, 64, 8),
    Tiling(128, 64, 8, multicast=True),
    Tiling(128, 128, 6),
    Tiling(128, 128, 5, tma_store=True, multicast=True),
    Tiling(256, 128, 3, tma_store=True, multicast=True),
)
PORTABLE = (Tiling(64, 64, 3, blocks_per_sm=2), Tiling(128, 128, 3))  # within sm_120a's 99 KB


@functools.lru_cache(maxsize=4096)
def choose(gpu: Gpu, wgmma: bool, shape: Shape, device: torch.device) -> Plan:
    return min(candidates(gpu, wgmma, shape, device), key=lambda each: each[0])[1]


@functools.lru_cache(maxsize=4096)
def choose_invariant(gpu: Gpu, wgmma: bool, shape: Shape, device: torch.device) -> Plan:
    """The best of the plans that sum in one order, which the weights' shape alone decides.

    A tiled kernel's order follows from its split, whatever its tile. The skinny one has an order of its own, so it
    serves only the weights that no other can, with as many warps as both of its forms may have.
    """
    split = _invariant_split(shape)
    if shape.straddles:
        warps = min(SKINNY_WARPS.values())
        found = [each for each in _skinny(gpu, wgmma, shape) if each[1].warps <= warps]
    else:
        found = [each for tiling in _tilings(wgmma, shape) for each in _tiled(gpu, wgmma, shape, tiling, device, split)]
    return min((each for each in found if each[1].split == split), key=lambda each: each[0])[1]


def _invariant_split(shape: Shape) -> int:
    """Prefill pays for every split, so only narrow and long weights get one: in decode they would use few SMs."""
    return 4 if shape.groups * shape.rows <= 2048 and shape.k_tiles >= 32 else 1


@functools.lru_cache(maxsize=4096)
def head_plan(gpu: Gpu, shape: Shape) -> Plan:
    """For `fp8_gemv` where its own kernel does not serve, on Hopper. One tiling, unsplit: N is large and T is not."""
    return next(_tiled(gpu, True, shape, PAIRED, None))[1]


def candidates(gpu: Gpu, wgmma: bool, shape: Shape, device: torch.device | None = None) -> Iterator[tuple[float, Plan]]:
    """Each with an estimate of its microseconds, which without a `device` assumes that clusters can fill every SM."""
    if shape.tokens <= SKINNY_TOKENS or shape.straddles:
        yield from _skinny(gpu, wgmma, shape)
        return
    for tiling in _tilings(wgmma, shape):
        yield from _tiled(gpu, wgmma, shape, tiling, device)


def _tilings(wgmma: bool, shape: Shape) -> list[Tiling]:
    return [tiling for tiling in (HOPPER if wgmma else PORTABLE) if shape.aligned or not tiling.tma_store]


def product_kernels(wgmma: bool) -> set[KernelSpec]:
    skinny = {_skinny_spec(wgmma, fp8_rows, tokens) for fp8_rows in (False, True) for tokens in SKINNY_WARPS}
    return skinny | {tiling.spec(wgmma) for tiling in (HOPPER if wgmma else PORTABLE)}


def head_kernel() -> KernelSpec:
    return PAIRED.spec(wgmma=True)


def k_tile_time(tiling: Tiling, tokens: int) -> float:
    """In one SM: the longer of the arithmetic and of loading the operands."""
    loaded_rows = min(tokens, tiling.tokens) / (2 if tiling.multicast else 1) + tiling.rows
    return max(_PRODUCT_TIME[tiling.tokens] * tiling.rows / 128, loaded_rows * K_TILE_BYTES / _L2_RATE)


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


def _tiled(
    gpu: Gpu, wgmma: bool, shape: Shape, tiling: Tiling, device: torch.device | None, needed_split: int = 1
) -> Iterator[tuple[float, Plan]]:
    """Splits go as far as the GPU holds all blocks at once, or up to `needed_split`."""
    sharers, spec = 2 if tiling.multicast else 1, tiling.spec(wgmma)
    down = _ceil(shape.tokens, tiling.tokens)
    tiles = down * shape.groups * _ceil(shape.rows, tiling.rows * sharers) * sharers
    k_tile = k_tile_time(tiling, shape.tokens)
    if tiling.tma_store:
        blocks = min(tiles, gpu.sms // sharers * sharers)
        tile = shape.k_tiles * k_tile + tiling.tokens * tiling.rows / _EPILOGUE_RATE
        early = early_k_tiles(_ceil(blocks, down) * tiling.rows)
        yield _START_AND_END + _ceil(tiles, blocks) * tile, Plan(spec, blocks, 1, 0, early)
        return
    most = 1 if tiling.multicast else max(needed_split, min(shape.k_tiles, tiling.blocks_per_sm * gpu.sms // tiles))
    for split in (split for split in _SPLITS if split <= most):
        # Clusters of 4 or 8 leave some SMs out: on an H100, 128 such blocks take two waves.
        sms = max(1, resident_clusters(device, split)) * split if device and split > 2 else gpu.sms
        per_sm = max(_ceil(tiles * split, sms), 1.5 if tiling.blocks_per_sm > 1 else 1)
        time = per_sm * _ceil(shape.k_tiles, split) * k_tile + -(-per_sm // tiling.blocks_per_sm) * _START_AND_END
        summing = _SUMMING + 4 * tiling.tokens * tiling.rows / _L2_RATE if split > 1 else 0
        early = early_k_tiles(_ceil(min(tiles * split, tiling.blocks_per_sm * gpu.sms), down) * tiling.rows)
        yield time + summing, Plan(spec, tiles * split, split, 0, early)


def _ceil(a: int, b: int) -> int:
    return -(-a // b)
