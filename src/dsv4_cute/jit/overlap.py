"""What a kernel may read while the one before it still runs.

With programmatic dependent launch a kernel starts early, and `griddepcontrol_wait` holds it until its predecessor has
ended. Before that wait it may prefetch, but as a rule it can trust nothing that it reads. The exception needs both
kernels. If the predecessor passes its own wait before it lets us start, then every older kernel has ended, and so all
memory is final but for what the predecessor itself writes.

Each side states its half in an `Overlap`, at its launch. Recorded launches are checked against them, and the tests
record every operation, so two launches cannot be reordered or parted unnoticed.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch


class Overlap(NamedTuple):
    """`reads_early` lists what the kernel reads, and trusts, before its wait.

    `writes` may be given only for a kernel that waits before it lets its successor start. It lists all that the
    kernel writes. A None in either list stands for an absent tensor.
    """

    reads_early: Sequence[torch.Tensor | None] = ()
    writes: Sequence[torch.Tensor | None] | None = None


class BrokenPromise(AssertionError):
    """A launch reads early what may not be final yet."""


def check_overlap(kernel: str, overlap: Overlap | None, previous: Overlap | None) -> None:
    early = [tensor for tensor in overlap.reads_early if tensor is not None] if overlap else []
    if not early:
        return
    if previous is None or previous.writes is None:
        raise BrokenPromise(f"{kernel} reads before its wait, so it must directly follow a launch that states `writes`")
    if any(_share_bytes(read, written) for read in early for written in previous.writes if written is not None):
        raise BrokenPromise(f"{kernel} reads before its wait what the launch before it writes")


def _share_bytes(a: torch.Tensor, b: torch.Tensor) -> bool:
    (a_start, a_end), (b_start, b_end) = _extent(a), _extent(b)
    return a.untyped_storage() is b.untyped_storage() and max(a_start, b_start) < min(a_end, b_end)


def _extent(tensor: torch.Tensor) -> tuple[int, int]:
    """The bytes of its storage that a tensor spans."""
    span = 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    first = int(tensor.storage_offset())
    return first * tensor.itemsize, (first + (span if tensor.numel() else 0)) * tensor.itemsize
