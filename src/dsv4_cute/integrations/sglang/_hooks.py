"""What is patched in SGLang for the experts, in the workers of a server that has chosen us."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

from sglang.srt.layers.moe.ep_moe.layer import DeepEPMoE
from sglang.srt.layers.moe.fused_moe_triton.layer import FusedMoE
from sglang.srt.layers.moe.moe_runner.runner import register_moe_runner_core
from sglang.srt.layers.moe.utils import get_moe_runner_backend
from sglang.srt.layers.quantization.modelopt_quant import ModelOptNvFp4FusedMoEMethod
from sglang.srt.model_executor.model_runner import ModelRunner
from sglang.srt.runtime_context import get_exec

from _dsv4_cute_plugins import NAME
from dsv4_cute.integrations._serving import refuse
from dsv4_cute.integrations.sglang._experts import ExpertMethod, ExpertRunner
from dsv4_cute.integrations.sglang._patching import logger, wrap


@functools.cache
def hook_experts() -> None:
    if "quant_method" not in inspect.signature(FusedMoE.__init__).parameters:
        raise AttributeError("FusedMoE takes no quant_method")
    register_moe_runner_core(NAME, ExpertRunner)
    wrap(FusedMoE, "__init__", _make_layer)
    wrap(DeepEPMoE, "__init__", _make_deepep_layer)
    wrap(ModelOptNvFp4FusedMoEMethod, "__init__", _skip_blackwell_check)
    wrap(ModelRunner, "load_model", _load_model)


def _chosen() -> bool:
    """For the model being built: a draft model has a flag of its own."""
    return get_moe_runner_backend().value == NAME


def _make_layer(init: Callable[..., None], layer: Any, *args: Any, **kwargs: Any) -> None:
    if not _chosen():
        return init(layer, *args, **kwargs)
    own_method = kwargs.pop("quant_method", None)
    refuse({f"experts that their model gives to {type(own_method).__name__}": own_method})
    init(layer, *args, quant_method=ExpertMethod(), **kwargs)
    layer.quant_method.configure_dispatcher(layer)


def _make_deepep_layer(init: Callable[..., None], layer: Any, *args: Any, **kwargs: Any) -> None:
    init(layer, *args, **kwargs)
    if _chosen():
        layer.deprecate_flag = True  # without it, this class bypasses its quantization method


def _skip_blackwell_check(init: Callable[..., None], method: Any, quant_config: Any) -> None:
    """We have SGLang make this method only to learn a layer's format, and on Hopper it refuses to be made."""
    if _chosen():
        method.quant_config = quant_config
    else:
        init(method, quant_config)


def _load_model(load: Callable[..., None], runner: Any) -> None:
    load(runner)
    asked = get_exec().moe.moe_runner_backend == NAME and not runner.is_draft_worker
    methods = (getattr(module, "quant_method", None) for module in runner.model.modules())
    if asked and not any(isinstance(method, ExpertMethod) for method in methods):
        # No refusal, since a pipeline's stage may well have dense layers alone.
        logger.warning(f"{NAME} is not in use: {type(runner.model).__name__} has no FusedMoE layer on this rank")
