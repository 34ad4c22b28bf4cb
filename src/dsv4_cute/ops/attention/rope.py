"""The table of RoPE's angles, and the norm and turn as an operation of their own."""

import math

import torch

from dsv4_cute import jit
from dsv4_cute.checks import as_integer, check_tensor
from dsv4_cute.jit import kernel_spec
from dsv4_cute.kernels.attention.geometry import MAX_NORM_WIDTH, NORM_RUN
from dsv4_cute.ops.common.custom_op import opaque
from dsv4_cute.ops.common.operands import aligned_rows, result, rows_to_write, write_back
from dsv4_cute.ops.common.rows import check_matrix_size, check_number
from dsv4_cute.ops.common.transform import TURNED, Transform, check_norm, check_rope

NORM_ROPE = kernel_spec("attention.norm_rope.NormRope")
MAX_TABLE_LENGTH = 2**26
_PAIRS = TURNED // 2
_POSITIONS_AT_ONCE = 2**16  # bounds the float64 scratch


def rope_table(
    length: int,
    theta: float,
    *,
    yarn_factor: float = 1.0,
    original_length: int = 65536,
    beta_fast: float = 32,
    beta_slow: float = 1,
    device: torch.device | str,
) -> torch.Tensor:
    """For each position below `length`, 32 cosines and then 32 sines, in fp32. Make it once, when the model loads.

    Pair i turns by position x theta^(-i / 32). YaRN slows by `yarn_factor` the pairs that make fewer than `beta_slow`
    full turns in `original_length` positions, leaves those that make more than `beta_fast`, and ramps in between.
    """
    length, original_length = as_integer("length", length), as_integer("original_length", original_length)
    if not 1 <= length <= MAX_TABLE_LENGTH:
        raise ValueError(f"length must be from 1 to {MAX_TABLE_LENGTH}, but is {length}")
    if check_number("theta", theta) <= 1:
        raise ValueError(f"theta must be greater than 1, but is {theta}")
    if check_number("yarn_factor", yarn_factor) < 1:
        raise ValueError(f"yarn_factor must be at least 1, but is {yarn_factor}")
    if check_number("beta_fast", beta_fast) < check_number("beta_slow", beta_slow):
        raise ValueError(f"beta_fast must be at least beta_slow, which is {beta_slow}, but is {beta_fast}")
    check_number("original_length", original_length)

    def pair_that_makes(turns: float) -> float:
        return _PAIRS * math.log(original_length / (2 * math.pi * turns), theta)

    low, high = max(math.floor(pair_that_makes(beta_fast)), 0), min(math.ceil(pair_that_makes(beta_slow)), TURNED - 1)
    pairs = torch.arange(_PAIRS, dtype=torch.float64, device=device)
    ramp = ((pairs - low) / max(high - low, 1e-3)).clamp(0, 1)
    frequencies = float(theta) ** (-pairs / _PAIRS) * (1 - ramp * (1 - 1 / yarn_factor))
    table = torch.empty(length, TURNED, dtype=torch.float32, device=device)
    for first in range(0, length, _POSITIONS_AT_ONCE):
        rows = table[first : first + _POSITIONS_AT_ONCE]
        # In fp32 an angle near a million would be off by up to 0.03.
        angles = torch.arange(first, first + len(rows), dtype=torch.float64, device=device)[:, None] * frequencies
        rows[:, :_PAIRS], rows[:, _PAIRS:] = angles.cos(), angles.sin()
    return table


def norm_rope(
    x: torch.Tensor,
    *,
    eps: float | None = None,
    weight: torch.Tensor | None = None,
    rope: torch.Tensor | None = None,
    positions: torch.Tensor | None = None,
    out: torch.Tensor | None = None,
) -> torch.Tensor:
    """Norm and turn bf16 rows, (T, D) or (T, heads, D), in fp32. `out` may be `x`.

    With `eps`: an RMSNorm over D, times `weight` if given. Then, with a `rope_table` and (T,) `positions`: the last 64
    channels turn as adjacent pairs. Positions are clamped to the table.
    """
    check_tensor("x", x, (torch.bfloat16,))
    if x.dim() not in (2, 3) or not 1 <= x.shape[-1] <= MAX_NORM_WIDTH:
        needed = f"(T, D) or (T, heads, D), with D from 1 to {MAX_NORM_WIDTH}"
        raise ValueError(f"x must have shape {needed}, but has {tuple(x.shape)}")
    check_matrix_size("x", x.shape)
    eps = check_norm(x, eps, weight)
    check_rope(x, rope, positions)
    out = result(out, tuple(x.shape), torch.bfloat16, x.device)
    _norm_rope(x, eps, weight, rope, positions, out)
    return out


@opaque("norm_rope", mutates=("out",))
def _norm_rope(
    x: torch.Tensor,
    eps: float,
    weight: torch.Tensor | None,
    rope: torch.Tensor | None,
    positions: torch.Tensor | None,
    out: torch.Tensor,
) -> None:
    if x.numel() == 0:
        return
    if x.is_cpu:
        out.copy_(Transform(eps, weight, rope, positions).apply(x))
        return
    width = x.shape[-1]
    rows = x.reshape(-1, width)
    if padding := -width % NORM_RUN:  # in front, since the turned channels are the last
        rows = torch.nn.functional.pad(rows, (padding, 0))
        weight = None if weight is None else torch.nn.functional.pad(weight, (padding, 0))
    rows, transform = aligned_rows(rows), Transform(eps, weight, rope, positions).for_kernel()
    written = rows if padding else rows_to_write(out, width)
    jit.launch(
        NORM_ROPE,
        x.device,
        x=rows,
        out=written,
        norm=transform.norm_argument(),
        rope=transform.rope_argument(),
        heads=len(rows) // len(x),
        width=width,
    )
    write_back(out, written[:, padding:] if padding else written)
