"""The layer of examples/decoder_layer.py, of ratio 4, on one of 8 ranks: python -m benchmarks.decoder_layer

It runs in one CUDA graph, with weights from device memory and no all-reduce. Up to 128 tokens are one for each request,
and more are one request's prefill; all end at 8192 tokens of context. A step's time is how much shorter the graph is
without it, since neighbouring kernels overlap. `--batch-invariant` times the whole layer in both modes instead.
"""

import argparse
from collections.abc import Callable
from functools import partial
from types import SimpleNamespace
from typing import Any
from unittest import mock

import torch

import dsv4_cute as dc
from benchmarks import harness
from dsv4_cute.ops.common.invariance import batch_invariance
from examples import decoder_layer as example
from testkit.inputs import normal, random_experts
from testkit.layer import CONTEXT, E4M3, MODELS, RANKS, TOP_K, Model, random_layer

COPIES = 4


def filled_cache(batch: int) -> example.Cache:
    device = harness.device()
    cache = example.Cache(batch, CONTEXT, 4, device)
    cache.state.zero_(), cache.key_state.zero_()
    for pages in cache.window, cache.entries, cache.keys:
        store, width = (dc.store_indexer_keys, 128) if pages is cache.keys else (dc.store_kv, 512)
        slots = torch.arange(len(pages) * example.PAGE, dtype=torch.int32, device=device)
        store(pages, normal(len(slots), width, device=device), slots)
    return cache


def steps_of(layer: Callable[[], Any]) -> list[tuple[partial, Any]]:
    """The layer's calls, each with its result."""
    steps = []

    def record(function: Callable, *arguments: Any, **options: Any) -> Any:
        steps.append((partial(function, *arguments, **options), function(*arguments, **options)))
        return steps[-1][1]

    library = SimpleNamespace(**{name: partial(record, getattr(dc, name)) for name in dc.__all__})
    with (
        mock.patch.multiple(example, dc=library, invariant_product=partial(record, example.invariant_product)),
        mock.patch.object(torch, "mm", partial(record, torch.mm)),
    ):
        layer()
    return steps


def floor(call: partial, result: Any, model: Model, batch: int) -> float:
    """The longer of moving the step's operands once, and of its arithmetic. A cache counts as far as it is read."""
    name, (first, second, *_) = call.func.__name__, (*call.args, None)
    operands = [*call.args, *(result if isinstance(result, tuple) else [result])]
    tensors = [each for each in operands if isinstance(each, torch.Tensor)]
    moved = sum(each.nbytes for each in tensors if name == "indexer_queries" or each.shape[1:2] != (example.PAGE,))
    if name == "fp8_linear":
        return harness.floor_microseconds(moved + second.values.nbytes, 2 * len(first) * second.values.numel(), E4M3)
    if name in ("mm", "invariant_product", "route_tokens"):
        return harness.floor_microseconds(moved, 2 * len(first) * second.numel())
    if name == "paged_indexer_topk":
        return harness.floor_microseconds(batch * CONTEXT // 4 * 132, 2 * first.numel() * CONTEXT // 4, E4M3)
    if name == "sparse_attention":
        entries = example.WINDOW + model.picks
        return harness.floor_microseconds(2 * first.nbytes + batch * entries * 584, 4 * first.numel() * entries)
    if name == "run_moe":
        weights, live = 3 * second.intermediate_size * model.hidden, len(call.args[2].unique())
        return harness.floor_microseconds(moved + live * weights * 17 / 32, 2 * len(first) * TOP_K * weights)
    return harness.floor_microseconds(moved)


def requests_of(tokens: int) -> int:
    return tokens if tokens <= 128 else 1


def layer_calls(model: Model, layers: list[example.DecoderLayer], tokens: int) -> list[partial]:
    device, batch = harness.device(), requests_of(tokens)
    positions = torch.arange(CONTEXT - tokens // batch, CONTEXT, device=device).expand(batch, -1)
    step = example.Step(torch.zeros_like(positions), positions, CONTEXT, 4)
    # A large batch's cache exceeds L2 by itself.
    caches = [filled_cache(batch) for _ in layers] if batch <= 16 else [filled_cache(batch)] * len(layers)
    residual = example.first_residual(normal(tokens, model.hidden, device=device))
    return [partial(layer, residual, step, cache) for layer, cache in zip(layers, caches, strict=True)]


def compare_modes(model: Model, layers: list[example.DecoderLayer], token_counts: list[int]) -> None:
    def in_mode(invariant: bool, call: partial) -> example.Residual:
        with batch_invariance(invariant):
            return call()

    table = harness.Table({"tokens": "", "default, us": ".1f", "invariant, us": ".1f", "cost": "+.1%"}, first_width=8)
    for tokens in token_counts:
        calls = layer_calls(model, layers, tokens)
        assert all(in_mode(invariant, calls[0]).y.isfinite().all() for invariant in (False, True))
        contenders = {str(mode): [partial(in_mode, mode, call) for call in calls * 2] for mode in (False, True)}
        default, invariant = harness.compare(contenders, seconds=0.05).values()
        table.row(tokens, default, invariant, invariant / default - 1)


def measure(model: Model, layers: list[example.DecoderLayer], tokens: int, by_step: bool) -> None:
    calls, batch = layer_calls(model, layers, tokens), requests_of(tokens)
    assert calls[0]().y.isfinite().all()
    whole, recorded = harness.microseconds(calls * 2, seconds=0.03), [steps_of(call) for call in calls]
    floors = [floor(call, result, model, batch) for call, result in recorded[0]]

    def time_of(skipped: int) -> float:
        """The two graphs take turns, since the card's drift over a table exceeds the shorter steps."""
        every = [call for steps in recorded for call, _ in steps]
        kept = [call for steps in recorded for index, (call, _) in enumerate(steps) if index != skipped]
        times = harness.compare({"with": every, "without": kept}, seconds=0.01)
        return (times["with"] * len(every) - times["without"] * len(kept)) / len(recorded)

    table = harness.Table({f"{tokens} tokens": "", "floor": ".1f", "us": ".1f"}, first_width=28)
    for index, (call, _) in enumerate(recorded[0] if by_step else []):
        shape = " {} x {}".format(*call.args[1].shape) if call.func is dc.fp8_linear else ""
        table.row(call.func.__name__ + shape, floors[index], time_of(index))
    table.row("the whole layer", sum(floors), whole)
    print()


@torch.inference_mode()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--tokens", type=int, nargs="+", default=[1, 16, 128, 4096])
    parser.add_argument("--no-steps", action="store_true", help="time only the whole layer")
    parser.add_argument("--batch-invariant", action="store_true", help="compare that mode with the default one")
    options = parser.parse_args()
    print(f"{harness.card()}; reads {harness.read_rate() / 1e6:.2f} TB/s")
    for name in options.models:
        model, copies = MODELS[name], 1 if harness.is_dry_run() else COPIES
        sizes = model.experts, model.hidden, model.intermediate // RANKS
        layers = [random_layer(model, random_experts("mxfp4", *sizes, harness.device())[0]) for _ in range(copies)]
        print(f"\n{name}\n")
        if options.batch_invariant or harness.is_dry_run():
            compare_modes(model, layers, options.tokens)
        for tokens in [] if options.batch_invariant else options.tokens:
            measure(model, layers, tokens, by_step=not (options.no_steps or harness.is_dry_run()))


if __name__ == "__main__":
    main()
