"""The four keywords that norm and turn rows on their way into an operation: `eps`, `weight`, `rope` and `positions`."""

from typing import NamedTuple

import torch

from dsv4_cute.checks import INDEX_TYPES, check_tensor
from dsv4_cute.ops.common.invariance import by_rows
from dsv4_cute.ops.common.operands import dense_vector, typed_address
from dsv4_cute.ops.common.rows import check_number
from dsv4_cute.ops.common.views import dense

TURNED = 64  # the last channels of a row
MAX_POSITIONS = 2**31 - 1


def check_norm(x: torch.Tensor, eps: float | None, weight: torch.Tensor | None) -> float:
    """Returns `eps` as the kernels take it, with 0 for no norm."""
    if weight is not None:
        if eps is None:
            raise ValueError("weight belongs to the norm, so it needs eps too")
        check_tensor("weight", weight, (torch.bfloat16, torch.float32), (x.shape[-1],), x.device)
    return 0.0 if eps is None else check_number("eps", eps)


def check_rope(x: torch.Tensor, rope: torch.Tensor | None, positions: torch.Tensor | None) -> None:
    if (rope is None) != (positions is None):
        raise ValueError(f"rope and positions go together, but {'rope' if rope is None else 'positions'} is None")
    if rope is None:
        return
    check_tensor("rope", rope, (torch.float32,), ("length", TURNED), x.device)
    check_tensor("positions", positions, INDEX_TYPES, (x.shape[0],), x.device)
    if not 1 <= rope.shape[0] <= MAX_POSITIONS:
        raise ValueError(f"rope must have from 1 to {MAX_POSITIONS} rows, but has {rope.shape[0]}")
    if x.shape[-1] < TURNED:
        raise ValueError(f"rope turns the last {TURNED} channels, but rows have only {x.shape[-1]}")


class Transform(NamedTuple):
    """Checked keywords."""

    eps: float
    weight: torch.Tensor | None
    rope: torch.Tensor | None
    positions: torch.Tensor | None

    def for_kernel(self) -> "Transform":
        """With tensors that a kernel can read in place. Keep it until the launch, which gets only their addresses."""
        weight, rope = (None if tensor is None else dense(tensor) for tensor in (self.weight, self.rope))
        return Transform(self.eps, weight, rope, dense_vector(self.positions))

    def norm_argument(self) -> tuple[float, int, int]:
        return self.eps, *typed_address(self.weight)

    def rope_argument(self) -> tuple[int, int, int, int]:
        if self.rope is None:
            return 0, 0, 0, 0
        return self.rope.data_ptr(), self.rope.shape[0], *typed_address(self.positions)

    def of_rows(self, rows: slice | torch.Tensor) -> "Transform":
        return self._replace(positions=None if self.positions is None else self.positions[rows])

    def apply(self, x: torch.Tensor) -> torch.Tensor:
        """The reference: (T, ..., D) to fp32, or float64 to float64."""
        x = x.to(torch.promote_types(x.dtype, torch.float32))
        if self.eps:
            x = x * by_rows(lambda rows: torch.rsqrt(rows.square().mean(-1, keepdim=True) + self.eps), x)
        return self.turn(x if self.weight is None else x * self.weight)

    def turn(self, x: torch.Tensor, back: bool = False) -> torch.Tensor:
        if self.rope is None or self.positions is None:
            return x
        angles = self.rope[self.positions.clamp(0, len(self.rope) - 1)]
        cosines, sines = angles.view(len(x), *[1] * (x.dim() - 2), TURNED).chunk(2, dim=-1)
        sines = -sines if back else sines
        a, b = x[..., -TURNED::2], x[..., 1 - TURNED :: 2]
        turned = torch.stack([a * cosines - b * sines, a * sines + b * cosines], dim=-1)
        return torch.cat([x[..., :-TURNED], turned.flatten(-2)], dim=-1)
