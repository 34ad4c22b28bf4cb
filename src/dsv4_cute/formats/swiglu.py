"""The activation that the grouped GEMM fuses."""

import functools
import math
from dataclasses import dataclass

_FP32_MAX = (2 - 2.0**-23) * 2.0**127


@dataclass(frozen=True)
class SwiGLU:
    """g * sigmoid(alpha * g) * (u + up_offset), where g = min(gate, limit) and u = clamp(up, -limit, limit).

    DeepSeek-V4 is `SwiGLU(10.0)`, and gpt-oss is `SwiGLU(7.0, 1.702, 1.0)`.
    """

    limit: float | None = None
    alpha: float = 1.0
    up_offset: float = 0.0

    def __post_init__(self) -> None:
        if self.limit is not None:
            _check_number("limit", self.limit)
            if not self.limit > 0:
                raise ValueError(f"limit must be positive, or None for no limit, but is {self.limit}")
        for name, value in ("alpha", self.alpha), ("up_offset", self.up_offset):
            _check_number(name, value)
            if not -math.inf < value < math.inf:
                raise ValueError(f"{name} must be finite, but is {value}")


@dataclass(frozen=True)
class SplitLimitSwiGLU(SwiGLU):
    """Private, for a limit that comes after SiLU: the gate has a limit of its own, and `limit` is up's alone."""

    gate_limit: float = math.inf


def limits_of(swiglu: SwiGLU) -> tuple[float, float]:
    """Up's limit and the gate's."""
    limit = math.inf if swiglu.limit is None else float(swiglu.limit)
    return limit, swiglu.gate_limit if isinstance(swiglu, SplitLimitSwiGLU) else limit


def _check_number(name: str, value: object) -> None:
    if isinstance(value, bool) or not isinstance(value, int | float):
        raise TypeError(f"{name} must be a number, but is a {type(value).__name__}")
    if _FP32_MAX < abs(value) < math.inf:
        raise ValueError(f"{name} must be within fp32's range, in which the kernels compute, but is {value}")


def swiglu_numbers(swiglu: SwiGLU | None) -> list[float]:
    """[limit, alpha, up_offset, gate limit], or [] for no activation: the form that an opaque function can take."""
    if swiglu is None:
        return []
    if not isinstance(swiglu, SwiGLU):
        raise TypeError(f"swiglu must be a SwiGLU or None, but is a {type(swiglu).__name__}")
    limit, gate_limit = limits_of(swiglu)
    return [limit, float(swiglu.alpha), float(swiglu.up_offset), gate_limit]


@functools.lru_cache(maxsize=64)
def swiglu_from_numbers(*numbers: float) -> SwiGLU | None:
    return SplitLimitSwiGLU(*numbers) if numbers else None
