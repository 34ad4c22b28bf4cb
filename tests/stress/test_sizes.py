"""Ten times the usual prefill, and each size limit of docs/interface.md. benchmarks/scaling.py has the times."""

import pytest
import torch

import dsv4_cute as dc
from dsv4_cute import Fp8Tensor, Mxfp4Tensor
from dsv4_cute.ops.mhc import reference as mhc_reference
from dsv4_cute.ops.quantize import reference
from testkit.compare import assert_rows_close, row_errors
from testkit.gemm import error_bound, exact_rows, exact_values, ones, pack, random_fp4
from testkit.indexer import FP8, assert_same_picks, exact_scores
from testkit.inputs import V4, integers, mhc_parameters, normal, random_experts, whole_keys, whole_queries
from testkit.quantized import assert_same_fields
from tests.stress.oracles import best_columns, exact_grouped, exact_moe

USUAL, TOKENS = 8192, 81_920
PARTS = [slice(first, first + USUAL) for first in range(0, TOKENS, USUAL)]
SLACK = 8 << 20  # torch may hand out a block up to 1 MiB larger than was asked for

each_compute = pytest.mark.parametrize("mode", ["nvfp4", "mxfp4-fp8"])


def with_peak(call, tokens):
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    return call(tokens), torch.cuda.max_memory_allocated() - before


def in_proportion(call):
    """`call(TOKENS)`, which must take at most ten times the memory of `call(USUAL)`."""
    usual = with_peak(call, USUAL)[1]
    result, peak = with_peak(call, TOKENS)
    assert peak <= 10 * usual + SLACK
    return result


@each_compute
def test_grouped_gemm(cuda, mode):
    weights, x = random_fp4(mode, (5, 528, 1056), cuda), normal(TOKENS, 1056, device=cuda)
    packed, shares = pack(mode, weights), torch.tensor([1, 1, 700, 701, 999], device=cuda)
    y = in_proportion(lambda tokens: dc.run_grouped_gemm(x[:tokens], packed, shares * tokens // 1000, swiglu=V4))
    exact = exact_grouped(exact_rows(mode, x), exact_values(weights), shares * TOKENS // 1000, swiglu=V4)
    assert_rows_close(y, exact, error_bound(mode, V4))


@each_compute
def test_moe(cuda, mode):
    experts, quantized = random_experts(mode, 7, 512, 160, cuda)
    gate_up, down = map(exact_values, quantized)
    x, ids = normal(TOKENS, 512, device=cuda), integers(-1, 6, TOKENS, 6, device=cuda)
    weights = torch.rand(TOKENS, 6, device=cuda)
    y = in_proportion(lambda tokens: dc.run_moe(x[:tokens], experts, ids[:tokens], weights[:tokens]))
    exact = torch.cat([exact_moe(x[part], gate_up, down, experts, ids[part], weights[part])[0] for part in PARTS])
    assert_rows_close(y, exact, 1 / 8 if "fp8" in mode else 1e-2)  # see tests/moe/layers.py
    assert row_errors(y, exact).median() <= 1e-2


@pytest.mark.parametrize("name", ["quantize_nvfp4", "quantize_mxfp4", "quantize_fp8"])
def test_quantizers(cuda, name):
    x = normal(TOKENS, 1056, device=cuda)
    assert_same_fields(in_proportion(lambda tokens: getattr(dc, name)(x[:tokens])), getattr(reference, name)(x))


def test_mhc(cuda):
    X, parameters = normal(TOKENS, 4, 272, device=cuda), mhc_parameters(272, cuda)
    z, post, comb = in_proportion(lambda tokens: dc.mhc_pre(X[:tokens], *parameters))
    exact = mhc_reference.mhc_pre(X.double(), *(each.double() for each in parameters))
    assert_rows_close(z, exact[0], 4e-3)
    assert max((post - exact[1]).abs().max(), (comb - exact[2]).abs().max()) <= 2e-3
    new = in_proportion(lambda tokens: dc.mhc_post(z[:tokens], X[:tokens], post[:tokens], comb[:tokens]))
    assert_rows_close(new, mhc_reference.mhc_post(z, X.double(), post, comb), 4e-3)


def test_head(cuda):
    x, weight = normal(TOKENS, 256, device=cuda), dc.quantize_fp8_weight(normal(75, 256, device=cuda))
    y = in_proportion(lambda tokens: dc.fp8_gemv(x[:tokens], weight))
    assert_rows_close(y, x.double() @ weight.dequantize(torch.float64).T, 4e-3)


def test_indexer_takes_the_same_workspace_for_any_prompt(cuda):
    """Scores grow with the square of the prompt, and would take 6.7 GB here."""
    (q, weights), keys = whole_queries(USUAL - 1, heads=64, device=cuda), whole_keys(TOKENS // 4, cuda)
    position = torch.arange(TOKENS, device=cuda)
    q, weights = q.view(torch.uint8)[position % len(q)].view(FP8), weights[position % len(q)]
    ends = ((position + 1) // 4).int()
    picks, peak = with_peak(lambda _: dc.indexer_topk(q, keys, weights, 512, ends=ends), TOKENS)
    assert peak <= picks.nbytes + (64 << 20) + SLACK
    assert torch.equal((picks >= 0).sum(1), ends.clamp(max=512).long())
    assert (picks < ends[:, None]).all()
    for rows in position[::1279], position[-32:]:
        scores = exact_scores(q.view(torch.uint8)[rows].view(FP8), keys, weights[rows]).float()
        assert_same_picks(picks[rows], best_columns(scores, 512, ends=ends[rows]))


def test_the_most_experts_and_slots(cuda):
    weights = random_fp4("nvfp4", (1024, 32, 32), cuda), random_fp4("nvfp4", (1024, 32, 16), cuda)
    experts = dc.Experts(*(pack("nvfp4", each) for each in weights), V4)
    for tokens in 3, 131:
        x, ids = normal(tokens, 32, device=cuda), integers(0, 1024, tokens, 256, device=cuda)
        shares = torch.rand(tokens, 256, device=cuda)
        exact = exact_moe(x, *map(exact_values, weights), experts, ids, shares)[0]
        assert_rows_close(dc.run_moe(x, experts, ids, shares), exact, 1e-2)


def hollow(*shape, dtype=torch.bfloat16):
    """One element seen as any shape. A check that came after a copy or an allocation would run out of memory."""
    return torch.zeros((), dtype=dtype).expand(shape)


def moe_of(tokens, top_k):
    experts = random_experts("mxfp4", 1, 32, 32, torch.device("cpu"))[0]
    return dc.run_moe(hollow(tokens, 32), experts, hollow(tokens, top_k, dtype=torch.int32), hollow(tokens, top_k))


def hollow_keys(count):
    return Fp8Tensor(hollow(count, 128, dtype=FP8), hollow(count, 1, dtype=torch.float32))


def paged_of(columns):
    cache, table = hollow(1, 64, 1, 132, dtype=torch.uint8), hollow(1, columns, dtype=torch.int32)
    return dc.paged_indexer_topk(hollow(1, 1, 64, 128), cache, hollow(1, 64), table[:, 0], table, 8, physical=True)


AXIS = 2**31 - 2**20
BYTES = {"dtype": torch.uint8}
LIMITS = {
    "experts": (1024, lambda size: pack("mxfp4", ones("mxfp4", size, 16, "cpu", k=32))),
    "gemm-rows": (
        2**30,
        lambda size: dc.run_grouped_gemm(hollow(size, 256), pack("mxfp4", ones("mxfp4", 1, 4096, "cpu"))),
    ),
    "moe-top-k": (256, lambda size: moe_of(1, size)),
    "moe-slots": (2**24, lambda size: moe_of(size, 1)),
    "quantizer-rows": (AXIS, lambda size: dc.quantize_mxfp4(hollow(size, 4096))),
    "quantizer-columns": (AXIS, lambda size: dc.quantize_fp8(hollow(4096, size))),
    "dequantize": (AXIS, lambda size: Mxfp4Tensor(hollow(size, 1024, **BYTES), hollow(size, 64, **BYTES)).dequantize()),
    "swizzle": (AXIS, lambda size: dc.swizzle_scales(hollow(size, 4096, **BYTES))),
    "mhc-tokens": (AXIS, lambda size: dc.mhc_pre(hollow(size, 4, 1024), *mhc_parameters(1024, "cpu"))),
    "head-outputs": (2**28, lambda size: dc.quantize_fp8_weight(hollow(size, 4096))),
    "topk-columns": (2**30, lambda size: dc.topk_indices(hollow(4096, size, dtype=torch.float32), 8)),
    "topk-k": (2048, lambda size: dc.topk_indices(hollow(1, 4096, dtype=torch.float32), size)),
    "indexer-keys": (2**26, lambda size: dc.indexer_scores(hollow(4096, 64, 128), hollow_keys(size), hollow(4096, 64))),
    "block-table": (2**20, paged_of),
}


@pytest.mark.parametrize("name", LIMITS)
def test_one_past_a_limit_is_an_error_that_states_it(name):
    limit, call = LIMITS[name]
    with pytest.raises(ValueError, match=rf"\b{limit}\b.*\b{limit + 1}\b"):
        call(limit + 1)
