"""`run_moe_masked`, against the same float64 layer as `run_moe`."""

import pytest
import torch

from dsv4_cute import Experts, Fp8Tensor, pack_weights, quantize_fp8, quantize_mxfp4, quantize_nvfp4, run_moe_masked
from testkit.compare import assert_same_bits
from tests.moe.layers import MODES, V4, make_layer
from tests.support.graphs import capture
from tests.support.guards import Guards

CPU = torch.device("cpu")


def as_deepep_sends(x):
    """Its scales have the tokens on their last axis in memory."""
    quantized = quantize_fp8(x)
    return Fp8Tensor(quantized.values, quantized.scales.mT.contiguous().mT)


KINDS = {
    "bf16": lambda x: x,
    "fp8": quantize_fp8,
    "deepep": as_deepep_sends,
    "fp8-row": lambda x: quantize_fp8(x, None),
}
ACCEPTED = [(mode, kind) for mode in MODES[1:] for kind in KINDS if (mode, kind) != ("mxfp4-fp8", "fp8-row")]


def rows(layer, capacity, counts):
    """NaN past each count."""
    x = torch.randn(len(counts), capacity, layer.experts.hidden_size).bfloat16()
    x[torch.arange(capacity) >= torch.tensor(counts)[:, None]] = torch.nan
    return x.to(layer.experts.device)


def live(tensor, counts):
    return torch.cat([each[: max(count, 0)] for each, count in zip(tensor, counts, strict=True)])


def check(layer, out, x, counts):
    ids = live(torch.arange(len(counts))[:, None, None].expand(*out.shape[:2], 1), counts)
    if isinstance(x, Fp8Tensor):
        x = Fp8Tensor(live(x.values.view(torch.uint8), counts), live(x.scales, counts), x.group)
    else:
        x = live(x, counts)
    layer.check(live(out, counts), x, ids, torch.ones(ids.shape, device=out.device))


@pytest.mark.parametrize(("mode", "kind"), [("nvfp4", "bf16"), *ACCEPTED])
@pytest.mark.parametrize(("capacity", "counts"), [(7, [7, 0, 1, 3]), (300, [0, 300, 131, 17])])
def test_matches_float64(device, mode, kind, capacity, counts):
    layer, guards = make_layer(device, mode, hidden=2336, bias=True), Guards(device)
    x, out = KINDS[kind](rows(layer, capacity, counts)), guards.empty((4, capacity, 2336), torch.bfloat16)
    assert run_moe_masked(x, layer.experts, torch.tensor(counts, device=device), out=out) is out
    check(layer, out, x, counts)
    guards.check()


@pytest.mark.parametrize("mode", MODES[1:])
@pytest.mark.parametrize("expected", [0, 200, 10**9])
def test_expected_rows_only_chooses_tiles(device, mode, expected):
    layer, counts = make_layer(device, mode, count=5, intermediate=1056), [3, 270, 0, 41, 1]
    x = rows(layer, 272, counts)
    on_device = torch.tensor(counts, device=device, dtype=torch.int32)
    check(layer, run_moe_masked(x, layer.experts, on_device, expected_rows=expected), x, counts)


@pytest.mark.parametrize("mode", MODES[1:3])
def test_many_experts(cuda, mode):
    layer, counts = make_layer(cuda, mode, count=301, hidden=128, intermediate=128), [e * 7 % 11 for e in range(301)]
    x = rows(layer, 10, counts)
    check(layer, run_moe_masked(x, layer.experts, torch.tensor(counts, device=cuda)), x, counts)


@pytest.mark.parametrize("mode", MODES[1:3])
@pytest.mark.parametrize(
    ("counts", "dtype"),
    [([-(2**31), 2**31 - 1, 10, -1], torch.int32), ([1 - 2**32, 2**32, 2**31, -(2**63)], torch.int64)],
)
def test_wild_counts_are_clamped(device, mode, counts, dtype):
    layer, guards = make_layer(device, mode), Guards(device)
    x, out = guards.copy(rows(layer, 9, counts)), guards.empty((4, 9, 256), torch.bfloat16)
    run_moe_masked(x, layer.experts, torch.tensor(counts, dtype=dtype, device=device), out=out)
    check(layer, out, x, [0, 9, 9, 0])
    guards.check()


@pytest.mark.parametrize("mode", MODES[1:3])
def test_views_and_out_as_x(device, mode):
    layer, counts = make_layer(device, mode), [5, 0, 20, 9]
    x, on_device = rows(layer, 20, counts), torch.tensor(counts, device=device)
    expected = live(run_moe_masked(x, layer.experts, on_device), counts)
    wide = x.new_empty(4, 20, 259)[..., 3:].copy_(x)
    for same in wide, x:
        run_moe_masked(same, layer.experts, on_device.repeat_interleave(2)[::2], out=same)
        assert_same_bits(live(same, counts), expected)


def test_no_rows(device):
    layer = make_layer(device, "mxfp4")
    for capacity in 0, 3:
        out = run_moe_masked(rows(layer, capacity, [0] * 4), layer.experts, torch.zeros(4, device=device).int())
        assert out.shape == (4, capacity, 256)


@pytest.mark.parametrize("mode", MODES[1:])
def test_a_graph_follows_new_counts(cuda, mode):
    layer, counts = make_layer(cuda, mode), [60, 2, 0, 33]
    x, on_device = rows(layer, 64, [1] * 4), torch.ones(4, dtype=torch.int32, device=cuda)
    replay, out = capture(lambda: run_moe_masked(x, layer.experts, on_device))
    x.copy_(rows(layer, 64, counts))
    on_device.copy_(torch.tensor(counts))
    replay()
    check(layer, out, x, counts)


def test_compiles_to_one_graph(device):
    layer, counts = make_layer(device, "mxfp4-fp8"), [5, 0, 6, 1]
    x = as_deepep_sends(rows(layer, 6, counts))

    def call(values, scales, counts):
        return run_moe_masked(Fp8Tensor(values, scales), layer.experts, counts, expected_rows=12)

    torch.compiler.reset()
    compiled = torch.compile(call, fullgraph=True, backend="aot_eager")
    check(layer, compiled(x.values, x.scales, torch.tensor(counts, device=device)), x, counts)


@pytest.mark.parametrize(
    ("name", "spoil", "error", "message"),
    [
        ("x", lambda x: x.half(), TypeError, "x must have dtype torch.bfloat16, but"),
        ("x", lambda x: x[:3], ValueError, r"x must have shape \(4, M, 256\), but has \(3, 5, 256\)"),
        ("x", quantize_mxfp4, TypeError, "x must be bf16 or an Fp8Tensor, but is an Mxfp4Tensor"),
        ("x", lambda x: quantize_fp8(x, 64), ValueError, "groups of 128 or have group=None, but has group=64"),
        ("x", lambda x: x[:, :1].expand(4, 2**22 + 1, 256), ValueError, "at most 16777216 rows over all experts"),
        ("counts", lambda counts: counts[:3], ValueError, r"counts must have shape \(4\)"),
        ("counts", lambda counts: counts.float(), TypeError, "counts must have dtype torch.int32 or torch.int64"),
        ("expected_rows", lambda _: -2, ValueError, "expected_rows must not be negative"),
        ("out", lambda _: torch.empty(4, 5, 256), TypeError, "out must have dtype torch.bfloat16"),
    ],
)
def test_bad_arguments(name, spoil, error, message):
    layer = make_layer(CPU, "mxfp4")
    arguments = {"x": rows(layer, 5, [5] * 4), "experts": layer.experts, "counts": torch.ones(4).int()}
    with pytest.raises(error, match=message):
        run_moe_masked(**arguments | {name: spoil(arguments.get(name))})


def test_native_fp4_is_refused():
    packed = [pack_weights(quantize_nvfp4(torch.ones(n, 32)), compute="fp4") for n in (64, 32)]
    with pytest.raises(ValueError, match='does not take experts with compute="fp4"'):
        run_moe_masked(torch.ones(1, 1, 32).bfloat16(), Experts(*packed, V4), torch.ones(1).int())
