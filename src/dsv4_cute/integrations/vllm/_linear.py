"""`linear`: V4's FP8 projections. vLLM still creates, shards and loads them, and reduces their results across ranks."""

from typing import Any

import torch
from vllm.model_executor.layers.quantization import fp8
from vllm.model_executor.utils import replace_parameter
from vllm.models.deepseek_v4 import attention
from vllm.models.deepseek_v4.common.ops.fused_inv_rope_fp8_quant import fused_inv_rope_fp8_quant
from vllm.models.deepseek_v4.nvidia import model

from dsv4_cute.formats.fp8_weight import Fp8Weight
from dsv4_cute.formats.swiglu import SwiGLU
from dsv4_cute.formats.tensors import Fp8Tensor
from dsv4_cute.integrations._serving import refuse_for
from dsv4_cute.ops.linear.api import fp8_linear


def _weight_of(layer: Any) -> Fp8Weight:
    """Not kept: during a reload the layer holds temporary tensors, which vLLM then copies to the lasting ones."""
    return Fp8Weight(layer.weight.data, block_scales=layer.weight_scale_inv.data)


class Kernel:
    """What `Fp8LinearMethod` calls once the weights are loaded."""

    def __init__(self, **description: Any) -> None:
        pass

    def input_quant_key(self) -> None:
        """Rows come as bf16: `fp8_linear` rounds them itself."""

    def process_weights_after_loading(self, layer: Any) -> None:
        replace_parameter(layer, "weight_scale_inv", _weight_of(layer).block_scales)  # from E8M0 to fp32, once

    def apply_weights(self, layer: Any, x: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
        # A third axis would mean groups to `fp8_linear`. The draft model has one for its streams.
        y = fp8_linear(x.flatten(0, -2), _weight_of(layer))
        y = y if x.dim() == 2 else y.unflatten(0, x.shape[:-1])
        return y if bias is None else y + bias


def is_ours(module: torch.nn.Module) -> bool:
    return isinstance(getattr(getattr(module, "quant_method", None), "fp8_linear", None), Kernel)


def _require_fp8(layer: Any) -> None:
    refuse_for(["linear"], {f"{layer.prefix}, which is not in FP8": not is_ours(layer)})


class GroupedProjection(attention.DeepseekV4GroupedWoA):
    """`wo_a`."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        _require_fp8(self)

    def project(self, groups: torch.Tensor | Fp8Tensor) -> torch.Tensor:
        """(T, G, K) to (T, G x n)."""
        return fp8_linear(groups, _weight_of(self))

    def grouped_forward(
        self,
        heads: torch.Tensor,
        positions: torch.Tensor,
        rope: torch.Tensor,
        *,
        o_lora_rank: int,
        einsum_recipe: Any,
        tma_aligned_scales: bool,
        **sizes: int,
    ) -> torch.Tensor:
        """After vLLM's own attention, whose heads are still turned. Its kernel turns them back and rounds them."""
        groups = Fp8Tensor(*fused_inv_rope_fp8_quant(heads, positions, rope, **sizes))
        return self.project(groups).unflatten(1, (-1, o_lora_rank))


class SharedExpert(model.DeepseekV4MLP):
    """With SwiGLU inside the first product."""

    def __init__(self, **settings: Any) -> None:
        super().__init__(**settings)
        _require_fp8(self.gate_up_proj)
        self.swiglu = SwiGLU(settings["swiglu_limit"])

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.down_proj(fp8_linear(x, _weight_of(self.gate_up_proj), swiglu=self.swiglu))[0]


REPLACEMENTS = [
    (fp8, "init_fp8_linear_kernel", Kernel),  # `register_linear_kernel` would put ours last, behind all of vLLM's
    (attention, "DeepseekV4GroupedWoA", GroupedProjection),
    (model, "DeepseekV4MLP", SharedExpert),
]
