"""The router's two launches: the logits, in parts along K, and then the picks."""

import functools
from collections.abc import Iterator
from typing import NamedTuple

import torch

from dsv4_cute import jit
from dsv4_cute.jit import Gpu, KernelSpec, Overlap, kernel_spec
from dsv4_cute.kernels.linear.geometry import K_TILE_BYTES
from dsv4_cute.kernels.router.geometry import FEW_PART, VECTOR
from dsv4_cute.ops.common.invariance import is_batch_invariant
from dsv4_cute.ops.common.views import dense, flat
from dsv4_cute.ops.linear.launch import Operands, aligned_rows, launch_product
from dsv4_cute.ops.linear.plans import PAIRED, PORTABLE, Plan, Tiling, early_k_tiles, k_tile_time

# Two tiles side by side cover 256 experts or 384, or half of the latter.
_HOPPER = (
    PAIRED,
    Tiling(64, 64, 12),
    Tiling(128, 96, 7, multicast=True),
    Tiling(128, 128, 6, multicast=True),
    Tiling(128, 192, 5, multicast=True),
)
_FEW_LOGITS, _MAX_FEW_TOKENS = kernel_spec("router.few_logits.FewLogits"), 2
_PARTS = (1, 2, 4, 8, 16)
_INVARIANT_PARTS = 8
# For a few tokens, the picks' latency counts. For many it is their instructions, which are fewest in a single warp.
_SOME_TOKENS, _MANY_TOKENS = 512, 3584
_QUICKEST = kernel_spec("router.pick.PickExperts", run=4, loads=16, one_token=True)
_FOUR = kernel_spec("router.pick.PickExperts", run=4, loads=8, one_token=False)
_EIGHT, _TWELVE = (kernel_spec("router.pick.PickExperts", run=run, loads=2, one_token=False) for run in (8, 12))
_LOGITS_RATE = 1.3e6  # bytes of partial logits that are written and read again in a microsecond
# Only the first tokens' blocks prefetch the gate. With a longer prefetch they would end after the others.
_EARLY_K_TILES_BESIDE_OTHERS = 4


class RouterPlan(NamedTuple):
    product: Plan | None  # None is `FewLogits`
    parts: int
    k_tiles: int = 0  # of each part of a tiled product


def router_kernels(arch: str) -> set[KernelSpec]:
    wgmma = Gpu(arch, 0).wgmma
    products = {tiling.spec(wgmma, fp8=False) for tiling in (_HOPPER if wgmma else PORTABLE)}
    return products | {_FEW_LOGITS, _QUICKEST, _FOUR, _EIGHT, _TWELVE}


def run_router(
    x: torch.Tensor,
    gate: torch.Tensor,
    bias: torch.Tensor | None,
    table: torch.Tensor | None,
    token_ids: torch.Tensor | None,
    ids: torch.Tensor,
    weights: torch.Tensor,
    scale: float,
) -> None:
    (tokens, hidden), experts, gpu = x.shape, len(gate), jit.gpu_of(x.device)
    if hidden % 8:  # TMA needs rows of whole 16 bytes
        x, gate = (torch.nn.functional.pad(matrix, (0, -hidden % 8)) for matrix in (x, gate))
    plan = (choose_invariant if is_batch_invariant() else choose)(gpu, gpu.wgmma, tokens, experts, hidden)
    allocate = weights.new_zeros if experts % VECTOR else weights.new_empty  # the picks load whole vectors
    logits = allocate((tokens, plan.parts, experts + -experts % VECTOR))
    # Any copy comes first: the picks read these early, and so must follow the product directly.
    early = {
        "bias": weights.new_empty(0) if bias is None else dense(bias, 4),
        "table": ids.new_empty((0, 1)) if table is None else _words(table),
        "token_ids": ids.new_empty((0, 1)) if token_ids is None else _words(token_ids),
    }
    x, gate = aligned_rows(x), aligned_rows(gate)
    if plan.product is None:
        jit.launch(_FEW_LOGITS, x.device, Overlap(writes=[logits]), x=x, gate=gate, logits=logits)
    else:
        operands, k_tiles = Operands(x, None, gate), plan.k_tiles
        launch_product(plan.product, operands, logits, outputs=experts, k_tiles=k_tiles, group_step=(0, k_tiles))
    jit.launch(
        _pick_kernel(tokens, experts),
        x.device,
        Overlap(reads_early=list(early.values())),
        logits=logits,
        **early,
        ids=ids,
        weights=weights,
        experts=experts,
        scale=scale,
    )


@functools.lru_cache(maxsize=4096)
def choose(gpu: Gpu, wgmma: bool, tokens: int, experts: int, hidden: int) -> RouterPlan:
    if tokens <= _MAX_FEW_TOKENS:
        return RouterPlan(None, -(-hidden // FEW_PART))
    return min(candidates(gpu, wgmma, tokens, experts, hidden), key=lambda each: each[0])[1]


@functools.lru_cache(maxsize=4096)
def choose_invariant(gpu: Gpu, wgmma: bool, tokens: int, experts: int, hidden: int) -> RouterPlan:
    """The parts decide a logit's bits, and the tile does not. Decoding would like more, and prefill fewer."""
    found = list(candidates(gpu, wgmma, tokens, experts, hidden))
    parts = max(plan.parts for _, plan in found if plan.parts <= _INVARIANT_PARTS)
    return min((each for each in found if each[1].parts == parts), key=lambda each: each[0])[1]


def candidates(gpu: Gpu, wgmma: bool, tokens: int, experts: int, hidden: int) -> Iterator[tuple[float, RouterPlan]]:
    """The tiled plans, each with an estimate of its microseconds. The product takes the parts of K as its groups."""
    all_k_tiles = -(-2 * hidden // K_TILE_BYTES)
    for tiling in _HOPPER if wgmma else PORTABLE:
        down, across = tiling.tile_counts(tokens, experts)
        k_tile = k_tile_time(tiling, tokens)
        if tiling.multicast and across * tiling.rows - experts > tiling.rows // 2:
            k_tile *= 2  # TMA is slow over weight rows past the end, and the cluster waits for it
        for k_tiles in sorted({-(-all_k_tiles // parts) for parts in _PARTS}, reverse=True):
            parts = -(-all_k_tiles // k_tiles)
            blocks = down * across * parts
            per_sm = -(-blocks // gpu.sms)
            time = per_sm * k_tiles * k_tile + 4 * tokens * parts * experts / _LOGITS_RATE
            early = early_k_tiles(across * parts * tiling.rows) if down == 1 else _EARLY_K_TILES_BESIDE_OTHERS
            product = Plan(tiling.spec(wgmma, fp8=False), blocks, 1, 0, early)
            if per_sm < tiling.blocks_per_sm and k_tiles > 8:
                time *= 1.5  # some blocks start early, and pair up on the SMs that are idle then
            yield time + 1.5 * -(-per_sm // tiling.blocks_per_sm), RouterPlan(product, parts, k_tiles)


def _pick_kernel(tokens: int, experts: int) -> KernelSpec:
    if tokens < _MANY_TOKENS:
        return _QUICKEST if tokens < _SOME_TOKENS else _FOUR
    return _EIGHT if experts <= 32 * 8 else _TWELVE


def _words(indices: torch.Tensor) -> torch.Tensor:
    """Rows of int32 or int64 as rows of 32-bit words."""
    return flat(dense(indices, indices.itemsize)).view(torch.int32).view(len(indices), -1)
