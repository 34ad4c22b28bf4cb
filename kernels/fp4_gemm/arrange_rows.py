"""Lays NVFP4 rows out for the native FP4 GEMM, and writes its schedule. The layouts are in `fp4_gemm/layout.py`.

Each expert's rows are cut into tiles of 128. Scales are padded with zeros to whole tiles. Codes are not: a k-tile holds
all rows one after another, each swizzled by its place in its own tile.
"""

from typing import Any

import cutlass
import cutlass.cute as cute
from cutlass import Float32, Int32, Int64, Uint8

from dsv4_cute.kernels.common.arguments import size, tensor
from dsv4_cute.kernels.common.ptx.global_memory import load_byte, load_entry, load_words, store_words
from dsv4_cute.kernels.fp4_gemm.layout import ATOM, ATOM_BYTES, ENTRY_WORDS, K_TILE, ROW_BYTES, SCALE_BYTES, TILE_ROWS
from dsv4_cute.kernels.grouped_gemm.schedule import Offsets, copy_ends, locate, survey
from dsv4_cute.kernels.grouped_gemm.tiling import MAX_EXPERTS

ATOMS = K_TILE // ATOM
THREADS = TILE_ROWS * ATOMS
MAX_BLOCKS_A_TILE = 8  # they share out its k-tiles


class ArrangeRows:
    """A block takes one row tile, and a thread 64 columns of one row in each k-tile."""

    def arguments(self) -> tuple[Any, ...]:
        tokens, k_tiles = size(), size()
        return (
            tensor(Uint8, tokens, size(8), align=8),
            tensor(Uint8, tokens, size(), align=1),
            tensor(Int32, size(), align=4),
            tensor(Int32, size(), ENTRY_WORDS),
            tensor(Uint8, k_tiles, size(), ROW_BYTES),
            tensor(Uint8, size(), k_tiles, SCALE_BYTES),  # as many tiles as any offsets can make
            tensor(Float32, size(), align=4),  # a factor for each row of `codes`, or one for all
            tensor(Float32, size(), align=4),  # out: a factor for each sorted row
            Int64(0),  # the address of each sorted row's row of `codes`, or 0 if they are sorted
            Int32(0),
            Int32(0),
        )

    @cute.jit
    def __call__(
        self,
        codes: cute.Tensor,
        scales: cute.Tensor,
        ends: cute.Tensor,
        schedule: cute.Tensor,
        tiled_codes: cute.Tensor,
        tiled_scales: cute.Tensor,
        factors: cute.Tensor,
        sorted_factors: cute.Tensor,
        sources: Int64,
        words_each_end: Int32,
        experts: Int32,
        stream: Any,
    ) -> None:
        offsets = Offsets(ends, words_each_end, experts, tiled_codes.shape[1], Int32(0))
        self.kernel(
            codes, scales, offsets, schedule, tiled_codes, tiled_scales, factors, sorted_factors, sources
        ).launch(
            grid=(tiled_scales.shape[0], cutlass.min(tiled_scales.shape[1], MAX_BLOCKS_A_TILE), 1),
            block=(THREADS, 1, 1),
            smem=4 * MAX_EXPERTS,
            stream=stream,
            use_pdl=True,
        )

    @cute.kernel
    def kernel(
        self,
        codes: cute.Tensor,
        scales: cute.Tensor,
        offsets: Offsets,
        schedule: cute.Tensor,
        tiled_codes: cute.Tensor,
        tiled_scales: cute.Tensor,
        factors: cute.Tensor,
        sorted_factors: cute.Tensor,
        sources: Int64,
    ) -> None:
        thread, (tile, first_k_tile, _) = cute.arch.thread_idx()[0], cute.arch.block_idx()
        ends = Int32(cute.arch.get_dyn_smem(Uint8, alignment=16).toint())
        cute.arch.griddepcontrol_wait()
        cute.arch.griddepcontrol_launch_dependents()
        copy_ends(offsets, ends, THREADS)
        cute.arch.sync_threads()
        found = survey(ends, offsets, TILE_ROWS)
        scribe = (thread == 0) & (first_k_tile == 0)
        store_words(schedule.iterator, [found.row_tiles, found.rows, 0, 0], scribe & (tile == 0))

        if tile < found.row_tiles:
            expert, first_row, rows, _, _ = locate(ends, offsets, found, tile, Int32(1), (TILE_ROWS,))
            store_words(schedule.iterator + (1 + tile) * ENTRY_WORDS, [expert, first_row, rows, 0], scribe)
            place, atom = thread // ATOMS, thread % ATOMS
            row, live, k_tiles = Int64(first_row + place), place < rows, tiled_codes.shape[0]
            source = load_entry(Int64(cutlass.select_(live, sources, Int64(0))), first_row + place, first_row + place)
            if live & (atom == 0) & (first_k_tile == 0):
                sorted_factors[row] = factors[cutlass.min(source, factors.shape[0] - 1)]
            for k_tile in cutlass.range(first_k_tile, k_tiles, cute.arch.grid_dim()[1], unroll=1):
                words, four_scales = _load_atom(codes, scales, Int64(source), k_tile * ATOMS + atom, live)
                row_at = tiled_codes.iterator + (Int64(k_tile) * offsets.rows + row) * ROW_BYTES
                for half in cutlass.range_constexpr(2):
                    chunk = (2 * atom + half) ^ (place & 7)
                    store_words(row_at + chunk * 16, words[4 * half : 4 * half + 4], live)
                atom_at = tiled_scales.iterator + (Int64(tile) * k_tiles + k_tile) * SCALE_BYTES + atom * ATOM_BYTES
                store_words(atom_at + (place & 31) * 16 + (place >> 5) * 4, [four_scales])


def _load_atom(codes: cute.Tensor, scales: cute.Tensor, row: Int64, atom: Int32, live: Any) -> tuple[list[Any], Int32]:
    """Four blocks of a row, with zeros past K. The tensor cores' scales have no sign, so it moves to the codes."""
    blocks = scales.shape[1]
    words, four_scales = [], Int32(0)
    for i in range(4):
        block = 4 * atom + i
        valid, index = live & (block < blocks), row * blocks + block
        scale = load_byte(scales.iterator + index, valid)
        signs = (scale >> 7) * 0x11111111 << 3
        words += [word ^ signs for word in load_words(codes.iterator + index * 8, 2, valid)]
        four_scales |= (scale & 0x7F) << 8 * i
    return words, four_scales
