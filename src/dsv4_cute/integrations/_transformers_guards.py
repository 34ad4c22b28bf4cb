"""Private: guards for the ways in which transformers and the backend could disagree without a word.

transformers calls a backend only from a forward pass of the experts. What goes wrong before that, or keeps the call
from coming, can be seen only by wrapping two public methods of `PreTrainedModel`.
"""

import functools
import re
import warnings
from collections.abc import Iterable
from typing import Any

import torch

NAME = "dsv4_cute"
CHANGED_AFTER_PACKING = (
    f"{NAME} has packed these experts and freed their weights, so a change cannot take effect: "
    "make it before the first forward pass, or load the model again"
)
DROPPED_SCALES = (
    "transformers drops the experts' scales under any names but those of DeepSeek-V4's MXFP4 release, "
    "as it does NVFP4's; dsv4_cute.load_experts reads such checkpoints"
)
_WRITES = re.compile(r"(?!requires_grad_|share_memory_)[a-z]\w*[a-z\d]_|__(setitem|getitem|i(true)?div)__")


class FreedWeight(torch.nn.Parameter):
    """An empty stand-in for a weight that has been packed. A write to a plain empty tensor would just be lost."""

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        if args and isinstance(args[0], cls) and _WRITES.fullmatch(func.__name__):  # indexing gives a view to write to
            raise RuntimeError(CHANGED_AFTER_PACKING)
        with torch._C.DisableTorchFunctionSubclass():
            return func(*args, **(kwargs or {}))

    @property
    def data(self) -> torch.Tensor:
        return self

    @data.setter
    def data(self, value: torch.Tensor) -> None:
        # `Module.to` assigns either the tensor itself, or its copy in another type or place.
        if value is self:
            return
        if value.numel() or (value.dtype, value.device) == (self.dtype, self.device):
            raise RuntimeError(CHANGED_AFTER_PACKING)
        torch.Tensor.data.__set__(self, value)  # type: ignore[attr-defined]

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        return FreedWeight, (self.detach(), False)


@functools.cache
def watch_models(model_class: Any) -> None:
    """Wrap `PreTrainedModel`'s methods, once. They act only on models that ask for this backend."""
    choose_backend, load = model_class.get_correct_experts_implementation, model_class.from_pretrained.__func__

    @functools.wraps(choose_backend)
    def get_correct_experts_implementation(model: Any, requested_experts: str | None) -> str:
        # Not yet: the model has no layers, and a quantizer may replace them.
        if requested_experts == NAME and not hasattr(model, "_dsv4_cute_check"):
            model._dsv4_cute_check = model.register_forward_pre_hook(_warn_of_unserved_experts)
        return choose_backend(model, requested_experts)

    @functools.wraps(load)
    def from_pretrained(cls: Any, *arguments: Any, output_loading_info: bool = False, **options: Any) -> Any:
        model, report = load(cls, *arguments, output_loading_info=True, **options)
        _refuse_dropped_scales(model, report["missing_keys"])
        return (model, report) if output_loading_info else model

    model_class.get_correct_experts_implementation = get_correct_experts_implementation
    model_class.from_pretrained = classmethod(from_pretrained)


def _is_served(module: Any) -> bool:
    """`use_experts_implementation`, which makes a class call its backend, also sets `is_concatenated`."""
    return hasattr(module, "is_concatenated") and module.config._experts_implementation == NAME


@torch.compiler.disable
def _warn_of_unserved_experts(model: torch.nn.Module, _arguments: Any) -> None:
    """Runs once, for the outermost model that is called."""
    unserved = set()
    for name, module in model.named_modules():
        if check := vars(module).pop("_dsv4_cute_check", None):
            check.remove()
        if name.rpartition(".")[2] == "experts" and not _is_served(module):
            unserved.add(type(module).__name__)
    if unserved:
        warnings.warn(
            f"{NAME}'s kernels are not in use: transformers runs {' and '.join(sorted(unserved))} "
            f'without regard to experts_implementation="{NAME}"',
            stacklevel=2,
        )


def _refuse_dropped_scales(model: torch.nn.Module, missing_keys: Iterable[str]) -> None:
    """A scale that the checkpoint did not fill is uninitialized memory, for which transformers only logs a line."""
    served = tuple(f"{name}." for name, module in model.named_modules() if _is_served(module))
    for key in sorted(missing_keys):
        if key.startswith(served) and key.endswith("_scale_inv"):
            raise ValueError(f'experts_implementation="{NAME}" cannot run without {key}: {DROPPED_SCALES}')
