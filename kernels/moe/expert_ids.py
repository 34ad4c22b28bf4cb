"""From a router's ids to this rank's experts. A *slot* is one of a token's `top_k` choices."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import cutlass
import cutlass.cute as cute
from cutlass import Boolean, Int32, select_

from dsv4_cute.kernels.common.arguments import size, tensor
from dsv4_cute.kernels.common.ptx.global_memory import load_index, prefetch

DROPPED = -1  # the expert, and the row, of a slot that no local expert serves


class ExpertIds(NamedTuple):
    """`topk_ids` and `expert_map`, flat and seen as 32-bit words."""

    ids: cute.Tensor
    id_words: Int32  # 1 for int32, 2 for int64
    expert_map: cute.Tensor
    map_words: Int32  # likewise, or 0 for no map
    top_k: Int32


def expert_ids_arguments() -> tuple[Any, ...]:
    return tensor(Int32, size(), align=4), Int32(0), tensor(Int32, size(), align=4), Int32(0), Int32(0)


def _within(index: Int32, count: Int32) -> Boolean:
    """Not one unsigned comparison: the DSL compares as signed whatever comes from a tensor's shape, even as Uint32."""
    return (index >= 0) & (index < count)


def prefetch_map(routing: ExpertIds) -> None:
    """Each layer has its own map, so it is seldom in the cache. A prefetch reads no value, and so needs no wait."""
    word = cute.arch.thread_idx()[0] * 8
    prefetch(routing.expert_map.iterator + word, word < routing.expert_map.shape[0])


@cute.jit
def local_experts(routing: ExpertIds, slots: Sequence[Int32], wanted: Sequence[Boolean], experts: Int32) -> list[Int32]:
    """The local expert of each slot, or DROPPED. The loads of all the slots are in flight together."""
    local = cute.make_rmem_tensor(len(slots), Int32)
    for i in cutlass.range_constexpr(len(slots)):
        local[i] = load_index(routing.ids.iterator, slots[i], routing.id_words, wanted[i])
    if routing.map_words != 0:
        known = routing.expert_map.shape[0] >> (routing.map_words - 1)
        for i in cutlass.range_constexpr(len(slots)):
            local[i] = load_index(routing.expert_map.iterator, local[i], routing.map_words, _within(local[i], known))
    return [Int32(select_(_within(local[i], experts), local[i], Int32(DROPPED))) for i in range(len(slots))]
