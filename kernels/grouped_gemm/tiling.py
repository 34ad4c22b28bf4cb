"""A tile plan, and the shared memory that follows from it. Plain Python.

A tile is `slabs` slabs of one expert times up to `widths[-1]` of its rows. Each pipeline stage holds `splits` k-tiles
of the tile. A *unit* is one k-tile of one slab, and the consumer warpgroups share a stage's units. The last stage of a
tile brings the factors of its weights and of its rows, and the rest of that stage is the epilogue's scratch space.
"""

from dataclasses import dataclass

from dsv4_cute.kernels.grouped_gemm.layout import FACTOR_BYTES, K_TILE_BYTES

PANEL_BYTES = 128  # rows lie in shared memory in panels this wide, with the 128-byte swizzle
ROUND = 32  # the epilogue transposes this many rows at a time
SHEET_BYTES = ROUND * 64  # a round of one half of one slab, as 16-bit values
HEADER_BYTES = 16
GATHER_ROWS = 16  # that a producer warp gathers at a time
GROUP_SLABS = 4  # slabs whose SwiGLU outputs make one FP8 group of 128
MAXIMA_BYTES = ROUND * GROUP_SLABS * 4
MAX_EXPERTS = 1024
SCALE_K_TILES = 8  # FP8 row scales are fetched for this many k-tiles at once: 32 bytes of each row
_SCALE_COUNTS = 16  # at least the stages plus SCALE_K_TILES - 1


def _round_up(value: int, multiple: int) -> int:
    return -(-value // multiple) * multiple


@dataclass(frozen=True)
class Tiling:
    layout: str
    slabs: int
    splits: int
    warpgroups: int
    widths: tuple[int, ...]  # the row counts that the main loop is compiled for, rising, in multiples of 8
    max_stages: int
    shared_kib: int
    quantize_out: bool = False  # the SwiGLU epilogue writes E4M3 and a scale for each 128
    row_scale: bool = False  # FP8 rows have one scale each, which waits for the epilogue
    paired: bool = False  # in a thin last wave, a cluster's two blocks share a tile's K. For tiles of one slab
    dot_products: bool = False  # FP8 decoding picks bytes with them, which spares the pipe of logic and shifts

    @property
    def fp8(self) -> bool:
        return self.layout == "mxfp4_fp8"

    @property
    def group_scales(self) -> bool:
        """Whether the rows have a scale for each k-tile, which the main loop must apply."""
        return self.fp8 and not self.row_scale

    @property
    def width(self) -> int:
        return self.widths[-1]

    @property
    def slabs_per_warpgroup(self) -> int:
        return self.slabs * self.splits // self.warpgroups

    @property
    def cluster(self) -> int:
        """Blocks that must meet to find the largest value of an FP8 group."""
        return GROUP_SLABS // self.slabs if self.quantize_out else 1

    @property
    def box_rows(self) -> int:
        """Rows in one TMA copy: small boxes fetch fewer rows in vain, and large ones take fewer instructions."""
        return 8 if self.width <= 32 else 16 if self.width <= 144 else 32

    @property
    def panels_per_k_tile(self) -> int:
        return 1 if self.fp8 else 2

    @property
    def panel_bytes(self) -> int:
        return _round_up(self.width, self.box_rows) * PANEL_BYTES

    @property
    def unit_bytes(self) -> int:
        return K_TILE_BYTES[self.layout]

    # A main-loop stage: panels, then units.

    @property
    def units_at(self) -> int:
        return self.splits * self.panels_per_k_tile * self.panel_bytes

    # An epilogue stage: factors, the other K splits' partials or else FP8 maxima, and two rounds of sheets a slab.

    @property
    def row_factors_at(self) -> int:
        return self.slabs * FACTOR_BYTES

    @property
    def partials_at(self) -> int:
        return self.row_factors_at + (0 if self.group_scales else _round_up(4 * self.width, 128))

    @property
    def sheets_at(self) -> int:
        return self.partials_at + max((self.splits - 1) * self.slabs * 64 * self.width * 4, 2 * MAXIMA_BYTES)

    @property
    def sheets_per_slab(self) -> int:
        return (1 if self.quantize_out else 2) * (1 if self.width <= ROUND else 2)

    @property
    def used_stage_bytes(self) -> int:
        main_loop = self.units_at + self.slabs * self.splits * self.unit_bytes
        epilogue = self.sheets_at + self.slabs * self.sheets_per_slab * SHEET_BYTES
        return max(main_loop, epilogue)

    @property
    def stage_bytes(self) -> int:
        """The swizzle needs panels at multiples of 1024. The last stage is not padded."""
        return _round_up(self.used_stage_bytes, 1024)

    # After the stages: FP8 row scales, headers, a cluster's FP8 maxima, the experts' end rows, the rows of x that the
    # producer is gathering, the number of live rows, the sums from a paired block, and the barriers.

    @property
    def scale_slots(self) -> int:
        return _SCALE_COUNTS * self.splits if self.group_scales else 0

    @property
    def scale_slot_bytes(self) -> int:
        """One k-tile's scales. The padding puts a row's scales for different k-tiles in different banks."""
        return _round_up(self.width, 16) * 4 + 16

    @property
    def stages(self) -> int:
        fixed = self.scale_slots * self.scale_slot_bytes + 2 * MAXIMA_BYTES + 4 * MAX_EXPERTS + self.sources_bytes + 32
        fixed += self.partner_sums_bytes
        room = self.shared_kib * 1024 - fixed + self.stage_bytes - self.used_stage_bytes
        return min(self.max_stages, room // (self.stage_bytes + HEADER_BYTES + 16))

    @property
    def row_scales_at(self) -> int:
        return (self.stages - 1) * self.stage_bytes + self.used_stage_bytes

    @property
    def headers_at(self) -> int:
        return self.row_scales_at + self.scale_slots * self.scale_slot_bytes

    @property
    def maxima_at(self) -> int:
        return self.headers_at + self.stages * HEADER_BYTES

    @property
    def ends_at(self) -> int:
        return self.maxima_at + 2 * MAXIMA_BYTES

    @property
    def sources_at(self) -> int:
        return self.ends_at + 4 * MAX_EXPERTS

    @property
    def sources_bytes(self) -> int:
        return 4 * _round_up(self.width, GATHER_ROWS)

    @property
    def live_rows_at(self) -> int:
        return self.sources_at + self.sources_bytes

    @property
    def partner_sums_at(self) -> int:
        return self.live_rows_at + 16

    @property
    def partner_sums_bytes(self) -> int:
        return 64 * self.width * 4 if self.paired else 0

    @property
    def barriers_at(self) -> int:
        return self.partner_sums_at + self.partner_sums_bytes

    @property
    def shared_bytes(self) -> int:
        return self.barriers_at + (2 * self.stages + 2) * 8
