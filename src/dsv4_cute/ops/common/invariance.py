"""The batch-invariant mode, in which a token's bits depend on no other row. docs/batch_invariance.md describes it.

On a GPU the mode only narrows the choice among the kernels that warm-up lists. A cached plan must take the mode as an
argument, or belong to one mode alone.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, TypeVar, cast

import torch

from dsv4_cute.jit.environment import read_switch

Result = TypeVar("Result", bound=torch.Tensor | tuple[torch.Tensor, ...])

_enabled: bool | None = None  # until the variable is read: reading it takes as long as the cache adds to a launch


def is_batch_invariant() -> bool:
    global _enabled
    if _enabled is None:
        _enabled = read_switch("DSV4_CUTE_BATCH_INVARIANT")
    return _enabled


def enable_batch_invariance() -> None:
    """For the servers' plug-ins: turn the mode on in this process. Graphs captured earlier keep the other mode."""
    global _enabled
    is_batch_invariant()  # a bad value of the variable is an error all the same
    _enabled = True


@contextlib.contextmanager
def batch_invariance(enabled: bool = True) -> Iterator[None]:
    """For checks, tests and benchmarks: set the mode of the whole process for a while."""
    global _enabled
    before, _enabled = _enabled, enabled
    try:
        yield
    finally:
        _enabled = before


def by_rows(function: Callable[..., Result], *tensors: torch.Tensor) -> Result:
    """For references: `function(*tensors)`, which in this mode gets a fresh copy of one row of each at a time.

    torch's order of summing follows a tensor's shape and address, and its vector code rounds `exp` and the like
    differently from the scalar code that finishes a tensor. Identical calls leave it no such choice.
    """
    if not is_batch_invariant() or len(tensors[0]) == 0:
        return function(*tensors)
    results: list[Any] = [
        function(*(row.clone(memory_format=torch.contiguous_format) for row in rows))
        for rows in zip(*(tensor.split(1) for tensor in tensors), strict=True)
    ]
    if isinstance(results[0], torch.Tensor):
        return cast(Result, torch.cat(results))
    return cast(Result, tuple(map(torch.cat, zip(*results, strict=True))))


def times_transposed(rows: torch.Tensor, matrix: torch.Tensor) -> torch.Tensor:
    """For references."""
    return by_rows(lambda some: some @ matrix.T, rows)
