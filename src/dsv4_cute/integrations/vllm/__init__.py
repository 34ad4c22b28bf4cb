"""`vllm serve --moe-backend dsv4_cute`. vLLM finds this through an entry point: there is nothing to import or call."""

import functools
from typing import Any

from dsv4_cute.integrations._serving import hooking_into, refuse


def _install(worker: Any) -> None:
    """Check a worker's settings and hook into its layers. The entry point calls this before the model is made."""
    with hooking_into("vllm"):
        from dsv4_cute.integrations.vllm._refusals import check_engine
        from dsv4_cute.integrations.vllm._weights import take_over_experts, takeover

        config, load_model = worker.vllm_config, worker.load_model
        check_engine(config)
        take_over_experts()
        is_whole_model = config.parallel_config.pipeline_parallel_size == 1  # a stage may have only dense layers
        bypassed = f"{config.model_config.architecture}, whose experts do not use vLLM's MoE backends"

    @functools.wraps(load_model)
    def load_and_check(*args: Any, **kwargs: Any) -> None:
        load_model(*args, **kwargs)
        refuse({bypassed: is_whole_model and not takeover.has_layers})

    worker.load_model = load_and_check
