"""Boxes of rows of 128 bytes, moved by TMA. In shared memory they have the 128-byte swizzle."""

from typing import Any, NamedTuple

import cutlass
import cutlass.cute as cute
from cutlass import Float8E4M3FN, Int16, Int32, Int64
from cutlass.cute.nvgpu import cpasync

from dsv4_cute.kernels.linear.geometry import K_TILE_BYTES

STORE_ROWS = 16  # a warp's tokens


class Map(NamedTuple):
    atom: cute.CopyAtom
    coordinates: cute.Tensor


def swizzled_box(address: Int32, rows: int, dtype: Any = Float8E4M3FN) -> cute.Tensor:
    """The box at an address in shared memory, which is a multiple of 1024."""
    pointer = cute.make_ptr(dtype, address, cutlass.AddressSpace.smem, assumed_align=1024)
    return cute.make_tensor(cute.recast_ptr(pointer, cute.make_swizzle(3, 4, 3)), _box(rows, dtype))


def load_map(matrix: cute.Tensor, rows: int, sharers: int = 1) -> Map:
    """For a matrix of bytes. The `sharers` blocks of a cluster each load a part of a box, for all."""
    operation = cpasync.CopyBulkTensorTileG2SMulticastOp() if sharers > 1 else cpasync.CopyBulkTensorTileG2SOp()
    return _map(operation, matrix.iterator, matrix.layout, rows, sharers)


def store_map(out: cute.Tensor) -> Map:
    """For bytes shaped (token, group, column)."""
    return _map(cpasync.CopyBulkTensorTileS2GOp(), out.iterator, cute.select(out.layout, [0, 2, 1]), STORE_ROWS, 1)


def load(
    source: Map, rows: int, first_row: Int32, k_tile: Int32, to: Int32, full: Any, policy: Int64, sharers: int = 1
) -> None:
    """For a whole warp."""
    slot, origin = _partition(source.atom, source.coordinates, rows, first_row, k_tile * K_TILE_BYTES, to, sharers)
    multicast = {"mcast_mask": Int16(2**sharers - 1)} if sharers > 1 else {}
    cute.copy(source.atom, origin, slot, tma_bar_ptr=full, cache_policy=policy, **multicast)


def store(target: Map, first_token: Int32, group: Int32, first_byte: Int32, buffer: Int32) -> None:
    """For a whole warp. What lies past an edge is dropped."""
    matrix = target.coordinates[None, None, group]
    cute.copy(target.atom, *_partition(target.atom, matrix, STORE_ROWS, first_token, first_byte, buffer, 1))


def _box(rows: int, dtype: Any = Float8E4M3FN) -> cute.Layout:
    depth = K_TILE_BYTES * 8 // dtype.width
    return cute.tile_to_shape(cute.make_layout((8, depth), stride=(depth, 1)), (rows, depth), order=(0, 1))


def _map(operation: Any, pointer: cute.Pointer, layout: cute.Layout, rows: int, sharers: int) -> Map:
    # An axis of length 1 may arrive with a stride of 1, which no tensor map can have.
    strides = tuple(s if axis == 1 else cute.assume(cutlass.max(s, 16), 16) for axis, s in enumerate(layout.stride))
    whole = cute.make_tensor(
        cute.recast_ptr(pointer, dtype=Float8E4M3FN), cute.make_layout(layout.shape, stride=strides)
    )
    box = cute.make_composed_layout(cute.make_swizzle(3, 4, 3), 0, _box(rows))
    atom, coordinates = cpasync.make_tiled_tma_atom(operation, whole, box, (rows, K_TILE_BYTES), num_multicast=sharers)
    return Map(atom, coordinates)


def _partition(
    atom: cute.CopyAtom, matrix: cute.Tensor, rows: int, row: Int32, byte: Int32, address: Int32, sharers: int
) -> Any:
    """The box in shared memory and the one in the matrix, as `cute.copy` takes them."""
    origin = cute.local_tile(cute.domain_offset((row, byte), matrix), (rows, K_TILE_BYTES), (0, 0))
    rank = cute.arch.block_idx_in_cluster() if sharers > 1 else 0
    boxes = (cute.group_modes(box, 0, 2) for box in (swizzled_box(address, rows), origin))
    return cpasync.tma_partition(atom, rank, cute.make_layout(sharers), *boxes)
