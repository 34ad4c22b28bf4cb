"""The grouped GEMM, but for its main loop: out^T = W x^T, with weights decoded in registers and tokens on the N side.

Persistent blocks of one producer warpgroup and `warpgroups` consumer warpgroups. A subclass supplies `multiply`.
"""

from typing import Any

import cutlass
import cutlass.cute as cute
from cutlass import BFloat16, Float32, Int32, Int64, Uint8
from cutlass.cute.nvgpu import cpasync

from dsv4_cute.kernels.common.arguments import size, tensor
from dsv4_cute.kernels.common.integers import divide, divide_up
from dsv4_cute.kernels.common.ptx.async_copy import fence_before_async_copy
from dsv4_cute.kernels.common.ptx.global_memory import store_global
from dsv4_cute.kernels.common.ptx.scheduling import late_zero
from dsv4_cute.kernels.common.ptx.shared_memory import load_shared
from dsv4_cute.kernels.common.swiglu import Activation
from dsv4_cute.kernels.grouped_gemm.decode import bf16_scale_pair, decode_to_bf16, decode_to_fp8, fp8_level
from dsv4_cute.kernels.grouped_gemm.epilogue import Epilogue, Output
from dsv4_cute.kernels.grouped_gemm.layout import CODE_BYTES
from dsv4_cute.kernels.grouped_gemm.producer import Inputs, Producer
from dsv4_cute.kernels.grouped_gemm.row_loader import Rows, panel_layout
from dsv4_cute.kernels.grouped_gemm.schedule import Offsets
from dsv4_cute.kernels.grouped_gemm.stages import Stages
from dsv4_cute.kernels.grouped_gemm.tiling import ROUND, Tiling


class GroupedGemmBase:
    def __init__(self, **settings: Any) -> None:
        self.tiling = Tiling(**settings)
        self.stages = Stages(self.tiling)
        self.producer = Producer(self.stages)
        self.epilogue = Epilogue(self.stages)
        # Of a producer thread and of a consumer thread.
        self.registers = {2: (40, 232), 4: (32, 112)}[self.tiling.warpgroups]
        if self.tiling.splits > 1:
            # Its consumers need few. With a tight producer ptxas saves registers in the main loop too, and slows it.
            self.registers = 64, 104

    def arguments(self) -> tuple[Any, ...]:
        t = self.tiling
        experts = size()
        return (
            tensor(Uint8, size(), size(16)) if t.fp8 else tensor(BFloat16, size(), size(8)),  # x
            tensor(Float32, size(), size(), align=4),  # row_scales
            tensor(Uint8, experts, size(), size(), t.unit_bytes),  # weights
            tensor(Float32, experts, size()),  # factors
            tensor(Int32, size(), align=4),  # ends
            tensor(Uint8 if t.quantize_out else BFloat16, size(), size(8)),  # out
            tensor(Float32, size(), size(), align=4),  # out_scales
            Int64(0),  # sources
            *(Int32(0) for _ in range(8)),
            *(Float32(0) for _ in Activation._fields),
        )

    @cute.jit
    def __call__(
        self,
        x: cute.Tensor,
        row_scales: cute.Tensor,
        weights: cute.Tensor,
        factors: cute.Tensor,
        ends: cute.Tensor,
        out: cute.Tensor,
        out_scales: cute.Tensor,
        sources: Int64,
        capacity: Int32,
        blocks: Int32,
        settled_ends: Int32,
        words_each_end: Int32,
        has_row_factors: Int32,
        zero_tail: Int32,
        fp16: Int32,
        has_swiglu: Int32,
        limit: Float32,
        gate_limit: Float32,
        alpha: Float32,
        up_offset: Float32,
        stream: Any,
    ) -> None:
        t = self.tiling
        box = panel_layout(x.element_type, t.box_rows)
        atom, x_boxes = cpasync.make_tiled_tma_atom(cpasync.CopyBulkTensorTileG2SOp(), x, box, box.outer.shape)
        offsets = Offsets(ends, words_each_end, weights.shape[0], out.shape[0], capacity)
        inputs = Inputs(Rows(x_boxes, x, sources, row_scales, has_row_factors), weights, factors, offsets, settled_ends)
        activation = Activation(limit, gate_limit, alpha, up_offset)
        output = Output(out, out_scales, has_row_factors, fp16, has_swiglu, activation)
        self.kernel(atom, inputs, output, zero_tail).launch(
            grid=(blocks, 1, 1),
            block=(128 * t.warpgroups + 128, 1, 1),
            cluster=(2 if t.paired else t.cluster, 1, 1) if t.paired or t.cluster > 1 else None,
            smem=t.shared_bytes,
            stream=stream,
            min_blocks_per_mp=1,
            preferred_smem_carveout=100,
            use_pdl=True,
        )

    @cute.kernel
    def kernel(self, atom: cute.CopyAtom, inputs: Inputs, out: Output, zero_tail: Int32) -> None:
        t = self.tiling
        self.stages.find_start()
        thread = cute.arch.thread_idx()[0]
        self._place_thread(thread)
        warp = cute.arch.make_warp_uniform(thread >> 5)
        if thread < t.stages:
            self.stages.initialize(thread, producers=4, consumers=4 * t.warpgroups)
            if thread < 2:
                cute.arch.mbarrier_init(self.stages.maxima_full(thread), 1)
        if warp == 4 * t.warpgroups:
            cpasync.prefetch_descriptor(atom)
        cute.arch.mbarrier_init_fence()
        if cutlass.const_expr(t.paired or t.cluster > 1):
            cute.arch.cluster_arrive()
            cute.arch.cluster_wait()
        else:
            cute.arch.sync_threads()

        if warp >= 4 * t.warpgroups:
            cute.arch.setmaxregister_decrease(self.registers[0])
            self.producer.run(atom, inputs, warp & 3)
            if zero_tail != 0:
                self.zero_rows_from(load_shared(self.stages.live_rows(), 1)[0], out.values)
        else:
            cute.arch.setmaxregister_increase(self.registers[1])
            # In this order, since the launch states `Overlap.writes`.
            cute.arch.griddepcontrol_wait()
            cute.arch.griddepcontrol_launch_dependents()
            self.consume(out, inputs.weights.shape[2], warp >> 2)

    @cute.jit
    def zero_rows_from(self, first: Int32, out: cute.Tensor) -> None:
        row_bytes = out.shape[1] * out.element_type.width // 8
        at = Int64(first) * row_bytes + (cute.arch.block_idx()[0] * 128 + (cute.arch.thread_idx()[0] & 127)) * 16
        while at < Int64(out.shape[0]) * row_bytes:
            store_global(out.iterator.toint() + at, [0] * 4)
            at += cute.arch.grid_dim()[0] * 128 * 16

    @cute.jit
    def consume(self, out: Output, k_tiles: Int32, warpgroup: Int32) -> None:
        t = self.tiling
        split = warpgroup - divide(warpgroup, t.splits) * t.splits
        slab = divide(warpgroup, t.splits) * t.slabs_per_warpgroup
        # Where K is no multiple of the splits, the later splits sit out the last stage.
        all_stages, my_stages = divide_up(k_tiles, t.splits), divide_up(k_tiles - split, t.splits)
        accumulators = cute.make_rmem_tensor((t.width // 2, t.slabs_per_warpgroup), Float32)

        count, serial = Int32(0), Int32(0)
        rows, slabs = self.next_tile(count)
        while rows > 0:
            accumulators.fill(0.0)
            if cutlass.const_expr(t.paired):
                first, end = self.stages.k_range(slabs, k_tiles)
                all_stages, my_stages = divide_up(end - first, t.splits), divide_up(end - first - split, t.splits)
            busy_stages = my_stages if slab < slabs else Int32(0)
            if busy_stages > 0:
                self.multiply_at_width(t.widths, rows, accumulators, count, busy_stages, slab, split)
            for idle in cutlass.range(count + busy_stages, count + all_stages, unroll=1):
                idle_stage, idle_phase = self.stages.place(idle)
                self.stages.wait_full(idle_stage, idle_phase)
                self.stages.release(idle_stage)

            # This stage is full only after every warp has left its previous use, so its bytes are free to borrow.
            stage, phase = self.stages.place(count + all_stages)
            self.stages.wait_full(stage, phase)
            self.epilogue.run(accumulators, out, stage, slab, split, serial)
            fence_before_async_copy()
            self.stages.release(stage)
            count, serial = count + all_stages + 1, serial + divide_up(rows, ROUND)
            rows, slabs = self.next_tile(count)

    def next_tile(self, count: Int32) -> tuple[Int32, Int32]:
        stage, phase = self.stages.place(count)
        self.stages.wait_full(stage, phase)
        tile = self.stages.read_header(stage)
        return cute.arch.make_warp_uniform(tile.rows), cute.arch.make_warp_uniform(tile.slabs)

    @cute.jit
    def multiply_at_width(
        self,
        widths: cutlass.Constexpr,
        rows: Int32,
        accumulators: cute.Tensor,
        count: Int32,
        stages: Int32,
        slab: Int32,
        split: Int32,
    ) -> None:
        """Run the narrowest main loop that holds `rows`."""
        middle = len(widths) // 2
        if cutlass.const_expr(middle == 0):
            self.multiply(widths[0], accumulators, count, stages, slab, split)
            cute.arch.sync_warp()  # gives the loop an exit of its own: else unused accumulators are zeroed inside it
            for s in cutlass.range_constexpr(accumulators.shape[1]):
                for i in cutlass.range_constexpr(widths[0] // 2, accumulators.shape[0]):
                    accumulators[i, s] = late_zero()
        elif rows <= widths[middle - 1]:
            self.multiply_at_width(widths[:middle], rows, accumulators, count, stages, slab, split)
        else:
            self.multiply_at_width(widths[middle:], rows, accumulators, count, stages, slab, split)

    def multiply(
        self, width: int, accumulators: cute.Tensor, count: Int32, stages: Int32, slab: Int32, split: Int32
    ) -> None:
        """Add `stages` stages from `count` on to the first `width` tokens of `accumulators`, and release each."""
        raise NotImplementedError

    # What both main loops read from a stage.

    def _place_thread(self, thread: Int32) -> None:
        """The shuffle keeps ptxas from reading the thread's index again in each k-tile, a wait behind shared loads."""
        self._chunk = cute.arch.shuffle_sync((thread & 127) * 16, thread & 31)

    def panels(self, stage: Int32, split: Int32) -> Int32:
        return self.stages.data(stage) + split * (self.tiling.panels_per_k_tile * self.tiling.panel_bytes)

    def load_unit(self, stage: Int32, slab: Int32, split: Int32) -> tuple[list[Any], list[Any]]:
        """This thread's 8 words of codes, and the levels of its two rows."""
        t = self.tiling
        unit = self.stages.data(stage) + t.units_at + (slab * t.splits + split) * t.unit_bytes
        level_words, mine = (t.unit_bytes - CODE_BYTES) // 128, unit + self._chunk
        levels = load_shared(unit + CODE_BYTES + (self._chunk >> 6) * (4 * level_words), level_words)
        return load_shared(mine, 4) + load_shared(mine + CODE_BYTES // 2, 4), levels

    def decode(self, codes: list[Any], levels: list[Any], first: int, count: int) -> list[Any]:
        """The A registers of `count` of a unit's MMAs, from `first` on. Four MMAs span a panel."""
        registers, dot_products = [], self.tiling.dot_products
        for i in range(first, first + count):
            if self.tiling.fp8:
                gate, up = (
                    decode_to_fp8(codes[2 * i + row], fp8_level(levels[0], i, row, dot_products), False, dot_products)
                    for row in (0, 1)
                )
                registers += [gate[0], up[0], gate[1], up[1]]
            else:
                block = i * len(levels) // 4
                registers += decode_to_bf16(codes[i], bf16_scale_pair(levels[block // 2], odd=block % 2 == 1))
        return registers

    def load_row_scales(self, tokens: range, count: Int32, split: Int32) -> list[Any]:
        """The k-tile's group scales for this thread's share of `tokens`, which start at a multiple of 16."""
        at = self.stages.row_scales(count * self.tiling.splits + split) + (self._chunk & 48)
        counts = {first: min(16, tokens.stop - first) // 4 for first in tokens[::16]}
        return [scale for first, count in counts.items() for scale in load_shared(at + first * 4, count, Float32)]

    def add_scaled(self, accumulators: cute.Tensor, partials: Any, tokens: range, scales: list[Any]) -> None:
        for i in range(len(tokens) // 2):
            accumulators[tokens.start // 2 + i] += partials[i] * scales[i // 4 * 2 + i % 2]
