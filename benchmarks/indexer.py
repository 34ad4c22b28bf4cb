"""The indexer beside DeepGEMM's scores and SGLang's top-k: `python -m benchmarks.indexer [--no-peer]`.

Both sides read the same bytes and write cache positions for decode. "error" is the largest row error of our scores
against DeepGEMM's, and "same" the share of picks on which the two agree.
"""

import argparse
import functools
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch

from benchmarks import harness, indexer_peers
from dsv4_cute import indexer_topk, paged_indexer_topk
from dsv4_cute.ops.indexer.launch import Keys, launch_scores
from testkit.compare import row_errors
from testkit.indexer import cache_of, random_keys, random_queries

HEADS, K = 64, 1024
Calls = list[Callable[[], torch.Tensor]]


class Case(NamedTuple):
    lengths: torch.Tensor  # of each query
    key_bytes: int
    contenders: dict[str, Calls]  # "ours" and "peer", each also with " scores"


def decode(lengths: torch.Tensor, width: int, with_peer: bool) -> Case:
    """`lengths` is (sequences, queries) on the CPU, and `width` the keys that the block table has room for."""
    device, (batch, queries) = harness.device(), lengths.shape
    used = torch.arange(0, width, 64) < lengths.amax(1, keepdim=True)
    pages = int(used.sum())
    table = torch.zeros(used.shape, dtype=torch.int32).masked_scatter(used, torch.randperm(pages).int()).to(device)
    lengths = lengths.int().to(device)
    ends = lengths.flatten()
    flat_q, weights = random_queries(batch * queries, HEADS, device)
    q = flat_q.view(batch, queries, HEADS, 128)
    first = cache_of(random_keys(pages * 64, device))
    caches = [first.clone() for _ in range(harness.copies_to_exceed_l2(first.nbytes, most=160))]
    caches *= -(-8 // len(caches))
    out = torch.empty(batch * queries, width, device=device)

    def scores(cache: torch.Tensor) -> torch.Tensor:
        launch_scores(flat_q.view(torch.uint8), Keys(cache.flatten(1), block_table=table), weights, out, None, ends)
        return out

    def both(cache: torch.Tensor) -> torch.Tensor:
        return paged_indexer_topk(q, cache, weights, lengths, table, K, physical=True)

    contenders: dict[str, Calls] = {
        "ours scores": [functools.partial(scores, cache) for cache in caches],
        "ours": [functools.partial(both, cache) for cache in caches],
    }
    if with_peer:
        theirs = [indexer_peers.paged_scores(q, cache, weights, lengths, table) for cache in caches]
        row_table = table.repeat_interleave(queries, 0)
        contenders["peer scores"] = theirs
        contenders["peer"] = [indexer_peers.then_top_k(call, ends, row_table, K) for call in theirs]
    return Case(ends, first.nbytes, contenders)


def prefill(ends: torch.Tensor, count: int, with_peer: bool) -> Case:
    """Ours works within the default 64 MiB; "ours scores" and the peer write the whole matrix."""
    device = harness.device()
    (q, weights), keys, ends = (
        random_queries(len(ends), HEADS, device),
        random_keys(count, device),
        ends.int().to(device),
    )
    out = torch.empty(len(ends), count, device=device)

    def scores() -> torch.Tensor:
        ready = Keys(keys.values.view(torch.uint8), keys.scales[:, 0])
        launch_scores(q.view(torch.uint8), ready, weights, out, None, ends)
        return out

    contenders: dict[str, Calls] = {
        "ours scores": [scores] * 2,
        "ours": [lambda: indexer_topk(q, keys, weights, K, ends=ends)] * 2,
    }
    if with_peer:
        theirs = indexer_peers.dense_scores(q, keys, weights, ends)
        table = torch.arange(count // 64, dtype=torch.int32, device=device).repeat(len(ends), 1)
        contenders["peer scores"] = [theirs] * 2
        contenders["peer"] = [indexer_peers.then_top_k(theirs, ends, table, K)] * 2
    return Case(ends, count * 132, contenders)


def uniform_cases(with_peer: bool) -> Iterator[tuple[str, Case]]:
    for batch, keys in (1, 8192), (1, 262144), (16, 32768), (64, 8192), (64, 65536):
        yield f"decode {batch} x {keys}", decode(torch.full((batch, 1), keys), keys, with_peer)
    for keys in 8192, 65536:
        yield f"prefill 4096 x {keys}", prefill(torch.full((4096,), keys), keys, with_peer)


def other_cases(with_peer: bool) -> Iterator[tuple[str, Case]]:
    ragged = torch.logspace(8, 17, 64, base=2).long()[torch.randperm(64), None]
    yield "ragged 64 x 256..131072", decode(ragged, 262144, with_peer)
    yield "speculative 32 x 2 x 16384", decode(torch.tensor([[16383, 16384]] * 32), 16384, with_peer)
    yield "causal 16384 x 4096", prefill(torch.arange(1, 16385) // 4, 4096, with_peer)


def agreement(case: Case) -> tuple[float, float]:
    ours, theirs = (case.contenders[name][0]()[-256:] for name in ("ours scores", "peer scores"))
    unseen = torch.arange(ours.shape[1], device=ours.device) >= case.lengths[-256:, None]
    error = float(row_errors(ours.masked_fill(unseen, 0), theirs.masked_fill(unseen, 0)).max())
    assert error <= 2e-3, f"the scores differ from DeepGEMM's by {error}"
    return error, indexer_peers.check_picks(*(case.contenders[name][0]()[-256:] for name in ("ours", "peer")))


def measure(table: harness.Table, name: str, case: Case) -> float | None:
    checks = agreement(case) if "peer" in case.contenders else (None, None)
    times = harness.compare(case.contenders, seconds=0.05)
    operations = 2 * int(case.lengths.sum()) * HEADS * 128
    floor = harness.floor_microseconds(case.key_bytes, operations, torch.float8_e4m3fn)
    ratio = times["peer"] / times["ours"] if "peer" in times else None
    table.row(
        name, floor, times["ours scores"], times.get("peer scores"), times["ours"], times.get("peer"), ratio, *checks
    )
    return ratio


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--no-peer", action="store_true", help="leave out DeepGEMM and SGLang")
    with_peer = not parser.parse_args().no_peer and not harness.is_dry_run()
    torch.manual_seed(0)
    print(f"{harness.card()}; microseconds, {HEADS} heads, k = {K}")
    times = dict.fromkeys(["floor", "our scores", "DeepGEMM", "ours, both", "with SGLang"], ".1f")
    table = harness.Table({"queries x keys": "", **times, "speed-up": ".2f", "error": ".0e", "same": ".2%"}, 26)
    ratios = [measure(table, name, case) for name, case in uniform_cases(with_peer)]
    for name, case in other_cases(with_peer):
        measure(table, name, case)
    if with_peer:
        print(f"Geometric mean of the first {len(ratios)} speed-ups: {harness.geometric_mean(ratios):.3f}")


if __name__ == "__main__":
    main()
