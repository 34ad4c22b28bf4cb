"""What the attention kernels share: their arguments, their launch, and how queries are dealt to clusters."""

from typing import Any, NamedTuple

import cutlass
import cutlass.cute as cute
from cutlass import BFloat16, Float32, Int32, Int64
from cutlass.memory import SmemAllocator

from dsv4_cute.kernels.attention.gather import Source, source_argument
from dsv4_cute.kernels.attention.geometry import GROUP, HEAD_DIM
from dsv4_cute.kernels.common.addresses import Indices, request_index
from dsv4_cute.kernels.common.arguments import size, strided_rows
from dsv4_cute.kernels.common.integers import divide, divide_up, split_index
from dsv4_cute.kernels.common.norm_rope import Rope, rope_argument
from dsv4_cute.kernels.common.ptx.scheduling import end_basic_block

_MINUS_INFINITY = -0x00800000  # as bits


class Call(NamedTuple):
    first: Source
    extra: Source
    rope: Rope
    q: cute.Tensor  # (tokens, heads x 512), as is `out`
    out: cute.Tensor
    sink: Int64  # an address, or 0
    scale: Float32
    eps: Float32  # 0 for no norm


class Work(NamedTuple):
    """A cluster's heads. Its blocks take the query's tiles in turn, so this one starts at tile `rank`."""

    token: Int32
    first_head: Int32
    heads: Int32
    splits: Int32
    rank: Int32

    def start_of(self, rows: cute.Tensor) -> cute.Pointer:
        return rows.iterator + Int64(self.token) * rows.stride[0] + self.first_head * HEAD_DIM

    def first_merged_head(self) -> Int32:
        """For the merge, heads are dealt to the blocks, and within a block to the warps."""
        return self.rank + self.splits * cute.arch.make_warp_uniform(cute.arch.thread_idx()[0] >> 5)


def wait_for_inputs(work: Work) -> None:
    end_basic_block(work.heads, 2)  # so that the divisions behind `work` are done while we wait
    cute.arch.griddepcontrol_wait()
    cute.arch.griddepcontrol_launch_dependents()


def request_sinks(call: Call, work: Work, warps: int) -> Float32:
    """In lane i, that of the i-th head that this warp will merge, or -inf."""
    sinks = Indices(call.sink, Int32(call.sink != 0) * 4)
    head = work.first_merged_head() + work.splits * warps * cute.arch.lane_idx()
    return request_index(sinks, work.first_head + head, head < work.heads, _MINUS_INFINITY)[0].bitcast(Float32)


def meet(warps: int) -> None:
    """A barrier for the warps that compute. They may reach it in different code."""
    cute.arch.barrier(barrier_id=1, number_of_threads=32 * warps)


def in_panel(row: Int32, chunk: Int32) -> Int32:
    """Where 16 bytes of a row lie in a *panel*: rows of 64 16-bit values, with the 128-byte swizzle."""
    return row * (2 * GROUP) + (chunk ^ row & 7) * 16


def allocate_shared(sizes: Any, alignment: int) -> Any:
    """From a named tuple of sizes in bytes to one of addresses, in the same order."""
    start = Int32(SmemAllocator().allocate(sum(sizes), byte_alignment=alignment).toint())
    return type(sizes)(*(start + sum(sizes[:i]) for i in range(len(sizes))))


class AttentionKernel:
    """A subclass sets the three numbers, and has a `kernel` that takes a `Call`."""

    heads: int  # of a block
    warps: int
    blocks_per_sm: int
    kernel: Any

    def arguments(self) -> tuple[Any, ...]:
        tokens, columns = size(), size(8 * HEAD_DIM)
        q, out = (strided_rows(BFloat16, tokens, columns) for _ in range(2))
        return source_argument(), source_argument(), rope_argument(), q, out, Int64(0), Float32(0), Float32(0), Int32(0)

    @cute.jit
    def __call__(
        self,
        first: Any,
        extra: Any,
        rope: Any,
        q: cute.Tensor,
        out: cute.Tensor,
        sink: Int64,
        scale: Float32,
        eps: Float32,
        splits: Int32,
        stream: Any,
    ) -> None:
        clusters = q.shape[0] * cute.ceil_div(q.shape[1], self.heads * HEAD_DIM)
        self.kernel(Call(Source(*first), Source(*extra), Rope(*rope), q, out, sink, scale, eps)).launch(
            grid=(clusters * splits, 1, 1),
            block=(32 * self.warps, 1, 1),
            cluster=(splits, 1, 1),
            min_blocks_per_mp=self.blocks_per_sm,
            preferred_smem_carveout=100,
            stream=stream,
            use_pdl=True,
        )

    def find_work(self, call: Call) -> Work:
        """The clusters of one query are neighbours, so that all but the first find its entries in L2."""
        all_heads = divide(call.q.shape[1], HEAD_DIM)
        token, part = split_index(cute.arch.cluster_idx()[0], divide_up(all_heads, self.heads))
        heads = cutlass.min(all_heads - part * self.heads, self.heads)
        return Work(
            token, part * self.heads, heads, cute.arch.block_in_cluster_dim()[0], cute.arch.block_idx_in_cluster()
        )
