"""What makes the body of an operation behave like one of torch's own, on both devices and under `torch.compile`.

A body takes tensors and plain values by position, and writes its results into the tensors named in `mutates`. It learns
nothing of autograd: hand it the caller's tensors as they are, without `detach`.
"""

import functools
import inspect
from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch

from dsv4_cute.torch_state import detached, plain_torch

Body = TypeVar("Body", bound=Callable[..., None])

# `torch.autograd.graph.increment_version` at half its host time. It passes over inference tensors, which have none.
_increment_versions = torch._C._increment_version


def opaque(name: str, mutates: tuple[str, ...]) -> Callable[[Body], Body]:
    """`eager`, and one node for `torch.compile`. Eager calls skip the dispatcher's host time."""

    def decorate(body: Body) -> Body:
        run = eager(mutates)(body)
        operator = torch.library.custom_op(f"dsv4_cute::{name}", run, mutates_args=mutates)

        @functools.wraps(body)
        def call(*arguments: Any) -> None:
            if torch.compiler.is_compiling():
                operator(*_without_gradients(arguments))
            else:
                run(*arguments)

        return cast(Body, call)

    return decorate


def eager(mutates: tuple[str, ...]) -> Callable[[Body], Body]:
    """Shield a body from torch's state, and tell torch what it has written.

    Gradients are cut, with a warning. The mutated tensors' versions rise, although a kernel writes behind torch's back,
    and they may be inference tensors. On the CPU the body runs under `plain_torch`. Tensors are found by the body's
    annotations, so that a call looks at nothing else: this lies on the path of every launch.
    """

    def decorate(body: Body) -> Body:
        parameters = inspect.signature(body).parameters
        types = [parameter.annotation for parameter in parameters.values()]
        tensors = [place for place, type in enumerate(types) if type in (torch.Tensor, torch.Tensor | None)]
        lists = [place for place, type in enumerate(types) if type == list[torch.Tensor]]
        mutated = [list(parameters).index(name) for name in mutates]
        device_place = types.index(torch.Tensor)

        @functools.wraps(body)
        def run(*arguments: Any) -> None:
            # Plain loops: generators would double the host time.
            for place in tensors:
                if (tensor := arguments[place]) is not None and tensor.requires_grad:
                    arguments = _without_gradients(arguments)
            for place in lists:
                for tensor in arguments[place]:
                    if tensor.requires_grad:
                        arguments = _without_gradients(arguments)
                        break
            written, writes_inference_tensor = [], False
            for place in mutated:
                if (tensor := arguments[place]) is not None:
                    written.append(tensor)
                    writes_inference_tensor |= tensor.is_inference()

            # Only in inference mode may torch write to any tensor, as the references and the copies into views must.
            if arguments[device_place].is_cpu:
                with plain_torch(), torch.inference_mode():
                    body(*arguments)
            elif writes_inference_tensor and not torch.is_inference_mode_enabled():
                with torch.inference_mode():
                    body(*arguments)
            else:
                body(*arguments)
            _increment_versions(written)

        return cast(Body, run)

    return decorate


def _without_gradients(arguments: Any) -> Any:
    if type(arguments) in (list, tuple):
        return type(arguments)([_without_gradients(each) for each in arguments])
    return detached(arguments) if isinstance(arguments, torch.Tensor) else arguments
