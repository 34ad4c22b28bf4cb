"""What built an entry, and whether this host can load the result. None of it imports the compiler."""

import functools
import importlib.metadata
import platform
from typing import NamedTuple

CUDA_FLAVOURS = (12, 13)


class Toolchain(NamedTuple):
    cuda: int
    machine: str
    dsl: str
    tvm_ffi: str
    linked: bool  # False for a bare object file: only the same DSL can then load the entry

    def __str__(self) -> str:
        return f"cu{self.cuda}-{self.machine}-dsl{self.dsl}-ffi{self.tvm_ffi}{'' if self.linked else '-object'}"

    def mismatch(self, cuda: int) -> str | None:
        """Why this host, on CUDA `cuda`, must not load what this toolchain built; None if it may."""
        tvm_ffi = installed_version("apache-tvm-ffi")
        if self.cuda != cuda:
            return f"built for CUDA {self.cuda}, not {cuda}"
        if self.machine != platform.machine():
            return f"built for {self.machine}, not {platform.machine()}"
        if _abi(self.tvm_ffi) != _abi(tvm_ffi or ""):
            return f"built for apache-tvm-ffi {self.tvm_ffi}, not {tvm_ffi}"
        if not self.linked and self.dsl != installed_version("nvidia-cutlass-dsl"):
            return f"not linked, so it needs nvidia-cutlass-dsl {self.dsl} to load"
        return None


def _abi(version: str) -> list[str]:
    """tvm-ffi keeps its C ABI within a minor version."""
    return version.split(".")[:2]


@functools.cache
def installed_version(distribution: str) -> str | None:
    try:
        return importlib.metadata.version(distribution)
    except importlib.metadata.PackageNotFoundError:
        return None


def default_cuda() -> int:
    """The major version of torch's CUDA runtime, which the kernels share; 13 for a torch without one."""
    import torch

    return int(torch.version.cuda.partition(".")[0]) if torch.version.cuda else 13
