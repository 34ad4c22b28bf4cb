import pytest
import torch

from tools.signature import mismatches

pytestmark = pytest.mark.compiler


def meta(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, device="meta")


def mismatches_with(index, value):
    import cutlass

    from dsv4_cute.kernels.common.arguments import size, strided_rows, tensor

    rows = size()
    stand_ins = [
        strided_rows(cutlass.BFloat16, rows, 64),
        tensor(cutlass.Uint8, rows, size(multiple_of=16)),
        cutlass.Int32(0),
        cutlass.Float32(0),
        None,
    ]
    arguments = [meta(3, 128)[:, 64:], meta(3, 32, dtype=torch.uint8), 5, 0.5, None]
    arguments[index : index + 1] = [value]
    return mismatches(stand_ins, arguments)


def test_right_arguments_pass():
    assert mismatches_with(2, -(2**31)) == []


@pytest.mark.parametrize(
    ("index", "value", "message"),
    [
        (5, 1, "must be 5 values, but got 6"),
        (0, None, "must be a tensor"),
        (0, torch.empty(3, 64, dtype=torch.bfloat16), "is on the CPU"),
        (0, meta(3, 64, dtype=torch.float16), "must have dtype torch.bfloat16"),
        (0, meta(3, 1, 64), "must have shape"),
        (0, meta(3, 32), "shape[1] must be 64"),
        (0, meta(4, 64), "must equal arguments[0].shape[0]"),
        (0, meta(3, 68)[:, :64], "stride(0) must be a multiple of 8"),
        (0, meta(3, 128)[:, ::2], "stride(1) must be 1"),
        (0, meta(3, 128)[:, 1:65], "aligned to 16 bytes"),
        (1, meta(3, 32, dtype=torch.uint8)[:, :24], "shape[1] must be a multiple of 16"),
        (2, 1.0, "must be a Python int"),
        (2, 2**31, "does not fit Int32"),
        (3, meta(), "must be a Python float"),
        (4, 0, "must be None"),
    ],
)
def test_each_mistake_is_named(index, value, message):
    (mismatch,) = mismatches_with(index, value)
    assert message in mismatch
