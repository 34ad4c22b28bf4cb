"""No operation reads an input before the kernel that writes it has ended.

Our kernels start while their predecessor still runs (programmatic dependent launch). So a slow grouped GEMM, which lets
its successor start at once, writes zeros over one input at a time, and the operation must see the zeros.
"""

import functools

import pytest
import torch

import dsv4_cute as dc
from dsv4_cute import Fp8Tensor, Fp8Weight, Nvfp4Tensor
from testkit import attention as caches
from testkit.gemm import ends_of, pack, random_fp4
from testkit.indexer import cache_of
from testkit.inputs import integers, mhc_parameters, normal, random_experts, whole_keys, whole_queries
from testkit.linear import random_rows, random_weight
from tests.stress.trial import as_bytes
from tests.support.graphs import capture

OUTPUTS, DEPTH = 512, 65_536  # few blocks, so that there is room for the successor, and tens of microseconds each


@functools.cache
def slow_weights(device):
    return pack("nvfp4", random_fp4("nvfp4", (OUTPUTS, DEPTH), device))


def gemm(mode, tokens, device):
    packed = pack(mode, random_fp4(mode, (2, 128, 1024), device))
    x, ends = normal(tokens, 1024, device=device), ends_of([tokens // 2] * 2, device)
    if mode == "nvfp4":
        return lambda x, ends: dc.run_grouped_gemm(x, packed, ends), [x, ends]
    x = dc.quantize_fp8(x)
    return lambda x, scales, ends: dc.run_grouped_gemm(Fp8Tensor(x, scales), packed, ends), [x.values, x.scales, ends]


def gemm_of_nvfp4_rows(device):
    packed, x = pack("nvfp4", random_fp4("nvfp4", (128, 1024), device)), random_fp4("nvfp4", (4, 1024), device)
    return lambda *fields: dc.run_grouped_gemm(Nvfp4Tensor(*fields), packed), [x.codes, x.scales, x.global_scale]


def moe(mode, tokens, device):
    experts = random_experts(mode, 3, 256, 128, device)[0]
    inputs = [normal(tokens, 256, device=device), integers(1, 3, tokens, 4, device=device)]
    inputs += [torch.rand(tokens, 4, device=device), torch.arange(4, device=device) % 3]
    return lambda x, ids, weights, table: dc.run_moe(x, experts, ids, weights, expert_map=table), inputs


def moe_with_quantized_rows_and_add(tokens, device):
    experts, x = random_experts("mxfp4-fp8", 3, 256, 128, device)[0], normal(tokens, 256, device=device)
    ids, weights, rows = (
        integers(1, 2, tokens, 4, device=device),
        torch.rand(tokens, 4, device=device),
        dc.quantize_fp8(x),
    )
    if tokens == 1:  # only plain rows take the small-batch path
        return lambda add: dc.run_moe(x, experts, ids, weights, add=add), [x.clone()]

    def layer(values, scales, ids, add):
        return dc.run_moe(Fp8Tensor(values, scales), experts, ids, weights, add=add)

    return layer, [rows.values, rows.scales, ids, x]


def masked_moe(mode, device):
    experts = random_experts(mode, 3, 256, 128, device)[0]
    inputs = [normal(3, 8, 256, device=device), integers(1, 8, 3, device=device)]
    out = torch.empty_like(inputs[0])

    def layer(x, counts):
        result = dc.run_moe_masked(x, experts, counts, out=out)
        return torch.where(torch.arange(8, device=device)[:, None] < counts[:, None, None], result, 0)

    return layer, inputs


def quantizer(quantize, *options, device):
    return lambda x: quantize(x, *options), [normal(5, 1024, device=device)]


def mhc_pre(device):
    return dc.mhc_pre, [normal(3, 4, 256, device=device), *mhc_parameters(256, device)]


def mhc_post(device):
    gates = [torch.rand(3, 4, device=device), torch.rand(3, 4, 4, device=device)]
    return dc.mhc_post, [normal(3, 256, device=device), normal(3, 4, 256, device=device), *gates]


def mhc_post_pre(device):
    return dc.mhc_post_pre, [*mhc_post(device)[1], *mhc_parameters(256, device)]


def mhc_head(device):
    fn, scale, base, weight = mhc_parameters(256, device)
    return dc.mhc_head, [normal(3, 4, 256, device=device), fn[:4], scale[:1], base[:4], weight]


def linear(tokens, fp8_rows, device):
    def product(values, row_scales, block_scales, *x):
        return dc.fp8_linear(Fp8Tensor(*x) if fp8_rows else x[0], Fp8Weight(values, row_scales, block_scales))

    x, w = random_rows(tokens, 256, device=device, fp8=fp8_rows), random_weight(72, 256, device, row_scaled=True)
    return product, [w.values, w.row_scales, w.block_scales, *([x.values, x.scales] if fp8_rows else [x])]


def router(hashed, device):
    names = ("table", "token_ids") if hashed else ("bias",)

    def route(x, gate, *options):
        return dc.route_tokens(x, gate, 4, **dict(zip(names, options, strict=True)))

    lookup = [integers(1, 31, 8, 4, device=device), integers(1, 7, 3, device=device)]
    options = lookup if hashed else [4 * torch.randn(32, device=device)]
    return route, [normal(3, 256, device=device), normal(32, 256, device=device) / 16, *options]


def mhc_quantize(device):
    inputs = [normal(3, 4, 256, device=device), torch.rand(3, 4, device=device), normal(256, device=device)]
    return dc.mhc_rmsnorm_quantize_nvfp4, inputs


def head(device):
    def product(x, x_scales, values, row_scales, residual, steps):
        return dc.fp8_gemv(
            Fp8Tensor(x, x_scales), Fp8Weight(values, row_scales, residual=residual, residual_scales=steps)
        )

    x, w = dc.quantize_fp8(normal(2, 256, device=device)), normal(40, 256, device=device)
    w = dc.quantize_fp8_weight(w, residual=True)
    return product, [x.values, x.scales, w.values, w.row_scales, w.residual, w.residual_scales]


def bounds(rows, device):
    return [integers(1, 99, rows, device=device), integers(400, 500, rows, device=device)]


def topk(device):
    def select(scores, starts, ends):
        return dc.topk_indices(scores, 64, starts=starts, ends=ends, sorted=True)

    return select, [torch.randn(2, 512, device=device), *bounds(2, device)]


def dense_indexer(operation, *k, device):
    def index(q, weights, values, scales, starts, ends):
        return operation(q, Fp8Tensor(values, scales), weights, *k, starts=starts, ends=ends)

    keys = whole_keys(512, device)
    return index, [*whole_queries(2, heads=64, device=device), keys.values, keys.scales, *bounds(2, device)]


def paged_indexer(device):
    def index(q, weights, cache, lengths, table):
        return dc.paged_indexer_topk(q, cache, weights, lengths, table, 64, physical=True)

    inputs = [*whole_queries(2, 1, heads=64, device=device), cache_of(whole_keys(256, device))]
    return index, [*inputs, bounds(2, device)[1], integers(1, 3, 2, 8, device=device)]


def store_keys(device):
    return storing(dc.store_indexer_keys, cache_of(whole_keys(64, device)), 128, device)


def store_kv(device):
    return storing(dc.store_kv, paged_entries(device), 512, device)


def turn(tokens, device):
    return [dc.rope_table(64, 10_000, device=device), integers(1, 63, tokens, device=device)]


def paged_entries(device):
    return caches.cache_of(normal(64, 512, device=device), 64)[0].contiguous()


def storing(store, cache, width, device):
    def run(cache, rows, slots, weight, rope, positions):
        store(cache, rows, slots, eps=1e-6, weight=weight, rope=rope, positions=positions)
        return cache

    rows, weight = normal(1, width, device=device), normal(width, device=device)
    return run, [cache, rows, integers(1, 63, 1, device=device), weight, *turn(1, device)]


def norm_rope(device):
    def run(x, weight, rope, positions):
        return dc.norm_rope(x, eps=1e-6, weight=weight, rope=rope, positions=positions)

    return run, [normal(3, 1024, device=device), normal(1024, device=device), *turn(3, device)]


def indexer_queries(device):
    def run(q, weights, rope, positions):
        return dc.indexer_queries(q, weights, rope=rope, positions=positions)

    return run, [normal(2, 64, 128, device=device), normal(2, 64, device=device), *turn(2, device)]


def attention(tokens, heads, matrix, device):
    names = "lengths", "extra_cache", "extra_slots", "extra_lengths", "sink", "rope", "positions"

    def attend(q, cache, slots, *keywords):
        return dc.sparse_attention(q, cache, slots, **dict(zip(names, keywords, strict=True)))

    inputs = [normal(tokens, heads, 512, device=device)]
    for cache in paged_entries(device), normal(64, 512, device=device) if matrix else paged_entries(device):
        inputs += [cache, integers(1, 63, tokens, 99, device=device), integers(70, 90, tokens, device=device)]
    return attend, [*inputs, torch.rand(heads, device=device) + 4, *turn(tokens, device)]


def compressor(ratio, device):
    channels = 256 if ratio == 4 else 128
    floats = [
        torch.randn(shape, device=device) for shape in [(2, 2 * channels), (ratio, channels), (3, 128, 2 * channels)]
    ]
    indices = [torch.tensor(values, device=device) for values in ([[1], [2]], [1, 1], [126, 127])]
    out = torch.zeros(2, 128, dtype=torch.bfloat16, device=device)

    def compress(*inputs):
        entries = dc.compress_kv(*inputs, out=out).clone()
        out.zero_()  # rows that close nothing are not written
        return entries

    return compress, floats + indices


partial = functools.partial
OPERATIONS = {
    **{f"gemm-{mode}-{rows}": partial(gemm, mode, rows) for mode in ("nvfp4", "mxfp4-fp8") for rows in (4, 40, 300)},
    "gemm-of-nvfp4-rows": gemm_of_nvfp4_rows,
    **{f"moe-{mode}-{rows}": partial(moe, mode, rows) for mode in ("nvfp4", "mxfp4-fp8") for rows in (1, 130)},
    **{f"moe-fp8-fast-{rows}": partial(moe, "mxfp4-fp8-fast", rows) for rows in (130, 260)},
    **{f"moe-add-{rows}": partial(moe_with_quantized_rows_and_add, rows) for rows in (1, 20)},
    **{f"masked-{mode}": partial(masked_moe, mode) for mode in ("nvfp4", "mxfp4-fp8")},
    **{f"linear-{rows}-fp8={fp8}": partial(linear, rows, fp8) for rows in (2, 40) for fp8 in (False, True)},
    **{f"router-hashed={hashed}": partial(router, hashed) for hashed in (False, True)},
    **{make.__name__: make for make in (mhc_post_pre, mhc_head)},
    "nvfp4-row": partial(quantizer, dc.quantize_nvfp4),
    "nvfp4-tensor": partial(quantizer, dc.quantize_nvfp4, "tensor"),
    "mxfp4": partial(quantizer, dc.quantize_mxfp4),
    "fp8": partial(quantizer, dc.quantize_fp8),
    "fp8-any-group": partial(quantizer, dc.quantize_fp8, 7),
    "fp8-weight": partial(quantizer, dc.quantize_fp8_weight),
    "swizzle": partial(quantizer, lambda x: dc.swizzle_scales(x.view(torch.uint8))),
    "indexer-scores": partial(dense_indexer, dc.indexer_scores),
    "indexer-topk": partial(dense_indexer, dc.indexer_topk, 64),
    **{make.__name__: make for make in (mhc_pre, mhc_post, mhc_quantize, head, topk, paged_indexer, store_keys)},
    **{make.__name__: make for make in (store_kv, norm_rope, indexer_queries)},
    **{
        f"attention-{rows}-{heads}": partial(attention, rows, heads, False)
        for rows, heads in ((2, 8), (40, 16), (40, 64))
    },
    "attention-matrix": partial(attention, 2, 16, True),
    **{f"compressor-{ratio}": partial(compressor, ratio) for ratio in (4, 128)},
}


@pytest.mark.parametrize("name", OPERATIONS)
def test_an_input_written_by_the_previous_kernel(cuda, name):
    operation, inputs = OPERATIONS[name](device=cuda)
    weights, cases = slow_weights(cuda), []
    for position, tensor in enumerate(inputs):
        memory = torch.zeros(-(-tensor.nbytes // (2 * OUTPUTS)), OUTPUTS, dtype=torch.bfloat16, device=cuda)
        late = memory.view(-1).view(tensor.dtype)[: tensor.numel()].view(tensor.shape)
        arguments = [late if index == position else each.clone() for index, each in enumerate(inputs)]
        cases.append((tensor, memory, late, arguments, as_bytes(operation(*arguments))))

    def stale_reads():
        counts = []
        for tensor, memory, late, arguments, expected in cases:
            late.copy_(tensor)
            dc.run_grouped_gemm(memory.new_zeros(len(memory), DEPTH), weights, out=memory)
            counts.append((as_bytes(operation(*arguments)) != expected).sum())
        return torch.stack(counts)

    replay, wrong_bytes = capture(stale_reads)  # only a graph launches fast enough for the kernels to overlap
    replay()
    assert wrong_bytes.tolist() == [0] * len(inputs)
    # The zeros do change the result, so a stale read would have shown.
    unchanged = as_bytes(operation(*inputs))
    assert torch.stack([(expected != unchanged).any() for *_, expected in cases]).all()
