"""The FP8 projection and its weight quantizer, against numpy, ml_dtypes and float64."""

import random

import ml_dtypes
import numpy as np
import pytest
import torch

from dsv4_cute import Fp8Tensor, Fp8Weight, fp8_gemv, quantize_fp8_weight
from dsv4_cute.formats import fp8_weight
from dsv4_cute.ops.quantize.reference import quantize_fp8
from testkit.compare import assert_rows_close, assert_same_bits
from tests.support.graphs import capture

BF16, FP32, E4M3 = torch.bfloat16, torch.float32, torch.float8_e4m3fn
E4M3_VALUES = torch.from_numpy(np.arange(256, dtype=np.uint8).view(ml_dtypes.float8_e4m3fn).astype(np.float64))
FORMS = [
    pytest.param(False, False, id="bf16 rows"),
    pytest.param(True, False, id="fp8 rows"),
    pytest.param(False, True, id="bf16 rows, residual"),
    pytest.param(True, True, id="fp8 rows, residual"),
]
each_form = pytest.mark.parametrize(("fp8_rows", "residual"), FORMS)
WIDE = 12288 + 77  # outputs enough for the head's tile


def decode(values):
    return E4M3_VALUES.to(values.device)[values.view(torch.uint8).int()]


def exact_rows(x):
    return decode(x.values) * x.scales.double().repeat_interleave(128, 1) if isinstance(x, Fp8Tensor) else x.double()


def exact_weights(weight):
    w = decode(weight.values)
    if weight.row_scales is not None:
        w *= weight.row_scales[:, None]
    if weight.block_scales is not None:
        w *= weight.block_scales.repeat_interleave(128, 0).repeat_interleave(128, 1)[: len(w)]
    if weight.residual is not None:
        nibbles = torch.stack([weight.residual % 16, weight.residual // 16], -1).flatten(1).double()
        w += torch.where(nibbles > 7, nibbles - 16, nibbles) * weight.residual_scales.repeat_interleave(128, 1)
    return w


def exact_product(x, weight):
    return exact_rows(x) @ exact_weights(weight).T


def finite_bytes(*shape, device):
    raw = torch.randint(256, shape, dtype=torch.uint8, device=device)
    return torch.where(raw % 128 == 127, 1, raw)


def random_weight(n, k, device, residual=False, row_scaled=True, block_scaled=False):
    """Any bytes, with scales that differ widely, and a residual as large as the rest so that a fault in it shows."""

    def scales(*shape):
        return torch.randn(shape, device=device).exp()

    return Fp8Weight(
        finite_bytes(n, k, device=device),
        scales(n) if row_scaled else None,
        scales(-(-n // 128), k // 128) if block_scaled else None,
        residual=torch.randint(256, (n, k // 2), dtype=torch.uint8, device=device) if residual else None,
        residual_scales=20 * scales(n, k // 128) if residual else None,
    )


def random_rows(tokens, k, device, fp8_rows=False):
    if fp8_rows:
        return Fp8Tensor(finite_bytes(tokens, k, device=device), torch.randn(tokens, k // 128, device=device).exp())
    return torch.randn(tokens, k, device=device).to(BF16)


def odd_view(tensor, layout):
    """The same values: one element off alignment, in padded rows, or transposed."""
    raw = tensor.view(torch.uint8) if tensor.element_size() == 1 else tensor
    if layout == "unaligned":
        view = raw.new_zeros(raw.numel() + 1)[1:].view(raw.shape)
    elif layout == "padded":
        view = raw.new_zeros((*raw.shape[:-1], raw.shape[-1] + 3))[..., :-3]
    else:
        view = raw.new_zeros((*raw.shape[::-1], 2))[..., 0].permute(*reversed(range(raw.dim())))
    return view.copy_(raw).view(tensor.dtype)


def numpy_quantize(w):
    w = w.float().cpu().numpy()
    r = np.abs(w).max(1, keepdims=True) / np.float32(448)
    r[r == 0] = 1
    values = np.clip(w / r, -448, 448).astype(ml_dtypes.float8_e4m3fn)
    d = (w - values.astype(np.float32) * r).reshape(len(w), -1, 128)
    t = np.abs(d).max(2, keepdims=True) / np.float32(7)
    q = np.clip(np.rint(np.divide(d, t, out=np.zeros_like(d), where=t > 0)), -7, 7).reshape(w.shape).astype(int) % 16
    codes = (q[:, 0::2] + 16 * q[:, 1::2]).astype(np.uint8)
    return [torch.from_numpy(field) for field in (values.view(np.uint8), r[:, 0], codes, t[..., 0])]


@pytest.mark.parametrize("dtype", [BF16, torch.float16, FP32])
@pytest.mark.parametrize("residual", [False, True])
def test_quantizer_gives_the_bytes_of_the_formula(device, dtype, residual):
    w = torch.randn(67, 640) * torch.logspace(-4, 3, 67)[:, None]
    w[0], w[1], w[2, :128], w[3] = 0, 1e-30, 0, 0.5
    w[4] = torch.cat([torch.tensor([448.0]), torch.arange(639) * -0.25])  # scale 1, and many ties
    w = w.to(dtype)
    values, row_scales, codes, steps = numpy_quantize(w)
    weight = quantize_fp8_weight(w.to(device), residual=residual)
    assert_same_bits(weight.values.view(torch.uint8), values)
    assert_same_bits(weight.row_scales, row_scales)
    assert weight.row_scales[0] == 1
    if residual:
        assert_same_bits(weight.residual, codes)
        assert_same_bits(weight.residual_scales, steps)
    else:
        assert weight.residual is None


@pytest.mark.parametrize("residual", [False, True])
@pytest.mark.parametrize("poison", [torch.nan, torch.inf])
def test_a_weight_that_is_not_finite_spoils_its_output_only(device, residual, poison):
    w = torch.randn(20, 256, device=device).to(BF16)
    w[5, 200] = poison
    y = fp8_gemv(random_rows(3, 256, device), quantize_fp8_weight(w, residual=residual))
    assert torch.equal(y.isnan(), (torch.arange(20, device=device) == 5).expand(3, 20))


@pytest.mark.parametrize("layout", ["unaligned", "padded", "transposed"])
def test_slabs_and_views_change_nothing(device, monkeypatch, layout):
    w = torch.randn(300, 256, device=device).to(BF16)
    whole = quantize_fp8_weight(w, residual=True)
    monkeypatch.setattr(fp8_weight, "CHUNK_WEIGHTS", 1)
    parts = quantize_fp8_weight(torch.nn.Parameter(odd_view(w, layout)), residual=True)
    for field in "values", "row_scales", "residual", "residual_scales":
        assert_same_bits(getattr(parts, field), getattr(whole, field))
    weight, x = random_weight(300, 256, device, residual=True, block_scaled=True), random_rows(2, 256, device)
    assert_rows_close(weight.dequantize(torch.float64), exact_weights(weight), 1e-12)
    assert_rows_close(fp8_gemv(x, weight), exact_product(x, weight), 4e-3)


@each_form
@pytest.mark.parametrize("seed", range(12))
def test_random_cases_between_guards(device, fp8_rows, residual, seed):
    draw = random.Random(seed)
    tokens = [1, 2, 7, 8, 9, 16, 17, 40][seed % 8]
    n, k = draw.choice([3, 16, 33, 127, 129, 300]), 128 * draw.choice([1, 2, 3, 5, 13, 56])
    if seed >= 6 and device.type != "cpu":
        n += WIDE
    dtype = FP32 if seed % 3 else BF16
    weight = random_weight(n, k, device, residual, row_scaled=seed % 2 == 0, block_scaled=seed % 4 < 2)
    x = random_rows(tokens, k, device, fp8_rows)
    buffer = torch.full((tokens * n + 66,), torch.nan, dtype=dtype, device=device)
    out = buffer[33:-33].view(tokens, n)
    assert fp8_gemv(x, weight, out_dtype=dtype, out=out) is out
    assert_rows_close(out, exact_product(x, weight), 4e-3 if dtype == BF16 else 2e-5)
    assert buffer[:33].isnan().all() and buffer[-33:].isnan().all()


@each_form
def test_every_weight_is_decoded_exactly(device, fp8_rows, residual):
    every = torch.arange(256, dtype=torch.uint8, device=device)
    values = torch.where(every % 128 == 127, 0, every).repeat(2, 1)
    extra = {"residual": every.view(2, 128), "residual_scales": torch.ones(2, 2, device=device)} if residual else {}
    weight, identity = Fp8Weight(values, **extra), torch.eye(256, device=device)
    x = Fp8Tensor(identity.to(E4M3), torch.ones(256, 2, device=device)) if fp8_rows else identity.to(BF16)
    assert torch.equal(fp8_gemv(x, weight, out_dtype=FP32).double(), exact_weights(weight).T)


@each_form
def test_nan_stays_in_its_row_and_its_output(device, fp8_rows, residual):
    weight, x = random_weight(40, 384, device, residual), random_rows(11, 384, device, fp8_rows)
    expected = fp8_gemv(x, weight)
    weight.values.view(torch.uint8)[17, 3] = 0xFF
    (x.scales if fp8_rows else x)[9, 2] = torch.nan
    expected[9], expected[:, 17] = torch.nan, torch.nan
    assert_same_bits(fp8_gemv(x, weight).nan_to_num(12345), expected.nan_to_num(12345))


@pytest.mark.parametrize("size", [1e-30, 1e30])
def test_bf16_rows_keep_their_whole_range(device, size):
    weight, x = random_weight(64, 256, device, residual=True), random_rows(2, 256, device) * size
    assert_rows_close(fp8_gemv(x, weight), exact_product(x, weight), 4e-3)


@pytest.mark.parametrize(("fp8_rows", "residual", "bound"), [(0, 0, 0.04), (1, 0, 0.05), (0, 1, 0.006)])
def test_error_against_the_original_weights(device, fp8_rows, residual, bound):
    w, x = torch.randn(1024, 1024, device=device).to(BF16), random_rows(16, 1024, device)
    y = fp8_gemv(quantize_fp8(x) if fp8_rows else x, quantize_fp8_weight(w, residual=residual))
    assert_rows_close(y, x.double() @ w.double().T, bound)


@pytest.mark.parametrize(("fp8_rows", "residual", "bound"), [(0, 0, 0.12), (1, 0, 0.12), (0, 1, 0.03)])
def test_each_element_of_a_patterned_product(device, fp8_rows, residual, bound):
    i = torch.arange(256, device=device)
    x = ((i % 13 - 5) * torch.where(i < 128, 0.03, 0.2)).to(BF16)[None]
    w = (0.02 * (i[:, None] % 7) + 0.01 * (i % 11) - 0.1).to(BF16)
    exact = x.double() @ w.double().T
    y = fp8_gemv(quantize_fp8(x) if fp8_rows else x, quantize_fp8_weight(w, residual=residual))
    assert ((y - exact).abs() / exact.abs().clamp(min=0.01)).max() < bound


@pytest.mark.parametrize("dtype", [torch.uint8, torch.float8_e8m0fnu])
def test_checkpoint_scales_may_be_exponents(device, dtype):
    ones = torch.ones(130, 256, device=device)
    exponents = torch.tensor([[127, 128], [120, 130]], dtype=torch.uint8, device=device).view(dtype)
    y = fp8_gemv(ones[:1].to(BF16), Fp8Weight(ones.to(E4M3), block_scales=exponents), out_dtype=FP32)
    assert y[0].tolist() == [384] * 128 + [1025] * 2


@pytest.mark.parametrize("layout", ["unaligned", "padded", "transposed"])
@pytest.mark.parametrize("fp8_rows", [False, True])
@pytest.mark.parametrize(("tokens", "n", "k"), [(5, 130, 256), (1, 1, 128)])
def test_views(device, layout, fp8_rows, tokens, n, k):
    weight, x = random_weight(n, k, device, True, True, True), random_rows(tokens, k, device, fp8_rows)
    expected = fp8_gemv(x, weight)
    x = Fp8Tensor(odd_view(x.values, layout), odd_view(x.scales, layout)) if fp8_rows else odd_view(x, layout)
    weight = Fp8Weight(**{name: odd_view(field, layout) for name, field in vars(weight).items()})
    out = odd_view(torch.zeros_like(expected), layout)
    fp8_gemv(x, weight, out=out)
    assert torch.equal(out, expected)


def test_out_may_be_x(device):
    size = 256 if device.type == "cpu" else 4096
    weight, x = random_weight(size, size, device), random_rows(64, size, device)
    expected = fp8_gemv(x, weight)
    assert_same_bits(fp8_gemv(x, weight, out=x), expected)


def test_no_rows_and_no_outputs(device):
    assert fp8_gemv(random_rows(0, 128, device), random_weight(5, 128, device)).shape == (0, 5)
    assert fp8_gemv(random_rows(0, 128, device, fp8_rows=True), random_weight(5, 128, device)).shape == (0, 5)
    empty = quantize_fp8_weight(random_rows(0, 128, device), residual=True)
    assert fp8_gemv(random_rows(2, 128, device), empty).shape == (2, 0)


def test_rows_that_require_grad_are_plain_input(device):
    x, weight = random_rows(2, 128, device), random_weight(8, 128, device)
    y = fp8_gemv(x.clone().requires_grad_(), weight)
    assert not y.requires_grad
    assert_same_bits(y, fp8_gemv(x, weight))


def test_moving_keeps_every_field(device):
    weight = random_weight(130, 256, "cpu", True, True, True)
    moved = weight.to(device)
    assert (moved.device, moved.shape) == (device, (130, 256))
    assert_same_bits(exact_weights(moved), exact_weights(weight))


def zeros(*shape, dtype=BF16, device="cpu"):
    return torch.zeros(shape, dtype=dtype, device=device)


VALUES = zeros(4, 256, dtype=torch.uint8)
WEIGHT = Fp8Weight(VALUES)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: quantize_fp8_weight(zeros(4, 100)), ValueError, r"w must .* multiple of 128, but has \(4, 100\)"),
        (lambda: quantize_fp8_weight(zeros(4, 0)), ValueError, "positive multiple of 128"),
        (lambda: quantize_fp8_weight(zeros(128)), ValueError, r"w must have shape \(N, K\)"),
        (lambda: quantize_fp8_weight(VALUES), TypeError, "w must have dtype"),
        (lambda: Fp8Weight(zeros(4, 128)), TypeError, "values must have dtype"),
        (lambda: Fp8Weight(VALUES, zeros(5)), ValueError, r"row_scales must have shape \(4\)"),
        (lambda: Fp8Weight(VALUES, zeros(4, device="meta")), ValueError, "row_scales must be on cpu"),
        (lambda: Fp8Weight(VALUES, block_scales=zeros(2, 1)), ValueError, r"block_scales must have shape \(1, 2\)"),
        (lambda: Fp8Weight(VALUES, residual=VALUES[:, :128]), TypeError, "residual_scales must be a tensor"),
        (lambda: WEIGHT.to(FP32), TypeError, "device must be a device"),
        (lambda: WEIGHT.dequantize(torch.int8), TypeError, "dtype must be"),
        (lambda: fp8_gemv(zeros(1, 256), VALUES), TypeError, "weight must be an Fp8Weight"),
        (lambda: fp8_gemv(zeros(1, 128), WEIGHT), ValueError, r"must have shape \(T, 256\)"),
        (lambda: fp8_gemv(zeros(1, 256, dtype=FP32), WEIGHT), TypeError, "must have dtype torch.bfloat16"),
        (lambda: fp8_gemv(zeros(1, 256, device="meta"), WEIGHT), ValueError, "must be on cpu"),
        (lambda: fp8_gemv(quantize_fp8(zeros(1, 256), None), WEIGHT), ValueError, "group=None"),
        (lambda: fp8_gemv(quantize_fp8(zeros(1, 256), 200), WEIGHT), ValueError, "group=200"),
        (lambda: fp8_gemv(zeros(1, 256), WEIGHT, out_dtype=torch.float16), TypeError, "out_dtype must be"),
        (lambda: fp8_gemv(zeros(1, 256), WEIGHT, out=zeros(1, 4, dtype=FP32)), TypeError, "to match out_dtype"),
        (lambda: fp8_gemv(zeros(1, 256), WEIGHT, out=zeros(1, 5)), ValueError, r"out must have shape \(1, 4\)"),
    ],
)
def test_bad_input_is_named(call, error, message):
    with pytest.raises(error, match=message):
        call()


def test_torch_compile(device):
    def project(x, quantized, w, plain, out):
        fp8_gemv(quantized, plain, out_dtype=FP32, out=out)
        return fp8_gemv(x, quantize_fp8_weight(w, residual=True)), fp8_gemv(x, quantize_fp8_weight(w))

    x, w = random_rows(3, 256, device), random_rows(40, 256, device)
    inputs = x, quantize_fp8(x), w, random_weight(40, 256, device, block_scaled=True)
    out, expected_out = torch.zeros(2, 3, 40, device=device)
    compiled = torch.compile(project, fullgraph=True, backend="aot_eager" if device.type == "cpu" else "inductor")
    for have, want in zip(compiled(*inputs, out), project(*inputs, expected_out), strict=True):
        assert_same_bits(have, want)
    assert_same_bits(out, expected_out)


@each_form
def test_a_graph_sees_new_rows(cuda, fp8_rows, residual):
    weight, x = random_weight(WIDE, 1024, cuda, residual), random_rows(4, 1024, cuda, fp8_rows)
    replay, y = capture(lambda: fp8_gemv(x, weight))
    (x.scales if fp8_rows else x).normal_()
    replay()
    assert_rows_close(y, exact_product(x, weight), 4e-3)


@each_form
@pytest.mark.parametrize("n", [1000, 3 * WIDE])
def test_two_streams_repeat_the_same_bits(cuda, fp8_rows, residual, n):
    weight, x = random_weight(n, 1664, cuda, residual, block_scaled=True), random_rows(16, 1664, cuda, fp8_rows)
    expected, results = fp8_gemv(x, weight, out_dtype=FP32), []
    torch.cuda.synchronize()
    for stream in [torch.cuda.Stream(), torch.cuda.Stream()] * 10:
        with torch.cuda.stream(stream):
            results.append(fp8_gemv(x, weight, out_dtype=FP32))
    torch.cuda.synchronize()
    for result in results:
        assert_same_bits(result, expected)


def test_each_call_waits_for_the_one_before(cuda):
    x = random_rows(16, 2048, cuda)
    shift = Fp8Weight(torch.eye(2048, device=cuda).roll(1, 0).to(E4M3))

    def chain():
        y = x
        for _ in range(20):
            y = fp8_gemv(y, shift)
        return y

    replay, y = capture(chain)
    replay()
    assert_same_bits(y, x.roll(20, 1))


def test_quantizing_the_whole_head_takes_little_scratch(cuda):
    w = torch.randn(7168, 129280, device=cuda, dtype=BF16).T  # transposed, so it has to be copied
    torch.cuda.reset_peak_memory_stats()
    weight = quantize_fp8_weight(w, residual=True)
    assert torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated() < 2**27
    x = random_rows(16, 7168, cuda)
    assert_rows_close(fp8_gemv(x, weight), x @ w.T, 0.006)


def test_weights_past_four_gigabytes(cuda):
    n, k = 2**32 // 7168 + 300, 7168
    tail, x = random_weight(200, k, cuda, residual=True), random_rows(2, k, cuda)
    fields = {name: field for name, field in vars(tail).items() if field is not None}
    whole = {name: field.new_empty((n, *field.shape[1:])) for name, field in fields.items()}
    for name, field in fields.items():
        whole[name][-200:] = field
    assert_rows_close(fp8_gemv(x, Fp8Weight(**whole))[:, -200:], exact_product(x, tail), 4e-3)


@pytest.mark.parametrize(("n", "k"), [(7168, 128), (16, 7168)])
def test_rows_and_results_past_two_gigabytes(cuda, n, k):
    x, weight = torch.randn(299_600, k, device=cuda, dtype=BF16), random_weight(n, k, cuda)
    assert_rows_close(fp8_gemv(x, weight)[-20:], exact_product(x[-20:], weight), 4e-3)
