"""Reading tensors that reach a kernel as addresses, so that one kernel serves any of their types, and their absence."""

from typing import Any, NamedTuple

import cutlass
import cutlass.cute as cute
from cutlass import Boolean, Float32, Int32, Int64

from dsv4_cute.kernels.common.ptx.global_memory import load_words
from dsv4_cute.kernels.common.ptx.inline import effect, pure
from dsv4_cute.kernels.common.ptx.scheduling import end_basic_block


def words_at(address: Int64) -> cute.Pointer:
    return cute.make_ptr(Int32, address, cutlass.AddressSpace.gmem)


def load_floats(address: Int64, count: int, valid: Any = True) -> list[Float32]:
    """1, 2 or a multiple of 4 fp32 values; zeros if not `valid`."""
    return [word.bitcast(Float32) for word in load_words(words_at(address), count, valid)]


class Indices(NamedTuple):
    """An array of int32 (`item_bytes` 4) or int64 (8), or none at all (0)."""

    address: Int64
    item_bytes: Int32


def indices_argument() -> tuple[Any, ...]:
    return Int64(0), Int32(0)


def request_index(indices: Indices, at: Any, wanted: Any = True, default: Any = -1) -> list[Int32]:
    """Start loading an entry, which is `default` if it is not `wanted` or there is no array.

    Nothing waits for it until `settle_index` is given these two words.
    """
    text = """{
        .reg .pred wanted, wide;
        setp.ne.s32 wanted, $4, 0; setp.ne.and.s32 wanted, $3, 0, wanted; setp.eq.and.s32 wide, $3, 8, wanted;
        mov.b32 $0, $5; shr.s32 $1, $5, 31;
        @wanted ld.global.b32 $0, [$2]; @wide ld.global.b32 $1, [$2 + 4];
    }"""
    address = indices.address + Int64(at) * Int64(indices.item_bytes)
    return effect(text, address, indices.item_bytes, Int32(Boolean(wanted)), Int32(default), results=[Int32, Int32])


def settle_index(indices: Indices, words: list[Int32]) -> Int32:
    """An int64 saturates, so that a wild one stays out of range."""
    text = """{
        .reg .pred wide; .reg .b64 both; .reg .b32 narrowed;
        mov.b64 both, {$1, $2}; cvt.sat.s32.s64 narrowed, both;
        setp.eq.s32 wide, $3, 8; selp.b32 $0, narrowed, $1, wide;
    }"""
    return pure(text, Int32, *words, indices.item_bytes)


def issue_loads(site: int) -> None:
    """Call between loads and their first uses, with a number that is different at each place in a kernel.

    Within one basic block ptxas tends to use each load before it issues the next, so each costs a round trip to memory.
    """
    end_basic_block(cute.arch.block_idx()[0], 100 + site)


def address_from_lane(address: Int64, lane: Int32) -> Int64:
    low, high = (cute.arch.shuffle_sync(Int32(address >> shift), lane) for shift in (0, 32))
    return Int64(high) << 32 | Int64(low) & 0xFFFFFFFF


def is_below(index: Int32, count: Int32) -> Boolean:
    """Whether 0 <= index < count."""
    return (index >= 0) & (index < count)
