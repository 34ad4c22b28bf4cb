"""Takes over vLLM's FP4 expert layers. vLLM still creates, shards and loads their weights; we pack and run them."""

import functools
from typing import Any, NamedTuple

import torch
from vllm.logger import init_logger
from vllm.model_executor.layers.fused_moe import FusedMoEMethodBase, RoutedExperts
from vllm.model_executor.layers.fused_moe.oracle.base import make_moe_kernel
from vllm.model_executor.layers.quantization.compressed_tensors.compressed_tensors_moe import (
    compressed_tensors_moe_w4a4_nvfp4 as compressed_tensors,
)
from vllm.model_executor.layers.quantization.modelopt import ModelOptNvFp4FusedMoE
from vllm.model_executor.layers.quantization.mxfp4 import GptOssMxfp4MoEMethod, Mxfp4MoEMethod
from vllm.model_executor.layers.quantization.online.requantization import skip_checkpoint_backend_selection
from vllm.model_executor.model_loader.reload import direct as direct_reload

from _dsv4_cute_plugins import NAME
from dsv4_cute.formats.experts import Experts
from dsv4_cute.formats.swiglu import SwiGLU
from dsv4_cute.formats.tensors import MXFP4_BLOCK, NVFP4_BLOCK
from dsv4_cute.integrations import _serving as serving
from dsv4_cute.integrations.vllm._experts import MaskedExperts, TokenExperts, dispatch_quantization
from dsv4_cute.integrations.vllm._refusals import activation_of, check_layer

takeover = serving.Takeover(init_logger(f"vllm.{NAME}").info)  # only loggers under "vllm" reach its log


class Layout(NamedTuple):
    """How one of vLLM's methods keeps a checkpoint. Its parameters are named w13_* (gate and up) and w2_* (down)."""

    format: str
    codes: str = "weight"
    global_scale: str | None = None
    global_scale_divides: bool = False
    is_gpt_oss: bool = False  # gate and up rows alternate, and ranks get whole blocks

    @property
    def block(self) -> int:
        return NVFP4_BLOCK if self.format == "nvfp4" else MXFP4_BLOCK

    def read(self, layer: Any, stem: str) -> serving.Loaded:
        global_scales = getattr(layer, f"{stem}_{self.global_scale}").data if self.global_scale else None
        bias = getattr(layer, f"{stem}_bias", None)
        return serving.Loaded(
            getattr(layer, f"{stem}_{self.codes}").data,
            getattr(layer, f"{stem}_weight_scale").data,
            1 / global_scales if global_scales is not None and self.global_scale_divides else global_scales,
            None if bias is None else bias.data,
            interleaved=self.is_gpt_oss and stem == "w13",
        )


LAYOUTS: dict[type, Layout] = {
    Mxfp4MoEMethod: Layout("mxfp4"),
    GptOssMxfp4MoEMethod: Layout("mxfp4", is_gpt_oss=True),
    ModelOptNvFp4FusedMoE: Layout("nvfp4", global_scale="weight_scale_2"),
    compressed_tensors.CompressedTensorsW4A4Nvfp4MoEMethod: Layout(
        "nvfp4", "weight_packed", "weight_global_scale", global_scale_divides=True
    ),
}


def _layout_of(method: type) -> Layout | None:
    """Models subclass these methods. One that only tunes vLLM's own backends, as V4's does on Hopper, has its parent's
    layout. One that makes, converts or applies its weights differently may compute something else."""
    steps = "create_weights", "process_weights_after_loading", "get_fused_moe_quant_config", "apply"
    for parent, layout in LAYOUTS.items():
        if issubclass(method, parent) and all(getattr(method, step) is getattr(parent, step) for step in steps):
            return layout
    return None


class Method(FusedMoEMethodBase):
    """Mixed into the checkpoint's own method, in place of all that follows loading."""

    is_monolithic = supports_pre_processed_weights = accepts_quantized_input = False
    supports_eplb = True
    layout: Layout
    swiglu: SwiGLU
    experts: Experts | None = None

    def maybe_roundup_sizes(self, hidden: int, intermediate: int, *settings: Any) -> tuple[int, int]:
        hidden, _ = FusedMoEMethodBase.maybe_roundup_sizes(self, hidden, intermediate, *settings)  # for DeepEP
        return hidden, intermediate + -intermediate % self.layout.block

    def create_weights(self, layer: Any, **sizes: Any) -> None:
        super().create_weights(layer, **sizes)
        if self.moe.hidden_dim != self.moe.hidden_dim_unpadded:
            for parameter in _checkpoint_parameters(layer):  # NVFP4's are left uninitialized, and the padding is read
                parameter.data.zero_()

    def get_fused_moe_quant_config(self, layer: Any) -> Any:
        return dispatch_quantization(self.moe, serving.compute_mode(self.layout.format))

    @serving.hooking_into("vllm")
    def process_weights_after_loading(self, layer: Any) -> None:
        """vLLM calls this again after each reload, having given the layer its checkpoint's parameters back."""
        gate_up, down = self.layout.read(layer, "w13"), self.layout.read(layer, "w2")
        if self.experts is None:
            self.experts = serving.pack_layer(gate_up, down, self.swiglu)
            self._prepare_to_run(layer, self.experts)
        else:
            serving.update_layer(self.experts, gate_up, down)
        for parameter in _checkpoint_parameters(layer):
            parameter.data = parameter.data.new_empty(0)
        # The load balancer moves experts by copying rows of the layer's parameters, and skips the empty ones.
        for name, tensor in serving.packed_tensors(self.experts).items():
            layer.register_parameter(name, torch.nn.Parameter(tensor, requires_grad=False))

    def _prepare_to_run(self, layer: Any, experts: Experts) -> None:
        self.moe_quant_config = self.get_fused_moe_quant_config(layer)
        step = MaskedExperts if self.moe.use_batched_activation_format else TokenExperts
        self.moe_kernel = make_moe_kernel(
            self.moe_quant_config, self.moe, step, layer._expert_routing_tables(), experts_kwargs={"experts": experts}
        )
        # vLLM reads the number of experts from the weights that it passes on to that step.
        self._no_weights = torch.empty(experts.num_experts, 0, 0, device=experts.device)
        senders = max(self.moe_kernel.prepare_finalize.num_dispatchers(), self.moe.pcp_size)
        takeover.warm_layer(experts, self.moe.max_num_tokens * senders)

    def apply(
        self, layer: Any, x: torch.Tensor, topk_weights: torch.Tensor, topk_ids: torch.Tensor, **shared_experts: Any
    ) -> torch.Tensor:
        return self.moe_kernel.apply(
            *(x, self._no_weights, self._no_weights, topk_weights, topk_ids),
            activation=layer.activation,
            global_num_experts=layer.global_num_experts,
            expert_map=layer.expert_map,
            apply_router_weight_on_input=False,
            **shared_experts,
        )


def _checkpoint_parameters(layer: Any) -> list[torch.nn.Parameter]:
    return [tensor for name, tensor in layer.named_parameters(recurse=False) if name.startswith(("w13_", "w2_"))]


@functools.cache
def take_over_experts() -> None:
    """Hook into this process's vLLM. Layers that are configured with another backend stay as they are."""
    choose_method, why_not_direct = RoutedExperts._get_quant_method, direct_reload._module_refusal

    def choose_ours(layer: Any, prefix: str, quant_config: Any, moe_config: Any) -> Any:
        if moe_config.moe_backend != NAME:
            return choose_method(layer, prefix, quant_config, moe_config)
        with serving.hooking_into("vllm"):
            with skip_checkpoint_backend_selection():  # which would raise on a name that is not vLLM's own
                method = choose_method(layer, prefix, quant_config, moe_config)
            return _make_ours(method, layer)

    def reload_by_layers(model: torch.nn.Module) -> str | None:
        """A direct reload writes the checkpoint over its old tensors, which we have freed. A reason rules it out."""
        ours = any(isinstance(getattr(module, "quant_method", None), Method) for module in model.modules())
        return NAME if ours else why_not_direct(model)

    RoutedExperts._get_quant_method, direct_reload._module_refusal = choose_ours, reload_by_layers


def _make_ours(method: Any, layer: Any) -> Any:
    theirs: type = type(method)
    foreign = f"{layer.layer_name}, whose experts are not in a known MXFP4 or NVFP4 format ({theirs.__name__})"
    layout = _layout_of(theirs)
    serving.refuse({foreign: layout is None})
    assert layout is not None
    check_layer(layer, serving.compute_mode(layout.format), layout.block, layout.is_gpt_oss)
    method.__class__ = _mixed_with(theirs)
    method.layout, method.swiglu = layout, activation_of(layer, layout.is_gpt_oss)
    takeover.expect_layer()
    return method


@functools.cache
def _mixed_with(theirs: type) -> type:
    return type(theirs.__name__, (Method, theirs), {})  # vLLM's loader branches on the class's name
