"""`vllm serve --moe-backend dsv4_cute`. vLLM finds this through an entry point: there is nothing to import or call."""

from typing import Any

from dsv4_cute.integrations._serving import hooking_into


def install(config: Any) -> None:
    """Check a worker's `VllmConfig` and hook into its layers. The entry point calls this before the model is made."""
    with hooking_into("vllm"):
        from dsv4_cute.integrations.vllm._refusals import check_engine
        from dsv4_cute.integrations.vllm._weights import take_over_experts

        check_engine(config)
        take_over_experts()
