"""The weights of one expert layer."""

from dataclasses import dataclass

import torch

from dsv4_cute.formats.packed import PackedWeights
from dsv4_cute.formats.swiglu import SwiGLU


@dataclass(frozen=True, eq=False)
class Experts:
    """This rank's experts: `gate_up` is (E, 2 I, H), gate rows first, and `down` is (E, H, I)."""

    gate_up: PackedWeights
    down: PackedWeights
    swiglu: SwiGLU

    def __post_init__(self) -> None:
        for name, kind in ("gate_up", PackedWeights), ("down", PackedWeights), ("swiglu", SwiGLU):
            if not isinstance(getattr(self, name), kind):
                raise TypeError(f"{name} must be a {kind.__name__}, but is a {type(getattr(self, name)).__name__}")
        experts, outputs, hidden = self.gate_up._sizes
        if self.down._sizes != (experts, hidden, outputs // 2):
            raise ValueError(
                f"down must have shape (E, H, I) = {(experts, hidden, outputs // 2)} to follow gate_up of shape "
                f"(E, 2 I, H) = {tuple(self.gate_up.shape)}, but has {tuple(self.down.shape)}"
            )
        if self.down._format != self.gate_up._format:
            raise ValueError(f"down must be {self.gate_up._format} like gate_up, but is {self.down._format}")
        if self.down.compute != self.compute:
            raise ValueError(f"down must have compute={self.compute!r} like gate_up, but has {self.down.compute!r}")
        if self.down.device != self.device:
            raise ValueError(f"down must be on {self.device} like gate_up, but is on {self.down.device}")

    @property
    def num_experts(self) -> int:
        return self.down._sizes[0]

    @property
    def hidden_size(self) -> int:
        return self.down._sizes[1]

    @property
    def intermediate_size(self) -> int:
        return self.down._sizes[2]

    @property
    def compute(self) -> str:
        return self.gate_up.compute

    @property
    def device(self) -> torch.device:
        return self.gate_up.device

    def to(self, device: torch.device | str) -> "Experts":
        return Experts(self.gate_up.to(device), self.down.to(device), self.swiglu)
