"""What the two kernels of an expert layer for one token share: a warp that multiplies a tile by a vector.

A *tile* is a warp's quarter of a slab (grouped_gemm/layout.py): 8 gate rows and their 8 up rows. A *piece* is one
k-tile of a tile. Each warp streams its pieces through a ring of its own in shared memory, by `cp.async`.

One token leaves the N side of mma.sync free, so column 2 j holds the token's values for block j of the k-tile. One B
fragment then serves all four blocks, and lane 4 g + q keeps the products of block q for rows g. An FP8 block's scale
waits for those sums, so that decoding needs none.
"""

from typing import Any, NamedTuple

import cutlass
import cutlass.cute as cute
from cutlass import BFloat16, Float32, Int32, Int64, Uint8, Uint32

from dsv4_cute.kernels.common.arguments import size, tensor
from dsv4_cute.kernels.common.fp8_power_of_two import quantize_to_fp8
from dsv4_cute.kernels.common.ptx.async_copy import copy_or_clear_if
from dsv4_cute.kernels.common.ptx.convert import e4m3_to_fp16, to_bf16_pair
from dsv4_cute.kernels.common.ptx.floats import multiply_add
from dsv4_cute.kernels.common.ptx.inline import effect, pure
from dsv4_cute.kernels.common.ptx.mma import mma_sync, mma_sync_fp16
from dsv4_cute.kernels.common.ptx.shared_memory import load_matrices, load_shared, store_shared
from dsv4_cute.kernels.common.reduce import abs_max_of_words, fold, lanes_max
from dsv4_cute.kernels.common.vectors import FLOAT_TYPES, widen
from dsv4_cute.kernels.grouped_gemm.decode import bf16_scale_pair, decode_to_bf16, upper_half
from dsv4_cute.kernels.grouped_gemm.layout import CODE_BYTES, GAIN, K_TILE, K_TILE_BYTES
from dsv4_cute.kernels.moe.expert_ids import DROPPED, ExpertIds, local_experts
from dsv4_cute.kernels.moe.geometry import ONE_TOKEN_WARPS as WARPS
from dsv4_cute.kernels.moe.geometry import RINGS_AT, ROW_K_TILE_BYTES, SHARES_AT

LANES = 32
TILE_COLUMNS = 8  # in each half of N
_BLOCKS = K_TILE // 32
_LEVELS_AT = CODE_BYTES // 4  # in a piece
_SCALE_AT = 2 * K_TILE  # in a k-tile of the rows


class Choices(NamedTuple):
    """The token's slots that have a local expert. A slot's *rank* is its place among those."""

    count: Int32
    rank: Int32  # of the slot whose number is this lane's, or DROPPED
    expert: Int32  # of that slot

    def lane_of(self, rank: Int32) -> Int32:
        """For a rank that the whole warp shares."""
        return Int32(cute.arch.bfind(Uint32(cute.arch.vote_ballot_sync(self.rank == rank))))

    def expert_of(self, rank: Int32) -> Int32:
        return cute.arch.shuffle_sync(self.expert, self.lane_of(rank))


class Piece(NamedTuple):
    """A lane's share of one."""

    codes: list[Int32]
    levels: list[Int32]

    def as_bf16(self, step: int) -> list[Int32]:
        """The A operand for 16 of its columns."""
        level = step * len(self.levels) // 4
        return decode_to_bf16(self.codes[step], bf16_scale_pair(self.levels[level // 2], odd=level % 2 == 1))


def survey(routing: ExpertIds, experts: Int32) -> Choices:
    lane = cute.arch.lane_idx()
    (expert,) = local_experts(routing, [lane], [lane < routing.top_k], experts)
    local = Int32(cute.arch.vote_ballot_sync(expert != DROPPED))
    before = Int32(cute.arch.popc(local & (Int32(1) << lane) - 1))
    return Choices(Int32(cute.arch.popc(local)), Int32(cutlass.select_(expert != DROPPED, before, expert)), expert)


def _stream_16_bytes(to: Int32, source: Int64, wanted: Any) -> None:
    """Start a copy of bytes that are read only once, and so are the first to leave L2."""
    policy = ".reg .b64 first; createpolicy.fractional.L2::evict_first.b64 first;"
    copy = "cp.async.cg.shared.global.L2::cache_hint [$0], [$1], 16, first;"
    effect(f"{{.reg .pred p; setp.ne.b32 p, $2, 0; {policy} @p {copy}}}", to, source, Int32(wanted))


def _add_product_if(wanted: Any, total: Float32, a: Float32, b: Float32) -> Float32:
    """One predicated instruction, where a select would take a turn of the pipe that bounds the decoding."""
    text = (
        "{.reg .pred p; setp.ne.b32 p, $1, 0; .reg .f32 t; mov.f32 t, $2; @p fma.rn.f32 t, $3, $4, t; mov.f32 $0, t;}"
    )
    return pure(text, Float32, Int32(wanted), total, a, b)


def _decode_to_fp16(codes: Int32, table: Int32) -> list[list[Int32]]:
    """Eight codes of the FP8 layout, over 32: for each four of them, the pair (0, 2) and the pair (1, 3).

    `prmt` looks each magnitude's high byte up, and the low byte is zero. Logic and shifts share one pipe, so
    multiplications stand in for them where they can.
    """
    selectors = codes & 0x77777777
    upper = upper_half(selectors)
    look_up = "{.reg .b32 m; prmt.b32 m, $3, 0x32302E2C, $1; lop3.b32 $0, $2, 0x80808080, m, 0xEA;}"
    fours = pure(look_up, Int32, selectors, codes, table), pure(look_up, Int32, upper, codes * 16, table)
    odd = [four & ~0x00FF00FF for four in fours]
    even = "{.reg .b32 t; mul.lo.s32 t, $1, 256; mad.lo.s32 $0, $2, -256, t;}"
    return [[pure(even, Int32, four, high), high] for four, high in zip(fours, odd, strict=True)]


def swizzled(chunk: Int32) -> Int32:
    """Where 8 columns lie in a k-tile of the rows, so that ldmatrix finds the four blocks in different banks."""
    return (chunk ^ chunk >> 3) * 16


class OneTokenGemm:
    """Shared memory holds each lane's sums, the factors, the warps' shares and their rings, and then the rows."""

    def __init__(self, layout: str, dtype: str, stages: int) -> None:
        """`dtype` is that of the layer's input and output."""
        self.fp8 = layout == "mxfp4_fp8"
        self.unit_bytes = K_TILE_BYTES[layout]
        self.piece_bytes = self.unit_bytes // 4
        self.level_words = (self.unit_bytes - CODE_BYTES) // 128  # of a gate row and its up row
        self.gain = GAIN[layout]
        self.dtype = FLOAT_TYPES[dtype]
        self.stages = stages

    def weights_arguments(self) -> tuple[Any, ...]:
        experts = size()
        return tensor(Uint8, experts, size(), size(), self.unit_bytes), tensor(Float32, experts, size())

    def launch_options(self, blocks: Int32, shared_bytes: Int32, stream: Any) -> dict[str, Any]:
        shape = {"grid": (blocks, 1, 1), "block": (WARPS * LANES, 1, 1), "smem": shared_bytes}
        return shape | {"min_blocks_per_mp": 2, "preferred_smem_carveout": 100, "stream": stream}

    def _shared(self, offset: Any) -> Int32:
        return Int32(cute.arch.get_dyn_smem(Uint8, alignment=128).toint()) + offset

    def sums_at(self, warp: Any) -> Int32:
        return self._shared((warp * LANES + cute.arch.lane_idx()) * 8)

    def factors_at(self, index: Any) -> Int32:
        return self._shared(WARPS * LANES * 8 + index * 8)

    def share_at(self, warp: Int32, count: Int32) -> Int32:
        """Of a warp's share of the first kernel's work, if the token has `count` local experts, and of a spare."""
        return self._shared(SHARES_AT + (count * WARPS + warp) * 32)

    def _ring_at(self, warp: Int32, stage: Any) -> Int32:
        return self._shared(RINGS_AT + (warp * self.stages + stage) * self.piece_bytes)

    def rows_at(self, k_tile: Int32) -> Int32:
        return self._shared(RINGS_AT + WARPS * self.stages * self.piece_bytes + k_tile * ROW_K_TILE_BYTES)

    # The rows. Warp w takes the k-tile w of every 16, so that it needs no barrier between these steps.

    def request_row_k_tile(self, index: Int32, row: Int64, k_tile: Int32, columns: Int32, exists: Any) -> None:
        """For half a warp: start copying a k-tile of a row to place `index`. Past K come zeros."""
        chunk = cute.arch.lane_idx() & 15
        column = k_tile * K_TILE + chunk * 8
        copy_or_clear_if(self.rows_at(index) + swizzled(chunk), row + column * 2, column < columns, Int32(exists) - 1)

    @cute.jit
    def convert_rows(self, warp: Int32, k_tiles: Int32, dtype: cutlass.Constexpr) -> None:
        """Once they have arrived: round them in place to bf16, or to FP8 that is held as fp16."""
        if cutlass.const_expr(self.fp8 or dtype is not BFloat16):
            lane = cute.arch.lane_idx()
            cute.arch.sync_warp()
            for index in cutlass.range(warp, k_tiles, WARPS, unroll=1):
                at = self.rows_at(index)
                words = load_shared(at + swizzled(lane >> 1) + (lane & 1) * 8, 2)
                if cutlass.const_expr(self.fp8):
                    a, b, c, d = widen(words, dtype)
                    codes, scale = quantize_to_fp8([a, c, b, d], lanes_max(abs_max_of_words(words, dtype)))
                    pairs = e4m3_to_fp16(codes[0])
                    for i in cutlass.range_constexpr(2):  # in the order of the FP8 layout's columns
                        store_shared(at + swizzled((lane >> 2) * 2 + i) + (lane & 3) * 4, [pairs[i]])
                    store_shared(at + _SCALE_AT, [scale])
                else:
                    store_shared(at + swizzled(lane >> 1) + (lane & 1) * 8, [to_bf16_pair(w, dtype) for w in words])

    # The weights.

    def lane_offsets(self, tile: Int32) -> tuple[Int32, Int32]:
        """Of this lane's first codes and of its levels, in a unit."""
        lane, quarter = cute.arch.lane_idx(), tile & 3
        return (quarter * LANES + lane) * 16, CODE_BYTES + quarter * (TILE_COLUMNS * 4 * self.level_words) + lane * 16

    def request_piece(self, warp: Int32, stage: Any, unit: Int64, offsets: tuple[Int32, Int32], exists: Any) -> None:
        """One group of copies, which is empty unless the piece `exists`."""
        lane = cute.arch.lane_idx()
        to, (codes, levels) = self._ring_at(warp, stage) + lane * 16, offsets
        for half in range(2):
            _stream_16_bytes(to + half * LANES * 16, unit + codes + half * (CODE_BYTES // 2), exists)
        _stream_16_bytes(to + _LEVELS_AT, unit + levels, exists & (lane < 2 * self.level_words))
        cute.arch.cp_async_commit_group()

    def take_piece(self, warp: Int32, stage: Int32) -> Piece:
        """Wait for the oldest piece, and free its stage."""
        lane, at = cute.arch.lane_idx(), self._ring_at(warp, stage)
        cute.arch.cp_async_wait_group(self.stages - 1)
        cute.arch.sync_warp()
        codes = load_shared(at + lane * 16, 4) + load_shared(at + lane * 16 + LANES * 16, 4)
        if self.fp8:  # only the levels of this lane's block
            levels = [effect("ld.shared.u8 $0, [$1];", at + _LEVELS_AT + lane, results=[Int32])]
        else:
            levels = load_shared(at + _LEVELS_AT + (lane >> 2) * (4 * self.level_words), self.level_words)
        cute.arch.sync_warp()
        return Piece(codes, levels)

    def next_stage(self, stage: Int32) -> Int32:
        return Int32(cutlass.select_(stage == self.stages - 1, Int32(0), stage + 1))

    def multiply(self, piece: Piece, index: Int32, factors: list[Any], sums: list[Float32]) -> list[Float32]:
        """`sums` plus `factors` times a piece times the rows' k-tile at `index`. Both lists hold gate, then up."""
        (codes, levels), lane, at = piece, cute.arch.lane_idx(), self.rows_at(index)
        b = load_matrices(at + swizzled((lane & 6) * 2 + (lane >> 3)))
        if self.fp8:
            (scale,) = load_shared(at + _SCALE_AT, 1, Float32)
            powers = [((levels[0] & 15 << bit) * (1 << 23 - bit) + 0x3F800000).bitcast(Float32) for bit in (0, 4)]
            factors = [factor * scale * power for factor, power in zip(factors, powers, strict=True)]
            # The low half of the table. Were it a constant, ptxas would copy it to a register for each look-up.
            table = 0x2A282400 + (lane + index >> 31)
        for block in range(_BLOCKS):
            products = [Float32(0)] * 4
            if self.fp8:
                gate, up = (_decode_to_fp16(codes[2 * block + i], table) for i in range(2))
            for half in range(2):
                if self.fp8:  # through fp16, as Hopper's mma.sync would take FP8 anyway
                    a = [gate[half][0], up[half][0], gate[half][1], up[half][1]]
                    products = mma_sync_fp16(products, a, b[2 * half : 2 * half + 2])
                else:
                    products = mma_sync(products, piece.as_bf16(2 * block + half), b[2 * half : 2 * half + 2])
            sums = [_add_product_if(lane & 3 == block, sums[i], products[2 * i], factors[i]) for i in range(2)]
        return sums

    def scaled(self, total: Float32, factor: Float32, bias: Float32) -> Float32:
        return multiply_add(total, factor * self.gain, bias)

    @cute.jit
    def total(self, warp: Int32, tiles: Int32, splits: Int32) -> list[Float32]:
        """The gate's and up's sums of this lane's rows, over a tile's warps and a quad's lanes, in a fixed order."""
        parts = cute.make_rmem_tensor((2, WARPS), Float32)
        parts.fill(0.0)
        for split in cutlass.range_constexpr(WARPS):
            if split < splits:
                parts[0, split], parts[1, split] = load_shared(self.sums_at(warp + split * tiles), 2, Float32)
        totals = [fold(Float32.__add__, [parts[i, split] for split in range(WARPS)]) for i in range(2)]
        for bit in cutlass.range_constexpr(2):
            totals = [each + cute.arch.shuffle_sync_bfly(each, 1 << bit) for each in totals]
        return totals
