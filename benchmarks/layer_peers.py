"""The peers' kernels for each step of the example's layer, on the operands that our step got.

Each gets them in its own layout, made here and so not timed, as are its planning calls and the gathered copies of the
caches that it reads in prefill. Each has run once, and agreed with our result, by the time that it is returned.
"""

from functools import partial
from typing import Any

import torch

import dsv4_cute as dc
from benchmarks import attention_peers, dense_peers, indexer_peers
from benchmarks.harness import Call
from benchmarks.humming_layer import HummingMoe
from benchmarks.sglang_kernels import sglang_kernels
from examples.decoder_layer import PAGE
from testkit.attention import empty_cache, read_entries
from testkit.compare import assert_rows_close

Tensor = torch.Tensor
Settings = dict[str, Call]  # the ways in which the peers can do a step, by name
# Row errors between the two sides. Where both round to FP8, they do so with different scales.
BF16, FP8 = 0.02, 0.1


def _checked(name: str, call: Call, ours: Tensor, bound: float) -> Settings:
    assert_rows_close(call()[-64:], ours[-64:], bound)
    return {name: call}


def _index_keys(cache: Tensor, slots: Tensor) -> dc.Fp8Tensor:
    values, scales = cache.flatten(1).split([PAGE * 128, PAGE * 4], dim=1)
    values, scales = (each.unflatten(1, (PAGE, -1))[slots // PAGE, slots % PAGE] for each in (values, scales))
    return dc.Fp8Tensor(values.view(torch.float8_e4m3fn), scales.view(torch.float32))


class LayerPeers:
    """A method for each of our operations, which takes its result and then its arguments."""

    def __init__(self, experts: HummingMoe, batch: int) -> None:
        self.experts, self.batch = experts, batch
        self.pooled: tuple[Tensor, Any] | None = None  # the entries of `compress_kv` and their plan, until stored

    def settings(self, step: partial, result: Any) -> Settings:
        return getattr(self, step.func.__name__)(result, *step.args, **step.keywords)

    def mhc_post_pre(self, ours: Any, *arguments: Tensor) -> Settings:
        """The servers' mHC kernels need TileLang."""
        return {"none: ours": partial(dc.mhc_post_pre, *arguments)}

    def mm(self, ours: Tensor, *arguments: Tensor, **options: Any) -> Settings:
        """One product, as in our layer. SGLang makes three of it."""
        return {"torch, on both sides": partial(torch.mm, *arguments, **options)}

    def fp8_linear(self, ours: Tensor, x: Tensor, weight: dc.Fp8Weight, swiglu: dc.SwiGLU | None = None) -> Settings:
        product = dense_peers.linear(x, weight, x.new_empty(len(x), weight.shape[0]))
        if swiglu is None:
            return _checked("SGLang, DeepGEMM", product, ours, FP8)
        activate, out = sglang_kernels("dsv4.moe").silu_and_mul_clamp, torch.empty_like(ours)
        return _checked("SGLang, DeepGEMM", lambda: activate(product(), out, swiglu.limit) or out, ours, FP8)

    def norm_rope(self, ours: Tensor, x: Tensor, eps: float, weight: Tensor) -> Settings:
        norm, out = sglang_kernels("norm").rmsnorm, torch.empty_like(ours)
        return _checked("SGLang", lambda: norm(x, weight, out, eps) or out, ours, BF16)

    def compress_kv(
        self, ours: Tensor, rows: Tensor, ape: Tensor, state: Tensor, table: Tensor, requests: Tensor, positions: Tensor
    ) -> Settings:
        kernels, (tokens, width), device = sglang_kernels("dsv4.compress"), ours.shape, ours.device
        each, by_request = torch.arange(self.batch, device=device), positions.view(self.batch, -1).long()
        if tokens == self.batch:
            plan = kernels.CompressorDecodePlan.generate_legacy(4, each, by_request[:, 0] + 1)
        else:
            lengths = by_request[:, -1].cpu() + 1, torch.tensor([tokens])
            plan = kernels.CompressorPrefillPlan.generate_legacy(4, each, *lengths, tokens, device)
        # Its state is a ring of a request's last 8 tokens, whose gates are without `ape`.
        first = by_request[:, :1]
        before = (first - 1 - (first - 1 - torch.arange(8, device=device)) % 8).clamp(min=0)
        ring = state[table.gather(1, before // PAGE), before % PAGE]
        ring[..., 2 * width :] -= ape[before % 4]
        operands = ring.view(-1, 4, 4 * width), rows.contiguous(), torch.cat(ape.chunk(2, dim=1)), plan
        pool = partial(kernels.compress_forward, *operands, head_dim=width, compress_ratio=4)
        self.pooled = pool(), plan
        assert_rows_close(self.pooled[0], ours[positions % 4 == 3], BF16)
        return {"SGLang": pool}

    def store_kv(self, _: None, cache: Tensor, kv: Tensor, slots: Tensor, **options: Any) -> Settings:
        places, page = torch.arange(len(kv), device=kv.device), 64 if self.pooled else 256  # SGLang's sizes
        theirs = empty_cache(len(kv) // page + 1, page, kv.device)
        if self.pooled:
            store = self._store_pooled(attention_peers.whole_pages(theirs), places, **options)
        else:
            turn = attention_peers.as_complex(options["rope"]), options["positions"]
            into = places.int(), attention_peers.whole_pages(theirs), page
            write = sglang_kernels("dsv4.elementwise").fused_k_norm_rope_flashmla
            store = partial(write, kv, options["weight"], options["eps"], *turn, *into)
        store()
        assert_rows_close(read_entries(theirs, places[slots >= 0]), read_entries(cache, slots[slots >= 0]), FP8)
        return {"SGLang": store}

    def store_indexer_keys(self, _: None, cache: Tensor, keys: Tensor, slots: Tensor, **options: Any) -> Settings:
        places = torch.arange(len(keys), device=keys.device)
        theirs = cache.new_zeros(len(keys) // PAGE + 1, *cache.shape[1:])
        store = self._store_pooled(theirs.flatten(1), places, **options)
        store()
        stored = _index_keys(theirs, places[slots >= 0]), _index_keys(cache, slots[slots >= 0])
        assert_rows_close(*(each.values.float() * each.scales for each in stored), FP8)
        return {"SGLang": store}

    def _store_pooled(self, pages: Tensor, places: Tensor, eps: float, weight: Tensor, rope: Tensor, **_: Any) -> Call:
        pooled, self.pooled = self.pooled, None
        options = {"norm_weight": weight.float(), "norm_eps": eps, "freq_cis": attention_peers.as_complex(rope)}
        store = sglang_kernels("dsv4.compress").compress_norm_rope_store
        return partial(store, *pooled, out_loc=places, kvcache=pages, page_size=64, **options)

    def indexer_queries(
        self, ours: Any, q: Tensor, weights: Tensor, rope: Tensor, positions: Tensor, hadamard: bool, scale: float
    ) -> Settings:
        kernel = sglang_kernels("dsv4.elementwise").fused_q_indexer_rope_hadamard_quant
        call = partial(kernel, q, weights.bfloat16(), scale, attention_peers.as_complex(rope), positions)
        weighted = (codes[-64:].float() * folded[-64:].view(-1, q.shape[1], 1) for codes, folded in (call(), ours))
        assert_rows_close(*weighted, FP8)
        return {"SGLang": call}

    def paged_indexer_topk(
        self, ours: Tensor, q: Tensor, cache: Tensor, weights: Tensor, lengths: Tensor, table: Tensor, k: int, **_: Any
    ) -> Settings:
        if q.shape[1] == 1:
            scores = indexer_peers.paged_scores(q, cache, weights, lengths, table)
        else:
            slots = table[0, :, None] * PAGE + torch.arange(PAGE, device=q.device)
            scores = indexer_peers.dense_scores(q[0], _index_keys(cache, slots.flatten()), weights, lengths[0])
        operands = scores, lengths.flatten(), table.repeat_interleave(q.shape[1], 0), k
        settings = {
            "DeepGEMM, SGLang's top-k v2": indexer_peers.then_top_k(*operands),
            "DeepGEMM, SGLang's top-k v1": indexer_peers.then_first_top_k(*operands),
        }
        for call in settings.values():
            indexer_peers.check_picks(ours[-64:], call()[-64:])
        return settings

    def sparse_attention(self, ours: Tensor, q: Tensor, cache: Tensor, slots: Tensor, **options: Any) -> Settings:
        caches, extra_slots = [cache, options["extra_cache"]], options["extra_slots"]
        if len(q) == self.batch:
            caches = [empty_cache(len(each), PAGE, q.device).copy_(each) for each in caches]  # with padded pages
            lengths = [torch.full_like(each[:, 0], each.shape[1]) for each in (slots, extra_slots)]
            decode = attention_peers.decoder(caches, lengths, options["sink"])
            attend = partial(decode, slots=slots, extra_slots=extra_slots)
        else:
            entries = [read_entries(each, torch.arange(len(each) * PAGE, device=q.device)) for each in caches]
            both = torch.cat([torch.where(extra_slots < 0, -1, extra_slots + len(entries[0])), slots], dim=1)
            attend = attention_peers.prefiller(torch.cat(entries).bfloat16(), both, options["sink"])
        turn = attention_peers.as_complex(options["rope"]), options["positions"]
        call = partial(attention_peers.between_turns, attend, q, attention_peers.padded(q, 1), *turn)
        return _checked("SGLang, FlashMLA", call, ours, BF16)

    def route_tokens(self, ours: Any, x: Tensor, gate: Tensor, top_k: int, scale: float, bias: Tensor) -> Settings:
        call = partial(dense_peers.router, x, gate, top_k, bias, scale)
        assert_rows_close(call().sort().values, ours[1].sort().values, 1e-3)  # the weights: near picks may swap
        return {"SGLang": call}

    def run_moe(self, ours: Tensor, x: Tensor, _: dc.Experts, ids: Tensor, weights: Tensor, add: Tensor) -> Settings:
        self.experts.compile([ids.numel()])
        out = torch.empty_like(ours)
        settings = self.experts.settings(x, ids, weights, out, ids.numel(), add)
        for call in settings.values():
            out.fill_(torch.nan)
            call()
            assert_rows_close(out, ours, BF16)
        return {f"Humming, {name}": call for name, call in settings.items()}
