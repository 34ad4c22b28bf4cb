"""What servers pass to `run_moe`: quantized rows, `add` and `expected_rows`."""

import pytest
import torch

from dsv4_cute import Fp8Tensor, jit, quantize_fp8, quantize_mxfp4, quantize_nvfp4, run_moe
from dsv4_cute.jit.runtime import recording
from testkit.compare import assert_rows_close, assert_same_bits
from tests.moe.layers import BOUND, EACH_PATH, MODES, Layer, draw, make_layer, poisoned_workspace

CPU = torch.device("cpu")
QUANTIZERS = {
    "nvfp4": quantize_nvfp4,
    "nvfp4-tensor": lambda x: quantize_nvfp4(x, "tensor"),
    "mxfp4": quantize_mxfp4,
    "fp8": quantize_fp8,
    "fp8-row": lambda x: quantize_fp8(x, None),
}
ACCEPTED = [("nvfp4", kind) for kind in QUANTIZERS]
ACCEPTED += [("mxfp4-fp8", "fp8"), ("mxfp4-fp8-fast", "fp8"), ("mxfp4-fp8-fast", "fp8-row")]


@pytest.mark.parametrize(("mode", "kind"), ACCEPTED)
@pytest.mark.parametrize("tokens", [1, 21, 300])
def test_quantized_rows(device, mode, kind, tokens):
    layer = make_layer(device, mode)
    x, ids, weights = draw(layer, tokens, everywhere=5)
    x = QUANTIZERS[kind](x * (0.2 + torch.rand(tokens, 1, device=device)))
    out = run_moe(x, layer.experts, ids, weights, workspace=poisoned_workspace(layer.experts, tokens, 3))
    assert out.dtype == torch.bfloat16
    layer.check(out, x, ids, weights)


@pytest.mark.parametrize(("mode", "group"), [("mxfp4-fp8", 128), ("mxfp4-fp8-fast", None)])
def test_rows_quantized_as_we_would_give_the_same_bits(device, mode, group):
    layer = make_layer(device, mode)
    x, ids, weights = draw(layer, 200)
    given = run_moe(quantize_fp8(x, group, power_of_two=True), layer.experts, ids, weights)
    assert_same_bits(given, run_moe(x, layer.experts, ids, weights))


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_the_first_gemm_gathers_for_many_narrow_experts(cuda, mode, dtype):
    layer = make_layer(cuda, mode, count=24, hidden=1184)
    x, ids, weights = draw(layer, 700, everywhere=26)
    out = run_moe(x.to(dtype), layer.experts, ids, weights, workspace=poisoned_workspace(layer.experts, 700, 3))
    layer.check(out, x.to(dtype), ids, weights)


@pytest.mark.parametrize("tokens", [30, 700])
def test_fp8_fast_rescales_rows_longer_than_one_pass(device, tokens):
    layer = make_layer(device, "mxfp4-fp8-fast", count=3, hidden=2336, intermediate=2208)
    routed = draw(layer, tokens, everywhere=4)
    workspace = poisoned_workspace(layer.experts, tokens, 3)
    layer.check(run_moe(routed[0], layer.experts, *routed[1:], workspace=workspace, expected_rows=10**6), *routed)


@pytest.mark.parametrize("mode", MODES[:2])
@pytest.mark.parametrize("tokens", EACH_PATH)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_add(device, mode, tokens, dtype):
    layer = make_layer(device, mode)
    x, ids, weights = draw(layer, tokens, everywhere=6)
    x, add = x.to(dtype), 20 * torch.randn_like(x, dtype=dtype)
    out = run_moe(x, layer.experts, ids, weights, add=add)
    assert_rows_close(out, layer.exact(x, ids, weights) + add, BOUND)
    unaligned = add.new_empty(tokens, 259)[:, 3:].copy_(add)
    assert_same_bits(run_moe(x, layer.experts, ids, weights, add=unaligned, out=unaligned), out)
    assert_same_bits(run_moe(x, layer.experts, ids, weights, add=add, out=add), out)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("tokens", EACH_PATH)
def test_add_comes_before_the_one_rounding(device, mode, tokens):
    """Adding minus the rounded result leaves its rounding error, where adding after the rounding would leave zero."""
    layer = make_layer(device, mode)
    x, ids, weights = draw(layer, tokens)
    rounded = run_moe(x, layer.experts, ids, weights)
    error = run_moe(x, layer.experts, ids, weights, add=-rounded)
    share = error.float().norm(dim=1) / rounded.float().norm(dim=1)
    assert ((share > 2**-11) & (share < 2**-8)).all()
    assert_same_bits(run_moe(x, layer.experts, ids - 9, weights, add=rounded), rounded)


@pytest.mark.parametrize("mode", MODES[1:])
@pytest.mark.parametrize("expected", [0, 1, 200, 10**12])
def test_expected_rows_only_chooses_tiles(device, mode, expected):
    layer = make_layer(device, mode)
    x, ids, weights = draw(layer, 400, everywhere=8)
    ids = torch.where(ids < 4, ids, -1)
    layer.check(run_moe(x, layer.experts, ids, weights, expected_rows=expected), x, ids, weights)


def test_expected_rows_does_for_local_ids_what_a_map_does_for_global_ones():
    experts = make_layer(CPU, "mxfp4").experts.to("meta")
    x, ids, weights = draw(Layer(experts, None, None, ()), 256)

    def kernels(**options):
        with recording(jit.Gpu("sm_90a", 132)) as launches:
            run_moe(x, experts, ids, weights, **options)
        return [spec for spec, _ in launches]

    assert kernels(expected_rows=48) == kernels(expert_map=ids.new_empty(64)) != kernels()


def test_they_compile_to_one_graph(device):
    layer = make_layer(device, "mxfp4-fp8")

    def call(values, scales, ids, weights, add):
        shared = add.clone()
        x = Fp8Tensor(values, scales)
        return run_moe(x, layer.experts, ids, weights, add=shared, out=shared, expected_rows=ids.numel() // 2)

    torch.compiler.reset()
    compiled = torch.compile(call, fullgraph=True, backend="aot_eager")
    for tokens in 5, 9:
        x, ids, weights = draw(layer, tokens)
        arguments = (quantized := quantize_fp8(x)).values, quantized.scales, ids, weights, x
        assert_same_bits(compiled(*arguments), call(*arguments))


@pytest.mark.parametrize(
    ("mode", "change", "error", "message"),
    [
        ("mxfp4", lambda x: {"add": x.half()}, TypeError, "add must have dtype torch.bfloat16"),
        ("mxfp4", lambda x: {"add": x[:4]}, ValueError, r"add must have shape \(5, 256\)"),
        ("mxfp4", lambda x: {"expected_rows": -1}, ValueError, "expected_rows must not be negative"),
        ("mxfp4", lambda x: {"expected_rows": 1.5}, TypeError, "expected_rows must be an int"),
        ("mxfp4", lambda x: {"x": quantize_fp8(x[:, :128])}, ValueError, r"x must have shape \(tokens, 256\)"),
        ("mxfp4-fp8", lambda x: {"x": quantize_fp8(x, None)}, ValueError, "groups of 128 for"),
        ("mxfp4-fp8-fast", lambda x: {"x": quantize_fp8(x, 64)}, ValueError, "groups of 128 or have group=None"),
        ("mxfp4-fp8-fast", lambda x: {"x": quantize_mxfp4(x)}, TypeError, 'an Fp8Tensor for compute="fp8_fast"'),
    ],
)
def test_bad_arguments(mode, change, error, message):
    layer = make_layer(CPU, mode)
    x, ids, weights = draw(layer, 5)
    with pytest.raises(error, match=message):
        run_moe(**{"x": x, "experts": layer.experts, "topk_ids": ids, "topk_weights": weights} | change(x))
