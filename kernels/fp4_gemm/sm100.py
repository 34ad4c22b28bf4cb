"""The grouped GEMM on Blackwell's block-scaled tensor cores: NVFP4 rows times NVFP4 weights, summed in tensor memory.

Persistent blocks work through tiles of 128 tokens by 128 weight rows, from the schedule that `ArrangeRows` wrote.
Tokens are the MMA's M side, so a token is a lane of tensor memory, and one thread has both its gate and its up.

    loader warp  -- pipeline of stages -->  MMA warp  -- two accumulators -->  four epilogue warps

Each stage and each accumulator has a `full` and an `empty` barrier.
"""

from typing import Any, NamedTuple

import cutlass
import cutlass.cute as cute
from cutlass import BFloat16, Float32, Int32, Int64, Uint8

from dsv4_cute.kernels.common.arguments import size, tensor
from dsv4_cute.kernels.common.integers import divide
from dsv4_cute.kernels.common.pipeline import Pipeline, barrier_at
from dsv4_cute.kernels.common.ptx import tcgen05
from dsv4_cute.kernels.common.ptx.async_copy import cache_policy, copy_bulk
from dsv4_cute.kernels.common.ptx.convert import pack_16_bit
from dsv4_cute.kernels.common.ptx.global_memory import load_words, store_words
from dsv4_cute.kernels.common.ptx.shared_memory import load_shared
from dsv4_cute.kernels.common.swiglu import Activation, swiglu
from dsv4_cute.kernels.fp4_gemm.layout import (
    ATOM,
    ATOM_BYTES,
    CODE_BYTES,
    ENTRY_WORDS,
    K_TILE,
    K_TILE_BYTES,
    ROW_BYTES,
    SCALE_BYTES,
    TILE_COLUMNS,
    TILE_ROWS,
)
from dsv4_cute.kernels.grouped_gemm.schedule import BAND

EPILOGUE_THREADS = TILE_ROWS
LOADER_WARP, MMA_WARP, THREADS = 4, 5, 192
STAGE_BYTES = (
    2 * K_TILE_BYTES
)  # a k-tile of the rows, then one of the weights; both at multiples of 1024, for the swizzle
ATOMS = K_TILE // ATOM

# Columns of tensor memory: the accumulators, and then for each stage the rows' scales and the weights'.
ACCUMULATORS = 2
ACCUMULATOR_COLUMNS = ACCUMULATORS * TILE_ROWS
ATOM_COLUMNS = 4
STAGE_COLUMNS = 2 * ATOMS * ATOM_COLUMNS


class Operands(NamedTuple):
    schedule: cute.Tensor
    codes: cute.Tensor  # (k-tiles, T, bytes)
    scales: cute.Tensor  # (row tiles, k-tiles, bytes)
    weights: cute.Tensor  # (E, weight tiles, k-tiles, bytes)


class Output(NamedTuple):
    values: cute.Tensor  # (T, N), or (T, N / 2) with SwiGLU
    row_factors: cute.Tensor  # (T or 1,)
    factors: cute.Tensor  # (E, weight tiles x 64 x [gate factor, gate bias, up factor, up bias])
    zero_tail: Int32
    fp16: Int32
    has_swiglu: Int32
    activation: Activation


class Tile(NamedTuple):
    first_row: Int32
    rows: Int32
    row_tile: Int32
    column: Int32  # which of its expert's weight tiles
    weight_tile: Int32  # which of all experts'


def shared_address(offset: Any) -> Int32:
    return Int32(cute.arch.get_dyn_smem(Uint8, alignment=1024).toint()) + offset


def pipeline_at(offset: int, stages: int) -> Pipeline:
    return Pipeline(stages, lambda index: barrier_at(shared_address(offset + 8 * index)))


def acquire(pipeline: Pipeline, count: Int32) -> Int32:
    """Wait until a stage is empty, and return it. The warp converges again, as tcgen05's instructions need."""
    stage, phase = pipeline.place(count)
    pipeline.wait_empty(stage, phase)
    cute.arch.sync_warp()
    return stage


def receive(pipeline: Pipeline, count: Int32) -> Int32:
    """Likewise, until it is full."""
    stage, phase = pipeline.place(count)
    pipeline.wait_full(stage, phase)
    cute.arch.sync_warp()
    return stage


class Fp4GemmBase:
    """`cores` has the functions of `ptx/tcgen05.py`. Tests put an emulation there, to run all the rest on Hopper."""

    def __init__(self, cores: Any, stages: int) -> None:
        self.cores = cores
        barriers_at = stages * STAGE_BYTES
        self.stage_pipeline = pipeline_at(barriers_at, stages)
        self.accumulator_pipeline = pipeline_at(barriers_at + 16 * stages, ACCUMULATORS)
        # Where the allocation leaves its address in tensor memory.
        self.address_at = barriers_at + 16 * (stages + ACCUMULATORS)
        self.shared_bytes = self.address_at + 16
        self.tensor_columns = ACCUMULATOR_COLUMNS + stages * STAGE_COLUMNS

    def arguments(self) -> tuple[Any, ...]:
        rows, k_tiles, experts = size(), size(), size()
        return (
            tensor(Int32, size(), ENTRY_WORDS),
            tensor(Uint8, k_tiles, rows, ROW_BYTES),
            tensor(Uint8, size(), k_tiles, SCALE_BYTES),
            tensor(Uint8, experts, size(), k_tiles, K_TILE_BYTES),
            tensor(BFloat16, rows, size(8)),
            tensor(Float32, size(), align=4),
            tensor(Float32, experts, size()),
            *(Int32(0) for _ in range(4)),
            *(Float32(0) for _ in range(4)),
        )

    @cute.jit
    def __call__(
        self,
        schedule: cute.Tensor,
        codes: cute.Tensor,
        scales: cute.Tensor,
        weights: cute.Tensor,
        out: cute.Tensor,
        row_factors: cute.Tensor,
        factors: cute.Tensor,
        blocks: Int32,
        zero_tail: Int32,
        fp16: Int32,
        has_swiglu: Int32,
        limit: Float32,
        gate_limit: Float32,
        alpha: Float32,
        up_offset: Float32,
        stream: Any,
    ) -> None:
        activation = Activation(limit, gate_limit, alpha, up_offset)
        output = Output(out, row_factors, factors, zero_tail, fp16, has_swiglu, activation)
        self.kernel(Operands(schedule, codes, scales, weights), output).launch(
            grid=(blocks, 1, 1),
            block=(THREADS, 1, 1),
            smem=self.shared_bytes,
            stream=stream,
            min_blocks_per_mp=1,
            use_pdl=True,
        )

    @cute.kernel
    def kernel(self, operands: Operands, out: Output) -> None:
        thread = cute.arch.thread_idx()[0]
        warp = cute.arch.make_warp_uniform(thread >> 5)
        if thread == 0:
            for stage in cutlass.range_constexpr(self.stage_pipeline.stages):
                self.stage_pipeline.initialize(stage, producers=1, consumers=1)
            for stage in cutlass.range_constexpr(ACCUMULATORS):
                self.accumulator_pipeline.initialize(stage, producers=1, consumers=EPILOGUE_THREADS)
        cute.arch.mbarrier_init_fence()
        # Tensor memory is taken after the previous kernel has ended and before the next can start, so that no kernel
        # holds it while it waits for another that needs it.
        cute.arch.griddepcontrol_wait()
        if warp == MMA_WARP:
            self.cores.allocate(shared_address(self.address_at))
        self.sync_block()
        cute.arch.griddepcontrol_launch_dependents()
        tensor_memory = load_shared(shared_address(self.address_at), 1)[0]
        row_tiles, live_rows = load_words(operands.schedule.iterator, 2)
        row_tiles = cute.arch.make_warp_uniform(row_tiles)

        if warp == LOADER_WARP:
            self.load(operands, row_tiles)
        elif warp == MMA_WARP:
            self.multiply(operands, row_tiles, cute.arch.make_warp_uniform(tensor_memory))
        else:
            if out.zero_tail != 0:
                zero_rows_from(live_rows, out.values)
            self.finish(operands, out, row_tiles, tensor_memory + (warp * 32 << 16))

        # The epilogue has waited for the last MMA and has read its accumulators.
        self.sync_block()
        if warp == MMA_WARP:
            self.cores.free(tensor_memory)

    def sync_block(self) -> None:
        cute.arch.sync_warp()
        self.cores.fence_before_sync()
        cute.arch.sync_threads()
        self.cores.fence_after_sync()

    @cute.jit
    def load(self, operands: Operands, row_tiles: Int32) -> None:
        """Only a tile's own rows are copied. Stale codes below them meet zero scales, in lanes that nobody stores."""
        _, columns, k_tiles, _ = operands.weights.shape
        all_rows = operands.codes.shape[1]
        policy = cache_policy(keep=1)
        count = Int32(0)
        for index in cutlass.range(cute.arch.block_idx()[0], row_tiles * columns, cute.arch.grid_dim()[0], unroll=1):
            tile = find_tile(operands, row_tiles, index)
            for k_tile in cutlass.range(k_tiles, unroll=1):
                codes = operands.codes.iterator.toint() + (Int64(k_tile) * all_rows + tile.first_row) * ROW_BYTES
                scales = operands.scales.iterator.toint() + (Int64(tile.row_tile) * k_tiles + k_tile) * SCALE_BYTES
                unit = Int64(tile.weight_tile) * k_tiles + k_tile
                weights = operands.weights.iterator.toint() + unit * K_TILE_BYTES
                slot = acquire(self.stage_pipeline, count)
                stage, full = shared_address(slot * STAGE_BYTES), self.stage_pipeline.full(slot)
                with cute.arch.elect_one():
                    cute.arch.mbarrier_arrive_and_expect_tx(full, tile.rows * ROW_BYTES + SCALE_BYTES + K_TILE_BYTES)
                copy_bulk(stage, codes, tile.rows * ROW_BYTES, full.toint(), policy)
                copy_bulk(stage + CODE_BYTES, scales, SCALE_BYTES, full.toint(), policy)
                copy_bulk(stage + K_TILE_BYTES, weights, K_TILE_BYTES, full.toint(), policy)
                count += 1
        # The block must not end while an arrival on its barriers is still under way.
        for last in cutlass.range(count, count + self.stage_pipeline.stages, unroll=1):
            acquire(self.stage_pipeline, last)

    @cute.jit
    def multiply(self, operands: Operands, row_tiles: Int32, tensor_memory: Int32) -> None:
        _, columns, k_tiles, _ = operands.weights.shape
        count, tile_count = Int32(0), Int32(0)
        for _ in cutlass.range(cute.arch.block_idx()[0], row_tiles * columns, cute.arch.grid_dim()[0], unroll=1):
            buffer = acquire(self.accumulator_pipeline, tile_count)
            accumulators = tensor_memory + buffer * TILE_ROWS
            for k_tile in cutlass.range(k_tiles, unroll=1):
                slot = receive(self.stage_pipeline, count)
                self.cores.fence_after_sync()  # at k-tile 0, also for the wait on the accumulator
                self.multiply_k_tile(accumulators, tensor_memory, slot, k_tile)
                self.cores.commit(self.stage_pipeline.empty(slot).toint())
                count += 1
            self.cores.commit(self.accumulator_pipeline.full(buffer).toint())
            tile_count += 1

    def multiply_k_tile(self, accumulators: Int32, tensor_memory: Int32, slot: Int32, k_tile: Int32) -> None:
        """A stage has its own columns for scales. The MMAs that last read them ended before it was filled again."""
        rows = shared_address(slot * STAGE_BYTES)
        weights = rows + K_TILE_BYTES
        row_scales = tensor_memory + ACCUMULATOR_COLUMNS + slot * STAGE_COLUMNS
        weight_scales = row_scales + STAGE_COLUMNS // 2
        for atom in range(ATOMS):
            self.cores.copy_scales(row_scales + atom * ATOM_COLUMNS, rows + CODE_BYTES + atom * ATOM_BYTES)
            self.cores.copy_scales(weight_scales + atom * ATOM_COLUMNS, weights + CODE_BYTES + atom * ATOM_BYTES)
        for atom in range(ATOMS):
            # The swizzle is a function of the address, so a plain offset moves along K inside it.
            along_k, column = atom * ATOM // 2, atom * ATOM_COLUMNS
            scales = row_scales + column, weight_scales + column
            self.cores.multiply(
                accumulators, rows + along_k, weights + along_k, *scales, k_tile if atom == 0 else Int32(1)
            )

    @cute.jit
    def finish(self, operands: Operands, out: Output, row_tiles: Int32, my_lanes: Int32) -> None:
        """A thread scales and stores one token's accumulators, 16 gate columns and their 16 up columns at a time."""
        token, columns = cute.arch.thread_idx()[0], operands.weights.shape[1]
        tile_count = Int32(0)
        for index in cutlass.range(cute.arch.block_idx()[0], row_tiles * columns, cute.arch.grid_dim()[0], unroll=1):
            tile = find_tile(operands, row_tiles, index)
            row = tile.first_row + token
            row_factor = out.row_factors[cutlass.min(row, out.row_factors.shape[0] - 1)]
            buffer = receive(self.accumulator_pipeline, tile_count)
            accumulators = my_lanes + buffer * TILE_ROWS
            self.cores.fence_after_sync()
            for first in cutlass.range(0, TILE_COLUMNS, 16, unroll=1):
                gates, ups = (
                    self.cores.load_accumulators(accumulators + first),
                    self.cores.load_accumulators(accumulators + TILE_COLUMNS + first),
                )
                if token < tile.rows:
                    factors = out.factors.iterator + (Int64(tile.weight_tile) * TILE_COLUMNS + first) * 4
                    scaled = scale_accumulators(gates, ups, row_factor, factors)
                    store_results(*scaled, out, row, tile.column * TILE_COLUMNS + first)
                cute.arch.sync_warp()
            self.cores.fence_before_sync()
            cute.arch.mbarrier_arrive(self.accumulator_pipeline.empty(buffer))
            tile_count += 1


class Fp4Gemm(Fp4GemmBase):
    def __init__(self) -> None:
        super().__init__(tcgen05, stages=6)


def find_tile(operands: Operands, row_tiles: Int32, index: Int32) -> Tile:
    """A band of row tiles passes over the weights together, so that a wave's rows and weights both stay in L2."""
    columns = operands.weights.shape[1]
    band = divide(index, BAND * columns) * BAND
    within_band, height = index - band * columns, cutlass.min(row_tiles - band, BAND)
    column = divide(within_band, height)
    row_tile = band + within_band - column * height
    expert, first_row, rows, _ = load_words(operands.schedule.iterator + (1 + row_tile) * ENTRY_WORDS, ENTRY_WORDS)
    return Tile(first_row, rows, row_tile, column, expert * columns + column)


def scale_accumulators(gates: list[Any], ups: list[Any], row_factor: Float32, factors: cute.Pointer) -> tuple[Any, Any]:
    scaled_gates, scaled_ups = [], []
    for i, (gate, up) in enumerate(zip(gates, ups, strict=True)):
        gate_factor, gate_bias, up_factor, up_bias = (word.bitcast(Float32) for word in load_words(factors + 4 * i, 4))
        scaled_gates.append(gate * row_factor * gate_factor + gate_bias)
        scaled_ups.append(up * row_factor * up_factor + up_bias)
    return scaled_gates, scaled_ups


@cute.jit
def store_results(gates: list[Any], ups: list[Any], out: Output, row: Int32, column: Int32) -> None:
    width = out.values.shape[1]
    to = out.values.iterator + Int64(row) * width + column
    if out.has_swiglu != 0:
        store_run(to, [swiglu(gates[i], ups[i], out.activation) for i in range(len(gates))], width - column, out.fp16)
    else:
        store_run(to, gates, (width >> 1) - column, out.fp16)
        store_run(to + (width >> 1), ups, (width >> 1) - column, out.fp16)


def store_run(to: cute.Pointer, values: list[Any], room: Int32, fp16: Int32) -> None:
    """The first `room` of `values`, in whole runs of 8."""
    for first in range(0, len(values), 8):
        words = [pack_16_bit(values[i], values[i + 1], fp16) for i in range(first, first + 8, 2)]
        store_words(to + first, words, first < room)


@cute.jit
def zero_rows_from(first: Int32, out: cute.Tensor) -> None:
    at = Int64(first) * out.shape[1] + (cute.arch.block_idx()[0] * EPILOGUE_THREADS + cute.arch.thread_idx()[0]) * 8
    while at < Int64(out.shape[0]) * out.shape[1]:
        store_words(out.iterator + at, [0] * 4)
        at += cute.arch.grid_dim()[0] * EPILOGUE_THREADS * 8
