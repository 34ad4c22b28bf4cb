"""What the two kernels of an expert layer for at most 8 tokens share.

Eight tokens are the N side of one mma.sync, so nothing needs sorting or gathering: each chosen expert is multiplied
with all the tokens, and a token that did not choose it is a column of zeros. Warps read packed weights straight into
registers, with L2 prefetches for a pipeline. A *strip* is `tiles` warps' worth of a slab (grouped_gemm/layout.py):
8 gate rows and their 8 up rows for each tile. A block's warps share out a strip's k-tiles, and add their accumulators
in a fixed order.

Lane 4 t + j holds choices j and j + 4 of token t, and gets the accumulators of tokens 2 j and 2 j + 1.
"""

from typing import Any, NamedTuple

import cutlass
import cutlass.cute as cute
from cutlass import BFloat16, Float32, Int32, Int64, Uint8, Uint32, select_

from dsv4_cute.kernels.common.arguments import size, tensor
from dsv4_cute.kernels.common.fp8_power_of_two import quantize_to_fp8
from dsv4_cute.kernels.common.ptx.async_copy import copy_or_clear, prefetch_bulk, wait_for_copies
from dsv4_cute.kernels.common.ptx.convert import e4m3_to_fp16, e5m2_to_fp16, to_bf16_pair
from dsv4_cute.kernels.common.ptx.global_memory import stream_words
from dsv4_cute.kernels.common.ptx.mma import mma_sync, mma_sync_fp16
from dsv4_cute.kernels.common.ptx.scheduling import end_basic_block
from dsv4_cute.kernels.common.ptx.shared_memory import load_matrices, load_shared, store_shared
from dsv4_cute.kernels.common.ptx.shuffle import warp_scan
from dsv4_cute.kernels.common.reduce import abs_max_of_words, lanes_max
from dsv4_cute.kernels.common.vectors import FLOAT_TYPES, keep_loads_together, widen
from dsv4_cute.kernels.grouped_gemm.decode import bf16_scale_pair, decode_to_bf16, decode_to_fp8, fp8_level
from dsv4_cute.kernels.grouped_gemm.layout import CODE_BYTES, GAIN, K_TILE, K_TILE_BYTES
from dsv4_cute.kernels.moe.expert_ids import DROPPED, ExpertIds, local_experts

LANES = 32
WARPS = 16  # two blocks fill an SM, so blocks that start early cannot crowd on some SMs
TOKENS = 8
TILE_COLUMNS = 8
MAX_SLOTS = 2 * LANES
_TILES_IN_A_SLAB = 4
# A warp's *panel* holds one k-tile of each token. 16 more bytes keep ldmatrix free of conflicts, and hold an FP8 scale.
_SCALE_AT = 2 * K_TILE
_PANEL_ROW = _SCALE_AT + 16


class Weights(NamedTuple):
    data: cute.Tensor  # (E, slabs, k-tiles, bytes)
    factors: cute.Tensor  # (E, slabs x 32 x [gate factor, gate bias, up factor, up bias])


class Choices(NamedTuple):
    """A warp's view of the routing."""

    experts: list[Int32]  # of this lane's two slots
    chosen: cute.Tensor  # in shared memory: the experts that any slot names, rising
    count: Int32  # of those


class Shared(NamedTuple):
    accumulators: cute.Tensor  # (4, lanes, tiles, warps)
    # Of this warp:
    bitmap: cute.Tensor  # a bit for each expert
    chosen: cute.Tensor
    panel: Int32  # an address
    factors: Int32  # the address of those of the strip's columns


class SmallBatchGemm:
    def __init__(self, layout: str, dtype: str, tiles: int) -> None:
        """`dtype` is that of the layer's input and output."""
        self.fp8 = layout == "mxfp4_fp8"
        self.unit_bytes = K_TILE_BYTES[layout]
        self.gain = GAIN[layout]
        self.dtype = FLOAT_TYPES[dtype]
        self.tiles = tiles
        self.columns = tiles * TILE_COLUMNS  # of a strip, in each half of N
        self.strips_in_a_slab = _TILES_IN_A_SLAB // tiles

    def weights_arguments(self) -> tuple[Any, ...]:
        experts = size()
        return tensor(Uint8, experts, size(), size(), self.unit_bytes), tensor(Float32, experts, size())

    def launch_options(self, blocks: Int32, stream: Any) -> dict[str, Any]:
        shape = {"grid": (blocks, 1, 1), "block": (WARPS * LANES, 1, 1)}
        # Both kernels ask for the same split of L1, so that an SM can hold them together.
        return shape | {"min_blocks_per_mp": 2, "preferred_smem_carveout": 57, "stream": stream}

    def allocate(self, allocator: Any) -> Shared:
        warp = cute.arch.make_warp_uniform(cute.arch.warp_idx())
        accumulators = allocator.allocate_tensor(Float32, cute.make_layout((4, LANES, self.tiles, WARPS)), 16)
        panels = allocator.allocate_tensor(Uint8, cute.make_layout((TOKENS * _PANEL_ROW, WARPS)), 16)
        factors = allocator.allocate_tensor(Uint8, cute.make_layout((self.columns * 16, WARPS)), 16)
        bitmap = allocator.allocate_tensor(Int32, cute.make_layout((LANES, WARPS)))[None, warp]
        chosen = allocator.allocate_tensor(Int32, cute.make_layout((MAX_SLOTS, WARPS)))[None, warp]
        bitmap[cute.arch.lane_idx()] = 0
        cute.arch.sync_warp()
        return Shared(
            accumulators, bitmap, chosen, *(Int32(part[None, warp].iterator.toint()) for part in (panels, factors))
        )

    def own_slots(self, top_k: Int32, tokens: Int32) -> tuple[list[Int32], list[Any]]:
        """This lane's two slots, and whether they exist."""
        token, first = cute.arch.lane_idx() >> 2, cute.arch.lane_idx() & 3
        choices = first, first + 4
        return [token * top_k + j for j in choices], [(token < tokens) & (j < top_k) for j in choices]

    @cute.jit
    def survey(self, routing: ExpertIds, tokens: Int32, experts: Int32, shared: Shared) -> Choices:
        """List the chosen experts. Each warp does so for itself, which takes less time than a barrier would."""
        lane, bitmap, chosen = cute.arch.lane_idx(), shared.bitmap, shared.chosen
        own = local_experts(routing, *self.own_slots(routing.top_k, tokens), experts)
        for expert in own:
            if expert != DROPPED:
                cute.arch.atomic_or(bitmap.iterator + (expert >> 5), Int32(1) << (expert & 31), scope="cta")
        cute.arch.sync_warp()
        word = bitmap[lane]
        through = warp_scan(Int32(cute.arch.popc(word)))
        for expert in own:
            from_here = cute.arch.shuffle_sync(word, expert >> 5) & (Int32(-1) << (expert & 31))
            rank = cute.arch.shuffle_sync(through, expert >> 5) - Int32(cute.arch.popc(from_here))
            if expert != DROPPED:
                chosen[rank] = expert
        cute.arch.sync_warp()
        return Choices(own, chosen, cute.arch.shuffle_sync(through, LANES - 1))

    def slot_of(self, choices: Choices, expert: Int32, top_k: Int32) -> Int32:
        """The first slot in which this lane's token chose `expert`, or DROPPED."""
        lane = cute.arch.lane_idx()
        low, high = (Int32(cute.arch.vote_ballot_sync(own == expert)) >> (lane & 28) & 15 for own in choices.experts)
        matches = low | high << 4
        first = Int32(cute.arch.bfind(Uint32(matches & -matches)))
        return Int32(select_(matches != 0, (lane >> 2) * top_k + first, Int32(DROPPED)))

    def for_accumulators(self, value: Any) -> list[Any]:
        """From a value of each lane's token, those of the two tokens whose accumulators this lane holds."""
        return [cute.arch.shuffle_sync(value, (cute.arch.lane_idx() & 3) * 8 + 4 * i) for i in range(2)]

    def _unit(self, weights: Weights, expert: Int32, strip: Int32, k_tile: Int32) -> tuple[cute.Pointer, Int32]:
        """The k-tile of the slab that holds a strip, and which of the slab's strips it is."""
        _, slabs, k_tiles, _ = weights.data.shape
        slab = strip >> (self.strips_in_a_slab.bit_length() - 1)
        offset = Int64((expert * slabs + slab) * k_tiles + k_tile) * self.unit_bytes
        return weights.data.iterator + offset, strip & (self.strips_in_a_slab - 1)

    @cute.jit
    def prefetch(self, weights: Weights, expert: Int32, strip: Int32, k_tile: Int32) -> None:
        """A strip's bytes are scattered over the slab's, so it takes a plain share. Its neighbours fetch the rest."""
        unit, part = self._unit(weights, expert, strip, k_tile)
        share = self.unit_bytes // self.strips_in_a_slab
        prefetch_bulk(unit.toint() + part * share, share)
        if k_tile == 0:
            prefetch_bulk(self._factors(weights, expert, strip).toint(), self.columns * 16)

    def _factors(self, weights: Weights, expert: Int32, strip: Int32) -> cute.Pointer:
        return weights.factors.iterator + (expert * weights.factors.shape[1] + strip * (4 * self.columns))

    @cute.jit
    def fetch_factors(self, weights: Weights, expert: Int32, strip: Int32, shared: Shared) -> None:
        """They wait in shared memory, for want of registers, and arrive during the next `multiply`."""
        lane = cute.arch.lane_idx()
        if lane < self.columns:
            copy_or_clear(shared.factors + lane * 16, self._factors(weights, expert, strip) + lane * 4, True)

    def factors_of(self, shared: Shared, tile: Any) -> list[Float32]:
        """The gate's factor and bias, and up's, for this lane's accumulators."""
        at = shared.factors + (tile * TILE_COLUMNS + (cute.arch.lane_idx() >> 2)) * 16
        gate_factor, gate_bias, up_factor, up_bias = load_shared(at, 4, Float32)
        return [gate_factor * self.gain, gate_bias, up_factor * self.gain, up_bias]

    def column_of(self, strip: Int32, tile: Any) -> Int32:
        """The column, within each half of N, of this lane's accumulators."""
        return (strip * self.tiles + tile) * TILE_COLUMNS + (cute.arch.lane_idx() >> 2)

    def zeros(self) -> list[list[Float32]]:
        return [[Float32(0)] * 4 for _ in range(self.tiles)]

    def multiply(
        self,
        weights: Weights,
        expert: Int32,
        strip: Int32,
        k_tile: Int32,
        rows: cute.Tensor,
        row: Int32,
        panel: Int32,
        start: list[list[Float32]],
    ) -> list[list[Float32]]:
        """`start` plus one k-tile of a strip times `rows[row]` of each token.

        Both hold, for each tile, two tokens' gate and then up accumulators.
        """
        lane, level_words = cute.arch.lane_idx(), (self.unit_bytes - CODE_BYTES) // 128
        unit, part = self._unit(weights, expert, strip, k_tile)
        thread = Uint32(part * (self.tiles * LANES) + lane)  # of the slab's 128, in the first tile
        codes_at, levels_at = unit + thread * 16, unit + (thread >> 2) * (4 * level_words)
        units = []
        for tile in range(self.tiles):
            first, second = (stream_words(codes_at + (tile * LANES * 16 + at), 4) for at in (0, CODE_BYTES // 2))
            units.append(
                (first + second, stream_words(levels_at + (CODE_BYTES + tile * 32 * level_words), level_words))
            )
        self._fill_panel(panel, rows, row, k_tile)
        if self.fp8:
            self._quantize_panel(panel, rows.element_type, row)

        accumulators = self.zeros() if self.fp8 else list(start)
        for block in range(K_TILE // 32):
            b = load_matrices(panel + (lane & 7) * _PANEL_ROW + (lane >> 3) * 16 + block * 64)
            for tile in range(self.tiles):
                if not self.fp8 and block * self.tiles + tile < 4:  # while most codes are still in registers
                    end_basic_block(k_tile, block * self.tiles + tile)
                accumulators[tile] = self._multiply_block(accumulators[tile], *units[tile], block, b)
        if self.fp8:
            at = panel + (lane & 3) * (2 * _PANEL_ROW) + _SCALE_AT
            scales = [load_shared(at + i * _PANEL_ROW, 1, Float32)[0] for i in range(2)]
            accumulators = [
                [start[tile][i] + accumulators[tile][i] * scales[i % 2] for i in range(4)] for tile in range(self.tiles)
            ]
        cute.arch.sync_warp()  # frees the panel
        return accumulators

    def _multiply_block(
        self, accumulators: list[Float32], codes: list[Int32], levels: list[Int32], block: int, b: list[Int32]
    ) -> list[Float32]:
        """Add 32 columns. FP8 goes through fp16, as Hopper's mma.sync would anyway: E5M2 is the high byte of one."""
        if self.fp8:
            gate, up = (
                decode_to_fp8(codes[2 * block + i], fp8_level(levels[0], block, i), e5m2=True) for i in range(2)
            )
        for half in range(2):
            if self.fp8:
                gates, ups = e5m2_to_fp16(gate[half]), e5m2_to_fp16(up[half])
                accumulators = mma_sync_fp16(
                    accumulators, [gates[0], ups[0], gates[1], ups[1]], b[2 * half : 2 * half + 2]
                )
            else:
                level = (2 * block + half) * len(levels) // 4
                scales = bf16_scale_pair(levels[level // 2], odd=level % 2 == 1)
                accumulators = mma_sync(
                    accumulators, decode_to_bf16(codes[2 * block + half], scales), b[2 * half : 2 * half + 2]
                )
        return accumulators

    def _fill_panel(self, panel: Int32, rows: cute.Tensor, row: Int32, k_tile: Int32) -> None:
        """A token's four lanes copy its k-tile, as bf16 unless for FP8. Past K, and without a row, come zeros."""
        lane = cute.arch.lane_idx()
        column = k_tile * K_TILE + (lane & 3) * 8
        remaining = Int32(select_(row != DROPPED, rows.shape[1] - column, Int32(0)))
        source, to = rows[row, None].iterator + column, panel + (lane >> 2) * _PANEL_ROW + (lane & 3) * 16
        for first in range(0, K_TILE, 32):
            copy_or_clear(to + 2 * first, source + first, first < remaining)
        keep_loads_together()
        wait_for_copies()
        if not self.fp8 and rows.element_type is not BFloat16:
            for at in (to + 2 * first for first in range(0, K_TILE, 32)):
                store_shared(at, [to_bf16_pair(word, rows.element_type) for word in load_shared(at, 4)])
        cute.arch.sync_warp()

    @cute.jit
    def _quantize_panel(self, panel: Int32, dtype: cutlass.Constexpr, row: Int32) -> None:
        """Round the rows to FP8 in place, held as fp16 and in the order of the FP8 layout's columns.

        An expert seldom has more than one of the tokens, so the whole warp takes one token at a time.
        """
        lane = cute.arch.lane_idx()
        waiting = Uint32(cute.arch.vote_ballot_sync(row != DROPPED)) & 0x11111111
        while waiting != 0:
            leader = cute.arch.bfind(waiting)
            waiting ^= Uint32(1) << leader
            at = panel + Int32(leader) * (_PANEL_ROW // 4)
            words = load_shared(at + lane * 8, 2)
            codes, scale = quantize_to_fp8(widen(words, dtype), lanes_max(abs_max_of_words(words, dtype)))
            low, high = e4m3_to_fp16(codes[0])
            cute.arch.sync_warp()
            store_shared(at + (lane >> 2) * 32 + (lane & 3) * 4, [low])
            store_shared(at + (lane >> 2) * 32 + (lane & 3) * 4 + 16, [high])
            if lane == 0:
                store_shared(at + _SCALE_AT, [scale])
        cute.arch.sync_warp()

    def own_accumulators(self, shared: Shared) -> cute.Tensor:
        return shared.accumulators[None, cute.arch.lane_idx(), None, cute.arch.warp_idx()]

    def total(self, shared: Shared, tile: Int32) -> list[Float32]:
        """This lane's four accumulators of a tile, over all the warps."""
        parts = [shared.accumulators[None, cute.arch.lane_idx(), tile, warp].load() for warp in range(WARPS)]
        total = sum(parts[1:], parts[0])
        return [total[i] for i in range(4)]  # DSL 4.8 cannot index a vector in two branches
