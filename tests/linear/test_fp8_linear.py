"""`fp8_linear` against float64, on the operands as multiplied."""

import random

import pytest
import torch

from dsv4_cute import Fp8Tensor, Fp8Weight, SwiGLU, fp8_gemv, fp8_linear, quantize_fp8_weight
from dsv4_cute.formats import fp8_weight
from dsv4_cute.ops.quantize.reference import quantize_fp8
from testkit.compare import assert_rows_close, assert_same_bits
from testkit.linear import E4M3, exact_linear, random_rows, random_weight
from tests.support.graphs import capture
from tests.support.guards import Guards

pytestmark = pytest.mark.no_dry_run  # test_plans.py launches the same kernels
BF16, FP32, BOUND = torch.bfloat16, torch.float32, 6e-3
TOKENS = 1, 11, 40, 300  # one count for each kind of kernel


def ones(*shape, device):
    return torch.ones(shape, device=device).to(E4M3)


@pytest.mark.parametrize("tokens", [1, 3, 5, 17, 130])
@pytest.mark.parametrize("by_columns", [False, True])
def test_known_values_by_block(device, tokens, by_columns):
    scales = torch.tensor([[1.5], [0.75]], device=device).repeat(1, tokens).T
    x = Fp8Tensor(ones(tokens, 256, device=device), scales if by_columns else scales.contiguous())
    blocks = torch.tensor([1.0, 2, 4, 8], device=device)[:, None].expand(4, 2)
    result = fp8_linear(x, Fp8Weight(ones(448, 256, device=device), None, blocks))
    expected = torch.tensor([288.0, 576, 1152, 2304]).repeat_interleave(128)[:448].expand(tokens, 448)
    assert_same_bits(result, expected.to(BF16))


@pytest.mark.parametrize("tokens", TOKENS)
@pytest.mark.parametrize("fp8", [False, True])
@pytest.mark.parametrize("out_dtype", [BF16, FP32])
def test_plain(device, tokens, fp8, out_dtype):
    x, weight = random_rows(tokens, 640, device=device, fp8=fp8), random_weight(328, 640, device)
    result = fp8_linear(x, weight, out_dtype=out_dtype)
    assert result.dtype == out_dtype
    assert_rows_close(result, exact_linear(x, weight), BOUND if out_dtype == BF16 else 1e-3)


@pytest.mark.parametrize("tokens", TOKENS)
@pytest.mark.parametrize("outputs", [256, 192, 224, 37])  # the last two lie across their block scales
@pytest.mark.parametrize("swiglu", [SwiGLU(), SwiGLU(1.0, 1.702, 1.0)])
def test_swiglu(device, tokens, outputs, swiglu):
    x, weight = random_rows(tokens, 384, device=device), random_weight(2 * outputs, 384, device)
    assert_rows_close(fp8_linear(x, weight, swiglu=swiglu), exact_linear(x, weight, swiglu), BOUND)


@pytest.mark.parametrize("tokens", TOKENS)
@pytest.mark.parametrize(("groups", "outputs"), [(1, 128), (3, 192), (4, 50)])
@pytest.mark.parametrize("fp8", [False, True])
def test_grouped(device, tokens, groups, outputs, fp8, monkeypatch):
    monkeypatch.setattr(fp8_weight, "CHUNK_WEIGHTS", 1)  # the reference's chunks then cut through groups
    x, weight = random_rows(tokens, groups, 256, device=device, fp8=fp8), random_weight(groups * outputs, 256, device)
    assert_rows_close(fp8_linear(x, weight), exact_linear(x, weight), BOUND)


@pytest.mark.parametrize("tokens", TOKENS)
def test_data_of_one_sign(device, tokens):
    """Hopper's short accumulator would lose a tenth of such a sum, if it kept it for all of K."""
    x = torch.rand(tokens, 7168, device=device).add(0.5).to(BF16)
    weight = Fp8Weight(torch.rand(64, 7168, device=device).add(0.5).to(E4M3))
    assert_rows_close(fp8_linear(x, weight), exact_linear(x, weight), BOUND)


@pytest.mark.parametrize("tokens", TOKENS)
def test_bf16_rows_are_rounded_as_the_quantizer_does(device, tokens):
    x = random_rows(tokens, 256, device=device) * torch.logspace(-8, 8, tokens, device=device).to(BF16)[:, None]
    x[0, :128], x[-1, 200] = 0, 448
    weight = Fp8Weight(torch.eye(256, device=device).to(E4M3))
    rounded = quantize_fp8(x.cpu(), power_of_two=True).dequantize(FP32)
    assert torch.equal(fp8_linear(x, weight, out_dtype=FP32).cpu(), rounded)


@pytest.mark.parametrize("tokens", TOKENS[1:])
def test_nan_stays_in_its_row_and_its_output(device, tokens):
    x, weight = random_rows(tokens, 256, device=device), random_weight(72, 256, device)
    x[3, 130], x[5, 0] = torch.nan, torch.inf
    weight.values.view(torch.uint8)[70, 9] = 0x7F
    expected = torch.zeros(tokens, 72, dtype=torch.bool)
    expected[3], expected[5], expected[:, 70] = True, True, True
    assert torch.equal(fp8_linear(x, weight).isnan().cpu(), expected)


@pytest.mark.parametrize("seed", range(24))
def test_random_shapes_strides_and_offsets(device, seed):
    draw, guards = random.Random(seed), Guards(device)

    def placed(tensor):
        placement = {"offset": draw.choice([0, 0, 1, 16]), "row_padding": draw.choice([0, 0, 1, 16])}
        return None if tensor is None else guards.copy(tensor, **placement)

    tokens, columns = draw.choice([1, 2, 9, 16, 17, 65, 129, 257]), 128 * draw.choice([1, 2, 3, 9])
    form, outputs = draw.choice(["plain", "swiglu", "grouped"]), draw.choice([1, 7, 64, 72, 129, 320])
    factor = {"plain": 1, "swiglu": 2, "grouped": 3}[form]
    x = random_rows(tokens, *[3] * (form == "grouped"), columns, device=device, fp8=draw.random() < 0.5)
    scaled = {"row_scaled": draw.random() < 0.5, "block_scaled": draw.random() < 0.5}
    weight = random_weight(factor * outputs, columns, device, **scaled)
    swiglu = SwiGLU(alpha=0.05, up_offset=300.0) if form == "swiglu" else None  # a single output is then not near zero
    expected = exact_linear(x, weight, swiglu)

    x = Fp8Tensor(placed(x.values), placed(x.scales)) if isinstance(x, Fp8Tensor) else placed(x)
    weight = Fp8Weight(placed(weight.values), placed(weight.row_scales), placed(weight.block_scales))
    out = placed(torch.zeros_like(expected, dtype=draw.choice([BF16, FP32])))
    assert fp8_linear(x, weight, swiglu=swiglu, out_dtype=out.dtype, out=out) is out
    # A row of a few outputs may cancel to nearly nothing, so those are judged together.
    assert_rows_close(*(each if outputs > 7 else each.reshape(1, -1) for each in (out, expected)), BOUND)
    guards.check()


@pytest.mark.parametrize("tokens", TOKENS)
def test_out_may_be_x(device, tokens):
    x, weight = random_rows(tokens, 256, device=device), random_weight(256, 256, device)
    expected = fp8_linear(x, weight)
    assert_same_bits(fp8_linear(x, weight, out=x), expected)


def test_empty_results(device):
    assert fp8_linear(random_rows(0, 128, device=device), random_weight(8, 128, device)).shape == (0, 8)
    assert fp8_linear(random_rows(3, 2, 128, device=device), random_weight(0, 128, device)).shape == (3, 0)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"weight": torch.zeros(6, 256)}, TypeError, "weight must be an Fp8Weight"),
        ({"weight": quantize_fp8_weight(torch.ones(6, 256), residual=True)}, ValueError, "no residual"),
        ({"x": torch.zeros(2, 256)}, TypeError, "must have dtype torch.bfloat16"),
        ({"x": torch.zeros(2, 128, dtype=BF16)}, ValueError, r"must have shape \(T, 256\)"),
        ({"x": torch.zeros(2, 4, 256, dtype=BF16)}, ValueError, "G a divisor of the weight's 6 rows"),
        ({"x": torch.zeros(2, 0, 256, dtype=BF16)}, ValueError, "G a divisor"),
        ({"x": torch.zeros(2, 3, 256, dtype=BF16), "swiglu": SwiGLU()}, ValueError, r"swiglu needs x of shape \(T, K"),
        ({"x": quantize_fp8(torch.ones(2, 256), group=None)}, ValueError, "a scale for each 128 columns"),
        ({"weight": random_weight(5, 256, "cpu"), "swiglu": SwiGLU()}, ValueError, "an even number of rows"),
        ({"swiglu": 10.0}, TypeError, "swiglu must be a SwiGLU"),
        ({"out_dtype": torch.float16}, TypeError, "out_dtype must be"),
        ({"out": torch.zeros(2, 6)}, TypeError, "to match out_dtype"),
        ({"out": torch.zeros(2, 6, dtype=BF16), "swiglu": SwiGLU()}, ValueError, r"out must have shape \(2, 3\)"),
    ],
)
def test_a_wrong_argument_is_named(change, error, message):
    with pytest.raises(error, match=message):
        fp8_linear(**{"x": torch.zeros(2, 256, dtype=BF16), "weight": random_weight(6, 256, "cpu"), **change})


def test_torch_compile_traces_it(device):
    x, weight = random_rows(3, 2, 256, device=device), random_weight(256, 256, device)

    def block(x):
        return fp8_linear(fp8_linear(x, weight), weight, swiglu=SwiGLU(10.0))

    assert_same_bits(torch.compile(block, fullgraph=True, backend="aot_eager")(x), block(x))


@pytest.mark.parametrize("tokens", [1, 16, 128, 4096])
@pytest.mark.parametrize(("rows", "columns"), [(1536, 4096), (32768, 1024), (768, 7168), (7168, 384)])
def test_model_sizes_give_the_same_bits_in_a_graph(cuda, tokens, rows, columns):
    x, weight = random_rows(tokens, columns, device=cuda), random_weight(rows, columns, cuda)
    first = fp8_linear(x, weight)
    assert_rows_close(first, exact_linear(x, weight), BOUND)
    replay, results = capture(lambda: [fp8_linear(x, weight) for _ in range(4)])
    for _ in range(5):
        replay()
        assert_same_bits(torch.stack(results), first.expand(4, -1, -1))


@pytest.mark.parametrize("tokens", [17, 32, 100])
@pytest.mark.parametrize("outputs", [12288, 12365])
def test_the_head_past_16_tokens(cuda, tokens, outputs):
    x, head = random_rows(tokens, 512, device=cuda, fp8=True), random_weight(outputs, 512, cuda, row_scaled=True)
    assert_rows_close(fp8_gemv(x, head), exact_linear(x, head), 4e-3)
