"""`vllm serve --moe-backend dsv4_cute`. vLLM finds this through an entry point: there is nothing to import or call.

_refusals                     the settings that are refused
_weights, _experts            the routed experts of any model: packing them, and the call
_ops                          the rest of DSV4_CUTE_OPS, for V4: building vLLM's model from our classes, and warm-up
_indexer, _attention,         those classes
_mhc, _linear
_compressor, _step            what the indexer and attention share
"""

import functools
from typing import Any

from dsv4_cute.integrations._serving import chosen_ops, hooking_into, refuse
from dsv4_cute.ops.common.invariance import enable_batch_invariance


def _install(worker: Any, flagged: list[Any]) -> None:
    """Check a worker's settings and hook into its layers. The entry point calls this before the model is made.

    `flagged` are the parts of the worker's config that name us as their MoE backend.
    """
    ops = chosen_ops("vllm", has_flag=bool(flagged))
    if "experts" in ops:
        _install_experts(worker)
    else:
        for part in flagged:
            part.moe_backend = "auto"
    if others := [op for op in ops if op != "experts"]:
        with hooking_into("vllm"):
            from dsv4_cute.integrations.vllm._ops import take_over_ops

            take_over_ops(worker, others)


def _install_experts(worker: Any) -> None:
    with hooking_into("vllm"):
        from vllm import envs

        from dsv4_cute.integrations.vllm._refusals import check_engine
        from dsv4_cute.integrations.vllm._weights import take_over_experts, takeover

        config, load_model = worker.vllm_config, worker.load_model
        check_engine(config)
        if envs.VLLM_BATCH_INVARIANT:
            enable_batch_invariance()
        take_over_experts()
        is_whole_model = config.parallel_config.pipeline_parallel_size == 1  # a stage may have only dense layers
        bypassed = f"{config.model_config.architecture}, whose experts do not use vLLM's MoE backends"

    @functools.wraps(load_model)
    def load_and_check(*args: Any, **kwargs: Any) -> None:
        load_model(*args, **kwargs)
        refuse({bypassed: is_whole_model and not takeover.has_layers})

    worker.load_model = load_and_check
