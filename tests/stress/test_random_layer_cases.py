"""As test_random_cases.py, for the other steps of a decoder layer. Memory that a call must not use holds NaN."""

from functools import partial

import pytest
import torch

import dsv4_cute as dc
from dsv4_cute.ops.mhc import reference as mhc_reference
from testkit import attention
from testkit.gemm import exact_values
from testkit.inputs import V4, integers, mhc_parameters, normal, random_experts
from testkit.linear import exact_linear, random_rows, random_weight
from tests.stress.oracles import exact_moe
from tests.stress.trial import INDEX_TYPES, run_cases
from tests.support.token_cases import small

BF16, FP32 = torch.bfloat16, torch.float32
COUNT = 80


def random_turn(trial, tokens):
    turn = {"rope": dc.rope_table(50, 10_000, device=trial.device), "positions": trial.indices(0, 49, tokens)}
    return trial.choice([turn, turn, {}])


def random_source(trial, tokens):
    """A cache whose second half is NaN, slots and lengths, and the values as stored."""
    device, page, width = trial.device, trial.choice([0, 2, 64, 256]), trial.size(min(1200, 20_000 // tokens))
    entries = normal(256, 512, device=device)
    entries[128:] = torch.nan
    cache, stored = attention.cache_of(entries, page)
    slots = trial.spoil(integers(0, 127, tokens, width, device=device, dtype=trial.choice(INDEX_TYPES)), 255)
    lengths = trial.maybe(trial.indices(0, width, tokens))
    if lengths is not None:
        slots = slots.masked_fill(torch.arange(width, device=device) >= lengths[:, None], 200)
    return cache, slots, lengths, stored


def test_sparse_attention(device):
    def case(trial):
        tokens, heads = trial.size(small(device, 4, 300)), trial.size(128, 8)
        q, sources = normal(tokens, heads, 512, device=device), [random_source(trial, tokens)]
        options = {"sink": trial.maybe(torch.randn(heads, device=device)), "eps": trial.maybe(1e-6)}
        options |= random_turn(trial, tokens)
        lists = {"cache": sources[0][0], "slots": sources[0][1], "lengths": sources[0][2]}
        if trial.random() < 0.7:
            sources.append(random_source(trial, tokens))
            lists |= {f"extra_{name}": value for name, value in zip(lists, sources[1], strict=False)}
        attend = partial(dc.sparse_attention, out=trial.maybe(trial.empty(q.shape, BF16)))
        exact = attention.exact_attention(q, [(stored, *rest) for _, *rest, stored in sources], **options)
        trial.expect_rows_close(f"{tokens} x {heads} heads", trial.run(attend, q, **lists, **options), exact, 8e-3)

    run_cases(case, COUNT, device)


def test_store_kv(device):
    def case(trial):
        page, pages = trial.choice([2, 64, 256]), trial.size(9)
        room, expected = page * pages, attention.empty_cache(pages + 1, page, device)
        slots = torch.rand(room, device=device).argsort()[: trial.size(room)].to(trial.choice(INDEX_TYPES))
        slots, kv = trial.spoil(slots, room - 1), normal(len(slots), 512, device=device)
        cache = trial.place(expected[:pages].flatten(1)).unflatten(1, (page, 1, -1))
        trial.run(partial(dc.store_kv, cache), kv, slots)
        # The spare page takes what is skipped.
        attention.write_entries(expected, torch.where((slots >= 0) & (slots < room), slots, room).long(), kv)
        trial.expect_equal(f"{len(kv)} entries in {pages} pages of {page}", cache, expected[:pages])

    run_cases(case, COUNT, device)


def test_norm_rope(device):
    def case(trial):
        leading, width = [trial.size(200), *trial.choice([[], [trial.size(5)]])], 64 + trial.size(8000, 8)
        x = normal(*leading, width + trial.choice([0, 0, 1]), device=device)
        weight = trial.maybe(normal(x.shape[-1], device=device, dtype=trial.choice([BF16, FP32])))
        options = {"eps": 1e-6, "weight": weight, **random_turn(trial, len(x))}
        result = trial.run(partial(dc.norm_rope, out=trial.maybe(trial.empty(x.shape, BF16))), x, **options)
        trial.expect_rows_close(f"{tuple(x.shape)}", result, attention.exact_transform(x, **options), 4e-3)

    run_cases(case, COUNT, device)


@pytest.mark.parametrize("ratio", [4, 128])
def test_compress_kv(device, ratio):
    def case(trial):
        channels, page = trial.choice([128, 512]) * (2 if ratio == 4 else 1), trial.choice([1, 4, 8, 64])
        tokens = ratio + trial.size(small(device, 100, 700))
        pages, cut = -(-tokens // page), trial.randrange(tokens)
        projected, ape = torch.randn(tokens, 2 * channels, device=device), torch.randn(ratio, channels, device=device)
        table = torch.rand(pages + 2, device=device).argsort()[:pages].to(trial.choice(INDEX_TYPES))
        table = torch.stack([torch.full_like(table, -1), table])
        positions = torch.arange(tokens, device=device, dtype=trial.choice(INDEX_TYPES))
        compress = partial(dc.compress_kv, state=trial.empty((pages + 2, page, 2 * channels), FP32))
        entries = [
            trial.run(compress, rows, ape, block_table=table, requests=torch.ones_like(places), positions=places)
            for rows, places in zip(projected.tensor_split([cut]), positions.tensor_split([cut]), strict=True)
        ]
        exact, what = attention.exact_entries(projected, ape), f"{tokens} tokens, cut at {cut}, pages of {page}"
        trial.expect_rows_close(what, torch.cat(entries)[ratio - 1 :: ratio], exact, 4e-3)

    run_cases(case, COUNT // 2, device)


def test_indexer_queries(device):
    hadamard_matrix = attention.hadamard_matrix(device)

    def case(trial):
        tokens, heads, hadamard = trial.size(small(device, 9, 300)), trial.size(64), trial.random() < 0.5
        q, turn = normal(tokens, heads, 128, device=device), random_turn(trial, tokens)
        weights = (0.5 + torch.rand(tokens, heads, device=device)).to(trial.choice([BF16, FP32]))
        codes, folded = trial.run(dc.indexer_queries, q, weights, hadamard=hadamard, scale=0.25, **turn)
        exact = attention.exact_transform(q, **turn) * weights[..., None] * 0.25
        exact = exact @ hadamard_matrix if hadamard else exact
        # E4M3 rounds a value by up to 1/16.
        trial.expect_rows_close(f"{tokens} x {heads}", codes.double() * folded[..., None], exact, 1 / 16)

    run_cases(case, COUNT, device)


def test_fp8_linear(device):
    def case(trial):
        tokens, columns = trial.size(small(device, 20, 1500)), trial.size(small(device, 512, 5000), 128)
        groups, swiglu = trial.choice([([], None), ([], V4), ([trial.size(4)], None)])
        rows = (128 + trial.size(1200, trial.choice([2, 16, 128]))) * (groups or [1])[0]
        x = random_rows(tokens, *groups, columns, device=device, fp8=trial.random() < 0.5)
        weight, dtype = (
            random_weight(rows, columns, device, row_scaled=trial.random() < 0.5),
            trial.choice([BF16, FP32]),
        )
        exact = exact_linear(x, weight, swiglu)
        multiply = partial(
            dc.fp8_linear, swiglu=swiglu, out_dtype=dtype, out=trial.maybe(trial.empty(exact.shape, dtype))
        )
        trial.expect_rows_close(f"{tuple(x.shape)} x {rows}, {swiglu}", trial.run(multiply, x, weight), exact, 6e-3)

    run_cases(case, COUNT, device)


def test_route_tokens(device):
    def case(trial):
        tokens, experts, hidden = trial.size(small(device, 20, 3000)), trial.size(1024), trial.size(5000)
        top_k, what = trial.size(min(experts, 32)), f"{tokens} x {experts} x {hidden}"
        # Small whole numbers make the logits exact, so that rounding cannot change a pick.
        x, gate = (integers(-2, 2, rows, hidden, device=device, dtype=BF16) for rows in (tokens, experts))
        logits = x.double() @ gate.double().T / 64 + 0.0  # which turns -0 into 0
        expected, lookup = logits.argsort(dim=1, descending=True, stable=True)[:, :top_k], {}
        if trial.random() < 0.4:
            table, token_ids = trial.indices(0, experts - 1, 30, top_k), trial.indices(0, 29, tokens)
            lookup, listed = {"table": table, "token_ids": token_ids}, table[token_ids.clamp(0, 29)].long()
            known = ((token_ids >= 0) & (token_ids < 30))[:, None] & (listed >= 0) & (listed < experts)
            expected = torch.where(known, listed, -1)
        ids, weights = trial.run(dc.route_tokens, x, gate / 64, top_k, **lookup)
        scores = logits.exp().log1p().sqrt().gather(1, expected.clamp(min=0)) * (expected >= 0)
        trial.expect_equal(f"ids, {what}", ids, expected.int())
        trial.expect_rows_close(f"weights, {what}", weights, scores / (scores.sum(1, keepdim=True) + 1e-20), 1e-4)

    run_cases(case, COUNT, device)


def test_mhc_post_pre_and_head(device):
    def case(trial):
        tokens, hidden = trial.size(small(device, 30, 600)), 64 + trial.size(8000, trial.choice([1, 8, 8, 128]))
        y, X = normal(tokens, hidden, device=device), normal(tokens, 4, hidden, device=device)
        post, comb = torch.rand(tokens, 4, device=device), torch.rand(tokens, 4, 4, device=device)
        parameters, what = mhc_parameters(hidden, device), f"{tokens} x {hidden}"
        new, z, *gates = trial.run(dc.mhc_post_pre, y, X, post, comb, *parameters, sinkhorn_iterations=2)
        exact = post.double()[:, :, None] * y.double()[:, None] + comb.double().mT @ X.double()
        trial.expect_rows_close(f"X', {what}", new, exact, 4e-3)
        exact_z, *exact_gates = mhc_reference.mhc_pre(new.double(), *parameters, sinkhorn_iterations=2)
        trial.expect_rows_close(f"z, {what}", z, exact_z, 4e-3)
        for gate, exact_gate in zip(gates, exact_gates, strict=True):
            trial.expect_at_most(f"error of a gate, {what}", (gate - exact_gate).abs(), 2e-3)
        last = parameters[0][:4], parameters[1][:1], parameters[2][:4], parameters[3]
        z = trial.run(partial(dc.mhc_head, out=trial.maybe(trial.empty(y.shape, BF16))), X, *last)
        trial.expect_rows_close(f"the last z, {what}", z, mhc_reference.mhc_head(X.double(), *last), 4e-3)

    run_cases(case, COUNT, device)


@pytest.mark.parametrize("mode", ["nvfp4", "mxfp4-fp8", "mxfp4-fp8-fast"])
def test_masked_moe(device, mode):
    count, hidden = 5, small(device, 160, 1184)
    experts, quantized = random_experts(mode, count, hidden, 288, device)
    gate_up, down = map(exact_values, quantized)

    def case(trial):
        capacity = trial.size(small(device, 20, 400))
        x, counts = normal(count, capacity, hidden, device=device), trial.indices(0, capacity, count)
        live = torch.arange(capacity, device=device) < counts[:, None]
        ids = torch.where(live, torch.arange(count, device=device)[:, None], -1).view(-1, 1)
        rows = x.masked_fill(~live[..., None], torch.nan)
        if trial.random() < 0.5:  # whose values bf16 holds exactly
            rows = dc.quantize_fp8(rows, power_of_two=True)
            x = rows.dequantize().nan_to_num()
        exact = exact_moe(x.flatten(0, 1), gate_up, down, experts, ids, torch.ones_like(ids))[0].view(x.shape)
        layer = partial(dc.run_moe_masked, out=trial.maybe(trial.empty(x.shape, BF16)))
        result = trial.run(layer, rows, experts, counts, expected_rows=trial.maybe(trial.size(2000)))
        # With FP8, an activation near a midpoint may round the other way: see tests/moe/layers.py.
        bound = 1 / 8 if "fp8" in mode else 1e-2
        trial.expect_rows_close(f"{capacity} rows each", result.masked_fill(~live[..., None], 0), exact, bound)

    run_cases(case, COUNT // 2, device)
