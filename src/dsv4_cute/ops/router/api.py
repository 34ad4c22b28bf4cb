"""`route_tokens`: the gate's product, and each token's experts and weights."""

import torch

from dsv4_cute.checks import INDEX_TYPES, as_integer, check_tensor
from dsv4_cute.kernels.router.geometry import MAX_EXPERTS, MAX_TOP_K
from dsv4_cute.ops.common.custom_op import opaque
from dsv4_cute.ops.common.rows import check_matrix_size, check_number
from dsv4_cute.ops.router import reference
from dsv4_cute.ops.router.launch import run_router

_BF16 = (torch.bfloat16,)
_MAX_HIDDEN = 2**28  # the kernel counts a row's bytes in 32 bits


def route_tokens(
    x: torch.Tensor,
    gate: torch.Tensor,
    top_k: int,
    *,
    bias: torch.Tensor | None = None,
    table: torch.Tensor | None = None,
    token_ids: torch.Tensor | None = None,
    scale: float = 1.0,
) -> tuple[torch.Tensor, torch.Tensor]:
    """For x (T, H) and gate (E, H): `run_moe`'s topk_ids, int32, and topk_weights, fp32, both (T, top_k).

    With s = sqrt(softplus(x · gate)), the picks are the largest of s + bias, or else row `token_ids[t]` of `table`.
    The weights are the picked s, brought to a sum of `scale`.
    """
    check_tensor("gate", gate, _BF16, ("E", "H"))
    (experts, hidden), device = gate.shape, gate.device
    if not (1 <= experts <= MAX_EXPERTS and 1 <= hidden <= _MAX_HIDDEN):
        raise ValueError(
            f"gate must have shape (E, H) with E from 1 to {MAX_EXPERTS} and H from 1 to {_MAX_HIDDEN}, "
            f"but has {tuple(gate.shape)}"
        )
    check_tensor("x", x, _BF16, ("T", hidden), device)
    check_matrix_size("x", x.shape)
    top_k = as_integer("top_k", top_k)
    if not 1 <= top_k <= min(experts, MAX_TOP_K):
        raise ValueError(f"top_k must be from 1 to {MAX_TOP_K}, and at most the {experts} experts, but is {top_k}")
    if bias is not None:
        check_tensor("bias", bias, (torch.float32,), (experts,), device)
    if table is not None or token_ids is not None:
        _check_table(table, token_ids, x, top_k)
    scale = check_number("scale", scale, allow_zero=True)
    ids, weights = (x.new_empty((x.shape[0], top_k), dtype=dtype) for dtype in (torch.int32, torch.float32))
    _route(x, gate, bias, table, token_ids, ids, weights, scale)
    return ids, weights


def _check_table(table: torch.Tensor | None, token_ids: torch.Tensor | None, x: torch.Tensor, top_k: int) -> None:
    if table is None or token_ids is None:
        raise ValueError(f"table and token_ids go together, but {'table' if table is None else 'token_ids'} is None")
    check_tensor("table", table, INDEX_TYPES, ("vocabulary", top_k), x.device)
    check_tensor("token_ids", token_ids, INDEX_TYPES, (x.shape[0],), x.device)
    check_matrix_size("table", table.shape)
    if table.shape[0] == 0:
        raise ValueError("table must have a row for each token of the vocabulary, but has none")


@opaque("route_tokens", mutates=("ids", "weights"))
def _route(
    x: torch.Tensor,
    gate: torch.Tensor,
    bias: torch.Tensor | None,
    table: torch.Tensor | None,
    token_ids: torch.Tensor | None,
    ids: torch.Tensor,
    weights: torch.Tensor,
    scale: float,
) -> None:
    if x.is_cpu:
        picked, weighted = reference.route_tokens(x, gate, ids.shape[1], bias, table, token_ids, scale)
        ids.copy_(picked)
        weights.copy_(weighted)
    elif len(x):
        run_router(x, gate, bias, table, token_ids, ids, weights, scale)
