"""Packed copies of the caller's weights: made on first use, renewed when they change, and freed with them."""

import threading
import weakref
from collections.abc import Callable, Hashable
from dataclasses import dataclass

import torch

from dsv4_cute.formats.packed import PackedWeights


@dataclass
class _Copy:
    packed: PackedWeights
    watchers: list[weakref.ref[torch.UntypedStorage]]  # each removes this copy when its storage dies
    versions: list[int] | None  # of the sources when they were packed; None once forgotten
    captured: bool = False  # a CUDA graph may hold its address


_copies: dict[Hashable, _Copy] = {}
_packing = threading.Lock()


def packed_copy(sources: tuple[torch.Tensor, ...], how: Hashable, pack: Callable[[], PackedWeights]) -> PackedWeights:
    """What `pack` makes of `sources`. They are known by their memory, so a fresh view of the same weights is a hit."""
    key = (how, *[(id(each.untyped_storage()), each.data_ptr(), each.shape, each.stride()) for each in sources])
    versions = [0 if each.is_inference() else each._version for each in sources]
    device = sources[0].device
    capturing = _is_capturing(device)
    with _packing:
        copy = _copies.get(key)
        if copy is None or copy.versions != versions:
            if capturing:
                raise RuntimeError(
                    "these weights are new or have changed, and cannot be packed during a CUDA graph capture: "
                    "call this function with them once before the capture"
                )
            if copy is None:
                watchers = [weakref.ref(each.untyped_storage(), _remover(key)) for each in sources]
                copy = _copies[key] = _Copy(pack(), watchers, None)
            else:
                _overwrite(copy.packed, pack())
            if device.type == "cuda":
                torch.cuda.current_stream(device).synchronize()  # the next call may be on another stream
            copy.versions = versions
        copy.captured |= capturing
        return copy.packed


def forget_weights() -> None:
    """Have all weights packed again at their next use. Call it after a change that torch's version counter misses.

    Copies are freed now, except those that a CUDA graph has captured: they are renewed in place, at that next use.
    """
    with _packing:
        for key, copy in _copies.copy().items():
            copy.versions = None
            if not copy.captured:
                _copies.pop(key, None)


def _is_capturing(device: torch.device) -> bool:
    if device.type != "cuda":
        return False
    with torch.cuda.device(device):
        return torch.cuda.is_current_stream_capturing()


def _remover(key: Hashable) -> Callable[[object], object]:
    copies = _copies  # a storage may die after this module's names have been cleared, at exit
    return lambda _: copies.pop(key, None)


@torch.inference_mode()  # the only mode that may write to tensors made in either
def _overwrite(old: PackedWeights, new: PackedWeights) -> None:
    """Keep the addresses, so that a captured graph stays valid and sees the new weights."""
    for to, source in zip(old._parts()[0], new._parts()[0], strict=True):
        to.copy_(source)
