"""The hyper-connection, against float64 and against transformers."""

import random

import pytest
import torch

from dsv4_cute import mhc_post, mhc_pre, mhc_rmsnorm_quantize_nvfp4, quantize_nvfp4
from dsv4_cute.ops.mhc import reference
from dsv4_cute.ops.mhc.api import mhc_quantize_with_divisor
from dsv4_cute.ops.quantize.reference import dequantize
from testkit.compare import assert_rows_close, assert_same_bits
from testkit.quantized import fields
from tests.support.graphs import capture
from tests.support.guards import Guards

BF16, FP32, FP64 = torch.bfloat16, torch.float32, torch.float64


def streams(tokens, hidden, device, count=4):
    """Tokens and streams of different sizes."""
    sizes = torch.randn(tokens, 1, 1, device=device).mul(2).exp() * (0.5 + torch.rand(tokens, count, 1, device=device))
    return (torch.randn(tokens, count, hidden, device=device) * sizes).to(BF16)


def norm_weight(hidden, device, dtype=BF16):
    return (1 + 0.3 * torch.randn(hidden, device=device)).to(dtype)


def parameters(hidden, device, dtype=BF16):
    fn = torch.randn(24, 4 * hidden, device=device) / hidden**0.5
    scale = torch.tensor([0.7, 0.4, 1.1], device=device)
    return [fn, scale, torch.randn(24, device=device), norm_weight(hidden, device, dtype)]


def exact_z(X, A, weight, eps=1e-6):
    u = torch.einsum("tj,tjh->th", A.double(), X.double())
    return torch.nn.functional.rms_norm(u, weight.shape, weight.double(), eps)


def assert_quantizes(result, z):
    """The row scale is right, and but for a few values that fp32 rounds across a tie, so is every code and scale."""
    assert_rows_close(result.global_scale, z.abs().amax(dim=1, keepdim=True).clamp(min=1e-8) / 2688, 1e-5)
    values, expected = dequantize(result, FP64), dequantize(quantize_nvfp4(z.float().cpu()), FP64).to(z.device)
    assert ((values - expected).abs() > 1e-4 * expected.abs()).double().mean() <= 2e-3
    assert_rows_close(values, expected, 0.02)


def assert_pre_is_right(X, weights, **options):
    z, post, comb = mhc_pre(X, *weights, **options)
    exact = reference.mhc_pre(X.double(), *(each.double() for each in weights), **options)
    assert (z.dtype, post.dtype, comb.dtype) == (BF16, FP32, FP32)
    assert_rows_close(z, exact[0], 4e-3)
    for gates, wanted in (post, exact[1]), (comb, exact[2]):
        assert gates.shape == wanted.shape
        assert ((gates - wanted).abs() <= 2e-3).all(), f"off by {float((gates - wanted).abs().max())}"
        assert_rows_close(gates.flatten(1), wanted.flatten(1), 2e-3)


def assert_post_is_right(y, X, post, comb):
    exact = post.double()[:, :, None] * y.double()[:, None] + comb.double().mT @ X.double()
    assert_rows_close(mhc_post(y, X, post, comb), exact, 4e-3)


def layer(X, weights):
    """All three operations, each reading what the one before has just written."""
    z, post, comb = mhc_pre(X, *weights)
    new = mhc_post(z, X, post, comb)
    quantized = mhc_rmsnorm_quantize_nvfp4(new, post, weights[3])
    return [z, post, comb, new, quantized.codes, quantized.scales, quantized.global_scale, *mhc_pre(new, *weights)]


@pytest.mark.parametrize("tokens", [1, 8, 128])
def test_fused_quantizer_at_model_size(device, tokens):
    X, A, weight = streams(tokens, 7168, device), torch.rand(tokens, 4, device=device), norm_weight(7168, device)
    result, z = mhc_rmsnorm_quantize_nvfp4(X, A, weight), exact_z(X, A, weight)
    assert_quantizes(result, z)
    values, unfused = result.dequantize(FP32), quantize_nvfp4(z.to(BF16)).dequantize(FP32)
    assert (torch.cosine_similarity(values, unfused) >= 0.995).all()
    assert (torch.cosine_similarity(values.double(), z) >= 0.990).all()
    assert_rows_close(values, z, 0.105)


@pytest.mark.parametrize(
    ("count", "hidden", "gate_type", "weight_type"),
    [(1, 16, FP32, BF16), (2, 528, BF16, FP32), (3, 2880, BF16, BF16), (4, 2 * 16384 + 48, FP32, FP32)],
)
def test_fused_quantizer_streams_and_types(device, count, hidden, gate_type, weight_type):
    X, weight = streams(5, hidden, device, count), norm_weight(hidden, device, weight_type)
    A = torch.randn(5, count, device=device).to(gate_type)
    assert_quantizes(mhc_rmsnorm_quantize_nvfp4(X, A, weight, eps=0.3), exact_z(X, A, weight, 0.3))


def test_zero_and_tiny_rows(device):
    X, weights = torch.ones(3, 4, 64, dtype=BF16, device=device), parameters(64, device)
    X[0], X[1], X[2, :, :16] = 0, 1e-30, 0
    weights[3].fill_(1)
    result = mhc_rmsnorm_quantize_nvfp4(X, torch.ones(3, 4, device=device), weights[3])
    assert result.global_scale.isfinite().all() and result.scales.float().isfinite().all()
    expected = torch.zeros(3, 64)
    expected[2, 16:] = (4 / 3) ** 0.5
    assert_rows_close(result.dequantize(FP32), expected, 1e-5)
    assert_pre_is_right(X, weights)


def test_divisor(device):
    X, ones = torch.ones(1, 4, 16, dtype=BF16, device=device), torch.ones(16, dtype=BF16, device=device)
    result = mhc_quantize_with_divisor(X, torch.ones(1, 4, device=device), ones, 0.0, 6.0)
    assert_rows_close(result.global_scale, torch.tensor([[1 / 6]]), 1e-6)
    assert (result.scales.float() == 1).all() and (result.codes == 0x77).all()


@pytest.mark.parametrize(("tokens", "hidden"), [(1, 7168), (17, 4096), (129, 520), (3, 7), (2, 2 * 16384 + 8)])
@pytest.mark.parametrize("weight_type", [BF16, FP32], ids=str)
def test_pre(device, tokens, hidden, weight_type):
    assert_pre_is_right(streams(tokens, hidden, device), parameters(hidden, device, weight_type))


@pytest.mark.parametrize(("tokens", "hidden"), [(1000, 7168), (4100, 4096), (40000, 264)])
def test_pre_with_many_slabs_in_a_part(cuda, tokens, hidden):
    assert_pre_is_right(streams(tokens, hidden, cuda), parameters(hidden, cuda))


@pytest.mark.parametrize(
    "options",
    [{"sinkhorn_iterations": 1}, {"sinkhorn_iterations": 2}, {"eps": 0.5, "hc_eps": 0.1}, {"eps": 0, "hc_eps": 0}],
    ids=str,
)
def test_pre_options(device, options):
    assert_pre_is_right(streams(9, 64, device), parameters(64, device), **options)


def test_pre_keeps_more_of_fn_than_tf32_would(device):
    """Logits in the tens: 11 bits of fn would put the gates off by 1e-2, and exp alone would overflow."""
    weights = parameters(2048, device)
    weights[0] *= 20
    assert_pre_is_right(streams(200, 2048, device), weights)


@pytest.mark.parametrize(("tokens", "hidden"), [(1, 7168), (33, 520), (3, 7)])
def test_post(device, tokens, hidden):
    X = streams(tokens, hidden, device, 5)
    assert_post_is_right(X[:, 4], X[:, :4], torch.rand(tokens, 4).to(device), torch.randn(tokens, 4, 4).to(device))


def test_agrees_with_transformers(device):
    modeling = pytest.importorskip("transformers.models.deepseek_v4.modeling_deepseek_v4")
    config = modeling.DeepseekV4Config(hidden_size=256, rms_norm_eps=1e-6, hc_eps=1e-6, hc_sinkhorn_iters=20)
    X, y, weights = streams(9, 256, "cpu"), torch.randn(9, 256).to(BF16), parameters(256, "cpu")
    connection, norm = modeling.DeepseekV4HyperConnection(config), modeling.DeepseekV4RMSNorm(256, 1e-6)
    connection.load_state_dict(dict(zip(("fn", "scale", "base"), weights, strict=False)))
    norm.load_state_dict({"weight": weights[3]})
    with torch.no_grad():
        their_post, their_comb, collapsed = (each[0] for each in connection(X.float()[None]))
        their_z = norm(collapsed)
    their_streams = their_post[..., None] * y.float()[:, None] + their_comb.mT @ X.float()

    z, post, comb = mhc_pre(X.to(device), *(each.to(device) for each in weights))
    assert_rows_close(z, their_z, 4e-3)
    assert_rows_close(post, their_post, 1e-4)
    assert_rows_close(comb, their_comb, 1e-4)
    assert_rows_close(mhc_post(y.to(device), X.to(device), post, comb), their_streams, 4e-3)


def test_random_shapes_strides_and_offsets(device):
    draw, guards = random.Random(0), Guards(device)

    def placed(tensor):
        return guards.copy(tensor, offset=draw.choice([0, 0, 1, 3]), row_padding=draw.choice([0, 0, 1, 8]))

    for _ in range(10):
        tokens, hidden = draw.randint(1, 150), 16 * draw.randint(1, 40)
        X, weights = placed(streams(tokens, hidden, device)), [placed(each) for each in parameters(hidden, device)]
        post, comb = placed(torch.rand(tokens, 4, device=device)), placed(torch.rand(tokens, 4, 4, device=device))
        assert_pre_is_right(X, weights)
        assert_post_is_right(X[:, 1], X, post, comb)
        contiguous = mhc_rmsnorm_quantize_nvfp4(X.clone(), post.clone(), weights[3].clone())
        for have, want in zip(fields(mhc_rmsnorm_quantize_nvfp4(X, post, weights[3])), fields(contiguous), strict=True):
            assert_same_bits(have, want)
    guards.check()


@pytest.mark.parametrize("poison", [torch.nan, torch.inf])
def test_a_bad_token_shows_and_reaches_no_other(device, poison):
    X, weights = streams(20, 272, device), parameters(272, device)
    clean, others = layer(X, weights), [token for token in range(20) if token != 9]
    X[9, 2, 100] = poison
    for have, want in zip(layer(X, weights), clean, strict=True):
        assert_same_bits(have.view(torch.uint8)[others], want.view(torch.uint8)[others])
    assert mhc_pre(X, *weights)[0][9].isnan().any()
    assert mhc_rmsnorm_quantize_nvfp4(X, clean[1], weights[3]).dequantize()[9].isnan().any()


def test_no_tokens(device):
    shapes = [tuple(each.shape) for each in layer(streams(0, 32, device), parameters(32, device))]
    assert shapes[:7] == [(0, 32), (0, 4), (0, 4, 4), (0, 4, 32), (0, 16), (0, 2), (0, 1)]


@pytest.mark.parametrize("tokens", [1, 600])
def test_graph_replays_equal_calls_made_one_at_a_time(cuda, tokens):
    """In a graph the kernels overlap most, so a read that comes before its wait would see the last replay's values."""
    X, weights = streams(tokens, 4096, cuda), parameters(4096, cuda)
    replay, results = capture(lambda: layer(X, weights))
    for _ in range(10):
        X.copy_(streams(tokens, 4096, cuda))
        replay()
        torch.cuda.synchronize()
        for have, want in zip(results[7:], mhc_pre(results[3], *weights), strict=True):
            assert_same_bits(have, want)
        for have, want in zip(results, layer(X, weights), strict=True):
            assert_same_bits(have, want)


def test_two_streams_and_repeats(cuda):
    inputs, weights = [streams(300, 4096, cuda) for _ in range(2)], parameters(4096, cuda)
    expected = [layer(X, weights) for X in inputs]
    torch.cuda.synchronize()
    queues, results = [torch.cuda.Stream() for _ in inputs], []
    for turn in range(10):
        with torch.cuda.stream(queues[turn % 2]):
            results.append(layer(inputs[turn % 2], weights))
    torch.cuda.synchronize()
    for turn, result in enumerate(results):
        for have, want in zip(result, expected[turn % 2], strict=True):
            assert_same_bits(have, want)


def test_past_two_to_the_31_elements(cuda):
    tokens, weights = 2**31 // (4 * 7168) + 3, parameters(7168, cuda)
    X = torch.zeros(tokens, 4, 7168, dtype=BF16, device=cuda)
    X[-2:] = tail = streams(2, 7168, cuda)
    z, post, comb = mhc_pre(X, *weights)
    assert_rows_close(z[-2:], reference.mhc_pre(tail.double(), *weights)[0], 4e-3)
    assert_same_bits(mhc_post(z, X, post, comb)[-2:], mhc_post(z[-2:], tail, post[-2:], comb[-2:]))
    whole, last = (mhc_rmsnorm_quantize_nvfp4(*each, weights[3]) for each in ((X, post), (tail, post[-2:])))
    for have, want in zip(fields(whole), fields(last), strict=True):
        assert_same_bits(have[-2:], want)


def test_torch_compile(device):
    compiled = torch.compile(layer, fullgraph=True, backend="aot_eager" if device.type == "cpu" else "inductor")
    weights = [torch.nn.Parameter(each) for each in parameters(64, device)]
    for tokens in 3, 5:  # the second is traced with a symbolic token count
        X = streams(tokens, 64, device)
        for have, want in zip(compiled(X, weights), layer(X, weights), strict=True):
            assert_same_bits(have, want)


X, (FN, SCALE, BASE, WEIGHT) = streams(2, 32, "cpu"), parameters(32, "cpu")
POST, COMB = torch.ones(2, 4), torch.ones(2, 4, 4)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: mhc_pre(X.float(), FN, SCALE, BASE, WEIGHT), TypeError, "X must have dtype torch.bfloat16"),
        (lambda: mhc_pre(X[:, :3], FN, SCALE, BASE, WEIGHT), ValueError, r"X must have shape \(T, 4, H\)"),
        (lambda: mhc_pre(X, FN.T, SCALE, BASE, WEIGHT), ValueError, r"fn must have shape \(24, 128\)"),
        (lambda: mhc_pre(X, FN, BASE, SCALE, WEIGHT), ValueError, "scale must have shape"),
        (lambda: mhc_pre(X, FN, SCALE, BASE.to("meta"), WEIGHT), ValueError, "base must be on cpu"),
        (lambda: mhc_pre(X, FN, SCALE, BASE, WEIGHT.half()), TypeError, "norm_weight must have dtype"),
        (lambda: mhc_pre(X, FN, SCALE, BASE, WEIGHT, hc_eps=-1), ValueError, "hc_eps must be zero or positive"),
        (lambda: mhc_pre(X, FN, SCALE, BASE, WEIGHT, sinkhorn_iterations=0), ValueError, "sinkhorn_iterations"),
        (lambda: mhc_post(X[:1, 0], X, POST, COMB), ValueError, r"y must have shape \(2, 32\)"),
        (lambda: mhc_post(X[:, 0], X, POST, COMB.bfloat16()), TypeError, "comb must have dtype"),
        (lambda: mhc_rmsnorm_quantize_nvfp4(X[..., :24], POST, WEIGHT[:24]), ValueError, "H a multiple of 16"),
        (lambda: mhc_rmsnorm_quantize_nvfp4(X.view(2, 8, 16), POST, WEIGHT), ValueError, "1 to 4"),
        (lambda: mhc_rmsnorm_quantize_nvfp4(X, POST[:, :2], WEIGHT), ValueError, r"A must have shape \(2, 4\)"),
    ],
)
def test_bad_input(call, error, message):
    with pytest.raises(error, match=message):
        call()
