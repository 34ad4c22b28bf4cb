"""In the batch-invariant mode a token has the same bits alone, and at any place in any batch."""

import pytest
import torch

import dsv4_cute as dc
from dsv4_cute import jit
from dsv4_cute.ops.common.invariance import batch_invariance
from dsv4_cute.ops.router.product import invariant_product
from testkit import attention, indexer
from testkit.compare import assert_rows_close, assert_same_bits, row_errors
from testkit.inputs import integers, normal
from tests.moe.layers import draw, make_layer
from tests.support.token_cases import CASES, bytes_by_row, small

PORTABLE = [
    *("gemm-nvfp4", "moe-mxfp4-fp8", "moe-mxfp4-fp8-fast", "linear-long", "linear-swiglu", "linear-across-scales"),
    *("head-wide", "router-384", "product", "attention-64", "indexers"),
]
BATCHES = (1, 2, 9, 17, 70, 130, 300, 1100, 4100)  # on both sides of each choice of a path or a plan
# The modes may round rows to FP8 under other scales, and then differ as two roundings do.
ROUNDED_AGAIN = 1 / 8


def assert_invariant(name, device):
    tokens, batches = small(device, (21, (1, 2, 7)), (8192, BATCHES))
    case = CASES[name](tokens, device)
    results = case.run()
    whole, differing = bytes_by_row(results), []
    for batch in batches:
        chosen = torch.rand(tokens, device=device).argsort()[:batch]
        differing.append((bytes_by_row(case.run(chosen)) != whole[chosen]).any(dim=1).sum())
    assert dict(zip(batches, torch.stack(differing).tolist(), strict=True)) == dict.fromkeys(batches, 0)

    # The same bits might be wrong ones. The default mode is held to the oracles in each family's tests.
    with batch_invariance(False):
        usual = case.run(slice(300))
    for result, expected in zip(results, usual, strict=True):
        if result.dtype in (torch.bfloat16, torch.float16, torch.float32):
            errors = row_errors(*(each[:300].nan_to_num(neginf=0, nan=1e4).flatten(1) for each in (result, expected)))
            # A near tie may go the other way in the router.
            worst = errors.sort().values[-3 if name.startswith("router") else -1]
            assert worst <= (ROUNDED_AGAIN if "fp8" in name else 1e-2)


@pytest.mark.parametrize("name", CASES)
def test_any_batch(device, name):
    assert_invariant(name, device)


@pytest.mark.parametrize("name", PORTABLE)
def test_any_batch_on_the_portable_kernels(cuda, name):
    with jit.portable_kernels():
        assert_invariant(name, cuda)


@pytest.mark.parametrize("mode", ["nvfp4", "mxfp4"])
@pytest.mark.parametrize(("hidden", "intermediate"), [(4096, 256), (7168, 384), (1184, 2208), (32, 32)])
def test_the_expert_kernels_for_one_token_give_the_bits_of_the_sorted_path(cuda, mode, hidden, intermediate):
    """They rely on mma.sync rounding as wgmma does, so this tries many sums, with terms of very different sizes."""
    layer = make_layer(cuda, mode, 9, hidden, intermediate, bias=True)
    x, ids, weights = draw(layer, 40, top_k=8, everywhere=11)
    x[20:] *= integers(-12, 2, 20, hidden, device=cuda, dtype=x.dtype).exp2()
    rows = x, ids, weights, normal(40, hidden, device=cuda)

    def run(x, ids, weights, add):
        return dc.run_moe(x, layer.experts, ids, weights, add=add / 1024)

    alone = [run(*token) for token in zip(*(each.split(1) for each in rows), strict=True)]
    assert_same_bits(torch.cat(alone), run(*rows))


@pytest.mark.parametrize("tokens", [0, 1, 300])
def test_the_bf16_product(device, tokens):
    x, weight = normal(tokens, 1032, device=device), normal(1100, 1032, device=device)
    assert_rows_close(invariant_product(x, weight), x.double() @ weight.double().T, 1e-4)


def test_the_bf16_product_names_a_shape_that_it_cannot_take():
    with pytest.raises(ValueError, match=r"N a multiple of 4.*\(6, 8\)"):
        invariant_product(normal(1, 8, device="cpu"), normal(6, 8, device="cpu"))


@pytest.mark.parametrize(("heads", "page"), [(8, 64), (16, 64), (16, 0), (64, 64)])
def test_attention_ignores_how_its_lists_are_padded(device, heads, page):
    entries, q = normal(256, 512, device=device), normal(small(device, 2, 50), heads, 512, device=device)
    (cache, stored), (extra_cache, extra_stored) = attention.cache_of(entries, 64), attention.cache_of(-entries, page)
    slots, extra_slots = (integers(0, 255, len(q), width, device=device) for width in (50, 200))

    def padded(listed, columns, by_length):
        """The slots and their lengths."""
        lengths = torch.full((len(q),), listed.shape[1], device=device) if by_length else None
        return torch.nn.functional.pad(listed, (0, columns), value=7 if by_length else -1), lengths

    def attend(first, extra):
        keywords = {"lengths": first[1], "extra_cache": extra_cache, "extra_slots": extra[0], "extra_lengths": extra[1]}
        return dc.sparse_attention(q, cache, first[0], **keywords)

    for used in 200, 0:
        own = extra_slots[:, :used]
        expected = attend((slots, None), (own, None))
        exact = attention.exact_attention(q, [(stored, slots, None), (extra_stored, own, None)])
        assert_rows_close(expected, exact, 8e-3)
        for first, extra, by_length in (78, 0, False), (100, 1000, False), (14, 64, True), (300, 9, True):
            assert_same_bits(attend(padded(slots, first, by_length), padded(own, extra, by_length)), expected)


def test_the_indexers_pick_in_one_order_wherever_the_keys_lie(device):
    """A server prefills over dense keys behind other requests', and then decodes over pages."""
    pages, k = small(device, 5, 90), 100
    keys, (q, weights) = indexer.random_keys(64 * pages, device), indexer.random_queries(6, 64, device)
    ends = integers(64 * pages - 60, 64 * pages, 6, device=device)
    expected = dc.topk_indices(dc.indexer_scores(q, keys, weights), k, ends=ends, sorted=True)

    values, scales = (torch.cat([each[:37], each]) for each in (keys.values.view(torch.uint8), keys.scales))
    behind, bounds = dc.Fp8Tensor(values, scales), {"starts": torch.full_like(ends, 37), "ends": ends + 37}
    for budget in 2**17, 2**26:  # the smaller one cuts the keys into chunks
        assert_same_bits(dc.indexer_topk(q, behind, weights, k, max_workspace_bytes=budget, **bounds), expected)

    def paged(queries, columns, physical):
        table = torch.arange(columns, dtype=torch.int32, device=device).repeat(6 // queries, 1)
        arguments = q.unflatten(0, (-1, queries)), indexer.cache_of(keys), weights, ends.view(-1, queries), table, k
        return dc.paged_indexer_topk(*arguments, physical=physical)

    positions = paged(1, pages, physical=True)
    indexer.assert_same_picks(positions, expected)
    for queries, columns in (1, 2000), (2, pages + 1), (6, 300):
        assert_same_bits(paged(queries, columns, physical=False), expected)
        assert_same_bits(paged(queries, columns, physical=True), positions)
