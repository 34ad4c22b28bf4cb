"""`fp8_linear` of bf16 rows on V4's projections, beside SGLang's quantizer and DeepGEMM.

python -m benchmarks.linear
"""

import argparse
from functools import partial
from unittest import mock

import torch

from benchmarks import dense_peers, harness
from dsv4_cute import Fp8Weight, fp8_linear, jit
from dsv4_cute.ops.linear import plans
from testkit.compare import assert_rows_close
from testkit.linear import exact_linear, random_rows, random_weight

# Groups, and the weight rows and columns of each.
MATRICES = {
    "flash.wq_a+wkv": (1, 1536, 4096),
    "flash.indexer.wq_b": (1, 8192, 1024),
    "flash.wq_b/tp1": (1, 32768, 1024),
    "flash.wo_b/tp1": (1, 4096, 8192),
    "flash.shared.w13/tp1": (1, 4096, 4096),
    "flash.wq_b/tp8": (1, 4096, 1024),
    "flash.shared.w13/tp8": (1, 512, 4096),
    "flash.shared.w2/tp8": (1, 4096, 256),
    "pro.wq_a+wkv": (1, 2048, 7168),
    "pro.indexer.wq_b": (1, 8192, 1536),
    "pro.wo_b/tp1": (1, 7168, 16384),
    "pro.wo_b/tp8": (1, 7168, 2048),
    "pro.shared.w13/tp8": (1, 768, 7168),
    "pro.shared.w2/tp8": (1, 7168, 384),
    "flash.wo_a/tp8": (1, 1024, 4096),
    "flash.wo_a/tp1": (8, 1024, 4096),
}


def rotating_weights(rows: int, columns: int) -> list[Fp8Weight]:
    first = random_weight(rows, columns, harness.device())
    copies = harness.copies_to_exceed_l2(first.values.nbytes, most=2 if harness.is_dry_run() else 128)
    weights = [Fp8Weight(first.values.clone(), None, first.block_scales.clone()) for _ in range(copies)]
    return weights * -(-12 // copies)  # enough calls to hide the graph's own launch


def in_plan(plan: plans.Plan, x: torch.Tensor, weight: Fp8Weight, out: torch.Tensor) -> torch.Tensor:
    with mock.patch.object(plans, "choose", lambda *_: plan):
        return fp8_linear(x, weight, out=out)


def plan_name(plan: plans.Plan) -> str:
    settings = dict(plan.spec.settings)
    if plan.is_skinny or plan.is_resident:
        return f"skinny{plan.warps}" if plan.is_skinny else "resident"
    return "{tokens}x{rows}x{stages}".format_map(settings) + "m" * settings["multicast"]


def other_plans(tokens: int, groups: int, rows: int, columns: int) -> dict[str, plans.Plan]:
    """By name and split: every plan, and the chosen one without its prefetch."""
    device = harness.device()
    gpu, shape = jit.gpu_of(device), plans.Shape(tokens, groups, rows, columns // 128, False, True, False)
    named = {f"{plan_name(plan)}/{plan.split}": plan for plan in plans.all_plans(gpu, gpu.wgmma, shape)}
    return named | {"no prefetch": plans.choose(gpu, gpu.wgmma, shape, device)._replace(early_k_tiles=0)}


def measure(name: str, tokens: int, weights: list[Fp8Weight], options: argparse.Namespace) -> dict[str, float]:
    groups, rows, columns = MATRICES[name]
    weights = weights[:12] if tokens > 1024 else weights  # the arithmetic then hides where the weights come from
    x = random_rows(tokens, *[groups] * (groups > 1), columns, device=harness.device())
    out = x.new_empty(tokens, groups * rows)
    calls = {"ours": [partial(fp8_linear, x, weight, out=out) for weight in weights]}
    if options.plans:
        for label, plan in other_plans(tokens, groups, rows, columns).items():
            calls[label] = [partial(in_plan, plan, x, weight, out) for weight in weights]
    if not (options.no_peer or harness.is_dry_run()):
        calls["peer"] = [dense_peers.linear(x, weight, out) for weight in weights]
    exact = exact_linear(x[-64:], weights[0])
    for label, each in calls.items():
        out.zero_()
        assert_rows_close(each[0]()[-64:], exact, 0.08 if label == "peer" else 6e-3)  # its scales round otherwise
    return harness.compare(calls, seconds=0.003 if options.plans else 0.03)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, nargs="+", default=[1, 16, 128, 4096])
    parser.add_argument("--only", default="", help="the matrices whose names hold this text")
    parser.add_argument("--no-peer", action="store_true")
    parser.add_argument("--plans", action="store_true", help="also time the plans that were not chosen")
    options = parser.parse_args()
    if harness.is_dry_run():  # one matrix in all its plans reaches every kernel
        options.plans, options.only = True, "flash.wq_b/tp8"
    print(f"{harness.card()}; reads {harness.read_rate() / 1e6:.2f} TB/s\n")
    columns = {"T": "", "floor": ".1f", "us": ".2f", "DeepGEMM": ".1f", "speed-up": ".2f", "other plans": ""}
    table, ratios = harness.Table({"matrix": "", **columns}, first_width=20), {}
    for name, (groups, rows, columns) in ((name, sizes) for name, sizes in MATRICES.items() if options.only in name):
        weights, count = rotating_weights(groups * rows, columns), groups * rows * columns
        for tokens in options.tokens:
            times = measure(name, tokens, weights, options)
            ours, peer = times.pop("ours"), times.pop("peer", None)
            floor = harness.floor_microseconds(count, 2 * tokens * count, torch.float8_e4m3fn)
            others = " ".join(f"{label}={time:.2f}" for label, time in times.items() if time < 1.3 * ours)
            table.row(name, tokens, floor, ours, peer, peer and peer / ours, others)
            if peer:
                ratios.setdefault(tokens, []).append(peer / ours)
    for tokens, each in ratios.items():
        print(f"{tokens} tokens: {harness.geometric_mean(each):.2f}x, at worst {min(each):.2f}x")


if __name__ == "__main__":
    main()
