"""A `SwiGLU` as kernels take it."""

import functools

from dsv4_cute.formats.swiglu import SwiGLU, limits_of


@functools.lru_cache(maxsize=64)
def activation_arguments(swiglu: SwiGLU | None) -> dict[str, float]:
    """The fields of a kernel's `Activation`. Without a SwiGLU they are passed all the same, and not used."""
    swiglu = swiglu or SwiGLU()
    limit, gate_limit = limits_of(swiglu)
    return {
        "limit": limit,
        "gate_limit": gate_limit,
        "alpha": float(swiglu.alpha),
        "up_offset": float(swiglu.up_offset),
    }
