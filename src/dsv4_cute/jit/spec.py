"""What to compile, and for which chip."""

import ast
import contextlib
import os
from collections.abc import Iterator
from typing import NamedTuple

from dsv4_cute.jit.released_names import current_names

Setting = bool | int | str | tuple[int, ...]

ARCHS = {(9, 0): "sm_90a", (10, 0): "sm_100a", (10, 3): "sm_103a", (12, 0): "sm_120a"}  # by compute capability

_portable = os.environ.get("DSV4_CUTE_PORTABLE") == "1"


def uses_wgmma(arch: str) -> bool:
    """Whether operations take Hopper's own kernels on `arch`, rather than the portable ones."""
    return arch == "sm_90a" and not _portable


@contextlib.contextmanager
def portable_kernels(enabled: bool = True) -> Iterator[None]:
    """For tests: run Hopper on the kernels that other chips get, as DSV4_CUTE_PORTABLE=1 does."""
    global _portable
    before, _portable = _portable, enabled
    try:
        yield
    finally:
        _portable = before


class KernelSpec(NamedTuple):
    """A kernel class under `kernels/`, such as "grouped_gemm.sm90.GroupedGemm", and its constructor's arguments."""

    name: str
    settings: tuple[tuple[str, Setting], ...]

    def __str__(self) -> str:
        return f"{self.name}({', '.join(f'{key}={value!r}' for key, value in self.settings)})"


def kernel_spec(name: str, /, **settings: Setting) -> KernelSpec:
    return KernelSpec(name, tuple(sorted(settings.items())))


def parse_spec(text: str) -> KernelSpec:
    """The reverse of `str(spec)`."""
    with contextlib.suppress(SyntaxError, ValueError):
        call = ast.parse(text.strip(), mode="eval").body
        if isinstance(call, ast.Call) and not call.args:
            settings = {str(setting.arg): ast.literal_eval(setting.value) for setting in call.keywords}
            name, settings = current_names(ast.unparse(call.func), settings)
            return kernel_spec(name, **settings)
    raise ValueError(f"a kernel is written as folder.file.Class(setting=value, ...), but this is {text!r}")


def check_arch(arch: str) -> None:
    if arch not in ARCHS.values():
        raise ValueError(f"arch must be one of {', '.join(ARCHS.values())}, but is {arch!r}")


class Gpu(NamedTuple):
    """What planning needs to know. `sms` may size a grid or choose among warmed kernels, but is never a setting."""

    arch: str
    sms: int

    @property
    def shared_bytes(self) -> int:
        """The most shared memory that one block may have."""
        return (99 if self.arch.startswith("sm_12") else 227) * 1024

    @property
    def wgmma(self) -> bool:
        """Tests flip this: a cached plan must take it as an argument, besides the `Gpu`."""
        return uses_wgmma(self.arch)
