"""Time and memory of each operation at 8192 tokens and at ten times as many, at V4-Flash's sizes.

    python -m benchmarks.scaling

Memory is the peak that a call allocates, its result included. The expert layer is one of 8 expert-parallel ranks.
The indexer's queries see 2048 keys at either size, so that its work too grows tenfold. Attention has a rank's 8
heads and 128 + 512 entries for a query; a second table gives it ever longer contexts to pick those from.
"""

import argparse
import functools
from collections.abc import Callable, Iterator

import torch

import dsv4_cute as dc
from benchmarks import harness
from benchmarks.gemm_cases import MODES, TOP_K, Gemm, random_weights
from testkit.attention import empty_cache
from testkit.compare import assert_rows_close
from testkit.inputs import V4, integers, mhc_parameters, normal, whole_keys, whole_queries
from testkit.linear import random_weight
from testkit.quantized import fields

USUAL, TOKENS = 8192, 81_920
HIDDEN, INTERMEDIATE, LOCAL_EXPERTS, ALL_EXPERTS, KEYS = 4096, 2048, 32, 256, 2048
HEADS, WINDOW, PICKS = 8, 128, 512

Operation = tuple[str, Callable[..., object], list[torch.Tensor]]  # a name, a function, and its inputs by token


def operations(device: torch.device) -> Iterator[Operation]:
    x = normal(TOKENS, HIDDEN, device=device)
    ids, shares = integers(0, ALL_EXPERTS - 1, TOKENS, TOP_K, device=device), torch.rand(TOKENS, TOP_K, device=device)
    expert_map = torch.arange(ALL_EXPERTS, device=device)  # entries past the local experts name none
    for mode in "nvfp4", "mxfp4-fp8":
        gate_up, down = (
            dc.pack_weights(random_weights(mode, Gemm("", LOCAL_EXPERTS, n, k), device), compute=MODES[mode].compute)
            for n, k in ((2 * INTERMEDIATE, HIDDEN), (HIDDEN, INTERMEDIATE))
        )
        experts = dc.Experts(gate_up, down, V4)
        yield f"run_moe, {mode}", functools.partial(moe, experts, expert_map), [x, ids, shares]
        shared = dc.pack_weights(random_weights(mode, Gemm("", 1, HIDDEN, HIDDEN), device), compute=experts.compute)
        yield f"run_grouped_gemm, {mode}", functools.partial(dc.run_grouped_gemm, weights=shared, swiglu=V4), [x]
    yield "quantize_nvfp4", dc.quantize_nvfp4, [x]

    X, parameters = normal(TOKENS, 4, HIDDEN, device=device), mhc_parameters(HIDDEN, device)
    yield "mhc_pre", lambda X: dc.mhc_pre(X, *parameters)[0], [X]
    block = [x, X, *dc.mhc_pre(X, *parameters)[1:]]
    yield "mhc_post", dc.mhc_post, block
    yield "mhc_post_pre", lambda *block: dc.mhc_post_pre(*block, *parameters)[1], block
    yield "fp8_linear", functools.partial(dc.fp8_linear, weight=random_weight(1536, HIDDEN, device)), [x]
    gate = normal(ALL_EXPERTS, HIDDEN, device=device) / HIDDEN**0.5
    yield "route_tokens", lambda x: dc.route_tokens(x, gate, TOP_K)[1], [x]  # the weights: near picks may swap

    keys, queries = whole_keys(KEYS, device), list(whole_queries(TOKENS, heads=64, device=device))
    yield "indexer_topk", lambda q, weights: dc.indexer_topk(q, keys, weights, 512), queries
    q = normal(TOKENS, 64, 128, device=device)
    yield "indexer_queries", lambda *inputs: dc.indexer_queries(*inputs, hadamard=True)[0], [q, queries[1]]

    # Ten requests, so that each tenth of the tokens can run alone.
    rows, state = torch.arange(TOKENS, device=device), torch.empty(TOKENS // 64, 64, 2048, device=device)
    fixed = torch.randn(4, 1024, device=device), state, rows[: len(state)].view(-1, USUAL // 64)
    inputs = [torch.randn(TOKENS, 2048, device=device), rows // USUAL, rows % USUAL]
    closing = slice(3, None, 4)  # the other rows are not written
    yield "compress_kv", lambda projected, *places: dc.compress_kv(projected, *fixed, *places)[closing], inputs
    yield "sparse_attention", *attention(TOKENS, TOKENS, device)


def attention(
    tokens: int, context: int, device: torch.device
) -> tuple[Callable[..., torch.Tensor], list[torch.Tensor]]:
    """For the last tokens of a context, with picks from all of its compressed entries."""
    caches = []
    for entries in context, context // 4:
        caches.append(empty_cache(entries // 64, 64, device))
        dc.store_kv(caches[-1], normal(entries, 512, device=device), torch.arange(entries, device=device))
    options = {"extra_cache": caches[1], "eps": 1e-6, "rope": dc.rope_table(context, 160_000, device=device)}

    def attend(q: torch.Tensor, positions: torch.Tensor, window: torch.Tensor, picks: torch.Tensor) -> torch.Tensor:
        return dc.sparse_attention(q, caches[0], window, extra_slots=picks, positions=positions, **options)

    positions = torch.arange(context - tokens, context, dtype=torch.int32, device=device)
    window = positions[:, None] - torch.arange(WINDOW, dtype=torch.int32, device=device)
    picks = integers(0, context // 4 - 1, tokens, PICKS, device=device)
    return attend, [normal(tokens, HEADS, 512, device=device), positions, window, picks]


def moe(experts: dc.Experts, expert_map: torch.Tensor, x: torch.Tensor, *routing: torch.Tensor) -> torch.Tensor:
    return dc.run_moe(x, experts, *routing, expert_map=expert_map)


def last_rows_and_peak(call: Callable[[], object]) -> tuple[torch.Tensor, int]:
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    result = call()
    peak = torch.cuda.max_memory_allocated() - before
    rows = (result if isinstance(result, torch.Tensor) else fields(result)[0])[-USUAL:].flatten(1)
    return rows.clone() if rows.is_floating_point() else rows.sort().values, peak


def print_long_contexts(device: torch.device) -> None:
    table = harness.Table(
        {"context": ",", f"{USUAL} queries, us": ".0f", "bytes beyond the result": ""}, first_width=10
    )
    for context in USUAL, 10 * USUAL, 128 * USUAL:
        attend, inputs = attention(USUAL, context, device)
        call = functools.partial(attend, *inputs)
        rows, peak = last_rows_and_peak(call)
        assert rows.isfinite().all()
        table.row(context, harness.microseconds([call] * 4, seconds=0.03), peak - rows.nbytes)


def main() -> None:
    argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter).parse_args()
    device = harness.device()
    print(harness.card())
    times = {f"{USUAL}, us": ".0f", f"{TOKENS}, us": ".0f", "time ratio": ".2f"}
    table = harness.Table({"operation": "", **times, f"{TOKENS}, MiB": ".0f", "memory ratio": ".2f"}, first_width=28)
    for name, function, inputs in operations(device):
        # The ten parts take turns, so the usual size too reads its inputs from memory and not from L2.
        parts = [functools.partial(function, *part) for part in zip(*(t.split(USUAL) for t in inputs), strict=True)]
        whole = functools.partial(function, *inputs)
        (alone, usual_peak), (together, peak) = last_rows_and_peak(parts[-1]), last_rows_and_peak(whole)
        assert_rows_close(together[-len(alone) :], alone, 4e-3)
        usual, tenfold = harness.compare({"usual": parts, "tenfold": [whole]}, seconds=0.03).values()
        table.row(name, usual, tenfold, tenfold / usual, peak / 2**20, peak / max(usual_peak, 1))
    print()
    print_long_contexts(device)


if __name__ == "__main__":
    main()
