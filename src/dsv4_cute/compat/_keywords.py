"""A second name for an argument: the one that deepseek-v4-nvfp4-kernel uses, where ours differs."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

Result = TypeVar("Result")


def also_named(ours: str, theirs: str) -> Callable[[Callable[..., Result]], Callable[..., Result]]:
    def decorate(function: Callable[..., Result]) -> Callable[..., Result]:
        @functools.wraps(function)
        def call(*arguments: Any, **keywords: Any) -> Result:
            if theirs in keywords:
                if ours in keywords:
                    raise TypeError(f"{ours} and {theirs} are the same argument, but both were given")
                keywords[ours] = keywords.pop(theirs)
            return function(*arguments, **keywords)

        return call

    return decorate
