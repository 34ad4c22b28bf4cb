"""`warmup`."""

import os
import shlex
from typing import NamedTuple

import torch

from dsv4_cute.formats.experts import Experts
from dsv4_cute.formats.packed import PackedWeights
from dsv4_cute.jit import KernelSpec, runtime
from dsv4_cute.jit.build import Build, build_all
from dsv4_cute.jit.progress import progress_on_stderr
from dsv4_cute.jit.toolchain import default_cuda
from dsv4_cute.ops.common.invariance import is_batch_invariant
from dsv4_cute.ops.fp4_gemm.first_use import require_fp4
from dsv4_cute.ops.fp4_gemm.launch import NATIVE_GEMMS
from dsv4_cute.warming.families import model_kernels, weight_kernels
from dsv4_cute.warming.manifest import read_manifest

Model = str | os.PathLike[str] | PackedWeights | Experts
DEFAULT_MAX_TOKENS = 8192


class Warmed(NamedTuple):
    """How many kernels a cache already held, and how many this call compiled."""

    found: int
    built: int


def warmup(
    model: Model,
    *,
    arch: str | None = None,
    cuda: int | None = None,
    compute: str | None = None,
    tp: int = 1,
    max_tokens: int = DEFAULT_MAX_TOKENS,
    jobs: int | None = None,
) -> Warmed:
    """Compile the kernels that `model` needs and, on a GPU, load them. Nothing then compiles up to `max_tokens`.

    `model` is a built-in name, such as "v4-pro"; the path of a manifest or a checkpoint folder; or weights.
    With `arch`, such as "sm_90a", no GPU is needed. `cuda` is 12 or 13, by default torch's. `compute=None` is every
    mode but "fp4". `tp` is the number of ranks that share each expert, and `jobs` the number of compilers.
    """
    build = warm_model(model, arch=arch, cuda=cuda, compute=compute, tp=tp, max_tokens=max_tokens, jobs=jobs)
    return Warmed(len(build.entries) - build.built, build.built)


def warm_model(
    model: Model, *, arch: str | None, cuda: int | None, compute: str | None, tp: int, max_tokens: int, jobs: int | None
) -> Build:
    is_batch_invariant()  # both modes have the same kernels, but a bad value of the variable should show at the start
    for name, value in ("tp", tp), ("max_tokens", max_tokens), ("jobs", 1 if jobs is None else jobs):
        if isinstance(value, bool) or not isinstance(value, int) or value < 1:
            raise ValueError(f"{name} must be a positive integer, but is {value!r}")
    if isinstance(model, PackedWeights | Experts):
        if compute not in (None, model.compute):
            raise ValueError(f"compute must be None or {model.compute!r}, as the weights are, but is {compute!r}")
        device = model.device if model.device.type != "cpu" else runtime.current_gpu()
        if device is None and arch is None:
            return Build({}, 0)  # weights that stay on the CPU need no kernels
        arch, cuda = runtime.resolve_target(arch, cuda, device)
        return warm_kernels(weight_kernels(model, arch, max_tokens), arch, cuda, device, jobs=jobs)
    if not isinstance(model, str | os.PathLike):
        raise TypeError(f"model must be a name, a path, PackedWeights or Experts, but is a {type(model).__name__}")
    manifest, device = read_manifest(model), runtime.current_gpu()
    arch, cuda = runtime.resolve_target(arch, cuda, device)
    specs = model_kernels(manifest, arch, compute=compute, tp=tp, max_tokens=max_tokens)
    command = f"dsv4-cute warmup {shlex.quote(os.fspath(model))} --arch {arch} --cuda {cuda} --tp {tp}"
    command += f" --max-tokens {max_tokens}" + (f" --compute {compute}" if compute else "")
    return warm_kernels(specs, arch, cuda, device, jobs=jobs, remedy=command)


def warm_kernels(
    specs: set[KernelSpec],
    arch: str,
    cuda: int,
    device: torch.device | None,
    *,
    jobs: int | None = None,
    remedy: str | None = None,
) -> Build:
    """Build `specs`, and load them if `device` can run them. The native FP4 GEMM then checks itself."""
    runs_here = device is not None and runtime.arch_of(device) == arch and cuda == default_cuda()
    if runs_here and runtime.record_loads(specs, device):
        return Build({}, 0)
    with progress_on_stderr() as progress:
        build = build_all(specs, arch, cuda=cuda, jobs=jobs, progress=progress, remedy=remedy)
    if runs_here:
        for spec, entry in build.entries.items():
            runtime.load(spec, arch, entry)
        if device and NATIVE_GEMMS.get(arch) in specs:
            require_fp4(device)
    return build
