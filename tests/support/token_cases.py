"""Each operation as a function of tensors that have a row for each token, whose results have one too."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch

import dsv4_cute as dc
from dsv4_cute.ops.router.product import invariant_product
from testkit import attention, indexer
from testkit.gemm import MODES, pack, random_fp4
from testkit.inputs import V4, integers, mhc_parameters, normal, random_experts
from testkit.linear import random_weight
from testkit.quantized import fields

DEEP = 1184  # a K that the default plans split, and that ends inside a k-tile


class Case(NamedTuple):
    function: Callable  # of the tensors in `rows`, and then of those in `shared`
    rows: list[torch.Tensor]
    shared: tuple[torch.Tensor, ...] = ()

    def run(self, tokens=slice(None)):
        """The results for a batch of these tokens, as a tuple."""
        results = self.function(*(tensor[tokens] for tensor in self.rows), *self.shared)
        return results if isinstance(results, tuple) else (results,)


def bytes_by_row(results):
    return torch.cat([each.contiguous().view(-1).view(torch.uint8).view(len(each), -1) for each in results], dim=1)


def small(device, on_cpu, on_gpu):
    return on_cpu if device.type == "cpu" else on_gpu


def grouped_gemm(mode, tokens, device):
    packed = pack(mode, random_fp4(mode, (3, 336, DEEP), device), torch.randn(3, 336, device=device))

    def multiply(x, experts):
        order, ends = experts.argsort(stable=True), (experts[:, None] <= torch.arange(3, device=device)).sum(0)
        results = (dc.run_grouped_gemm(x[order], packed, ends, swiglu=swiglu) for swiglu in (None, V4))
        return tuple(result[order.argsort()] for result in results)

    return Case(multiply, [normal(tokens, DEEP, device=device), integers(0, 2, tokens, device=device)])


def moe(mode, intermediate, tokens, device, dtype=torch.bfloat16):
    """Narrow experts gather their rows in large batches, and wide ones never."""
    hidden = small(device, 160, DEEP)
    experts = random_experts(mode, 5, hidden, intermediate, device)[0]
    x, ids = normal(tokens, hidden, device=device, dtype=dtype), integers(-1, 4, tokens, 3, device=device)
    rows = [x, ids, torch.rand(tokens, 3, device=device)]
    return Case(lambda x, ids, weights: dc.run_moe(x, experts, ids, weights, add=x), rows)


def masked_moe(mode, tokens, device):
    hidden = small(device, 160, DEEP)
    experts = random_experts(mode, 3, hidden, 160, device)[0]

    def last_expert(x):
        counts = torch.arange(3, device=device) * len(x) // 2
        return dc.run_moe_masked(x.expand(3, -1, -1), experts, counts, expected_rows=2 * len(x))[2]

    return Case(last_expert, [normal(tokens, hidden, device=device)])


def linear(outputs, columns, tokens, device, groups=(), **options):
    columns = small(device, 256, columns)
    weight = random_weight(outputs, columns, device, row_scaled=True)

    def multiply(x, values):
        return dc.fp8_linear(x, dc.Fp8Weight(values, weight.row_scales, weight.block_scales), **options)

    return Case(multiply, [normal(tokens, *groups, columns, device=device)], (weight.values,))


def head(outputs, fp8_rows, tokens, device):
    weight = dc.quantize_fp8_weight(normal(small(device, 75, outputs), 640, device=device), residual=not fp8_rows)

    def multiply(x):
        return dc.fp8_gemv(dc.quantize_fp8(x) if fp8_rows else x, weight, out_dtype=torch.float32)

    return Case(multiply, [normal(tokens, 640, device=device)])


def router(experts, hidden, tokens, device):
    gate, bias = normal(experts, hidden, device=device) / hidden**0.5, torch.rand(experts, device=device)
    return Case(
        lambda x, gate: dc.route_tokens(x, gate, 6, bias=bias), [normal(tokens, hidden, device=device)], (gate,)
    )


def product(tokens, device):
    weight = normal(small(device, 100, 2624), 1032, device=device)
    return Case(invariant_product, [normal(tokens, 1032, device=device)], (weight,))


def mhc_pre(tokens, device):
    return Case(dc.mhc_pre, [normal(tokens, 4, 1024, device=device)], mhc_parameters(1024, device))


def mhc_head(tokens, device):
    _, rows, (fn, scale, base, weight) = mhc_pre(tokens, device)
    return Case(dc.mhc_head, rows, (fn[:4], scale[:1], base[:4], weight))


def mhc_post_pre(tokens, device):
    _, streams, parameters = mhc_pre(tokens, device)
    gates = [torch.rand(tokens, 4, device=device), torch.rand(tokens, 4, 4, device=device)]
    return Case(dc.mhc_post_pre, [normal(tokens, 1024, device=device), *streams, *gates], parameters)


def mhc_post(tokens, device):
    return Case(dc.mhc_post, mhc_post_pre(tokens, device).rows)


def quantizers(tokens, device):
    def quantize(X, gates, weight):
        x = X[:, 0]
        results = dc.quantize_nvfp4(x), dc.quantize_mxfp4(x), dc.quantize_fp8(x), dc.quantize_fp8(x, None)
        results += (dc.mhc_rmsnorm_quantize_nvfp4(X, gates, weight),)
        return tuple(part for result in results for part in (*fields(result), result.dequantize()))

    rows = [normal(tokens, 4, 1056, device=device), torch.rand(tokens, 4, device=device)]
    return Case(quantize, rows, (normal(1056, device=device),))


def turning(function, rows, shared=()):
    """A case whose function also takes `rope` and `positions`."""
    device = rows[0].device
    rope = dc.rope_table(64, 10_000, device=device)

    def turn(positions, *tensors):
        return function(*tensors, rope=rope, positions=positions)

    return Case(turn, [integers(0, 63, len(rows[0]), device=device), *rows], shared)


def norm_rope(tokens, device):
    norm = partial(dc.norm_rope, eps=1e-6, weight=normal(1000, device=device))
    return turning(norm, [normal(tokens, 1000, device=device)])


def narrow_norm_rope(tokens, device):
    return turning(partial(dc.norm_rope, eps=1e-6), [normal(tokens, 512, device=device)])


def store(function, page, width, value_bytes, entry_bytes, tokens, device):
    def store_and_read(rows, cache, **turn):
        function(cache, rows, torch.arange(len(rows), device=device), eps=1e-6, **turn)
        parts = cache.flatten(1).tensor_split([page * value_bytes], dim=1)
        return tuple(part.reshape(len(cache) * page, -1)[: len(rows)].clone() for part in parts)

    cache = torch.zeros(tokens // page + 1, page, 1, entry_bytes, dtype=torch.uint8, device=device)
    return turning(store_and_read, [normal(tokens, width, device=device)], (cache,))


def indexer_queries(tokens, device):
    rows = [normal(tokens, 64, 128, device=device), normal(tokens, 64, device=device)]
    return turning(partial(dc.indexer_queries, hadamard=True), rows)


def sparse_attention(heads, matrix, tokens, device):
    def attend(q, slots, extra_slots, lengths, cache, extra_cache, sink, **turn):
        extra = {"extra_cache": extra_cache, "extra_slots": extra_slots, "extra_lengths": lengths}
        return dc.sparse_attention(q, cache, slots, sink=sink, eps=1e-6, **extra, **turn)

    cache, extra = (attention.cache_of(normal(256, 512, device=device), page)[0] for page in (64, 0 if matrix else 2))
    lists = [integers(-9, 255, tokens, width, device=device) for width in small(device, (9, 20), (128, 300))]
    rows = [normal(tokens, heads, 512, device=device), *lists, integers(0, lists[1].shape[1], tokens, device=device)]
    return turning(attend, rows, (cache, extra, torch.randn(heads, device=device)))


def compressor(ratio, tokens, device):
    """Each token closes an entry of a request of its own, whose earlier tokens lie in pages that all share."""
    channels, window = (256, 8) if ratio == 4 else (128, 128)

    def close(projected, table, ape, state):
        requests = torch.arange(len(table), device=device)
        entries = dc.compress_kv(projected, ape, state, table, requests, torch.full_like(requests, window - 1))
        return entries, state[table[:, -1]]

    table = integers(0, 9, tokens, window, device=device)
    table[:, -1] = 10 + torch.arange(tokens, device=device)
    ape, state = torch.randn(ratio, channels, device=device), torch.randn(10 + tokens, 1, 2 * channels, device=device)
    return Case(close, [torch.randn(tokens, 2 * channels, device=device), table], (ape, state))


def topk(tokens, device):
    def select(scores, starts, ends):
        return dc.topk_indices(scores, 100, starts=starts, ends=ends)

    bounds = [integers(0, 99, tokens, device=device), integers(0, 6000, tokens, device=device)]
    return Case(select, [torch.randn(tokens, 6000, device=device), *bounds])


def indexers(tokens, device):
    pages = small(device, 3, 90)
    keys = indexer.random_keys(64 * pages, device)
    cache, table = indexer.cache_of(keys), torch.arange(pages, dtype=torch.int32, device=device).flip(0)

    def index(q, weights, ends):
        paged = partial(dc.paged_indexer_topk, q[:, None], cache, weights, ends, table.repeat(len(q), 1), 50)
        dense = dc.indexer_scores(q, keys, weights, ends=ends), dc.indexer_topk(q, keys, weights, 50, ends=ends)
        return *dense, paged(), paged(physical=True)

    rows = [normal(tokens, 64, 128, device=device), torch.randn(tokens, 64, device=device)]
    return Case(index, [*rows, integers(0, 64 * pages, tokens, device=device)])


# Each takes the number of tokens and the device.
CASES = {
    **{f"gemm-{mode}": partial(grouped_gemm, mode) for mode in MODES},
    **{f"moe-{mode}": partial(moe, mode, 160) for mode in MODES},
    **{f"wide-moe-{mode}": partial(moe, mode, 1056) for mode in ("mxfp4-fp8", "mxfp4-fp8-fast")},
    "moe-fp16": partial(moe, "mxfp4", 160, dtype=torch.float16),
    **{f"masked-{mode}": partial(masked_moe, mode) for mode in ("nvfp4", "mxfp4-fp8-fast")},
    "linear-long": partial(linear, 1000, 4224, out_dtype=torch.float32),
    "linear-wide": partial(linear, 2176, 1024),
    "linear-swiglu": partial(linear, 512, 1024, swiglu=V4),
    "linear-grouped": partial(linear, 512, 4096, groups=(2,)),
    "linear-across-scales": partial(linear, 448, 4096, swiglu=V4, out_dtype=torch.float32),
    "head": partial(head, 300, False),
    "head-wide": partial(head, 12_288, True),
    "router-256": partial(router, 256, 4096),
    "router-384": partial(router, 384, 7168),
    **{make.__name__: make for make in (product, mhc_pre, mhc_head, mhc_post_pre, mhc_post, quantizers)},
    **{make.__name__: make for make in (norm_rope, narrow_norm_rope, indexer_queries, topk, indexers)},
    "store_kv": partial(store, dc.store_kv, 2, 512, 576, 584),
    "store_indexer_keys": partial(store, partial(dc.store_indexer_keys, hadamard=True), 64, 128, 128, 132),
    **{f"attention-{heads}": partial(sparse_attention, heads, False) for heads in (8, 16, 64)},
    "attention-matrix": partial(sparse_attention, 16, True),
    **{f"compressor-{ratio}": partial(compressor, ratio) for ratio in (4, 128)},
}
