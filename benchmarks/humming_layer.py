"""An expert layer on Humming's GEMMs (humming-kernels 0.1.21.post1), in the two ways that its interface allows.

Humming has no sort and no weighted sum, so it gets ours. Its activation kernel also quantizes, and skips dropped slots.
Its heuristics choose each GEMM's tiles for the expected number of rows. Both ways run with and without dependent
launch, and the contiguous one also with token-major scales, which Humming's indexed GEMM does not take.
"""

import json
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from humming.forward import may_process_input
from humming.kernel.humming import HummingKernel
from humming.layer import HummingLayer
from humming.tune import get_heuristics_config
from humming.utils.cpu import get_parallel_build_workers
from torch.nn.functional import pad

from benchmarks import humming_peer
from benchmarks.gemm_cases import MODES
from benchmarks.harness import Call
from benchmarks.humming_peer import Setting
from dsv4_cute.ops.moe.permute import launch_combine, launch_permute
from dsv4_cute.ops.moe.reference import sort_slots

INDEXED, GROUPED = "indexed", "grouped_contiguous"
_SWIGLU = {  # SwiGLU(10.0) of gate a and up b
    "activation_type": "binary_split",
    "activation_impl": "__fdividef(fminf(a, 10.f), 1.f + __expf(-fminf(a, 10.f))) * fminf(fmaxf(b, -10.f), 10.f)",
}


def gemm_options(layer: HummingLayer, gemm_type: str, setting: Setting, rows: int) -> dict[str, Any]:
    """A single tuning for this many rows, so that only its kernel is compiled."""
    compute = {"gemm_type": gemm_type, "use_m_major_input_scale": setting.token_major_scales}
    tuning = get_heuristics_config(layer.humming_config, shape_m=rows, **compute)
    launch = {"use_pdl": setting.dependent_launch}
    return {"compute_config": json.dumps(compute), "tuning_config": json.dumps(tuning | launch)}


class HummingMoe:
    """Its methods prepare one routing, and return what to time."""

    def __init__(self, gate_up: HummingLayer, down: HummingLayer, mode: str, expert_map: torch.Tensor | None) -> None:
        self.gate_up, self.down, self.expert_map = gate_up, down, expert_map
        self.fp8 = MODES[mode].fp8
        self.row_scale = self.fp8 and MODES[mode].group is None
        every = humming_peer.settings(mode)
        self.ways = [(GROUPED, each) for each in every]
        self.ways += [(INDEXED, each) for each in every if not each.token_major_scales]

    def compile(self, row_counts: Iterable[int]) -> None:
        """Every GEMM that these counts need, in parallel: each takes seconds."""
        jobs = {
            (layer.humming_config.to_str(), *gemm_options(layer, *way, rows).values())
            for rows in row_counts
            for layer in (self.gate_up, self.down)
            for way in self.ways
        }
        with ThreadPoolExecutor(get_parallel_build_workers()) as pool:
            list(pool.map(lambda job: HummingKernel.prepare_kernels(*job), jobs))

    def settings(
        self,
        x: torch.Tensor,
        ids: torch.Tensor,
        weights: torch.Tensor,
        out: torch.Tensor,
        rows: int,
        add: torch.Tensor | None = None,
    ) -> dict[str, Call]:
        """The layer in each of its ways and settings, by a name such as "grouped + dependent"."""

        def combine(results: torch.Tensor, places: torch.Tensor) -> None:
            launch_combine(results, places, weights, out, add)

        calls = {}
        for gemm_type, setting in self.ways:
            prepare = self.indexed if gemm_type == INDEXED else self.grouped
            flags = " + dependent" * setting.dependent_launch + " + token-major" * setting.token_major_scales
            calls[prepare.__name__ + flags] = prepare(x, ids, combine, setting, rows)
        return calls

    def grouped(self, x: torch.Tensor, ids: torch.Tensor, combine: Callable, setting: Setting, rows: int) -> Call:
        """Our sort and gather, Humming's contiguous GEMMs with its activation between them, and our sum.

        Our gather cannot write token-major scales, so the first GEMM's are transposed beforehand, at no cost to it.
        """
        first, second = (gemm_options(layer, GROUPED, setting, rows) for layer in (self.gate_up, self.down))
        offsets = ids.new_zeros(self.down.num_experts + 1)
        slots, hidden = ids.numel(), x.shape[1]
        live = {} if self.expert_map is None else {"num_valid_tokens": offsets[-1:]}

        def gather() -> tuple[torch.Tensor, torch.Tensor, torch.Tensor | None]:
            places = ids.new_empty(slots)
            in_groups = self.fp8 and not self.row_scale  # our permute can quantize only those
            gathered = x.new_empty(slots, hidden, dtype=torch.uint8 if in_groups else x.dtype)
            scales = x.new_empty(slots, hidden // 128, dtype=torch.float32) if in_groups else None
            launch_permute(x, ids, self.expert_map, places, offsets[1:], gathered, scales)
            if self.row_scale:
                return places, *_process(self.gate_up, gathered, setting, **live)
            return places, gathered.view(torch.float8_e4m3fn) if in_groups else gathered, scales

        transposed = pad(gather()[2].T, (0, -slots % 4)).contiguous() if setting.token_major_scales else None

        def call() -> None:
            places, gathered, scales = gather()
            scales = scales if transposed is None else transposed
            sums = self.gate_up(gathered, input_scale=scales, expert_layout=offsets, **first)
            activations, scales = _process(self.down, sums, setting, **_SWIGLU, **live)
            combine(self.down(activations, input_scale=scales, expert_layout=offsets, **second), places)

        return call

    def indexed(self, x: torch.Tensor, ids: torch.Tensor, combine: Callable, setting: Setting, rows: int) -> Call:
        """Humming's indexed GEMMs, which need no gather, but tables of slots padded to their tiles.

        Our sort does not write those, so they are made beforehand, and the layer pays for one run of our sort. That run
        is given the tables in place of x: it copies almost nothing, and leaves them in L2 as a real sort would.
        """
        (tokens, top_k), slots, experts = ids.shape, ids.numel(), self.down.num_experts
        order, ends = sort_slots(ids, self.expert_map, experts)
        first, second = (gemm_options(layer, INDEXED, setting, rows) for layer in (self.gate_up, self.down))
        places = torch.full_like(ids.flatten(), -1).index_put((order,), order.int())
        live_tokens = torch.full_like(ids[:, 0], -1).index_put((order // top_k,), order.int() // top_k)
        tables = [places, live_tokens]
        for options in first, second:
            tables += _padded_tables(order, ends, slots, json.loads(options["tuning_config"])["block_shape"][0])
        joined = torch.cat([pad(table, (0, -len(table) % 4)) for table in tables])
        joined = pad(joined, (0, -len(joined) % (4 * tokens)))
        start = 0
        for i, table in enumerate(tables):
            tables[i], start = joined[start : start + len(table)], start + len(table) + -len(table) % 4
        places, live_tokens = tables[:2]
        for options, (sorted_ids, expert_ids, length) in (first, tables[2:5]), (second, tables[5:]):
            options.update(sorted_ids=sorted_ids, expert_ids=expert_ids, num_tokens_padded=length)
        as_rows = joined.view(torch.bfloat16).view(tokens, -1)
        sort_outputs = ids.new_empty(slots), ids.new_empty(experts), as_rows.new_empty(slots, as_rows.shape[1]), None

        def only(live: torch.Tensor) -> dict[str, Any]:
            return {} if self.expert_map is None else {"layout": "scatter", "scatter_idx": live[:, None]}

        def call() -> None:
            launch_permute(as_rows, ids, self.expert_map, *sort_outputs)
            inputs, scales = _process(self.gate_up, x, setting, **only(live_tokens)) if self.fp8 else (x, None)
            sums = self.gate_up(inputs, input_scale=scales, top_k=top_k, **first)
            activations, scales = _process(self.down, sums, setting, **_SWIGLU, **only(places))
            combine(self.down(activations, input_scale=scales, top_k=1, **second), places)

        return call


def _process(
    consumer: HummingLayer, rows: torch.Tensor, setting: Setting, **options: Any
) -> tuple[torch.Tensor, torch.Tensor | None]:
    options |= {"use_pdl": setting.dependent_launch, "m_major_scale": setting.token_major_scales}
    values, group_scales, row_scales = may_process_input(consumer.humming_config, rows, **options)
    return values, row_scales if group_scales is None else group_scales


def _padded_tables(order: torch.Tensor, ends: torch.Tensor, slots: int, tile: int) -> list[torch.Tensor]:
    """The slots by expert, each expert's padded to whole tiles; each tile's expert; and the padded length."""
    counts = ends.diff(prepend=ends.new_zeros(1))
    tiles = (counts + tile - 1) // tile
    length = tiles.sum() * tile
    shifts = (tiles.cumsum(0) - tiles) * tile - (ends - counts)
    padded = order.new_full((int(length) + tile,), slots)  # with a spare tile, so that no table is empty
    padded[torch.arange(len(order), device=order.device) + shifts.repeat_interleave(counts)] = order
    return [padded.int(), pad(torch.repeat_interleave(tiles), (0, 1)).int(), length.reshape(1).int()]
