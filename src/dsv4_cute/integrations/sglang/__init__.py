"""`--moe-runner-backend dsv4_cute`: SGLang's 4-bit experts run on our kernels. docs/sglang.md is the manual.

_settings   the server's settings that are refused
_hooks      what is patched in SGLang
_experts    the quantization method that each expert layer gets, and its calls for each kind of dispatch
_formats    the four checkpoint formats, and which of them a layer has
_weights    loading, packing and reloading one projection
"""

from typing import Any

from dsv4_cute.integrations._serving import hooking_into
from dsv4_cute.ops.common.invariance import enable_batch_invariance

_ROLES_WITHOUT_A_MODEL = ("tokenizer", "detokenizer", "dp_controller")


def activate(server_args: Any, role: str | None) -> None:
    """The entry point calls this in each process of a server that has chosen us, once its settings are final."""
    with hooking_into("sglang"):
        from dsv4_cute.integrations.sglang._settings import check_server, is_deterministic

        check_server(server_args)
        if role not in _ROLES_WITHOUT_A_MODEL:
            from dsv4_cute.integrations.sglang._hooks import hook_experts

            if is_deterministic(server_args):
                enable_batch_invariance()
            hook_experts()
