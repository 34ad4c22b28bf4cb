"""The NVFP4 GEMMs. Weights are packed with a global scale of 1, and both global scales travel with the rows."""

import functools
import math
from collections.abc import Sequence

import torch

from dsv4_cute import jit
from dsv4_cute.checks import INDEX_TYPES, check_tensor
from dsv4_cute.compat._layouts import CODE_TYPES, SCALE_TYPES, deinterleave_l1_weights
from dsv4_cute.compat._weights import packed_copy
from dsv4_cute.formats.packed import LAYOUTS, PackedWeights, pack_experts
from dsv4_cute.formats.swiglu import SplitLimitSwiGLU, SwiGLU
from dsv4_cute.formats.swizzle import TILE_ROWS, padded_shape, unswizzle
from dsv4_cute.formats.tensors import NVFP4_BLOCK, Nvfp4Tensor
from dsv4_cute.jit.toolchain import default_cuda
from dsv4_cute.ops.common.custom_op import opaque
from dsv4_cute.ops.common.rows import check_number
from dsv4_cute.ops.grouped_gemm.api import grouped_gemm_kernels, run_grouped_gemm
from dsv4_cute.ops.quantize.expert_scales import expert_scales_kernels, gather_expert_scales
from dsv4_cute.warming.warm import warm_kernels

Pair = Sequence[int]

_BLOCK_BYTES = NVFP4_BLOCK // 2  # of codes under one scale
_MODES = tuple(mode for format, mode in LAYOUTS if format == "nvfp4")


def cutlass_nvfp4_blockscaled_gemm(
    x_fp4: torch.Tensor,
    x_sf: torch.Tensor,
    w_fp4: torch.Tensor,
    w_sf: torch.Tensor,
    M: int,
    N: int,
    K: int,
    alpha: torch.Tensor | float = 1.0,
    *,
    compute: str = "bf16",
) -> torch.Tensor:
    """alpha x (M, K) x (K, N), in bf16. `w_fp4` is (K/2, N) and `w_sf` (K/16, N); no scales are swizzled."""
    _check_problem(N, K, compute)
    check_tensor("x_fp4", x_fp4, CODE_TYPES, (M, K // 2))
    device = x_fp4.device
    check_tensor("x_sf", x_sf, SCALE_TYPES, (M, K // NVFP4_BLOCK), device)
    _check_weights("w_fp4", w_fp4, (K // 2, N), device)
    check_tensor("w_sf", w_sf, SCALE_TYPES, (K // NVFP4_BLOCK, N), device)
    if not isinstance(alpha, torch.Tensor):
        if not isinstance(alpha, int | float):
            raise TypeError(f"alpha must be a number or a tensor, but is a {type(alpha).__name__}")
        alpha = torch.full((), alpha, dtype=torch.float32, device=device)
    check_tensor("alpha", alpha, (torch.float32,), (1,) if alpha.dim() else (), device)
    out = torch.empty((M, N), dtype=torch.bfloat16, device=device)
    _dense(x_fp4, x_sf, w_fp4, w_sf, alpha, compute, out)
    return out


def run_nvfp4_grouped_gemm(
    mat_a: torch.Tensor,
    mat_b: torch.Tensor,
    scale_a: torch.Tensor,
    scale_b: torch.Tensor,
    expert_offsets: torch.Tensor,
    global_scale_a: torch.Tensor | None = None,
    global_scale_b: torch.Tensor | None = None,
    mma_tiler_mn: Pair | None = None,
    cluster_shape_mn: Pair | None = None,
    *,
    compute: str = "bf16",
) -> torch.Tensor:
    """Rows (T, K/2), sorted by expert, times weights (E, K/2, N), as (T, N) bf16.

    The block scales come from `assemble_scales_2d_side` and `assemble_scales_3d_side`. The global scales are (E,).
    """
    _ignore_tuning(mma_tiler_mn, cluster_shape_mn)
    return _run(mat_a, mat_b, scale_a, scale_b, expert_offsets, global_scale_a, global_scale_b, None, compute)


def run_fused_swiglu_grouped_gemm(
    mat_a: torch.Tensor,
    mat_b: torch.Tensor,
    scale_a: torch.Tensor,
    scale_b: torch.Tensor,
    expert_offsets: torch.Tensor,
    global_scale_a: torch.Tensor | None = None,
    global_scale_b: torch.Tensor | None = None,
    swiglu_limit: float = 0.0,
    mma_tiler_mn: Pair | None = None,
    cluster_shape_mn: Pair | None = None,
    *,
    compute: str = "bf16",
) -> torch.Tensor:
    """`run_nvfp4_grouped_gemm` on interleaved weights, then min(silu(gate), limit) x clamp(up, -limit, limit).

    The result is (T, N/2). A limit of 0 means none.
    """
    _ignore_tuning(mma_tiler_mn, cluster_shape_mn)
    limit = check_number("swiglu_limit", swiglu_limit, allow_zero=True)
    return _run(mat_a, mat_b, scale_a, scale_b, expert_offsets, global_scale_a, global_scale_b, limit, compute)


def warmup_compilation(
    num_experts: int,
    K_packed: int,
    N_packed: int,
    device: torch.device | str | int,
    mma_tiler_mn: Pair | None = None,
    cluster_shape_mn: Pair | None = None,
    *,
    compute: str = "bf16",
) -> None:
    """Compile and load all that the GEMMs need for K = 2 `K_packed` and N = 2 `N_packed`, at any number of rows."""
    _ignore_tuning(mma_tiler_mn, cluster_shape_mn)
    _check_problem(2 * N_packed, 2 * K_packed, compute)
    if num_experts < 1:
        raise ValueError(f"num_experts must be positive, but is {num_experts}")
    device = torch.empty(0, device=device).device
    if device.type != "cpu":
        arch = jit.gpu_of(device).arch
        specs = grouped_gemm_kernels(arch, "nvfp4", compute, 2 * K_packed) | expert_scales_kernels(arch)
        warm_kernels(specs, arch, default_cuda(), device)


def warmup_fused_swiglu_compilation(
    num_experts: int,
    K_packed: int,
    N_packed: int,
    device: torch.device | str | int,
    swiglu_limit: float = 0.0,
    mma_tiler_mn: Pair | None = None,
    cluster_shape_mn: Pair | None = None,
    *,
    compute: str = "bf16",
) -> None:
    """`warmup_compilation`: the same kernels serve with and without SwiGLU, at every limit."""
    check_number("swiglu_limit", swiglu_limit, allow_zero=True)
    warmup_compilation(num_experts, K_packed, N_packed, device, mma_tiler_mn, cluster_shape_mn, compute=compute)


def _run(
    mat_a: torch.Tensor,
    mat_b: torch.Tensor,
    scale_a: torch.Tensor,
    scale_b: torch.Tensor,
    expert_offsets: torch.Tensor,
    global_scale_a: torch.Tensor | None,
    global_scale_b: torch.Tensor | None,
    limit: float | None,
    compute: str,
) -> torch.Tensor:
    """`limit` is None without SwiGLU."""
    check_tensor("mat_a", mat_a, CODE_TYPES, ("T", "K/2"))
    (tokens, code_bytes), device = mat_a.shape, mat_a.device
    _check_weights("mat_b", mat_b, ("E", code_bytes, "N"), device)
    experts, _, n = mat_b.shape
    _check_problem(n, 2 * code_bytes, compute)
    padded_n, padded_blocks = padded_shape(n, code_bytes // _BLOCK_BYTES)
    check_tensor("scale_a", scale_a, SCALE_TYPES, ("padded rows", padded_blocks), device)
    if scale_a.shape[0] % TILE_ROWS:
        raise ValueError(
            f"scale_a must come from assemble_scales_2d_side, with each expert's rows padded to {TILE_ROWS}, "
            f"but has shape {tuple(scale_a.shape)}"
        )
    check_tensor("scale_b", scale_b, SCALE_TYPES, (experts, padded_n * padded_blocks), device)
    check_tensor("expert_offsets", expert_offsets, INDEX_TYPES, ("E",), device)
    if expert_offsets.shape[0] not in (experts, experts + 1):
        raise ValueError(
            f"expert_offsets must have shape ({experts}), or ({experts + 1}) with a leading 0, "
            f"but has {tuple(expert_offsets.shape)}"
        )
    for name, scale in ("global_scale_a", global_scale_a), ("global_scale_b", global_scale_b):
        if scale is not None:
            check_tensor(name, scale, (torch.float32,), (experts,), device)
    factors = [scale for scale in (global_scale_a, global_scale_b) if scale is not None]
    out = torch.empty((tokens, n if limit is None else n // 2), dtype=torch.bfloat16, device=device)
    _grouped(mat_a, mat_b, scale_a, scale_b, expert_offsets, factors, limit, compute, out)
    return out


def _ignore_tuning(mma_tiler_mn: Pair | None, cluster_shape_mn: Pair | None) -> None:
    """We choose tiles by the load. They are still checked, so that a misplaced `swiglu_limit` is not dropped."""
    for name, pair in ("mma_tiler_mn", mma_tiler_mn), ("cluster_shape_mn", cluster_shape_mn):
        if pair is not None and not (isinstance(pair, tuple | list) and len(pair) == 2):
            raise TypeError(f"{name} must be a pair of integers, but is {pair!r}")


def _check_problem(n: int, k: int, compute: str) -> None:
    for name, size in ("N", n), ("K", k):
        if size <= 0 or size % 16:
            raise ValueError(f"{name} must be a positive multiple of 16, but is {size}")
    if compute not in _MODES:
        raise ValueError(f"compute must be {' or '.join(map(repr, _MODES))}, but is {compute!r}")


def _check_weights(name: str, codes: torch.Tensor, shape: tuple[int | str, ...], device: torch.device) -> None:
    check_tensor(name, codes, CODE_TYPES, device=device)
    code_bytes = shape[-2]
    if codes.dim() == len(shape) and codes.shape[-2] != code_bytes and codes.shape[-1] == code_bytes:
        raise ValueError(
            f"{name} must have K/2 = {code_bytes} before N, but has shape {tuple(codes.shape)}: "
            f"transpose it, as in {name}.transpose(-1, -2)"
        )
    check_tensor(name, codes, CODE_TYPES, shape)


@opaque("compat_dense_gemm", mutates=("out",))
def _dense(
    x_fp4: torch.Tensor,
    x_sf: torch.Tensor,
    w_fp4: torch.Tensor,
    w_sf: torch.Tensor,
    alpha: torch.Tensor,
    compute: str,
    out: torch.Tensor,
) -> None:
    def pack() -> PackedWeights:
        return pack_experts([(Nvfp4Tensor(w_fp4.T, w_sf.T, 1.0), None)], 1, compute=compute, device=w_fp4.device)

    run_grouped_gemm(Nvfp4Tensor(x_fp4, x_sf, alpha), packed_copy((w_fp4, w_sf), compute, pack), out=out)


@opaque("compat_grouped_gemm", mutates=("out",))
def _grouped(
    mat_a: torch.Tensor,
    mat_b: torch.Tensor,
    scale_a: torch.Tensor,
    scale_b: torch.Tensor,
    expert_offsets: torch.Tensor,
    global_scales: list[torch.Tensor],
    limit: float | None,
    compute: str,
    out: torch.Tensor,
) -> None:
    experts, code_bytes, n = mat_b.shape
    blocks, interleaved = code_bytes // _BLOCK_BYTES, limit is not None

    def plain_expert(expert: int) -> Nvfp4Tensor:
        codes, scales = mat_b[expert], unswizzle(scale_b[expert], n, blocks).T
        if interleaved:
            codes, scales = deinterleave_l1_weights(codes), deinterleave_l1_weights(scales)
        return Nvfp4Tensor(codes.T, scales.T, 1.0)

    def pack() -> PackedWeights:
        pieces = ((plain_expert(expert), None) for expert in range(experts))
        return pack_experts(pieces, experts, compute=compute, device=mat_b.device)

    weights = packed_copy((mat_b, scale_b), (compute, interleaved), pack)
    scales, row_scales = gather_expert_scales(scale_a, expert_offsets[-experts:], global_scales, len(mat_a), blocks)
    swiglu = None if limit is None else _swiglu(limit)
    run_grouped_gemm(Nvfp4Tensor(mat_a, scales, row_scales), weights, expert_offsets, swiglu=swiglu, out=out)


@functools.lru_cache(64)
def _swiglu(limit: float) -> SwiGLU:
    """Limiting silu(gate) equals limiting the gate at the g where silu(g) = limit, which lies in [limit, limit + 1]."""
    if limit == 0:
        return SwiGLU()
    gate = limit
    for _ in range(64):  # g = limit (1 + e^-g) contracts by 0.37 a step or better
        gate = limit * (1 + math.exp(-gate))
    return SplitLimitSwiGLU(limit, gate_limit=gate)
