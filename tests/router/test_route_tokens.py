"""The router, against float64 and against transformers."""

import math
import random
from unittest import mock

import pytest
import torch

from dsv4_cute import jit, route_tokens
from dsv4_cute.ops.router import launch
from testkit.compare import assert_rows_close, assert_same_bits
from tests.support.graphs import capture
from tests.support.guards import Guards

BF16, I32, I64 = torch.bfloat16, torch.int32, torch.int64


def from_logits(logits, top_k, device, **options):
    """x holds the logits, and the gate is the identity."""
    x = torch.tensor(logits, dtype=BF16, device=device)
    return route_tokens(x, torch.eye(x.shape[1], dtype=BF16, device=device), top_k, **options)


def operands(tokens, experts, hidden, device):
    x, gate = (torch.randn(rows, hidden, device=device) for rows in (tokens, experts))
    return x.to(BF16), (2 * gate / hidden**0.5).to(BF16), torch.randn(experts, device=device) / 4


def exact_scores(x, gate):
    logits = x.double() @ gate.double().T
    return torch.logaddexp(logits, torch.zeros_like(logits)).sqrt()


def assert_weights_are_right(x, gate, ids, weights, scale):
    picked = exact_scores(x, gate).gather(1, ids.long().clamp(min=0)) * (ids >= 0)
    assert_rows_close(weights, scale * picked / (picked.sum(dim=1, keepdim=True) + 1e-20), 1e-4)


def assert_routes_right(x, gate, bias, top_k, scale=2.5):
    """Rounding may swap experts that all but tie, so the picks are judged by their exact keys, best first."""
    ids, weights = route_tokens(x, gate, top_k, bias=bias, scale=scale)
    assert (ids.dtype, weights.dtype, ids.shape) == (I32, torch.float32, (len(x), top_k))
    assert ((ids >= 0) & (ids < len(gate))).all(), ids[:2].tolist()
    assert (ids.sort().values.diff() > 0).all(), f"an expert is picked twice: {ids[:2].tolist()}"
    keys = exact_scores(x, gate) + (0 if bias is None else bias)
    best = keys.topk(top_k)
    wrong = ~((keys.gather(1, ids.long()) - best.values).abs() <= 1e-4).all(dim=1)
    assert not wrong.any(), f"tokens {wrong.nonzero()[:8, 0].tolist()}: {ids[wrong][:2]} for {best.indices[wrong][:2]}"
    assert_weights_are_right(x, gate, ids, weights, scale)


def test_ties_go_to_the_lower_id_and_the_bias_only_picks(device):
    rising = 7 + 0.001 * torch.arange(8, device=device)
    for bias, expected in (rising, [7, 6]), (torch.full((8,), 7.0, device=device), [0, 1]), (None, [0, 1]):
        ids, weights = from_logits([[0] * 8], 2, device, bias=bias, scale=1.5)
        assert ids.tolist() == [expected]
        assert_rows_close(weights, torch.tensor([[0.75, 0.75]]), 1e-6)


def test_ties_across_all_experts(device):
    logits = torch.zeros(1, 384)
    logits[0, [383, 130, 129, 5]] = 1
    assert from_logits(logits.tolist(), 7, device)[0].tolist() == [[5, 129, 130, 383, 0, 1, 2]]


def test_both_tails(device):
    ids, weights = from_logits([[-20, -22], [100, 400], [-200, -200], [-90, -92]], 2, device, scale=1.5)
    assert ids.tolist() == [[0, 1], [1, 0], [0, 1], [0, 1]]
    far = torch.tensor([math.exp(-45), math.exp(-46)])  # whose squares are not normal in fp32
    expected = torch.stack([torch.tensor([1.0966, 0.4034]), torch.tensor([1.0, 0.5]), 1.5 * far / (far.sum() + 1e-20)])
    assert_rows_close(weights[[0, 1, 3]], expected, 5e-5)
    assert weights.isfinite().all()


def test_scores_over_the_whole_range(device):
    x = torch.stack([torch.linspace(-120, 120, 961), torch.zeros(961)], dim=1).to(device, BF16)
    gate, table = torch.eye(2, dtype=BF16, device=device), torch.tensor([[0, 1]], device=device)
    _, weights = route_tokens(x, gate, 2, table=table, token_ids=torch.zeros(961, dtype=I32, device=device))
    scores = exact_scores(x, gate)
    assert_rows_close(weights[:, :1], scores[:, :1] / scores.sum(dim=1, keepdim=True), 1e-5)


@pytest.mark.parametrize(
    ("tokens", "experts", "hidden", "top_k"),
    [(1, 8, 64, 2), (1, 256, 4096, 6), (16, 384, 7168, 6), (130, 256, 512, 6), (5, 1024, 200, 32), (3, 1, 5, 1)],
)
@pytest.mark.no_dry_run
def test_learned_routing(device, tokens, experts, hidden, top_k):
    assert_routes_right(*operands(tokens, experts, hidden, device), top_k)


@pytest.mark.parametrize("table_type", [I32, I64])
@pytest.mark.parametrize("id_type", [I32, I64])
@pytest.mark.no_dry_run
def test_hash_routing_with_wild_ids(device, table_type, id_type):
    guards, (x, gate, bias) = Guards(device), operands(8, 384, 64, device)
    table = torch.zeros(10, 2, dtype=table_type)
    table[9], table[1], table[2] = torch.tensor([[257, 383], [384, 7], [-1, torch.iinfo(table_type).min + 3]])
    extremes = torch.iinfo(id_type)
    token_ids = torch.tensor([9, 10, -1, 1, 2, extremes.max, extremes.min + 9, 0], dtype=id_type)
    options = {"table": guards.copy(table), "token_ids": guards.copy(token_ids), "bias": bias, "scale": 1.5}
    ids, weights = route_tokens(x, gate, 2, **options)
    assert ids.tolist() == [[257, 383], [-1, -1], [-1, -1], [-1, 7], [-1, -1], [-1, -1], [-1, -1], [0, 0]]
    assert (weights[ids < 0] == 0).all()
    assert_weights_are_right(x, gate, ids, weights, 1.5)
    guards.check()


def test_nan_stays_in_its_row(device):
    x, gate, bias = operands(5, 256, 128, device)
    clean = route_tokens(x, gate, 6, bias=bias)
    x[2] = torch.nan
    ids, weights = route_tokens(x, gate, 6, bias=bias)
    assert ids[2].tolist() == list(range(6))
    for have, want in zip((ids, weights), clean, strict=True):
        assert_same_bits(have[[0, 1, 3, 4]], want[[0, 1, 3, 4]])


@pytest.mark.parametrize("seed", range(10))
@pytest.mark.no_dry_run
def test_random_shapes_strides_and_offsets(device, seed):
    draw, guards = random.Random(seed), Guards(device)
    experts = draw.choice([3, 17, 129, 255, 515])
    inputs = operands(draw.choice([1, 7, 65, 200]), experts, draw.choice([8, 72, 250, 1096]), device)
    placed = [guards.copy(t, offset=draw.choice([0, 0, 1]), row_padding=draw.choice([0, 1, 8])) for t in inputs]
    assert_routes_right(*placed, draw.randint(1, min(experts, 12)))
    guards.check()


def test_no_tokens(device):
    x, gate, _ = operands(0, 8, 64, device)
    assert [each.shape for each in route_tokens(x, gate, 2)] == [(0, 2), (0, 2)]


@pytest.mark.parametrize("hashed", [False, True])
def test_agrees_with_transformers(device, hashed):
    modeling = pytest.importorskip("transformers.models.deepseek_v4.modeling_deepseek_v4")
    sizes = {"hidden_size": 128, "n_routed_experts": 16, "num_experts_per_tok": 3, "vocab_size": 20}
    config = modeling.DeepseekV4Config(**sizes, routed_scaling_factor=1.5)
    (x, gate, bias), token_ids = operands(9, 16, 128, "cpu"), torch.randint(20, (9,))
    table = torch.rand(20, 16).argsort()[:, :3]
    router = (modeling.DeepseekV4HashRouter if hashed else modeling.DeepseekV4TopKRouter)(config)
    router.load_state_dict({"weight": gate} | ({"tid2eid": table} if hashed else {"e_score_correction_bias": bias}))
    with torch.no_grad():
        _, their_weights, their_ids = router(x.float(), *[token_ids] * hashed)
    options = {"table": table, "token_ids": token_ids} if hashed else {"bias": bias}
    options = {name: value.to(device) for name, value in options.items()}
    ids, weights = route_tokens(x.to(device), gate.to(device), 3, scale=1.5, **options)
    ours = torch.zeros(9, 16).scatter(1, ids.cpu().long(), weights.cpu())
    assert_rows_close(ours, torch.zeros(9, 16).scatter(1, their_ids, their_weights), 1e-5)


TABLE, TOKEN_IDS = torch.zeros(5, 2, dtype=I32), torch.zeros(3, dtype=I32)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"x": torch.zeros(3, 16)}, TypeError, "x must have dtype torch.bfloat16"),
        ({"x": torch.zeros(3, 8, dtype=BF16)}, ValueError, r"x must have shape \(T, 16\)"),
        ({"gate": torch.zeros(1025, 16, dtype=BF16)}, ValueError, "E from 1 to 1024"),
        ({"top_k": 5}, ValueError, "at most the 4 experts"),
        ({"top_k": 0}, ValueError, "top_k must be from 1"),
        ({"top_k": 2.0}, TypeError, "top_k must be an integer"),
        ({"bias": torch.zeros(3)}, ValueError, r"bias must have shape \(4\)"),
        ({"table": TABLE}, ValueError, "token_ids is None"),
        ({"token_ids": TOKEN_IDS}, ValueError, "table is None"),
        ({"table": TABLE[:, :1], "token_ids": TOKEN_IDS}, ValueError, r"table must have shape \(vocabulary, 2\)"),
        ({"table": TABLE[:0], "token_ids": TOKEN_IDS}, ValueError, "but has none"),
        ({"table": TABLE, "token_ids": TOKEN_IDS[:2]}, ValueError, r"token_ids must have shape \(3\)"),
        ({"scale": math.nan}, ValueError, "scale must be"),
    ],
)
def test_a_wrong_argument_is_named(change, error, message):
    x, gate, _ = operands(3, 4, 16, "cpu")
    with pytest.raises(error, match=message):
        route_tokens(**{"x": x, "gate": gate, "top_k": 2, **change})


def test_torch_compile_traces_it(device):
    x, gate, bias = operands(3, 8, 64, device)
    traced = torch.compile(route_tokens, fullgraph=True, backend="aot_eager")
    for have, want in zip(traced(x, gate, 2, bias=bias), route_tokens(x, gate, 2, bias=bias), strict=True):
        assert_same_bits(have, want)


@pytest.mark.parametrize("wgmma", [True, False], ids=["wgmma", "mma"])
@pytest.mark.parametrize("tokens", [1, 7, 150, 257, 4400])
def test_every_plan(cuda, wgmma, tokens):
    gpu, inputs = jit.gpu_of(cuda), operands(tokens, 250, 2120, cuda)
    if wgmma and gpu.arch != "sm_90a":
        pytest.skip("wgmma needs Hopper")
    few = launch.choose(gpu, wgmma, 1, 250, 2120)
    for plan in few, *(plan for _, plan in launch.candidates(gpu, wgmma, tokens, 250, 2120)):
        print(plan)
        with mock.patch.object(launch, "choose", return_value=plan):
            assert_routes_right(*inputs, 6)


@pytest.mark.parametrize(("experts", "top_k"), [(5, 5), (250, 6), (384, 6), (390, 7), (1024, 32)])
@pytest.mark.parametrize("tokens", [603, 3603])
def test_many_tokens_pick_as_few_do(cuda, tokens, experts, top_k):
    """Whole numbers make the logits exact, and full of ties."""
    x, gate = (torch.randint(-2, 3, (rows, 64), device=cuda).to(BF16) for rows in (tokens, experts))
    table = torch.randint(-1, experts + 1, (9, top_k), device=cuda)
    token_ids = torch.randint(-1, 10, (tokens,), device=cuda)
    for many, few in (
        ({}, {}),
        ({"table": table, "token_ids": token_ids}, {"table": table, "token_ids": token_ids[-99:]}),
    ):
        for have, want in zip(
            route_tokens(x, gate, top_k, **many), route_tokens(x[-99:], gate, top_k, **few), strict=True
        ):
            assert_same_bits(have[-99:], want)


@pytest.mark.parametrize(("experts", "hidden"), [(256, 4096), (384, 7168)])
@pytest.mark.parametrize("tokens", [1, 4096])
@pytest.mark.no_dry_run
def test_model_sizes_give_the_same_bits_in_a_graph(cuda, tokens, experts, hidden):
    x, gate, bias = operands(tokens, experts, hidden, cuda)
    assert_routes_right(x, gate, bias, 6)
    replay, results = capture(lambda: route_tokens(x, gate, 6, bias=bias))
    x.neg_()
    replay()
    for have, want in zip(results, route_tokens(x, gate, 6, bias=bias), strict=True):
        assert_same_bits(have, want)
