"""The rest of DSV4_CUTE_OPS: has SGLang's V4 call our operations, and warms their kernels.

SGLang builds its own model, with the names that an operation's module lists in WHILE_BUILDING replaced meanwhile.
Before any weight is read, that module's `adopt` gives the model's parts our subclasses, and counts them. No class of
SGLang's changes, so a draft model keeps SGLang's kernels.
"""

import contextlib
import functools
import importlib
from collections.abc import Callable
from typing import Any
from unittest.mock import patch

from sglang.srt.model_executor.model_runner import ModelRunner

from _dsv4_cute_plugins import NAME
from dsv4_cute.integrations._serving import hooking_into, ops_report, refuse_for, warm_ops
from dsv4_cute.integrations.sglang._patching import MAX_TOKENS, log_takeover, logger, wrap
from dsv4_cute.integrations.sglang._settings import V4, check_model
from dsv4_cute.ops.common.model import Manifest


@functools.cache
def hook_ops(ops: tuple[str, ...]) -> None:
    """`ops` are names from DSV4_CUTE_OPS, other than "experts"."""
    wrap(ModelRunner, "load_model", functools.partial(_load_model, ops))


def _load_model(ops: tuple[str, ...], load: Callable[..., None], runner: Any) -> None:
    if runner.is_draft_worker:
        logger.info(f"{NAME} leaves the draft model's {', '.join(ops)} to SGLang")
        return load(runner)
    with hooking_into("sglang"):
        check_model(runner.model_config, ops)
        model_class = getattr(importlib.import_module("sglang.srt.models.deepseek_v4"), V4)
        hooks = {op: importlib.import_module(f"{__package__}._{op}") for op in ops}
    build, counts = model_class.__init__, dict.fromkeys(ops, 0)

    @functools.wraps(build)
    def build_and_adopt(model: Any, *args: Any, **kwargs: Any) -> None:
        with contextlib.ExitStack() as stack:
            with hooking_into("sglang"):
                for hook in hooks.values():
                    for replacement in hook.WHILE_BUILDING:
                        stack.enter_context(patch.object(*replacement))
            build(model, *args, **kwargs)
        with hooking_into("sglang"):
            counts.update({op: hook.adopt(model) for op, hook in hooks.items()})

    with patch.object(model_class, "__init__", build_and_adopt):
        load(runner)
    bypassed = [op for op in ops if not counts[op]]
    refuse_for(bypassed, {f"{type(runner.model).__name__}, which does not use the layers that it replaces": bypassed})
    sizes = runner.model_config.hf_config
    warmed = warm_ops(ops, Manifest(sizes.hidden_size, streams=sizes.hc_mult, fp8_linear=True), MAX_TOKENS)
    log_takeover(ops_report(counts, warmed))
