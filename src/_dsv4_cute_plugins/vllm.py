"""vLLM's entry point. It touches only modules that every vLLM engine imports anyway."""

import contextlib
import functools
import re
import sys
from collections.abc import Callable
from typing import Any

from _dsv4_cute_plugins import NAME, listed_ops, moved_hooks_message

_FLAG = re.compile(r"moe[-_]backend\W+dsv4[-_]cute\b", re.IGNORECASE)


@functools.cache  # vLLM may load a plug-in more than once
def register() -> None:
    """Make vLLM accept our name as a MoE backend, and hook into each worker that is configured with it."""
    try:
        _hook_into_workers()
        _accept_our_name()
    except Exception as error:  # in whatever way this version differs, it must still serve without us
        _explain_when_chosen(error)


def _hook_into_workers() -> None:
    from vllm.v1.worker.worker_base import WorkerBase

    start = WorkerBase.__init__

    @functools.wraps(start)
    def start_and_hook(worker: Any, *args: Any, **kwargs: Any) -> None:
        start(worker, *args, **kwargs)
        config = getattr(worker, "vllm_config", None)
        parts = (getattr(config, part, None) for part in ("kernel_config", "speculative_config"))
        flagged = [part for part in parts if getattr(part, "moe_backend", None) == NAME]
        if flagged or listed_ops():
            from dsv4_cute.integrations.vllm import _install

            _install(worker, flagged)

    WorkerBase.__init__ = start_and_hook


def _accept_our_name() -> None:
    from vllm.config import kernel, speculative

    def accepting(validate: Callable[..., Any]) -> Callable[..., Any]:
        return lambda *args, **kwargs: None if args[:1] == (NAME,) else validate(*args, **kwargs)

    for module in kernel, speculative:  # the second has imported the function by name
        module.validate_moe_backend = accepting(module.validate_moe_backend)


def _explain_when_chosen(cause: Exception) -> None:
    """Otherwise this version would only say that it does not know our name."""
    if _FLAG.search(" ".join(sys.argv)):  # its parser may refuse the name before there are any EngineArgs
        raise RuntimeError(moved_hooks_message("vllm", cause)) from cause
    with contextlib.suppress(Exception):
        from vllm.engine.arg_utils import EngineArgs

        create = EngineArgs.create_engine_config

        @functools.wraps(create)
        def refuse_or_create(arguments: Any, *args: Any, **kwargs: Any) -> Any:
            if getattr(arguments, "moe_backend", None) == NAME or listed_ops():
                raise RuntimeError(moved_hooks_message("vllm", cause)) from cause
            return create(arguments, *args, **kwargs)

        EngineArgs.create_engine_config = refuse_or_create
