"""What `run_moe` and `run_moe_masked` share in taking their arguments."""

import torch

from dsv4_cute.formats.experts import Experts
from dsv4_cute.formats.packed import PackedWeights
from dsv4_cute.formats.swiglu import swiglu_from_numbers, swiglu_numbers

MAX_SLOTS = 2**24  # every block of the sort counts all the ids, which beyond this would take seconds


def check_experts(experts: object) -> None:
    if not isinstance(experts, Experts):
        raise TypeError(f"experts must be an Experts, but is a {type(experts).__name__}")


def check_count(name: str, count: object) -> None:
    if isinstance(count, bool) or not isinstance(count, int | torch.SymInt):
        raise TypeError(f"{name} must be an int, but is a {type(count).__name__}")
    if count < 0:
        raise ValueError(f"{name} must not be negative, but is {count}")


def experts_parts(experts: Experts) -> tuple[list[torch.Tensor], list[int], list[float]]:
    """Tensors and plain numbers, which an opaque function can take."""
    (gate_up, gate_up_numbers), (down, down_numbers) = experts.gate_up._parts(), experts.down._parts()
    return gate_up + down, gate_up_numbers + down_numbers, swiglu_numbers(experts.swiglu)


def experts_from_parts(tensors: list[torch.Tensor], numbers: list[int], activation: list[float]) -> Experts:
    swiglu, half = swiglu_from_numbers(*activation), len(numbers) // 2
    assert swiglu is not None
    gate_up = PackedWeights._from_parts(tensors[:2], numbers[:half])
    return Experts(gate_up, PackedWeights._from_parts(tensors[2:], numbers[half:]), swiglu)
