"""Private: argument checks. They read shapes, types and devices but no values, so `torch.compile` traces them."""

import operator
from collections.abc import Sequence
from typing import Any

import torch

INDEX_TYPES = (torch.int32, torch.int64)


def check_tensor(
    name: str,
    value: object,
    dtypes: Sequence[torch.dtype],
    shape: Sequence[int | str] | None = None,
    device: torch.device | None = None,
) -> None:
    """Refuse a wrong type, dtype, shape or device. In `shape`, a string names a size that is free."""
    if not isinstance(value, torch.Tensor):
        raise TypeError(f"{name} must be a tensor, but is a {type(value).__name__}")
    if value.dtype not in dtypes:
        raise TypeError(f"{name} must have dtype {' or '.join(map(str, dtypes))}, but has {value.dtype}")
    if shape is not None and not fits_shape(value.shape, shape):
        raise ValueError(f"{name} must have shape ({', '.join(map(str, shape))}), but has {tuple(value.shape)}")
    if device is not None and value.device != device:
        raise ValueError(f"{name} must be on {device}, but is on {value.device}")


def as_integer(name: str, value: Any) -> int:
    """A Python, NumPy or torch integer as an int. Booleans are refused, or a mask would pass for the ids 0 and 1."""
    if not isinstance(value, bool) and getattr(value, "dtype", None) != torch.bool:
        try:
            return operator.index(value)
        except TypeError:
            pass
    raise TypeError(f"{name} must be an integer, but is {value!r}")


def fits_shape(actual: Sequence[int], wanted: Sequence[int | str]) -> bool:
    if len(actual) != len(wanted):
        return False
    for axis, want in enumerate(wanted):  # noqa: SIM110 (a generator costs twice the host time)
        if not isinstance(want, str) and actual[axis] != want:
            return False
    return True
