"""Operations as single nodes for `torch.compile`."""

import functools
from collections.abc import Callable
from typing import ParamSpec

import torch

P = ParamSpec("P")


def opaque(name: str, mutates: tuple[str, ...]) -> Callable[[Callable[P, None]], Callable[P, None]]:
    """Make a function one node for `torch.compile`, while eager calls skip the dispatcher's host time.

    The function takes annotated tensors and plain values, and writes its results into those named in `mutates`.
    """

    def decorate(function: Callable[P, None]) -> Callable[P, None]:
        operator = torch.library.custom_op(f"dsv4_cute::{name}", function, mutates_args=mutates)

        @functools.wraps(function)
        def call(*args: P.args, **kwargs: P.kwargs) -> None:
            (operator if torch.compiler.is_compiling() else function)(*args, **kwargs)

        return call

    return decorate
