"""What to compile, and for which chip."""

import ast
import contextlib
import os
from collections.abc import Iterator
from typing import NamedTuple

from dsv4_cute.jit.released_names import current_names

Setting = bool | int | str | tuple[int, ...]

# By compute capability.
ARCHS = {(9, 0): "sm_90a", (10, 0): "sm_100a", (10, 3): "sm_103a", (12, 0): "sm_120a", (12, 1): "sm_121a"}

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
    """The reverse of `str(spec)`. Whether there is such a class, with such settings, only the compiler can say."""
    call = None
    with contextlib.suppress(SyntaxError, ValueError, RecursionError):
        call = ast.parse(text.strip(), mode="eval").body
    if not isinstance(call, ast.Call) or call.args or not all(map(str.isidentifier, ast.unparse(call.func).split("."))):
        raise ValueError(f"a kernel is written as folder.file.Class(setting=value, ...), but this is {text!r}")
    settings: dict[str, Setting] = {}
    for keyword in call.keywords:
        if keyword.arg is None or keyword.arg in settings:
            raise ValueError(f"each setting is written once, as setting=value, but this is {text!r}")
        settings[keyword.arg] = _parse_setting(keyword)
    name, settings = current_names(ast.unparse(call.func), settings)
    return kernel_spec(name, **settings)


def _parse_setting(keyword: ast.keyword) -> Setting:
    with contextlib.suppress(ValueError, TypeError):
        value = ast.literal_eval(keyword.value)
        if isinstance(value, int | str):
            return value
        if isinstance(value, tuple | list) and all(type(each) is int for each in value):
            return tuple(value)
    raise ValueError(
        f"{keyword.arg} must be True, False, an integer, a string in quotes or a tuple of integers, "
        f"but is {ast.unparse(keyword.value)}"
    )


def check_arch(arch: str) -> None:
    if arch not in ARCHS.values():
        raise ValueError(f"arch must be one of {', '.join(ARCHS.values())}, but is {arch!r}")


class Gpu(NamedTuple):
    """What planning needs to know. `sms` may size a grid or choose among warmed kernels, but is never a setting."""

    arch: str
    sms: int
    memory_rate: float = 0  # the peak, in bytes a second

    @property
    def shared_bytes(self) -> int:
        """The most shared memory that one block may have."""
        return (99 if self.arch.startswith("sm_12") else 227) * 1024

    @property
    def wgmma(self) -> bool:
        """Tests flip this: a cached plan must take it as an argument, besides the `Gpu`."""
        return uses_wgmma(self.arch)
