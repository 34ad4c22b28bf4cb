"""The scale swizzle, against its formula and against torchao."""

import pytest
import torch

from dsv4_cute import swizzle_scales, unswizzle_scales
from testkit.compare import assert_same_bits
from tests.support.graphs import capture
from tests.support.guards import Guards


def random_scales(rows, columns, dtype=torch.float8_e4m3fn):
    return torch.randint(1, 256, (rows, columns * dtype.itemsize), dtype=torch.uint8).view(dtype)


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.float8_e8m0fnu, torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize(("rows", "columns"), [(1, 1), (128, 4), (129, 5), (300, 448), (0, 4)])
def test_formula_and_round_trip(device, dtype, rows, columns):
    scales, size = random_scales(rows, columns, dtype), dtype.itemsize
    across, r, c = -(-columns // 4), torch.arange(rows)[:, None], torch.arange(columns)
    expected = torch.zeros(-(-rows // 128) * across * 512, size, dtype=torch.uint8)
    places = (r // 128 * across + c // 4) * 512 + r % 32 * 16 + r % 128 // 32 * 4 + c % 4
    expected[places] = scales.view(torch.uint8).view(rows, columns, size)
    flat = swizzle_scales(scales.to(device))
    assert_same_bits(flat, expected.flatten().view(dtype))
    assert_same_bits(unswizzle_scales(flat, rows, columns), scales)


def test_agrees_with_torchao(device):
    utilities = pytest.importorskip("torchao.prototype.mx_formats.utils")
    scales = random_scales(200, 18)
    assert_same_bits(swizzle_scales(scales.to(device)), utilities.to_blocked(scales).flatten())


def test_strided_and_unaligned(device):
    guards, scales = Guards(device), random_scales(130, 7, torch.uint8).to(device)
    flat = swizzle_scales(scales)
    for view in guards.copy(scales, offset=1), guards.copy(scales, row_padding=2), scales.T.contiguous().T:
        assert_same_bits(swizzle_scales(view), flat)
    assert_same_bits(unswizzle_scales(guards.copy(flat, offset=3), 130, 7), scales)


def test_graph_replay(cuda):
    scales = random_scales(130, 7, torch.uint8).to(cuda)
    replay, result = capture(lambda: unswizzle_scales(swizzle_scales(scales), 130, 7))
    scales.add_(1)
    replay()
    assert_same_bits(result, scales)


def test_past_two_to_the_31_bytes(cuda):
    scales = torch.zeros(2**21 + 128, 1024, dtype=torch.uint8, device=cuda)
    scales[-128:] = tail = random_scales(128, 1024, torch.uint8).to(cuda)
    flat = swizzle_scales(scales)
    assert_same_bits(flat[2**31 :], swizzle_scales(tail.cpu()))
    assert_same_bits(unswizzle_scales(flat, *scales.shape)[-128:], tail)


def test_torch_compile():
    round_trip = torch.compile(
        lambda s: unswizzle_scales(swizzle_scales(s), *s.shape), fullgraph=True, backend="aot_eager"
    )
    for rows in 5, 130:
        scales = random_scales(rows, 6)
        assert_same_bits(round_trip(scales), scales)


def test_bad_input():
    with pytest.raises(ValueError, match=r"s must have shape \(R, C\)"):
        swizzle_scales(torch.zeros(2, 3, 4))
    with pytest.raises(ValueError, match=r"flat must have shape \(1024\), but has \(512,\)"):
        unswizzle_scales(torch.zeros(512), 129, 4)
    with pytest.raises(ValueError, match="R must not be negative"):
        unswizzle_scales(torch.zeros(0), -1, 4)
    with pytest.raises(TypeError, match="C must be an int"):
        unswizzle_scales(torch.zeros(512), 1, 4.0)
