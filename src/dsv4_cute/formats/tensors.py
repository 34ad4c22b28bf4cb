"""The three quantized tensor types. Constructors check shapes, types and devices, and read no values."""

from collections.abc import Callable
from typing import Any, ClassVar

import torch

from dsv4_cute.checks import check_tensor

NVFP4_BLOCK = 16
MXFP4_BLOCK = 32
FP8_GROUP = 128

_BYTES = (torch.uint8, torch.int8)
_CODE_TYPES = (*_BYTES, torch.float4_e2m1fn_x2)


class QuantizedTensor:
    """What the three types share."""

    # Set by ops/dequantize.py: this layer lies below the one that launches kernels.
    _dequantizer: ClassVar[Callable[[Any, torch.dtype], torch.Tensor]]

    @property
    def shape(self) -> torch.Size:
        """The shape in elements."""
        raise NotImplementedError

    @property
    def device(self) -> torch.device:
        raise NotImplementedError

    def dequantize(self, dtype: torch.dtype = torch.bfloat16) -> torch.Tensor:
        """The values as bf16, fp16, fp32 or float64. The product is formed in fp32, or in float64 for float64."""
        return QuantizedTensor._dequantizer(self, dtype)

    def __repr__(self) -> str:
        return f"{type(self).__name__}(shape={tuple(self.shape)}, device={self.device})"


class _Fp4Tensor(QuantizedTensor):
    def __init__(self, codes: torch.Tensor, scales: torch.Tensor, block: int, scale_type: torch.dtype) -> None:
        check_tensor("codes", codes, _CODE_TYPES)
        if codes.dim() == 0 or codes.shape[-1] % (block // 2):
            raise ValueError(
                f"codes must have shape (..., K/2) with K a multiple of {block}, but has {tuple(codes.shape)}"
            )
        blocks = (*codes.shape[:-1], codes.shape[-1] // (block // 2))
        check_tensor("scales", scales, (scale_type, *_BYTES), blocks, codes.device)
        self.codes = _viewed(codes, torch.uint8)
        self.scales = _viewed(scales, scale_type)

    @property
    def shape(self) -> torch.Size:
        return torch.Size((*self.codes.shape[:-1], self.codes.shape[-1] * 2))

    @property
    def device(self) -> torch.device:
        return self.codes.device


class Nvfp4Tensor(_Fp4Tensor):
    """E2M1 codes (..., K/2), an E4M3 scale for each 16, and an fp32 global scale that broadcasts to (..., 1)."""

    def __init__(self, codes: torch.Tensor, scales: torch.Tensor, global_scale: torch.Tensor | float) -> None:
        super().__init__(codes, scales, NVFP4_BLOCK, torch.float8_e4m3fn)
        if isinstance(global_scale, int | float):
            global_scale = torch.full((), global_scale, dtype=torch.float32, device=codes.device)
        check_global_scale(global_scale, codes)
        self.global_scale = global_scale

    def to(self, device: torch.device | str | int) -> "Nvfp4Tensor":
        return Nvfp4Tensor(*(_moved(field, device) for field in (self.codes, self.scales, self.global_scale)))


class Mxfp4Tensor(_Fp4Tensor):
    """E2M1 codes (..., K/2), and an E8M0 scale, 2^(byte - 127), for each 32."""

    def __init__(self, codes: torch.Tensor, scales: torch.Tensor) -> None:
        super().__init__(codes, scales, MXFP4_BLOCK, torch.float8_e8m0fnu)

    def to(self, device: torch.device | str | int) -> "Mxfp4Tensor":
        return Mxfp4Tensor(_moved(self.codes, device), _moved(self.scales, device))


class Fp8Tensor(QuantizedTensor):
    """E4M3 values (..., K), and an fp32 scale for each `group`. The last group may be short; None is the whole row."""

    def __init__(self, values: torch.Tensor, scales: torch.Tensor, group: int | None = FP8_GROUP) -> None:
        check_tensor("values", values, (torch.float8_e4m3fn, *_BYTES))
        if values.dim() == 0:
            raise ValueError("values must have shape (..., K), but has ()")
        groups = (*values.shape[:-1], count_groups(values.shape[-1], group))
        if isinstance(scales, torch.Tensor) and scales.dtype in _BYTES:
            check_tensor("scales, as raw bytes,", scales, _BYTES, (*groups[:-1], 4 * groups[-1]))
            scales = _bytes_as_fp32(scales)
        check_tensor("scales", scales, (torch.float32,), groups, values.device)
        self.values = _viewed(values, torch.float8_e4m3fn)
        self.scales = scales
        self.group = group

    @property
    def shape(self) -> torch.Size:
        return self.values.shape

    @property
    def device(self) -> torch.device:
        return self.values.device

    def to(self, device: torch.device | str | int) -> "Fp8Tensor":
        return Fp8Tensor(_moved(self.values, device), _moved(self.scales, device), self.group)


def count_groups(columns: int, group: int | None) -> int:
    """How many FP8 scales a row has."""
    if group is None:
        return 1
    if isinstance(group, bool) or not isinstance(group, int):
        raise TypeError(f"group must be an int or None, but is a {type(group).__name__}")
    if group < 1:
        raise ValueError(f"group must be positive, but is {group}")
    return (columns + group - 1) // group


def check_global_scale(global_scale: torch.Tensor, rows: torch.Tensor) -> None:
    """Refuse a global scale that does not give one fp32 number to each row of `rows`."""
    check_tensor("global_scale", global_scale, (torch.float32,), device=rows.device)
    shape, wanted = global_scale.shape, (*rows.shape[:-1], 1)
    fits = len(shape) <= len(wanted)
    for have, want in zip(shape[::-1], wanted[::-1], strict=False):
        fits = fits and (have == 1 or have == want)
    if not fits:
        raise ValueError(f"global_scale must broadcast to {wanted}, but has shape {tuple(shape)}")


def _viewed(tensor: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    return tensor if tensor.dtype == dtype else tensor.view(dtype)


def _bytes_as_fp32(raw: torch.Tensor) -> torch.Tensor:
    # Always a copy: whether the bytes are aligned cannot be asked while tracing.
    return raw.flatten().clone().view(torch.float32).view(*raw.shape[:-1], raw.shape[-1] // 4)


def _moved(tensor: torch.Tensor, device: torch.device | str | int) -> torch.Tensor:
    if not isinstance(device, torch.device | str | int):
        raise TypeError(f"device must be a device, but is {device!r}; dequantize(dtype) changes the type")
    return tensor.to(device)
