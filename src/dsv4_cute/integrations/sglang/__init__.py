"""`--moe-runner-backend dsv4_cute`: SGLang's 4-bit experts run on our kernels. docs/sglang.md is the manual.

_settings       the settings that are refused
_patching       how we patch, and log
_hooks          what is patched in SGLang for the experts
_experts        the quantization method that each expert layer gets, and its calls for each kind of dispatch
_formats        the four checkpoint formats, and which of them a layer has
_weights        loading, packing and reloading one projection
_ops            the rest of DSV4_CUTE_OPS, for V4: giving SGLang's model our classes, and warm-up
_mhc, _linear   those classes
"""

from typing import Any

from _dsv4_cute_plugins import NAME, listed_ops
from dsv4_cute.integrations._serving import chosen_ops, hooking_into
from dsv4_cute.ops.common.invariance import enable_batch_invariance

_ROLES_WITHOUT_A_MODEL = ("tokenizer", "detokenizer", "dp_controller")


def activate(server_args: Any, role: str | None, *, has_flag: bool) -> None:
    """The entry point calls this in each process of a server that has chosen us, once its settings are final."""
    ops = chosen_ops("sglang", has_flag=has_flag)
    if has_flag and "experts" not in ops:  # it is too late to have SGLang choose another backend
        raise ValueError(f"DSV4_CUTE_OPS={listed_ops()} lacks experts: add them, or drop --moe-runner-backend {NAME}")
    others = tuple(op for op in ops if op != "experts")
    with hooking_into("sglang"):
        from dsv4_cute.integrations.sglang._settings import check_server, check_server_for_ops, is_deterministic

        if has_flag:
            check_server(server_args)
        if others:
            check_server_for_ops(server_args, others)
        if role in _ROLES_WITHOUT_A_MODEL:
            return
        if is_deterministic(server_args):
            enable_batch_invariance()
        if has_flag:
            from dsv4_cute.integrations.sglang._hooks import hook_experts

            hook_experts()
        if others:
            from dsv4_cute.integrations.sglang._ops import hook_ops

            hook_ops(others)
