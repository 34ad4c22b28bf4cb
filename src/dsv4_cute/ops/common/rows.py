"""What the row-by-row operations share: any (..., K) tensor reaches a kernel as a matrix."""

import math
from collections.abc import Sequence

import torch

from dsv4_cute.formats.tensors import Fp8Tensor, Mxfp4Tensor, Nvfp4Tensor, QuantizedTensor
from dsv4_cute.ops.common.views import dense
from dsv4_cute.torch_state import as_bytes

Rows = torch.Tensor | Nvfp4Tensor | Mxfp4Tensor | Fp8Tensor

TYPE_NAMES = {torch.bfloat16: "bf16", torch.float16: "fp16", torch.float32: "fp32", torch.float64: "fp64"}

_LONGEST_AXIS = 2**31 - 2**20  # sizes are int32 in the kernels, and an index may overshoot by a block's worth
_FP32 = torch.finfo(torch.float32)
_SMALLEST_NORMAL, _LARGEST = _FP32.tiny, _FP32.max


def check_matrix_size(name: str, shape: Sequence[int]) -> None:
    if shape[-1] > _LONGEST_AXIS or math.prod(shape[:-1]) > _LONGEST_AXIS:
        raise ValueError(f"{name} may have at most {_LONGEST_AXIS} rows and as many columns, but is {tuple(shape)}")


def check_number(name: str, value: object, allow_zero: bool = False) -> float:
    """Refuse all but a positive number that is normal and finite in fp32."""
    if isinstance(value, bool) or not isinstance(value, int | float):
        raise TypeError(f"{name} must be a number, but is a {type(value).__name__}")
    if not (0.0 if allow_zero else _SMALLEST_NORMAL) <= value <= _LARGEST:
        raise ValueError(f"{name} must be {'zero or ' * allow_zero}positive, within fp32's range, but is {value}")
    return float(value)


def as_rows(tensor: torch.Tensor) -> torch.Tensor:
    """(..., K) as (rows, K), for K > 0. A contiguous tensor is viewed and not copied."""
    return tensor if tensor.dim() == 2 else tensor.reshape(-1, tensor.shape[-1])


def scales_by_row(global_scale: torch.Tensor, shape: Sequence[int]) -> torch.Tensor:
    """A global scale as the kernels take it: a vector of one scale, or of one for each row of `shape`."""
    if global_scale.numel() > 1:
        global_scale = global_scale.expand(*shape[:-1], 1)
    return dense(global_scale, align=4).view(-1)


def row_parts(x: torch.Tensor | QuantizedTensor) -> tuple[list[torch.Tensor], str, int]:
    """Rows as an opaque function takes them: tensors, with 8-bit types as bytes; the format's name; FP8's group."""
    if isinstance(x, torch.Tensor):
        return [x], "plain", 0
    if isinstance(x, Fp8Tensor):
        return [as_bytes(x.values), x.scales], "fp8", x.group or x.shape[-1]
    if isinstance(x, Nvfp4Tensor):
        return [x.codes, as_bytes(x.scales), x.global_scale], "nvfp4", 0
    assert isinstance(x, Mxfp4Tensor)
    return [x.codes, x.scales.view(torch.uint8)], "mxfp4", 0


def rows_from_parts(tensors: list[torch.Tensor], format: str, group: int) -> Rows:
    """The inverse of `row_parts`."""
    if format == "plain":
        return tensors[0]
    if format == "fp8":
        return Fp8Tensor(tensors[0], tensors[1], group)
    return Nvfp4Tensor(*tensors) if format == "nvfp4" else Mxfp4Tensor(*tensors)
