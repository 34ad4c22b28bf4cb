"""`mhc_post_pre` and `mhc_head`, against float64 and against transformers."""

import random

import pytest
import torch

from dsv4_cute import mhc_head, mhc_post, mhc_post_pre, mhc_pre
from dsv4_cute.ops.mhc import reference
from testkit.compare import assert_rows_close, assert_same_bits
from tests.mhc.test_mhc import BF16, exact_z, parameters, streams
from tests.support.graphs import capture
from tests.support.guards import Guards

SIZES = [(1, 32), (1, 4096), (9, 8), (17, 200), (130, 1000), (3, 7168), (5, 100)]


def block_output(tokens, hidden, device):
    """y, X, post and comb."""
    X = streams(tokens, hidden, device)
    y = X[:, 0].roll(1, dims=1)
    return [y, X, 2 * torch.rand(tokens, 4, device=device), torch.rand(tokens, 4, 4, device=device) / 2]


def head_parameters(hidden, device):
    fn, scale, base, norm_weight = parameters(hidden, device)
    return [fn[:4], scale[:1], base[:4], norm_weight]


def assert_post_pre_is_right(inputs, weights, **options):
    y, X, post, comb = (each.double() for each in inputs)
    new, *results = mhc_post_pre(*inputs, *weights, **options)
    assert_rows_close(new, post[:, :, None] * y[:, None] + comb.mT @ X, 4e-3)
    assert_same_bits(new, mhc_post(*inputs))
    exact = reference.mhc_pre(new.double(), *(each.double() for each in weights), **options)
    for have, want, bound in zip(results, exact, (4e-3, 2e-3, 2e-3), strict=True):
        assert_rows_close(have.flatten(1), want.flatten(1), bound)


def exact_head(X, fn, scale, base, norm_weight, eps=1e-6, hc_eps=1e-6):
    flat = torch.nn.functional.rms_norm(X.double().flatten(1), fn.shape[1:], eps=eps)
    return exact_z(X, torch.sigmoid(flat @ fn.double().T * scale + base) + hc_eps, norm_weight, eps)


@pytest.mark.parametrize(("tokens", "hidden"), SIZES)
@pytest.mark.no_dry_run
def test_post_pre(device, tokens, hidden):
    assert_post_pre_is_right(block_output(tokens, hidden, device), parameters(hidden, device))


@pytest.mark.parametrize(("tokens", "hidden"), SIZES)
@pytest.mark.no_dry_run
def test_head(device, tokens, hidden):
    X, weights = streams(tokens, hidden, device), head_parameters(hidden, device)
    assert_rows_close(mhc_head(X, *weights), exact_head(X, *weights), 4e-3)


def test_options(device):
    inputs, options = block_output(4, 64, device), {"eps": 0.3, "hc_eps": 0.1}
    assert_post_pre_is_right(inputs, parameters(64, device), sinkhorn_iterations=2, **options)
    X, weights = inputs[1], head_parameters(64, device)
    assert_rows_close(mhc_head(X, *weights, **options), exact_head(X, *weights, **options), 4e-3)


def test_head_agrees_with_transformers(device):
    modeling = pytest.importorskip("transformers.models.deepseek_v4.modeling_deepseek_v4")
    head = modeling.DeepseekV4HyperHead(modeling.DeepseekV4Config(hidden_size=256, rms_norm_eps=1e-6, hc_eps=1e-6))
    X, weights, norm = streams(9, 256, "cpu"), head_parameters(256, "cpu"), modeling.DeepseekV4RMSNorm(256, 1e-6)
    head.load_state_dict(dict(zip(("hc_fn", "hc_scale", "hc_base"), weights, strict=False)))
    norm.load_state_dict({"weight": weights[3]})
    with torch.no_grad():
        theirs = norm(head(X.float()[None]))[0]
    assert_rows_close(mhc_head(X.to(device), *(each.to(device) for each in weights)), theirs, 4e-3)


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.no_dry_run
def test_random_shapes_strides_and_offsets(device, seed):
    draw, guards = random.Random(seed), Guards(device)

    def placed(*tensors):
        return [guards.copy(t, offset=draw.choice([0, 0, 1]), row_padding=draw.choice([0, 0, 8])) for t in tensors]

    tokens, hidden = draw.choice([1, 15, 129]), draw.choice([24, 36, 264])
    inputs, weights = placed(*block_output(tokens, hidden, device)), placed(*head_parameters(hidden, device))
    assert_post_pre_is_right(inputs, placed(*parameters(hidden, device)))
    (out,) = placed(inputs[0])
    assert mhc_head(inputs[1], *weights, out=out) is out
    assert_rows_close(out, exact_head(inputs[1], *weights), 4e-3)
    guards.check()


def test_nan_stays_in_its_row(device):
    inputs, weights = block_output(20, 72, device), parameters(72, device)
    clean, others = mhc_post_pre(*inputs, *weights), [token for token in range(20) if token not in (3, 16)]
    inputs[0][3, 70], inputs[3][16] = torch.nan, torch.nan
    for have, want in zip(mhc_post_pre(*inputs, *weights), clean, strict=True):
        assert_same_bits(have[others], want[others])


def test_no_tokens(device):
    inputs = block_output(0, 16, device)
    shapes = [each.shape for each in mhc_post_pre(*inputs, *parameters(16, device))]
    assert shapes == [(0, 4, 16), (0, 16), (0, 4), (0, 4, 4)]
    assert mhc_head(inputs[1], *head_parameters(16, device)).shape == (0, 16)


def test_a_wrong_argument_is_named():
    inputs, whole, head = block_output(2, 16, "cpu"), parameters(16, "cpu"), head_parameters(16, "cpu")
    with pytest.raises(ValueError, match=r"fn must have shape \(24, 64\)"):
        mhc_post_pre(*inputs, *head)
    with pytest.raises(ValueError, match=r"y must have shape \(2, 16\)"):
        mhc_post_pre(inputs[0][:1], *inputs[1:], *whole)
    with pytest.raises(ValueError, match="sinkhorn_iterations must be"):
        mhc_post_pre(*inputs, *whole, sinkhorn_iterations=0)
    with pytest.raises(ValueError, match=r"fn must have shape \(4, 64\)"):
        mhc_head(inputs[1], *whole)
    with pytest.raises(ValueError, match=r"scale must have shape \(1\)"):
        mhc_head(inputs[1], head[0], whole[1], *head[2:])
    with pytest.raises(ValueError, match=r"out must have shape \(2, 16\)"):
        mhc_head(inputs[1], *head, out=torch.zeros(2, 8, dtype=BF16))


def model(X, weights, head):
    z, post, comb = mhc_pre(X, *weights)
    for _ in range(2):
        X, z, post, comb = mhc_post_pre(z, X, post, comb, *weights)
    return mhc_head(X, *head)


def test_torch_compile_traces_them(device):
    arguments = streams(3, 64, device), parameters(64, device), head_parameters(64, device)
    assert_same_bits(torch.compile(model, fullgraph=True, backend="aot_eager")(*arguments), model(*arguments))


@pytest.mark.parametrize("tokens", [1, 128, 3000])
@pytest.mark.no_dry_run
def test_model_size_gives_the_same_bits_in_a_graph(cuda, tokens):
    assert_post_pre_is_right(block_output(tokens, 4096, cuda), parameters(4096, cuda))
    arguments = streams(tokens, 4096, cuda), parameters(4096, cuda), head_parameters(4096, cuda)
    replay, result = capture(lambda: model(*arguments))
    for _ in range(3):
        arguments[0].copy_(streams(tokens, 4096, cuda))
        replay()
        assert_same_bits(result, model(*arguments))
