"""What to compile, and for which chip."""

from typing import NamedTuple

Setting = bool | int | str | tuple[int, ...]


class KernelSpec(NamedTuple):
    """A kernel class under `kernels/`, such as "sm90.grouped_gemm.GroupedGemm", and its constructor's arguments."""

    name: str
    settings: tuple[tuple[str, Setting], ...]

    def __str__(self) -> str:
        return f"{self.name}({', '.join(f'{key}={value!r}' for key, value in self.settings)})"


def kernel_spec(name: str, /, **settings: Setting) -> KernelSpec:
    return KernelSpec(name, tuple(sorted(settings.items())))


class Gpu(NamedTuple):
    """What planning needs to know. `sms` may size a grid or choose among warmed kernels, but is never a setting."""

    arch: str
    sms: int

    @property
    def shared_bytes(self) -> int:
        """The most shared memory that one block may have."""
        return (99 if self.arch.startswith("sm_12") else 227) * 1024
