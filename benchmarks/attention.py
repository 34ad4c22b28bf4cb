"""Attention and the operations around it, beside FlashMLA and SGLang: `python -m benchmarks.attention`.

FlashMLA reads the caches that `store_kv` wrote, and its time includes SGLang's norm and turns, which ours does itself.
"error" is the largest of the last queries' heads, against float64 on the stored values.
"""

import argparse
import functools
import itertools
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple
from unittest import mock

import torch

import dsv4_cute as dc
from benchmarks import attention_peers as peers
from benchmarks import harness
from benchmarks.sglang_kernels import sglang_kernels
from dsv4_cute.ops.attention import api
from testkit.attention import empty_cache, exact_attention, read_entries
from testkit.compare import assert_rows_close, row_errors
from testkit.inputs import normal

WINDOW, EPS, PREFILL, BOUND = 128, 1e-6, 4096, 8e-3
REQUESTS, REQUEST_PAGES = 768, 64  # in decode each request has 16K tokens: 4096 compressed entries, in scattered pages
TOKENS = 1, 16, 128, 4096
Calls = list[Callable[[], Any]]


class Case(NamedTuple):
    contenders: dict[str, Calls]  # "ours", and perhaps "peer"
    nbytes: int  # that must pass through device memory
    exact: torch.Tensor | None = None  # the last rows of the first call's result


@functools.cache
def rope() -> torch.Tensor:
    return dc.rope_table(32768, 160_000, yarn_factor=16, device=harness.device())


@functools.cache
def random_cache(pages: int, page_entries: int) -> torch.Tensor:
    cache, entries = empty_cache(pages, page_entries, harness.device()), normal(16384, 512, device=harness.device())
    for slots in torch.arange(pages * page_entries, device=cache.device).split(len(entries)):
        dc.store_kv(cache, entries[: len(slots)], slots)
    return cache


def rotation(nbytes: int, most: int = 256) -> int:
    """How many inputs of this size to go through: enough to exceed L2, and to hide the graph's own launch."""
    return 1 if harness.is_dry_run() else max(12, harness.copies_to_exceed_l2(nbytes, most))


def sorted_picks(rows: int, among: int, picks: int) -> torch.Tensor:
    return torch.rand(rows, among, device=harness.device()).topk(picks).indices.sort().values


def attention_case(
    q: torch.Tensor, caches: list[torch.Tensor], lists: list[Any], peer: Callable[..., Any] | None, with_turns: bool
) -> tuple[dict[str, Calls], torch.Tensor]:
    """`lists` has both lists of slots for each call. `peer` makes FlashMLA's call from the lengths and the sink."""
    sink, positions = torch.randn(q.shape[1], device=q.device), 16384 + torch.arange(len(q), device=q.device)
    lengths = [torch.full_like(slots[:, 0], slots.shape[1]) for slots in lists[0]]
    options = {"sink": sink, "eps": EPS, "rope": rope(), "positions": positions}
    both = {"lengths": lengths[0], "extra_cache": caches[1], "extra_lengths": lengths[1], "out": torch.empty_like(q)}
    ours = [partial(dc.sparse_attention, q, caches[0], a, extra_slots=b, **both, **options) for a, b in lists]
    last = [read_entries(cache, slots[-1].long()) for cache, slots in zip(caches, lists[0], strict=True)]
    in_order = [(entries, torch.arange(len(entries), device=q.device)[None], None) for entries in last]
    exact = exact_attention(q[-1:], in_order, **options | {"positions": positions[-1:]})
    if peer is None:
        return {"ours": ours}, exact
    attend, staged = peer(lengths, sink), peers.padded(q, 1)
    calls = [partial(attend, slots=a, extra_slots=b) for a, b in lists]
    if with_turns:
        turns = peers.as_complex(rope())
        theirs = [partial(peers.between_turns, call, q, staged, turns, positions) for call in calls]
        assert_rows_close(theirs[0]()[-1:], exact, 2 * BOUND)
    else:
        theirs = [partial(call, staged) for call in calls]
        assert_rows_close(theirs[0]()[-1:, : q.shape[1]], exact_attention(q[-1:], in_order, sink=sink), 2 * BOUND)
    return {"ours": ours, "peer": theirs}, exact


def decode(heads: int, picks: int, batch: int, with_peers: set[str]) -> Case:
    device, caches = harness.device(), [random_cache(REQUESTS, 256), random_cache(REQUESTS * REQUEST_PAGES, 64)]
    nbytes = batch * (WINDOW + picks) * 584
    calls = rotation(nbytes)
    copies = min(calls, REQUESTS // batch)
    requests = torch.arange(copies * batch, device=device)
    window = requests[:, None] * 256 + 77 + torch.arange(WINDOW, device=device)
    table = torch.randperm(REQUESTS * REQUEST_PAGES, device=device).view(REQUESTS, -1)[requests]
    picked = sorted_picks(len(requests), REQUEST_PAGES * 64, picks)
    extra = table.gather(1, picked // 64) * 64 + picked % 64
    lists = list(zip(window.int().split(batch), extra.int().split(batch), strict=True)) * -(-calls // copies)
    q, peer = normal(batch, heads, 512, device=device), partial(peers.decoder, caches)
    contenders, exact = attention_case(
        q, caches, lists, peer if "flashmla" in with_peers else None, "sglang" in with_peers
    )
    return Case(contenders, nbytes + 2 * q.nbytes, exact)


def prefill(heads: int, picks: int, with_peers: set[str]) -> Case:
    """The last chunk of a 32K prompt. Ours reads the FP8 caches, and FlashMLA a bf16 copy of them."""
    device, caches = harness.device(), [random_cache(17, 256), random_cache(128, 64)]
    window = torch.arange(PREFILL, device=device)[:, None] + torch.arange(WINDOW, device=device)
    lists, q = (window.int(), sorted_picks(PREFILL, 8192, picks).int()), normal(PREFILL, heads, 512, device=device)

    def peer(lengths: list[torch.Tensor], sink: torch.Tensor) -> Callable[..., torch.Tensor]:
        entries = [read_entries(cache, torch.arange(cache.shape[:2].numel(), device=device)) for cache in caches]
        slots = torch.cat([lists[1] + len(entries[0]), lists[0]], dim=1)
        attend = peers.prefiller(torch.cat(entries).bfloat16(), slots, sink)
        return lambda q, **_: attend(q)

    contenders, exact = attention_case(
        q, caches, [lists] * 2, peer if "flashmla" in with_peers else None, "sglang" in with_peers
    )
    return Case(contenders, 2 * q.nbytes + sum(each.nbytes for each in (*caches, *lists)), exact)


def inputs_like(x: torch.Tensor) -> list[torch.Tensor]:
    """Small activations stay in L2, as in a real model."""
    return [x.clone() if x.nbytes >= 2**23 else x for _ in range(rotation(x.nbytes, most=32))]


def store(tokens: int, with_peers: set[str]) -> Case:
    device = harness.device()
    kv, weight, cache = normal(tokens, 512, device=device), normal(512, device=device), empty_cache(16, 256, device)
    slots, positions = torch.arange(tokens, device=device).int(), 5000 + torch.arange(tokens, device=device)
    options = {"eps": EPS, "weight": weight, "rope": rope(), "positions": positions}
    contenders = {"ours": [partial(dc.store_kv, cache, each, slots, **options) for each in inputs_like(kv)]}
    if "sglang" in with_peers:
        their_cache, write = empty_cache(16, 256, device), sglang_kernels("dsv4.elementwise").fused_k_norm_rope_flashmla
        arguments = weight, EPS, peers.as_complex(rope()), positions, slots, peers.whole_pages(their_cache), 256
        contenders["peer"] = [partial(write, each, *arguments) for each in inputs_like(kv)]
        # What SGLang wrote gives the same answer, but for the few values that it rounds the other way.
        contenders["ours"][0](), contenders["peer"][0]()
        q = normal(1, 8, 512, device=device)
        assert_rows_close(*(dc.sparse_attention(q, each, slots[None]) for each in (their_cache, cache)), 2 * BOUND)
    return Case(contenders, kv.nbytes + 584 * tokens)


def queries(tokens: int, with_peers: set[str]) -> Case:
    device = harness.device()
    q, weights = normal(tokens, 64, 128, device=device), normal(tokens, 64, device=device)
    positions, scale = 5000 + torch.arange(tokens, device=device), 8192**-0.5
    options = {"rope": rope(), "positions": positions, "hadamard": True, "scale": scale}
    contenders = {"ours": [partial(dc.indexer_queries, each, weights, **options) for each in inputs_like(q)]}
    if "sglang" in with_peers:
        theirs, turns = sglang_kernels("dsv4.elementwise").fused_q_indexer_rope_hadamard_quant, peers.as_complex(rope())
        contenders["peer"] = [partial(theirs, each, weights, scale, turns, positions) for each in inputs_like(q)]
    return Case(contenders, 3 * q.numel())


def compress(ratio: int, width: int, tokens: int, with_peers: set[str]) -> Case:
    """Decode is that many requests at successive positions, the first closing a group. Prefill is one request."""
    device, is_decode, overlap = harness.device(), tokens < PREFILL, 2 if ratio == 4 else 1
    rows, batch, channels = torch.arange(tokens, device=device), tokens if is_decode else 1, overlap * width
    requests, positions = (rows, 8191 + rows) if is_decode else (0 * rows, 8192 - tokens + rows)
    # The state holds each request's last `overlap` groups, a page for each.
    groups = torch.arange(9000 // ratio, device=device)
    last = (positions[-batch:] // ratio)[:, None]
    table = torch.where(
        (groups <= last) & (groups > last - overlap), rows[:batch, None] * overlap + groups % overlap, -1
    )
    slots, entry_positions = torch.where((positions + 1) % ratio == 0, rows // ratio, -1), positions // ratio * ratio
    projected, ape = torch.randn(tokens, 2 * channels, device=device), torch.randn(ratio, channels, device=device)
    state = torch.randn(batch * overlap, ratio, 2 * channels, device=device)
    options = {"eps": EPS, "weight": torch.randn(width, device=device), "rope": rope(), "positions": entry_positions}
    if width == 512:
        cache, write = empty_cache(tokens * ratio // 256 + 2, 256 // ratio, device), dc.store_kv
    else:
        cache = torch.zeros(tokens // 64 + 2, 64, 1, 132, dtype=torch.uint8, device=device)
        write = partial(dc.store_indexer_keys, hadamard=True)

    def ours(projected: torch.Tensor, state: torch.Tensor) -> None:
        write(cache, dc.compress_kv(projected, ape, state, table, requests, positions), slots, **options)

    if is_decode:
        operands = [(projected, state.clone()) for _ in range(rotation(state.nbytes))]
    else:
        operands = [(each, state) for each in inputs_like(projected)]
    contenders = {"ours": [partial(ours, *each) for each in operands]}
    if "sglang" in with_peers:
        theirs = peers.compressor(ratio, width, tokens, is_decode, peers.as_complex(rope()))
        contenders["peer"] = [partial(theirs, *each, peers.whole_pages(cache)) for each in operands]
    return Case(contenders, projected.nbytes)


def cases(options: argparse.Namespace) -> Iterator[tuple[str, str, Callable[[set[str]], Case]]]:
    """Each case's set, for the means; its name; and what makes it."""
    for heads, picks in itertools.product(options.heads, options.picks):
        size, name = "8 and 16" if heads <= 16 else "64 and 128", f"{heads} heads, 128 + {picks}"
        for batch in options.batch if "decode" in options.parts else ():
            yield f"decode, {size} heads", f"decode {batch}, {name}", partial(decode, heads, picks, batch)
        if "prefill" in options.parts:
            yield f"prefill, {size} heads", f"prefill, {name}", partial(prefill, heads, picks)
    for tokens in TOKENS if "rows" in options.parts else ():
        yield "store_kv", f"store_kv {tokens}", partial(store, tokens)
        yield "indexer_queries", f"indexer_queries {tokens}", partial(queries, tokens)
        for ratio, width in (4, 512), (4, 128), (128, 512):
            yield (
                "compress_kv",
                f"compress {tokens}, {ratio} to 1, d = {width}",
                partial(compress, ratio, width, tokens),
            )


def time_splits(case: Case, counts: list[int]) -> list[float]:
    """Our time with each query shared among so many blocks, whatever the plan says."""
    plan, times = api.plan_attention, []
    for count in counts:
        with mock.patch.object(api, "plan_attention", lambda *sizes, n=count: plan(*sizes)._replace(splits=n)):
            times.append(harness.microseconds(case.contenders["ours"], seconds=0.005))
    return times


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=(parts := ["decode", "prefill", "rows"]), default=parts)
    parser.add_argument("--heads", nargs="+", type=int, default=[8, 16, 64, 128])
    parser.add_argument("--picks", nargs="+", type=int, default=[512, 1024], help="compressed entries for a query")
    parser.add_argument("--batch", nargs="+", type=int, default=[1, 16, 64, 256])
    parser.add_argument("--splits", nargs="+", type=int, default=[], help="also time decode on clusters of these sizes")
    parser.add_argument("--no-sglang", action="store_true", help="FlashMLA alone: SGLang takes a minute to compile")
    parser.add_argument("--no-peer", action="store_true", help="leave out FlashMLA and SGLang")
    options = parser.parse_args()
    with_peers = set() if options.no_peer or harness.is_dry_run() else {"flashmla", "sglang"}
    with_peers -= {"sglang"} if options.no_sglang else set()
    torch.manual_seed(0)
    print(f"{harness.card()}; microseconds; the card reads {harness.read_rate() / 1e6:.2f} TB/s")
    columns = {"case": "", "ours": ".1f", "peer": ".1f", "speed-up": ".2f", "TB/s": ".2f", "error": ".1e"}
    table = harness.Table(columns | {f"split {count}": ".1f" for count in options.splits}, 36)
    ratios: dict[str, list[float]] = {}
    wrong = []
    for group, name, make in cases(options):
        case = make(with_peers)
        error = None if case.exact is None else float(row_errors(case.contenders["ours"][0]()[-1:], case.exact).max())
        wrong += [name] if error and error > BOUND else []
        times = harness.compare(case.contenders, seconds=0.02)
        ratio = times["peer"] / times["ours"] if "peer" in times else None
        ratios.setdefault(group, []).extend([ratio] if ratio else [])
        splits = time_splits(case, options.splits) if name.startswith("decode") else [None] * len(options.splits)
        table.row(name, times["ours"], times.get("peer"), ratio, case.nbytes / times["ours"] / 1e6, error, *splits)
    for group, each in ratios.items():
        if each:
            print(f"{group}: geometric mean {harness.geometric_mean(each):.2f}, least {min(each):.2f}")
    assert not wrong, f"over the error bound: {'; '.join(wrong)}"


if __name__ == "__main__":
    main()
