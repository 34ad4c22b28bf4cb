"""What all of our hooks share: how they patch SGLang, and what they log.

SGLang's own hook registry is not used. It logs a hook that fails and carries on, and it passes over a function that
another plug-in has already hooked: either would leave the server on other kernels than its user asked for.
"""

import functools
import inspect
import logging
from collections.abc import Callable
from typing import Any, TypeVar

from dsv4_cute.ops.common.invariance import is_batch_invariant

Class = TypeVar("Class", bound=type)

logger = logging.getLogger(__package__)
# No one setting bounds a call's rows, which data-parallel attention and DeepEP gather from every rank.
MAX_TOKENS = 2**20


def wrap(owner: type, name: str, hook: Callable[..., None]) -> None:
    """Have the method call `hook`, whose first argument is the method as it was."""
    original = getattr(owner, name)

    @functools.wraps(original)
    def method(*args: Any, **kwargs: Any) -> None:
        hook(original, *args, **kwargs)

    setattr(owner, name, method)


def overriding(ours: Class) -> Class:
    """For a subclass of one of SGLang's. In a version that has renamed a method, ours would never be called."""
    for name, member in vars(ours).items():
        if inspect.isfunction(member):
            getattr(ours.__base__, name)
    return ours


def log_takeover(line: str) -> None:
    logger.info(f"{line}; in the batch-invariant mode" if is_batch_invariant() else line)
