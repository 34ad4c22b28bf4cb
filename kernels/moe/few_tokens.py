"""What the kernels for one token and for a small batch share. One launcher serves both, with the same arguments."""

from typing import Any

from cutlass import BFloat16, Float32, Int32, Uint8

from dsv4_cute.kernels.common.arguments import size, strided_rows, tensor
from dsv4_cute.kernels.common.swiglu import Activation
from dsv4_cute.kernels.moe.expert_ids import expert_ids_arguments


def gate_up_arguments(dtype: Any, weights: tuple[Any, ...]) -> tuple[Any, ...]:
    """All but those that size the launch."""
    return (
        strided_rows(dtype, size(), size(16)),  # x
        *weights,
        *expert_ids_arguments(),
        tensor(BFloat16, size(), size(16)),  # out: the activations
        *(Float32(0) for _ in Activation._fields),
    )


def down_arguments(dtype: Any, weights: tuple[Any, ...]) -> tuple[Any, ...]:
    """All but those that size the launch."""
    return (
        tensor(BFloat16, size(), size(16)),  # the activations
        *weights,
        *expert_ids_arguments(),
        tensor(Uint8, size(), align=2),  # topk_weights, as bytes
        Int32(0),  # their place in WEIGHT_TYPES
        strided_rows(dtype, size(), size(16)),  # out
        strided_rows(dtype, size(), size(16)),  # rows to add to it
        Int32(0),  # whether to
    )


def advance(rank: Int32, k_tile: Int32, stride: tuple[Int32, Int32], k_tiles: Int32) -> tuple[Int32, Int32]:
    """Move on by `stride`, which is in experts and k-tiles."""
    carry = Int32(k_tile + stride[1] >= k_tiles)
    return rank + stride[0] + carry, k_tile + stride[1] - carry * k_tiles
