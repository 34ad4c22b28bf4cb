"""SGLang's entry point. It adds our name to `--moe-runner-backend`, and waits to see whether the user chose it."""

import pkgutil
import sys
from typing import Any

from _dsv4_cute_plugins import NAME, listed_ops, moved_hooks_message

# Each of SGLang's processes hands its settings to this function before it builds anything. The modules that we hook
# into cannot be imported any earlier: they are slow to load, and read variables that SGLang sets from those settings.
PUBLISH = "sglang.srt.runtime_context.publish"
FLAGS = ("moe_runner_backend", "speculative_moe_runner_backend")


def register() -> None:
    try:
        from sglang.srt.arg_groups.choices import MOE_RUNNER_BACKEND_CHOICES, add_moe_runner_backend_choices
        from sglang.srt.plugins.hook_registry import HookRegistry, HookType

        if NAME not in MOE_RUNNER_BACKEND_CHOICES:
            pkgutil.resolve_name(PUBLISH)  # the registry would only log that it is missing
            HookRegistry.register(PUBLISH, _after_publish, HookType.AFTER)
            add_moe_runner_backend_choices([NAME])
    except Exception as error:
        # The command line is not parsed yet, and SGLang logs a plug-in's Exception and carries on.
        if listed_ops() or any(word.rpartition("=")[2] == NAME for word in sys.argv[1:]):
            raise SystemExit(moved_hooks_message("sglang", error)) from error


def _after_publish(result: object, *arguments: Any, **keywords: Any) -> None:
    """This takes any arguments, so that a version which passes others is not broken by us."""
    settings = [each for each in (*arguments, *keywords.values()) if any(hasattr(each, flag) for flag in FLAGS)]
    flagged = [each for each in settings if any(getattr(each, flag, None) == NAME for flag in FLAGS)]
    if flagged or listed_ops():
        from dsv4_cute.integrations.sglang import activate

        if not settings:
            raise RuntimeError(moved_hooks_message("sglang", TypeError(f"{PUBLISH} is not given the settings")))
        activate((flagged or settings)[0], keywords.get("role"), has_flag=bool(flagged))
