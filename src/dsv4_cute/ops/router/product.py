"""The router's product on its own, for a layer's other bf16 projections where they must be batch-invariant."""

import functools

import torch

from dsv4_cute import jit
from dsv4_cute.checks import check_tensor
from dsv4_cute.jit import Gpu, KernelSpec
from dsv4_cute.kernels.linear.geometry import K_TILE_BYTES
from dsv4_cute.kernels.router.geometry import VECTOR
from dsv4_cute.ops.common.custom_op import opaque
from dsv4_cute.ops.common.invariance import times_transposed
from dsv4_cute.ops.common.rows import check_matrix_size
from dsv4_cute.ops.linear.launch import Operands, aligned_rows, launch_product
from dsv4_cute.ops.linear.plans import RESIDENT_BF16, RESIDENT_BF16_TILE, Plan, early_k_tiles, fits_resident
from dsv4_cute.ops.router.launch import candidates

_MAX_AXIS = 2**28  # the kernel counts a row's bytes in 32 bits


def product_kernels(arch: str) -> set[KernelSpec]:
    """Beyond the router's."""
    return {RESIDENT_BF16} if jit.uses_wgmma(arch) else set()


def invariant_product(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    """bf16 x (T, K) times the transpose of bf16 `weight` (N, K), in fp32. It stands in for `torch.mm`."""
    check_tensor("weight", weight, (torch.bfloat16,), ("N", "K"))
    outputs, columns = weight.shape
    if outputs % VECTOR or columns % 8 or not all(0 < size <= _MAX_AXIS for size in weight.shape):
        raise ValueError(
            f"weight must have shape (N, K) with N a multiple of {VECTOR} and K of 8, both from 1 to {_MAX_AXIS}, "
            f"but has {tuple(weight.shape)}"
        )
    check_tensor("x", x, (torch.bfloat16,), ("T", columns), weight.device)
    check_matrix_size("x", x.shape)
    out = x.new_empty((x.shape[0], outputs), dtype=torch.float32)
    _product(x, weight, out)
    return out


@opaque("invariant_product", mutates=("out",))
def _product(x: torch.Tensor, weight: torch.Tensor, out: torch.Tensor) -> None:
    if x.is_cpu:
        out.copy_(times_transposed(x.float(), weight.float()))
    elif len(x):
        gpu, k_tiles = jit.gpu_of(x.device), -(-2 * x.shape[1] // K_TILE_BYTES)
        plan = _unsplit_plan(gpu, gpu.wgmma, len(x), len(weight), k_tiles)
        operands = Operands(aligned_rows(x), None, weight)
        launch_product(plan, operands, out[:, None], outputs=len(weight), k_tiles=k_tiles, group_step=(0, k_tiles))


@functools.lru_cache(maxsize=4096)
def _unsplit_plan(gpu: Gpu, wgmma: bool, tokens: int, outputs: int, k_tiles: int) -> Plan:
    if wgmma and fits_resident(tokens, k_tiles):
        return Plan(RESIDENT_BF16, -(-outputs // RESIDENT_BF16_TILE), 1, 0, early_k_tiles(outputs))
    found = candidates(gpu, wgmma, tokens, outputs, k_tiles * K_TILE_BYTES // 2)
    return min((time, plan.product) for time, plan in found if plan.product and plan.parts == 1)[1]
