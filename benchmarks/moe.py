"""The expert layer beside its two GEMMs alone, and beside the best layer on Humming's GEMMs.

    python -m benchmarks.moe [--modes mxfp4 mxfp4-fp8 nvfp4] [--layers flash.ep8 ...] [--tokens 1 8 ...] [--no-peer]

A layer is one of 8 expert-parallel (ep8) or tensor-parallel (tp8) ranks. Each token picks 6 experts uniformly.
"""

import argparse
import functools
from typing import Any, NamedTuple

import torch

from benchmarks import harness
from benchmarks.gemm_cases import MODES, SWIGLU_LIMIT, TOP_K, Gemm, Weights, random_weights
from benchmarks.humming_peer import packed_layer
from dsv4_cute import Experts, Nvfp4Tensor, PackedWeights, SwiGLU, moe_workspace_bytes, pack_weights, run_moe
from dsv4_cute.ops.common.rows import row_parts
from dsv4_cute.ops.moe.api import even_share_of_slots
from dsv4_cute.ops.moe.gemms import launch_gemms
from dsv4_cute.ops.moe.launch import carve_workspace, sorted_rows
from testkit.compare import assert_rows_close

DISTINCT = 2  # experts with weights of their own; the rest are copies, which saves packing them
TOKENS = (1, 8, 64, 512, 8192)
AGREEMENT = {"bf16": 0.015, "fp8": 0.12, "fp8_fast": 0.12}  # with the peer, whose FP8 scales are not powers of two


class Layer(NamedTuple):
    hidden: int
    intermediate: int
    local_experts: int
    all_experts: int

    def weights(self, mode: str) -> list[Weights]:
        """The distinct experts' gate/up and down."""
        shapes = (2 * self.intermediate, self.hidden), (self.hidden, self.intermediate)
        return [random_weights(mode, Gemm("", DISTINCT, n, k), harness.device()) for n, k in shapes]

    def copies(self) -> torch.Tensor:
        return torch.arange(self.local_experts, device=harness.device()) % DISTINCT

    def experts(self, mode: str, weights: list[Weights]) -> Experts:
        parts = (pack_weights(few, compute=MODES[mode].compute)._parts() for few in weights)
        packed = (PackedWeights._from_parts([t[self.copies()] for t in tensors], numbers) for tensors, numbers in parts)
        return Experts(*packed, SwiGLU(SWIGLU_LIMIT))

    def peer_gemms(self, mode: str, weights: list[Weights]) -> list[Any]:
        return [packed_layer(mode, self._copied(few)) for few in weights]

    def _copied(self, few: Weights) -> Weights:
        fields = [
            few.codes,
            few.scales.view(torch.uint8),
            *([few.global_scale] if isinstance(few, Nvfp4Tensor) else []),
        ]
        return type(few)(*(field[self.copies()] for field in fields))

    def expert_map(self) -> torch.Tensor | None:
        if self.local_experts == self.all_experts:
            return None
        ids = torch.arange(self.all_experts, dtype=torch.int32, device=harness.device())
        return torch.where(ids < self.local_experts, ids, -1)

    def routings(self, tokens: int) -> torch.Tensor:
        """Ids (draws, tokens, TOP_K). Few tokens get many draws, to reach more weights than L2 holds."""
        draws = 1 if harness.is_dry_run() else max(1, min(64, 128 // tokens), 2 * (tokens <= 512))
        scores = torch.rand(draws, tokens, self.all_experts, generator=torch.Generator().manual_seed(0))
        return scores.topk(TOP_K).indices.int().to(harness.device())

    def rows(self, tokens: int) -> int:
        return -(-tokens * TOP_K * self.local_experts // self.all_experts)


LAYERS = {
    "flash.ep8": Layer(4096, 2048, 32, 256),
    "flash.tp8": Layer(4096, 256, 256, 256),
    "pro.ep8": Layer(7168, 3072, 48, 384),
    "pro.tp8": Layer(7168, 384, 384, 384),
}


def gemms_alone(x: torch.Tensor, experts: Experts, ids: torch.Tensor, expert_map: torch.Tensor | None) -> harness.Call:
    buffers = carve_workspace(experts, ids.numel())
    rows = sorted_rows(row_parts(x), experts, ids, expert_map, buffers)
    results = torch.empty_like(buffers.results)  # so that the rows last
    expected = even_share_of_slots(experts, ids, expert_map)
    return functools.partial(launch_gemms, experts, rows, buffers.ends, buffers.activations, results, expected)


def measure(layer: Layer, experts: Experts, peer: Any, tokens: int, seconds: float) -> dict[str, float]:
    x = torch.randn(tokens, layer.hidden, device=harness.device(), dtype=torch.bfloat16)
    weights = torch.rand(tokens, TOP_K, device=x.device)
    routings, expert_map, out = layer.routings(tokens), layer.expert_map(), torch.empty_like(x)
    workspace = x.new_empty(moe_workspace_bytes(experts, tokens, TOP_K), dtype=torch.uint8)
    options = {"expert_map": expert_map, "out": out, "workspace": workspace}
    contenders = {
        "layer": [functools.partial(run_moe, x, experts, ids, weights, **options) for ids in routings],
        "GEMMs": [gemms_alone(x, experts, ids, expert_map) for ids in routings],
    }
    by_routing = [peer.settings(x, ids, weights, out, layer.rows(tokens)) for ids in routings] if peer else [{}]
    for name in by_routing[0]:
        contenders[name] = [settings[name] for settings in by_routing]
        for ours, theirs in zip(contenders["layer"][:4], contenders[name], strict=False):
            expected = ours().clone()
            out.fill_(torch.nan)
            theirs()
            assert_rows_close(out, expected, AGREEMENT[experts.compute])
    return harness.compare(contenders, seconds)


def warm(layer: Layer, peer: Any, tokens: int) -> None:
    """Humming compiles its activation kernels at their first call."""
    x = torch.zeros(tokens, layer.hidden, device=harness.device(), dtype=torch.bfloat16)
    ids = layer.routings(tokens)[0]
    weights, out = torch.ones_like(ids, dtype=torch.float32), torch.empty_like(x)
    for call in peer.settings(x, ids, weights, out, layer.rows(tokens)).values():
        call()


def run_mode(mode: str, arguments: argparse.Namespace) -> None:
    columns = dict.fromkeys(["layer", "GEMMs", "Humming"], ".1f") | {"speed-up": ".2f", "Humming's settings": ""}
    table = harness.Table({mode: "", "tokens": "d", **columns}, first_width=10)
    speedups = []
    for name in arguments.layers:
        layer, peer = LAYERS[name], None
        weights = layer.weights(mode)
        experts = layer.experts(mode, weights)
        if not (arguments.no_peer or harness.is_dry_run()):
            from benchmarks.humming_layer import HummingMoe

            peer = HummingMoe(*layer.peer_gemms(mode, weights), mode, layer.expert_map())
            peer.compile(map(layer.rows, arguments.tokens))
        for tokens in arguments.tokens:
            if arguments.warm and peer:
                warm(layer, peer, tokens)
                continue
            times = measure(layer, experts, peer, tokens, arguments.seconds)
            ours, gemms, best = times.pop("layer"), times.pop("GEMMs"), min(times.values(), default=None)
            speedups += [best / ours] if peer else []
            settings = ", ".join(f"{setting} {times[setting]:.1f}" for setting in sorted(times, key=times.get))
            table.row(name, tokens, ours, gemms, best, best and best / ours, settings)
    if speedups:
        print(f"\n{mode}: {harness.geometric_mean(speedups):.2f}x in geometric mean, {min(speedups):.2f}x at worst")
    print()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--modes", nargs="+", choices=MODES, default=list(MODES))
    parser.add_argument("--layers", nargs="+", choices=LAYERS, default=list(LAYERS))
    parser.add_argument("--tokens", nargs="+", type=int, default=TOKENS)
    parser.add_argument("--seconds", type=float, default=0.05, help="GPU time for each figure")
    parser.add_argument("--no-peer", action="store_true")
    parser.add_argument("--warm", action="store_true", help="time nothing: only fill Humming's compile cache")
    arguments = parser.parse_args()
    print(f"{harness.card()}. Microseconds; the speed-up is over Humming's layer in its best setting.\n")
    for mode in arguments.modes:
        run_mode(mode, arguments)


if __name__ == "__main__":
    main()
