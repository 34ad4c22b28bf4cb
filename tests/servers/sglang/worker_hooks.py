"""Hooks for the processes of a server that run the model. A hook imports its target, which the others are spared."""

from sglang.srt.plugins.hook_registry import HookRegistry, HookType

WAITING = []


def worker_hook(target, kind):
    return lambda hook: WAITING.append((target, hook, kind)) or hook


def replace(target):
    return worker_hook(target, HookType.REPLACE)


def withdraw(*targets):
    WAITING[:] = [each for each in WAITING if each[0] not in targets]


def _hook_workers(server_args, role, **unused):
    if role == "scheduler":
        while WAITING:
            HookRegistry.register(*WAITING.pop())
        HookRegistry.apply_hooks()


HookRegistry.register("sglang.srt.runtime_context.publish", _hook_workers, HookType.BEFORE)
