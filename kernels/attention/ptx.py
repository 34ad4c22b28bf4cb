"""Instructions of the attention kernels."""

from collections.abc import Sequence
from typing import Any

from cutlass import Boolean, Float32, Int32, Int64

from dsv4_cute.kernels.common.ptx.inline import effect, pure, vector_operands


def copy_or_zero(to: Int32, source: Int64, count: int, present: Boolean, active: Any = True) -> None:
    """If `active`, start copying 8 or 16 bytes to shared memory. If not `present`, zeros land and nothing is read."""
    # By default L2 would fetch whole lines of 128 bytes, and so parts of the neighbouring entries.
    copy = f"cp.async.{'cg' if count == 16 else 'ca'}.shared.global.L2::64B [$0], [$1], {count}, absent;"
    text = f"{{.reg .pred absent, active; setp.eq.b32 absent, $2, 0; setp.ne.b32 active, $3, 0; @active {copy}}}"
    effect(text, to, source, Int32(present), Int32(Boolean(active)))


def load_matrices_transposed(address: Int32) -> list[Int32]:
    """Lane i names row i % 8 of matrix i // 8. Lane (g, t) gets column g of rows 2 t and 2 t + 1, of each matrix."""
    text = "ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {$0, $1, $2, $3}, [$4];"
    return effect(text, address, results=[Int32] * 4)


def store_two_matrices_transposed(address: Int32, matrices: Sequence[Int32]) -> None:
    """Lane i, below 16, gives the address for column i % 8 of matrix i // 8."""
    effect("stmatrix.sync.aligned.m8n8.x2.trans.shared.b16 [$0], {$1, $2};", address, *matrices)


def load_from_block(address: Int32, block: Int32, count: int, valid: Boolean) -> list[Float32]:
    """Floats from the shared memory of a block of this cluster; zeros if not `valid`."""
    suffix, registers = vector_operands(0, count)
    zeros = "".join(f"mov.b32 ${i}, 0; " for i in range(count))
    text = (
        f"{{.reg .pred p; .reg .b32 at; setp.ne.b32 p, ${count + 2}, 0; {zeros}"
        f"mapa.shared::cluster.u32 at, ${count}, ${count + 1}; @p ld.shared::cluster{suffix} {registers}, [at];}}"
    )
    loaded = effect(text, address, block * Int32(valid), Int32(valid), results=[Float32] * count)
    return loaded if count > 1 else [loaded]


def permute_bytes(word: Int32, selectors: int) -> Int32:
    """Each nibble of `selectors` names a byte of the word, or with 4 a zero."""
    return pure(f"prmt.b32 $0, $1, 0, {selectors};", Int32, word)


def multiply_pairs(a: Int32, b: Int32, kind: str) -> Int32:
    """Two products of 16-bit floats. `kind` is "f16" or "bf16"."""
    return pure(f"mul.rn.{kind}x2 $0, $1, $2;", Int32, a, b)


def store_shared_if(address: Int32, values: Sequence[Any], valid: Boolean) -> None:
    suffix, words = vector_operands(2, len(values))
    text = f"{{.reg .pred p; setp.ne.b32 p, $1, 0; @p st.shared{suffix} [$0], {words};}}"
    effect(text, address, Int32(valid), *values)


def copy_bulk_if(to: Int32, source: Int64, count: int, barrier: Int32, valid: Any) -> None:
    """For a whole warp: if `valid`, have TMA copy `count` bytes, once, and count them on `barrier`."""
    copy = f"cp.async.bulk.shared::cta.global.mbarrier::complete_tx::bytes [$0], [$1], {count}, [$2];"
    condition = "" if valid is True else "setp.ne.and.b32 p, $3, 0, p; "
    text = f"{{.reg .pred p; elect.sync _|p, -1; {condition}@p {copy}}}"
    effect(text, to, source, barrier, Int32(valid))


def multiply_by_half(pair: Int32, word: Int32, half: int, kind: str) -> Int32:
    """Both of a pair of 16-bit floats, times one half of `word`."""
    both = f".reg .b16 h<2>; .reg .b32 both; mov.b32 {{h0, h1}}, $2; mov.b32 both, {{h{half}, h{half}}};"
    return pure(f"{{{both} mul.rn.{kind}x2 $0, $1, both;}}", Int32, pair, word)


def store_halves(address: Int32, apart: int, word: Int32) -> None:
    """A word's low half, and `apart` bytes later its high half."""
    stores = f"st.shared.b16 [$0], low; st.shared.b16 [$0 + {apart}], high;"
    effect(f"{{.reg .b16 low, high; mov.b32 {{low, high}}, $1; {stores}}}", address, word)


def any_in_warpgroup(condition: Boolean) -> Boolean:
    """`meet` for four warps, which also tells whether the condition holds in any of their threads."""
    meet = "bar.red.or.pred p, 1, 128, p; vote.sync.any.pred p, p, -1;"  # the vote tells ptxas that lanes agree
    text = f"{{.reg .pred p; setp.ne.b32 p, $1, 0; {meet} selp.b32 $0, 1, 0, p;}}"
    return effect(text, Int32(condition), results=[Int32]) != 0


def arrive_if(barrier: Int32, valid: Boolean) -> None:
    """If `valid`, one arrival for a whole warp, after its stores. There is no branch."""
    elect = ".reg .pred p; bar.warp.sync -1; elect.sync _|p, -1; setp.ne.and.b32 p, $1, 0, p;"
    effect(f"{{{elect} @p mbarrier.arrive.shared.b64 _, [$0];}}", barrier, Int32(valid))


def uniform_address(address: Int64, lane: int) -> Int64:
    """That of one lane. Joined by shifts, its halves would make a detour on their way to uniform registers."""
    shuffles = "".join(f"shfl.sync.idx.b32 {half}, {half}, {lane}, 31, -1; " for half in ("low", "high"))
    text = f"{{.reg .b32 low, high; mov.b64 {{low, high}}, $1; {shuffles}mov.b64 $0, {{low, high}};}}"
    return effect(text, address, results=[Int64])
