"""`dsv4-cute demo`."""

import statistics
import time
from collections.abc import Callable

import torch
import typer

from dsv4_cute import SwiGLU, pack_weights, run_grouped_gemm
from dsv4_cute.formats.packed import pack_experts
from dsv4_cute.formats.tensors import Nvfp4Tensor
from dsv4_cute.jit import Gpu
from dsv4_cute.jit.build import build_all, require_saved
from dsv4_cute.jit.environment import cache_folder
from dsv4_cute.jit.runtime import current_gpu, recording
from dsv4_cute.ops.grouped_gemm.reference import apply_swiglu
from dsv4_cute.ops.quantize.reference import dequantize, quantize_nvfp4

_SWIGLU = SwiGLU(10.0)
_TOLERANCE = 6e-3
_ROWS = (8, 3, 0, 12, 1, 7, 5, 9)  # of each expert, as uneven as a router makes them
_V4_PRO, _SMALL = (6144, 7168), (512, 1024)  # N and K
_H100 = Gpu("sm_90a", 132)


def demo() -> None:
    """Run the grouped GEMM with NVFP4 experts and fused SwiGLU, and check it against float64."""
    gpu = current_gpu()
    device, (n, k) = gpu or torch.device("cpu"), _V4_PRO if gpu else _SMALL
    if gpu:
        print(f"Running on {torch.cuda.get_device_name()}, at DeepSeek-V4-Pro's size.")
    else:
        print("There is no GPU here: running the CPU path, at a small size.")
    print(f"{sum(_ROWS)} bf16 rows x {len(_ROWS)} NVFP4 experts of {n} x {k}, with SwiGLU", flush=True)

    torch.manual_seed(0)
    experts = [quantize_nvfp4(torch.randn(n, k, device=device) / k**0.5) for _ in _ROWS]
    weights = pack_experts(((expert, None) for expert in experts), len(_ROWS), compute="bf16", device=device)
    x = torch.randn(sum(_ROWS), k, dtype=torch.bfloat16, device=device)
    ends = torch.tensor(_ROWS).cumsum(0).to(device)

    y = run_grouped_gemm(x, weights, ends, swiglu=_SWIGLU)
    error = _worst_row_error(y, x, experts)
    print(f"Worst row's error against float64: {error:.1e} (the limit is {_TOLERANCE:.0e})", flush=True)
    if not error <= _TOLERANCE:
        print("That is wrong. Please report it, with the output of `dsv4-cute check`.")
        raise typer.Exit(1)
    if gpu:
        seconds = _seconds(lambda: run_grouped_gemm(x, weights, ends, swiglu=_SWIGLU, out=y))
        read = weights.nbytes * sum(map(bool, _ROWS)) / len(_ROWS)
        print(f"{seconds * 1e6:.1f} us a call: {read / 1e6:.0f} MB of weights at {read / seconds / 1e12:.2f} TB/s")
    else:
        _compile_for_hopper()


def _worst_row_error(y: torch.Tensor, x: torch.Tensor, experts: list[Nvfp4Tensor]) -> float:
    pairs = zip(x.double().split(_ROWS), experts, strict=True)
    exact = apply_swiglu(torch.cat([rows @ dequantize(expert, torch.float64).T for rows, expert in pairs]), _SWIGLU)
    return ((y - exact).norm(dim=1) / exact.norm(dim=1)).max().item()


def _seconds(call: Callable[[], object], calls: int = 20) -> float:
    """GPU time of a call, in a graph. The weights are several times the L2 cache, so they come from memory."""
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for _ in range(calls):
            call()
    times = []
    for _ in range(9):
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        start.record()
        graph.replay()
        end.record()
        end.synchronize()
        times.append(start.elapsed_time(end) / 1e3 / calls)
    return statistics.median(times)


def _compile_for_hopper() -> None:
    """Build the kernel that this demo launches on an H100."""

    def empty(*shape: int, dtype: torch.dtype = torch.uint8) -> torch.Tensor:
        return torch.empty(shape, dtype=dtype, device="meta")

    count, (n, k) = len(_ROWS), _V4_PRO
    weights = Nvfp4Tensor(empty(count, n, k // 2), empty(count, n, k // 16), empty(dtype=torch.float32))
    with recording(_H100) as launches:
        x, ends = empty(sum(_ROWS), k, dtype=torch.bfloat16), empty(count, dtype=torch.int64)
        run_grouped_gemm(x, pack_weights(weights), ends, swiglu=_SWIGLU)
    print(f"Getting the Hopper kernel ({_H100.arch}), which needs no GPU to compile...", flush=True)
    start = time.perf_counter()
    build = build_all([spec for spec, _ in launches], _H100.arch)
    require_saved(build.entries.values())
    if build.built:
        print(f"Compiled it into {cache_folder()} in {time.perf_counter() - start:.1f} s.")
    else:
        print("It was already in the cache.")
