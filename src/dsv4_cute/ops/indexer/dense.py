"""The indexer over dense keys, for prefill."""

from typing import NamedTuple

import torch

from dsv4_cute import jit
from dsv4_cute.checks import INDEX_TYPES, check_tensor
from dsv4_cute.formats.tensors import Fp8Tensor
from dsv4_cute.jit import KernelSpec, kernel_spec
from dsv4_cute.kernels.indexer.geometry import HEAD_DIM, MAX_KEYS, PAGE_KEYS
from dsv4_cute.ops.common.custom_op import opaque
from dsv4_cute.ops.common.operands import address, result
from dsv4_cute.ops.common.views import dense, has_aligned_rows, is_dense
from dsv4_cute.ops.indexer import reference
from dsv4_cute.ops.indexer.launch import (
    Keys,
    as_int32,
    bytes_if_fp8,
    check_queries,
    launch_scores,
    plan_scores,
    shared_kernels,
    staging_bytes,
)
from dsv4_cute.ops.topk.api import MAX_K, check_k, launch_topk
from dsv4_cute.ops.topk.reference import topk_indices as reference_topk
from dsv4_cute.torch_state import as_bytes

MIN_WORKSPACE_BYTES = 128 * 1024  # one query with all its copies, its winners, and some thousands of scores
_GROUP_ROWS = 8  # with fewer queries in a chunk, the score kernel multiplies padding
_ROUNDING_BYTES = 8192  # torch rounds each of a chunk's small allocations up

_MASK = kernel_spec("indexer.mask.MaskScores")
_CARRY = kernel_spec("indexer.carry.CarryWinners", max_k=MAX_K)


def indexer_scores(
    q: torch.Tensor,
    keys: Fp8Tensor,
    weights: torch.Tensor,
    *,
    starts: torch.Tensor | None = None,
    ends: torch.Tensor | None = None,
    out: torch.Tensor | None = None,
) -> torch.Tensor:
    """score[t, s] = Σ_h weights[t, h] x relu(q[t, h] · keys[s]) as (T, S) fp32, and -inf outside [starts[t], ends[t]).

    q is (T, 32 or 64, 128): E4M3 is used as it is, and bf16 goes through `quantize_fp8`. Keys have one scale each.
    """
    rows = _check(q, keys, weights, starts, ends)
    out = result(out, (rows, keys.shape[0]), torch.float32, q.device)
    _indexer_scores(bytes_if_fp8(q), as_bytes(keys.values), keys.scales, weights, starts, ends, out)
    return out


def indexer_topk(
    q: torch.Tensor,
    keys: Fp8Tensor,
    weights: torch.Tensor,
    k: int,
    *,
    starts: torch.Tensor | None = None,
    ends: torch.Tensor | None = None,
    sorted: bool = False,
    max_workspace_bytes: int = 64 * 2**20,
    out: torch.Tensor | None = None,
) -> torch.Tensor:
    """`topk_indices` of `indexer_scores`, as (T, k) int32, using at most `max_workspace_bytes` beside the result."""
    rows = _check(q, keys, weights, starts, ends)
    check_k(k)
    if not isinstance(max_workspace_bytes, int):
        raise TypeError(f"max_workspace_bytes must be an int, but is a {type(max_workspace_bytes).__name__}")
    if max_workspace_bytes < MIN_WORKSPACE_BYTES:
        raise ValueError(f"max_workspace_bytes must be at least {MIN_WORKSPACE_BYTES}, but is {max_workspace_bytes}")
    out = result(out, (rows, k), torch.int32, q.device)
    values = as_bytes(keys.values)
    _indexer_topk(bytes_if_fp8(q), values, keys.scales, weights, starts, ends, sorted, max_workspace_bytes, out)
    return out


def indexer_kernels(arch: str, heads: int) -> set[KernelSpec]:
    """Every kernel that `indexer_scores` and `indexer_topk` may launch, at any token count."""
    scores = plan_scores(jit.uses_wgmma(arch), heads, None).spec
    return {scores, _MASK, _CARRY} | shared_kernels(arch)


def _check(
    q: torch.Tensor, keys: Fp8Tensor, weights: torch.Tensor, starts: torch.Tensor | None, ends: torch.Tensor | None
) -> int:
    rows = check_queries(q, weights, ("T",))
    if not isinstance(keys, Fp8Tensor):
        raise TypeError(f"keys must be an Fp8Tensor, but is a {type(keys).__name__}")
    check_tensor("keys", keys.values, (torch.float8_e4m3fn,), ("S", HEAD_DIM), q.device)
    if keys.scales.shape[1] != 1:
        raise ValueError(f"keys must have one scale each, but have {keys.scales.shape[1]} (group={keys.group})")
    if keys.shape[0] > MAX_KEYS:
        raise ValueError(f"there may be at most {MAX_KEYS} keys, but there are {keys.shape[0]}")
    for name, bound in ("starts", starts), ("ends", ends):
        if bound is not None:
            check_tensor(name, bound, INDEX_TYPES, (rows,), q.device)
    return rows


@opaque("indexer_scores", mutates=("out",))
def _indexer_scores(
    q: torch.Tensor,
    values: torch.Tensor,
    scales: torch.Tensor,
    weights: torch.Tensor,
    starts: torch.Tensor | None,
    ends: torch.Tensor | None,
    out: torch.Tensor,
) -> None:
    if out.numel() == 0:
        return
    if q.device.type == "cpu":
        out.copy_(reference.indexer_scores(q, values, scales[:, 0], weights, starts, ends))
        return
    scores = out if is_dense(out, 4) else out.new_empty(out.shape)
    _masked_scores(q, _ready_keys(values, scales), weights, scores, _ready_bound(starts), _ready_bound(ends), 0)
    if scores is not out:
        out.copy_(scores)


@opaque("indexer_topk", mutates=("out",))
def _indexer_topk(
    q: torch.Tensor,
    values: torch.Tensor,
    scales: torch.Tensor,
    weights: torch.Tensor,
    starts: torch.Tensor | None,
    ends: torch.Tensor | None,
    sorted: bool,
    budget: int,
    out: torch.Tensor,
) -> None:
    (rows, k), key_count = out.shape, len(values)
    if rows * k == 0 or key_count == 0:
        out.fill_(-1)
        return
    if q.device.type == "cpu":
        step = max(budget // (4 * key_count), 1)
        for part in (slice(first, first + step) for first in range(0, rows, step)):
            low, high = (None if bound is None else bound[part] for bound in (starts, ends))
            scores = reference.indexer_scores(q[part], values, scales[:, 0], weights[part])
            out[part] = reference_topk(scores, k, starts=low, ends=high, sorted=sorted)
        return

    staging = staging_bytes(q, weights) + (0 if is_dense(out, 4) else 4 * k)
    staging += sum(16 for bound in (starts, ends) if bound is not None and not _is_ready(bound))
    chunks = plan_chunks(rows, key_count, k, staging, budget)
    keys = _ready_keys(values, scales)
    workspace = torch.empty(chunks.rows, chunks.row_floats, dtype=torch.float32, device=q.device)

    def select(part: slice) -> None:  # a function, so that one chunk's copies are freed before the next one's are made
        low, high = (None if bound is None else _ready_bound(bound[part]) for bound in (starts, ends))
        target = out[part]
        picks = target if is_dense(target, 4) else target.new_empty(target.shape)
        if chunks.keys < key_count:
            _select_across_chunks(q[part], keys, weights[part], low, high, chunks.keys, workspace[: len(picks)], picks)
        else:
            scores = workspace[: len(picks), :key_count]
            launch_scores(q[part], keys, weights[part], scores, low, high)
            launch_topk(scores, picks, starts=low, ends=high, sorted=sorted, settled_bounds=True)
        if picks is not target:
            target.copy_(picks)

    for first in range(0, rows, chunks.rows):
        select(slice(first, first + chunks.rows))


class Chunks(NamedTuple):
    """The queries and keys that are scored at once, and the length of a row of the workspace."""

    rows: int
    keys: int
    row_floats: int


def plan_chunks(rows: int, key_count: int, k: int, staging: int, budget: int) -> Chunks:
    """Whole rows of scores where a group of them fits; otherwise keys are cut too. `staging` is bytes for each row."""
    row_floats = _round_up(key_count, 4)
    fit = (budget - _ROUNDING_BYTES * (staging > 0)) // (4 * row_floats + staging)
    if fit >= rows:
        return Chunks(rows, key_count, row_floats)
    if fit >= _GROUP_ROWS:
        count = -(-rows // (fit - fit % _GROUP_ROWS))
        return Chunks(_round_up(-(-rows // count), _GROUP_ROWS), key_count, row_floats)
    # A row now also holds the winners' scores, and has k picks beside it. At least half goes to new scores.
    budget, fixed = budget - _ROUNDING_BYTES, staging + 8 * _round_up(k, 4)
    rows = max(min(rows, _GROUP_ROWS, budget // (2 * fixed)), 1)
    keys = min((budget // rows - fixed) // (4 * PAGE_KEYS) * PAGE_KEYS, key_count)
    return Chunks(rows, keys, _round_up(k + keys, 4))


def _select_across_chunks(
    q: torch.Tensor,
    keys: Keys,
    weights: torch.Tensor,
    starts: torch.Tensor | None,
    ends: torch.Tensor | None,
    chunk_keys: int,
    workspace: torch.Tensor,
    winners: torch.Tensor,
) -> None:
    """Each chunk of keys competes with the winners so far, whose scores fill the first k columns of the workspace."""
    assert keys.scales is not None
    k, picks = winners.shape[1], torch.empty_like(winners)
    workspace[:, :k] = -torch.inf
    for first in range(0, len(keys.values), chunk_keys):
        chunk = Keys(keys.values[first : first + chunk_keys], keys.scales[first : first + chunk_keys])
        candidates = workspace[:, : k + len(chunk.values)]
        _masked_scores(q, chunk, weights, candidates[:, k:], starts, ends, first)
        launch_topk(candidates, picks, sorted=True)
        jit.launch(
            _CARRY,
            q.device,
            candidates=candidates,
            picks=picks,
            winners=winners,
            starts=address(starts),
            first_key=first,
        )


def _masked_scores(
    q: torch.Tensor,
    keys: Keys,
    weights: torch.Tensor,
    scores: torch.Tensor,
    starts: torch.Tensor | None,
    ends: torch.Tensor | None,
    first_key: int,
) -> None:
    launch_scores(q, keys, weights, scores, starts, ends, first_key)
    if starts is not None or ends is not None:
        jit.launch(_MASK, q.device, scores=scores, starts=address(starts), ends=address(ends), first_key=first_key)


def _ready_keys(values: torch.Tensor, scales: torch.Tensor) -> Keys:
    if not has_aligned_rows(values):
        values = values.clone(memory_format=torch.contiguous_format)
    return Keys(values, dense(scales[:, 0]))


def _is_ready(bound: torch.Tensor) -> bool:
    return bound.dtype == torch.int32 and bound.is_contiguous()


def _ready_bound(bound: torch.Tensor | None) -> torch.Tensor | None:
    return bound if bound is None or _is_ready(bound) else as_int32(bound).contiguous()


def _round_up(number: int, multiple: int) -> int:
    return -(-number // multiple) * multiple
