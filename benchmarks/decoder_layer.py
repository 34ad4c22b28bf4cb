"""The layer of examples/decoder_layer.py, of ratio 4, on one of 8 ranks: python -m benchmarks.decoder_layer

It runs in one CUDA graph, with weights from device memory and no all-reduce. Up to 128 tokens are one for each request,
and more are one request's prefill; all end at 8192 tokens of context. A step's time is how much shorter the graph is
without it, since neighbouring kernels overlap. `--batch-invariant` times the whole layer in both modes instead.

The peers' kernels are timed in the same way, each step in its best setting. For "the steps in one graph" both sides
replay the steps on recorded operands, on one stream; the whole layer uses three. The peers' sum is not a server's time:
a server overlaps steps too, fuses some, and adds work of its own.
`--warm` compiles the peers' kernels, in a process for each table.
"""

import argparse
import itertools
import subprocess
import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from types import SimpleNamespace
from typing import Any
from unittest import mock

import torch

import dsv4_cute as dc
from benchmarks import harness
from benchmarks.humming_peer import packed_layer
from dsv4_cute.ops.common.invariance import batch_invariance
from examples import decoder_layer as example
from testkit.inputs import normal, random_experts
from testkit.layer import CONTEXT, E4M3, MODELS, RANKS, TOP_K, Model, random_layer

COPIES = 4
Steps = list[list[harness.Call]]  # for each copy of the layer, its calls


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


def time_of_step(layers: Steps, step: int) -> float:
    """The two graphs take turns, since the card's drift over a table exceeds the shorter steps."""
    every = [call for calls in layers for call in calls]
    kept = [call for calls in layers for index, call in enumerate(calls) if index != step]
    times = harness.compare({"with": every, "without": kept}, seconds=0.01)
    return (times["with"] * len(every) - times["without"] * len(kept)) / len(layers)


def peer_settings(steps: list[tuple[partial, Any]], experts: Any, batch: int) -> list[dict[str, harness.Call]]:
    from benchmarks.layer_peers import LayerPeers

    peers = LayerPeers(experts, batch)
    return [peers.settings(*step) for step in steps]


def best_settings(layers: list[list[dict[str, harness.Call]]]) -> tuple[list[str], Steps]:
    """For each step in turn, the setting that makes the whole graph shortest; and the calls in those settings."""

    def calls_in(names: list[str]) -> Steps:
        return [[step[name] for step, name in zip(steps, names, strict=True)] for steps in layers]

    best = [next(iter(step)) for step in layers[0]]
    for index, step in enumerate(layers[0]):
        if len(step) > 1:
            graphs = {name: calls_in([*best[:index], name, *best[index + 1 :]]) for name in step}
            times = harness.compare({name: list(itertools.chain(*each)) for name, each in graphs.items()}, 0.01)
            best[index] = min(times, key=times.get)
    return best, calls_in(best)


def measure(
    model: Model, layers: list[example.DecoderLayer], peer_experts: list[Any], tokens: int, by_step: bool
) -> None:
    calls, batch = layer_calls(model, layers, tokens), requests_of(tokens)
    assert calls[0]().y.isfinite().all()
    recorded, settings = [], []
    # One copy at a time, since they may share a cache, which each rewrites.
    for call, experts in itertools.zip_longest(calls, peer_experts):
        recorded.append(steps_of(call))
        settings += [peer_settings(recorded[-1], experts, batch)] if experts else []
    ours, floors = [[call for call, _ in steps] for steps in recorded], [floor(*s, model, batch) for s in recorded[0]]
    names, theirs = best_settings(settings) if settings else ([""] * len(floors), None)

    columns = {f"{tokens} tokens": "", "floor": ".1f", "ours": ".1f", "peers": ".1f", "speed-up": ".2f", "whose": ""}
    table = harness.Table(columns, first_width=28)
    for index, call in enumerate(ours[0] if by_step else []):
        shape = " {} x {}".format(*call.args[1].shape) if call.func is dc.fp8_linear else ""
        times = time_of_step(ours, index), theirs and time_of_step(theirs, index)
        table.row(call.func.__name__ + shape, floors[index], *times, None, names[index])
    graphs = {"whole": calls * 2, "ours": list(itertools.chain(*ours)) * 2}
    graphs |= {"peers": list(itertools.chain(*theirs)) * 2} if theirs else {}
    times = harness.compare(graphs, seconds=0.03)
    our_sum, their_sum = times["ours"] * len(floors), theirs and times["peers"] * len(floors)
    table.row("the steps in one graph", sum(floors), our_sum, their_sum, theirs and their_sum / our_sum, None)
    table.row("the whole layer", sum(floors), times["whole"], None, None, None)
    print()


def random_layers(model: Model, copies: int, with_peers: bool) -> tuple[list[example.DecoderLayer], list[Any]]:
    """Our layers, and their routed experts as Humming holds them."""
    layers, peer_experts = [], []
    for _ in range(copies):
        sizes = model.experts, model.hidden, model.intermediate // RANKS
        experts, weights = random_experts("mxfp4", *sizes, harness.device())
        layers.append(random_layer(model, experts))
        if with_peers:
            from benchmarks.humming_layer import HummingMoe

            peer_experts.append(HummingMoe(*(packed_layer("mxfp4", each) for each in weights), "mxfp4", None))
    return layers, peer_experts


def warm_peers(cases: list[tuple[str, int]], jobs: int) -> None:
    """Have the peers compile into their disk caches, and check their results."""
    if len(cases) == 1:
        ((name, tokens),) = cases
        layers, (experts,) = random_layers(MODELS[name], 1, with_peers=True)
        peer_settings(steps_of(layer_calls(MODELS[name], layers, tokens)[0]), experts, requests_of(tokens))
        print(f"{name}, {tokens} tokens: the peers are ready, and agree")
        return
    script = [sys.executable, "-m", "benchmarks.decoder_layer", "--warm"]
    commands = [[*script, "--models", name, "--tokens", str(tokens)] for name, tokens in cases]
    with ThreadPoolExecutor(jobs) as pool:
        list(pool.map(subprocess.check_call, commands))


@torch.inference_mode()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--tokens", type=int, nargs="+", default=[1, 16, 128, 4096])
    parser.add_argument("--no-steps", action="store_true", help="time only the whole layer")
    parser.add_argument("--no-peer", action="store_true")
    parser.add_argument("--batch-invariant", action="store_true", help="compare that mode with the default one")
    parser.add_argument("--warm", action="store_true", help="time nothing: only fill the peers' compile caches")
    parser.add_argument("--jobs", type=int, default=4, help="processes for --warm; one may hold 16 GiB")
    options, is_dry = parser.parse_args(), harness.is_dry_run()
    if options.warm and not is_dry:
        return warm_peers(list(itertools.product(options.models, options.tokens)), options.jobs)

    with_peers = not (options.no_peer or options.batch_invariant or is_dry)
    print(f"{harness.card()}; microseconds; the card reads {harness.read_rate() / 1e6:.2f} TB/s")
    if with_peers:
        print("The sum of the peers' kernels is not a server's time. A step with no peer counts ours on both sides.")
    for name in options.models:
        model = MODELS[name]
        layers, peer_experts = random_layers(model, 1 if is_dry else COPIES, with_peers)
        print(f"\n{name}\n")
        if options.batch_invariant or is_dry:
            compare_modes(model, layers, options.tokens)
        for tokens in [] if options.batch_invariant else options.tokens:
            measure(model, layers, peer_experts, tokens, by_step=not (options.no_steps or is_dry))


if __name__ == "__main__":
    main()
