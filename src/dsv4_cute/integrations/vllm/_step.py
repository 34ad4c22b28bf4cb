"""What a layer reads of the forward pass that is running."""

from collections.abc import Callable, Hashable
from typing import Any, TypeVar

import torch
from vllm.forward_context import get_forward_context

from _dsv4_cute_plugins import NAME

Value = TypeVar("Value")


def metadata_of(prefix: str) -> Any:
    """For the cache of that name. None in the passes that vLLM runs before there are caches, to measure memory."""
    by_cache = get_forward_context().attn_metadata
    return None if by_cache is None else by_cache[prefix]


def once_a_step(key: Hashable, make: Callable[[], Value]) -> Value:
    """Share small tensors among layers. Each pass has a new context, so a captured graph holds `make`'s launches."""
    made = get_forward_context().additional_kwargs.setdefault(NAME, {})
    if key not in made:
        made[key] = make()
    return made[key]


def pages_of(layer: Any) -> torch.Tensor:
    """A cache as (pages, P, 1, bytes). Not kept, since vLLM binds new tensors after it has captured graphs.

    A captured launch skips the slots past the pages that it saw. That is safe while vLLM captures on views of its
    extensible cache's full capacity.
    """
    return layer.kv_cache.unsqueeze(2)
