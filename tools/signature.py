"""Check a launch's arguments against the kernel's `arguments()`, as the compiled kernel would on a GPU."""

import functools
import importlib
import inspect
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch

from dsv4_cute.jit import KernelSpec

_TORCH_NAMES = {
    "Boolean": "bool",
    "Float4E2M1FN": "float4_e2m1fn_x2",
    "Float8E4M3FN": "float8_e4m3fn",
    "Float8E5M2": "float8_e5m2",
    "Float8E8M0FNU": "float8_e8m0fnu",
}


@functools.cache
def _stand_ins(spec: KernelSpec) -> dict[str, Any]:
    module, _, name = spec.name.rpartition(".")
    kernel = getattr(importlib.import_module(f"dsv4_cute.kernels.{module}"), name)(**dict(spec.settings))
    *names, _stream = inspect.signature(kernel.__call__).parameters
    return dict(zip(names, kernel.arguments(), strict=True))


def launch_mismatches(spec: KernelSpec, arguments: Mapping[str, Any]) -> list[str]:
    stand_ins = _stand_ins(spec)
    if set(arguments) != set(stand_ins):
        return [f"it takes {', '.join(stand_ins)}, but got {', '.join(arguments)}"]
    matcher = _Matcher()
    return [wrong for name, want in stand_ins.items() for wrong in matcher.argument(name, want, arguments[name])]


def mismatches(stand_ins: Sequence[Any], arguments: Sequence[Any]) -> list[str]:
    """What is wrong with `arguments`, in words."""
    return list(_Matcher().sequence("arguments", stand_ins, arguments))


class _Matcher:
    def __init__(self) -> None:
        self.bound: dict[int, tuple[str, int]] = {}  # for each run-time size, where it was first seen and its value

    def sequence(self, name: str, wanted: Sequence[Any], given: Any) -> Iterator[str]:
        if not isinstance(given, tuple | list) or len(given) != len(wanted):
            have = len(given) if isinstance(given, tuple | list) else f"a {type(given).__name__}"
            yield f"{name} must be {len(wanted)} values, but got {have}"
            return
        for index, (want, have) in enumerate(zip(wanted, given, strict=True)):
            yield from self.argument(f"{name}[{index}]", want, have)

    def argument(self, name: str, want: Any, have: Any) -> Iterator[str]:
        import cutlass

        if want is None:
            if have is not None:
                yield f"{name} must be None, but is a {type(have).__name__}"
        elif isinstance(want, tuple | list):
            yield from self.sequence(name, want, have)
        elif isinstance(want, cutlass.cute.Tensor):
            yield from self.tensor(name, want, have)
        elif isinstance(want, cutlass.Numeric):
            is_float = type(want).is_float
            if not isinstance(have, int | float if is_float else int):
                yield f"{name} must be a Python {'float' if is_float else 'int'}, but is a {type(have).__name__}"
            elif not is_float and want.width > 1 and not _fits(int(have), want.width, want.signed):
                yield f"{name} is {have}, which does not fit {type(want).__name__}"

    def tensor(self, name: str, want: Any, have: Any) -> Iterator[str]:
        if not isinstance(have, torch.Tensor):
            yield f"{name} must be a tensor, but is a {type(have).__name__}"
            return
        if have.device.type == "cpu":
            yield f"{name} is on the CPU"
        type_name = want.element_type.__name__
        dtype = f"torch.{_TORCH_NAMES.get(type_name, type_name.lower())}"
        if str(have.dtype) != dtype:
            yield f"{name} must have dtype {dtype}, but has {have.dtype}"
        if have.dim() != len(want.shape):
            yield f"{name} must have shape {want.shape}, but has {tuple(have.shape)}"
            return
        if want.element_type.width == 4:
            return  # torch counts pairs, and the DSL elements
        for axis, (size, stride) in enumerate(zip(have.shape, have.stride(), strict=True)):
            yield from self.integer(f"{name}.shape[{axis}]", want.shape[axis], size)
            if size > 1 and have.numel():
                yield from self.integer(f"{name}.stride({axis})", want.stride[axis], stride)
        offset = have.storage_offset() * have.element_size()
        if offset % want._assumed_align:
            yield f"{name} must be aligned to {want._assumed_align} bytes, but starts at byte {offset}"

    def integer(self, name: str, want: Any, have: int) -> Iterator[str]:
        if isinstance(want, int):
            if have != want:
                yield f"{name} must be {want}, but is {have}"
            return
        if have % want.divisibility:
            yield f"{name} must be a multiple of {want.divisibility}, but is {have}"
        if not _fits(have, want.width, signed=True):
            yield f"{name} is {have}, which does not fit {want.width} bits"
        first_name, first = self.bound.setdefault(id(want), (name, have))
        if have != first:
            yield f"{name} must equal {first_name}, which is {first}, but is {have}"


def _fits(value: int, bits: int, signed: bool) -> bool:
    lowest = -(1 << (bits - 1)) if signed else 0
    return lowest <= value < lowest + (1 << bits)
