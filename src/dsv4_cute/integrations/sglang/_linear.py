"""`linear`: V4's FP8 projections. SGLang still makes, shards and loads them, and reduces their results across ranks."""

from typing import Any

import torch
from sglang.srt.layers.linear import LinearBase
from sglang.srt.layers.quantization.fp8 import Fp8LinearMethod
from sglang.srt.models import deepseek_v2, deepseek_v4

from dsv4_cute.formats.fp8_weight import Fp8Weight
from dsv4_cute.formats.swiglu import SwiGLU
from dsv4_cute.integrations._serving import refuse_for
from dsv4_cute.integrations.sglang._patching import overriding
from dsv4_cute.ops.linear.api import fp8_linear


def _weight_of(layer: Any) -> Fp8Weight:
    """The layer's own memory, since SGLang holds the scales in fp32. Captured graphs therefore see a weight update."""
    return Fp8Weight(layer.weight.data, block_scales=layer.weight_scale_inv.data)


@overriding
class LinearMethod(Fp8LinearMethod):
    def process_weights_after_loading(self, layer: Any) -> None:
        """We read the checkpoint's layout. On Blackwell SGLang would round the weights again, for DeepGEMM."""

    def apply(self, layer: Any, x: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
        y = fp8_linear(x, _weight_of(layer))
        return y if bias is None else y + bias


@overriding
class Attention(deepseek_v4.MQALayer):
    def _project_wo_a(self, heads: torch.Tensor, *, positions: torch.Tensor, **for_other_chips: Any) -> torch.Tensor:
        """SGLang bypasses this layer's quantization method. Its attention leaves the heads turned."""
        turned = heads[..., -self.qk_rope_head_dim :]
        deepseek_v4.fused_rope_inplace(turned, None, self.freqs_cis, positions=positions, inverse=True)
        groups = heads.flatten(1).unflatten(1, (self.n_local_groups, -1))
        return fp8_linear(groups, _weight_of(self.wo_a)).unflatten(1, (self.n_local_groups, -1))


@overriding
class SharedExpert(deepseek_v2.DeepseekV2MLP):
    def forward(self, x: torch.Tensor, gemm_output_zero_allocator: Any = None) -> torch.Tensor:
        """With SwiGLU inside the first product."""
        return self.down_proj(fp8_linear(x, _weight_of(self.gate_up_proj), swiglu=SwiGLU(self.swiglu_limit)))[0]


# By default SGLang widens `wo_a` to bf16 on Hopper, and gives it packed scales on Blackwell.
WHILE_BUILDING = [(deepseek_v4, "_FP8_WO_A_GEMM", True), (deepseek_v4, "_FP8_WO_A_UE8M0", False)]
_OURS = {ours.__base__: ours for ours in (Attention, SharedExpert)}


def adopt(model: Any) -> int:
    # SGLang keeps `wo_a` in FP8 for just the checkpoints that we can read.
    refuse_for(["linear"], {"projections that are not FP8 in blocks of 128 x 128": not model.wo_a_fp8})
    count = 0
    for name, module in model.named_modules():
        if isinstance(module, LinearBase) and module.quant_config is not None:
            refuse_for(["linear"], {f"{name}, which is not in FP8": type(module.quant_method) is not Fp8LinearMethod})
            module.quant_method = LinearMethod(module.quant_method.quant_config)
            count += 1
        elif type(module) in _OURS:
            module.__class__ = _OURS[type(module)]
    model._setup_fp8_wo_a_scales = lambda is_nextn: None  # after each load, SGLang would lay them out for DeepGEMM
    return count
