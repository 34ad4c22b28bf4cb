"""Planning and launching the expert layer's two kernels for a few tokens, which need no sort."""

import functools

import torch

from dsv4_cute import jit
from dsv4_cute.formats.experts import Experts
from dsv4_cute.formats.packed import LAYOUTS
from dsv4_cute.jit import KernelSpec, Overlap, kernel_spec
from dsv4_cute.kernels.moe.geometry import WEIGHT_TYPES
from dsv4_cute.ops.common.activation import activation_arguments
from dsv4_cute.ops.common.invariance import is_batch_invariant
from dsv4_cute.ops.common.rows import TYPE_NAMES
from dsv4_cute.ops.common.views import dense, flat, has_aligned_rows
from dsv4_cute.ops.grouped_gemm.rows import ROW_TYPES
from dsv4_cute.ops.moe.one_token import Launch, one_token_specs, plan_one_token
from dsv4_cute.ops.moe.permute import expert_ids

MAX_TOKENS = 8  # the N side of one mma.sync
MAX_CHOICES = 8  # two for each of a token's four lanes
MAX_FP8_TOKENS = 2  # each warp quantizes its rows itself, so with more the sorted path is as fast


def plan_small_batch(experts: Experts, x: torch.Tensor, top_k: int, expected_rows: int) -> tuple[Launch, Launch] | None:
    """None if the tokens must be sorted."""
    if len(x) > {"bf16": MAX_TOKENS, "fp4": 0}.get(experts.compute, MAX_FP8_TOKENS) or top_k > MAX_CHOICES:
        return None
    gpu, layout, invariant = jit.gpu_of(x.device), experts.down._layout, is_batch_invariant()
    shapes = experts.gate_up._data.shape, experts.down._data.shape
    if len(x) == 1 and gpu.wgmma and (plan := plan_one_token(gpu, layout, x.dtype, top_k, invariant, *shapes)):
        return plan
    if invariant:  # the other kernels sum in an order of their own, which also follows the other tokens' experts
        return None
    blocks, widest = 2 * gpu.sms, _max_tiles(gpu.wgmma, layout, x.dtype)
    # Narrower strips, where they are so few that each still gets a block of its own.
    tiles = 1 if expected_rows * shapes[0][1] * 4 <= blocks else widest
    first = Launch(_spec("GateUp", layout, x.dtype, tiles), {"blocks": blocks})
    return first, Launch(_spec("Down", layout, x.dtype, widest), {})


def launch_small_batch(
    plan: tuple[Launch, Launch],
    x: torch.Tensor,
    experts: Experts,
    topk_ids: torch.Tensor,
    topk_weights: torch.Tensor,
    expert_map: torch.Tensor | None,
    activations: torch.Tensor,
    out: torch.Tensor,
    add: torch.Tensor | None,
) -> None:
    """`topk_weights` is contiguous, `add` has aligned rows, and `activations` is bf16 scratch space of (slots, I)."""
    gate_up, down, swiglu, device = experts.gate_up, experts.down, experts.swiglu, x.device
    x, ids = x if has_aligned_rows(x) else dense(x), expert_ids(topk_ids, expert_map)
    result = out if has_aligned_rows(out) else out.new_empty(out.shape)
    first, second = plan
    jit.launch(
        first.spec,
        device,
        Overlap(writes=[activations]),
        x=x,
        data=gate_up._data,
        factors=gate_up._factors,
        **ids,
        out=activations,
        **activation_arguments(swiglu),
        **first.arguments,
    )
    jit.launch(
        second.spec,
        device,
        Overlap(reads_early=[ids["ids"], ids["expert_map"], topk_weights, down._data, down._factors]),
        rows=activations,
        data=down._data,
        factors=down._factors,
        **ids,
        topk_weights=flat(topk_weights).view(torch.uint8),
        weight_type=WEIGHT_TYPES.index(TYPE_NAMES[topk_weights.dtype]),
        out=result,
        add=result if add is None else add,
        has_add=int(add is not None),
        **second.arguments,
    )
    if result is not out:
        out.copy_(result)


def small_batch_kernels(arch: str, format: str, compute: str) -> set[KernelSpec]:
    if compute == "fp4":
        return set()
    layout, specs = LAYOUTS[format, compute], set[KernelSpec]()
    for dtype in ROW_TYPES:
        widest = _max_tiles(jit.uses_wgmma(arch), layout, dtype)
        specs |= {
            _spec(name, layout, dtype, tiles) for name, tiles in (("GateUp", 1), ("GateUp", widest), ("Down", widest))
        }
        for in_order in (False, True) if jit.uses_wgmma(arch) else ():
            specs.update(one_token_specs(layout, dtype, in_order) or ())
    return specs


def _max_tiles(hopper: bool, layout: str, dtype: torch.dtype) -> int:
    """In a strip. Two are known to fit the registers only on Hopper, for MXFP4 weights and bf16 rows."""
    return 2 if hopper and layout != "nvfp4" and dtype == torch.bfloat16 else 1


@functools.cache
def _spec(name: str, layout: str, dtype: torch.dtype, tiles: int) -> KernelSpec:
    return kernel_spec(f"moe.small_batch.{name}", layout=layout, dtype=TYPE_NAMES[dtype], tiles=tiles)
