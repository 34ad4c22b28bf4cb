"""Private: keeping the caller's torch settings out of our results.

Autocast and the precision of fp32 products are turned off here. The default device and dtype need no guard, because
every tensor that we create names both; tests/test_torch_state.py holds each public function to all of this.
"""

import contextlib
import threading
import warnings
from collections.abc import Iterator
from typing import Any

import torch


@contextlib.contextmanager
def plain_torch() -> Iterator[None]:
    """torch computes in the types that the code names, and records no gradient. Too slow for a kernel's launch."""
    with torch.no_grad(), torch.autocast("cpu", enabled=False), torch.autocast("cuda", enabled=False), _FULL_PRECISION:
        yield


class _FullPrecision:
    """fp32 products on the CPU stay fp32, where `set_float32_matmul_precision` would let oneDNN round their operands.

    The setting is the whole process's, so the first thread to enter changes it and the last to leave puts it back.
    """

    def __init__(self) -> None:
        self._setting: Any = torch.backends.mkldnn.matmul  # type: ignore[attr-defined]
        self._lock = threading.Lock()
        self._users = 0
        self._lowered_to: str | None = None

    def __enter__(self) -> None:
        with self._lock:
            self._users += 1
            if self._setting.fp32_precision not in ("none", "ieee"):
                self._lowered_to = self._setting.fp32_precision
                self._setting.fp32_precision = "ieee"

    def __exit__(self, *exception: object) -> None:
        with self._lock:
            self._users -= 1
            if self._users == 0 and self._lowered_to is not None:
                # A value that was inherited from `torch.backends.fp32_precision` must go on following it.
                self._setting.fp32_precision = "none"
                if self._setting.fp32_precision != self._lowered_to:
                    self._setting.fp32_precision = self._lowered_to
                self._lowered_to = None


_FULL_PRECISION = _FullPrecision()


def detached(tensor: torch.Tensor) -> torch.Tensor:
    """The tensor without its gradient, and a warning if one was being recorded through it."""
    if not tensor.requires_grad:
        return tensor
    if torch.is_grad_enabled():
        _warn_of_lost_gradient()
    return tensor.detach()


def as_bytes(tensor: torch.Tensor) -> torch.Tensor:
    """A view as uint8, which would by itself drop a gradient in silence."""
    return detached(tensor).view(torch.uint8)


def _warn_of_lost_gradient() -> None:
    # One text from one line, so Python's default filter shows it once a process.
    warnings.warn(
        "dsv4_cute has no backward pass, but was given a tensor that requires a gradient: gradients will leave out "
        "every path through its operations. Run under torch.no_grad() or torch.inference_mode(), or detach the tensor",
        stacklevel=1,
    )


# torch.compile cannot trace a warning, so it runs this function while it traces. This is the mark that
# `torch.compiler.assume_constant_result` sets, without its import of the whole compiler.
_warn_of_lost_gradient._dynamo_marked_constant = True  # type: ignore[attr-defined]
