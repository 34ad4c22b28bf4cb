"""`route_tokens`, with its product, beside SGLang's: python -m benchmarks.router"""

import argparse
from functools import partial
from unittest import mock

import torch

from benchmarks import dense_peers, harness
from benchmarks.linear import plan_name
from dsv4_cute import jit, route_tokens
from dsv4_cute.ops.router import launch, reference
from testkit.compare import assert_rows_close

MODELS = {"flash": (256, 4096, 1.5), "pro": (384, 7168, 2.5)}  # experts, hidden size, routed scale
TOP_K = 6


def ours(x: torch.Tensor, gate: torch.Tensor, top_k: int, bias: torch.Tensor, scale: float) -> torch.Tensor:
    return route_tokens(x, gate, top_k, bias=bias, scale=scale)[1]


def in_plan(plan: launch.RouterPlan, *arguments: object) -> torch.Tensor:
    with mock.patch.object(launch, "choose", lambda *_: plan):
        return ours(*arguments)


def measure(model: str, tokens: int, options: argparse.Namespace) -> dict[str, float]:
    (experts, hidden, scale), device = MODELS[model], harness.device()
    # Small whole numbers make the logits exact, so that rounding changes no pick.
    x, gate = (torch.randint(-2, 3, (rows, hidden), device=device).bfloat16() for rows in (tokens, experts))
    gate, bias = gate / 128, torch.randn(experts, device=device) / 10
    contenders = {"ours": ours}
    if options.plans:
        gpu = jit.gpu_of(device)
        for estimate, plan in sorted(launch.candidates(gpu, gpu.wgmma, tokens, experts, hidden))[:6]:
            tile = plan_name(plan.product)
            contenders[f"{tile}/{plan.parts}({estimate:.1f})"] = partial(in_plan, plan)
    if not (options.no_peer or harness.is_dry_run()):
        contenders["peer"] = dense_peers.router
    exact = reference.route_tokens(x[-64:], gate, TOP_K, bias, None, None, scale)[1].sort().values
    for route in contenders.values():
        assert_rows_close(route(x, gate, TOP_K, bias, scale)[-64:].sort().values, exact, 1e-3)
    gates = [
        gate.clone() for _ in range(harness.copies_to_exceed_l2(gate.nbytes, most=2 if harness.is_dry_run() else 64))
    ]
    calls = {name: [partial(f, x, each, TOP_K, bias, scale) for each in gates] for name, f in contenders.items()}
    return harness.compare(calls, seconds=0.02)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, nargs="+", default=[1, 16, 128, 1024, 4096])
    parser.add_argument("--no-peer", action="store_true")
    parser.add_argument("--plans", action="store_true", help="also time the plans that were not chosen")
    options = parser.parse_args()
    options.plans |= harness.is_dry_run()
    print(f"{harness.card()}\n")
    columns = {"model": "", "T": "", "us": ".2f", "SGLang": ".1f", "speed-up": ".2f", "other plans": ""}
    table = harness.Table(columns, first_width=6)
    for model in MODELS:
        for tokens in options.tokens:
            times = measure(model, tokens, options)
            mine, peer = times.pop("ours"), times.pop("peer", None)
            others = " ".join(f"{label}={time:.2f}" for label, time in times.items())
            table.row(model, tokens, mine, peer, peer and peer / mine, others)


if __name__ == "__main__":
    main()
