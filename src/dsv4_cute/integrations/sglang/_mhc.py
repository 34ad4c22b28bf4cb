"""`mhc`: the hyper-connections of SGLang's CUDA decoder layer, and the model's last mix.

That layer leaves them to the boundaries between its blocks. A boundary calls the layer's `hc_pre` and `hc_post` where
it needs one half, as at the model's ends, and its read's `update_and_read` where it needs both.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from sglang.srt.layers.layernorm import RMSNorm
from sglang.srt.models import deepseek_v4
from sglang.srt.models import deepseek_v4_boundary as boundary
from sglang.srt.runtime_context import get_spec

from dsv4_cute.integrations.sglang._patching import overriding
from dsv4_cute.ops.mhc.api import mhc_head, mhc_post, mhc_post_pre, mhc_pre


def _numbers(layer: Any) -> dict[str, Any]:
    return {"eps": layer.rms_norm_eps, "hc_eps": layer.hc_eps, "sinkhorn_iterations": layer.hc_sinkhorn_iters}


@overriding
class DecoderLayer(deepseek_v4.DeepseekV4CudaDecoderLayer):
    def hc_pre(self, streams: torch.Tensor, *mixer: torch.Tensor, norm: Any, forward_batch: Any) -> tuple[Any, ...]:
        fn, scale, base = mixer
        return *mhc_pre(streams, fn, scale, base, norm.weight.data, **_numbers(self)), True  # the norm is applied

    def hc_post(self, y: torch.Tensor, streams: torch.Tensor, post: torch.Tensor, comb: torch.Tensor) -> torch.Tensor:
        return mhc_post(y, streams, post, comb)


@overriding
class ReadCall(boundary.HcReadCall):
    def update_and_read(self, update: Any, y: torch.Tensor, state: Any, norm: Any, **unused: Any) -> tuple[Any, Any]:
        fn, scale, base = self._parameters()
        streams, z, post, comb = mhc_post_pre(
            y, state.streams, state.post, state.comb, fn, scale, base, norm.weight.data, **_numbers(self.layer)
        )
        return z, boundary.ReadState(streams, post, comb, call=self.call)


@overriding
class Read(boundary.HcRead):
    def bind(self, batch: Any, call: Any) -> ReadCall:
        return ReadCall(self, batch, call)


@overriding
class Model(deepseek_v4.DeepseekV4Model):
    def hc_head(self, *tensors: torch.Tensor) -> Callable[..., torch.Tensor]:
        """SGLang passes the result straight to the final norm. `mhc_head` includes it, so the norm makes the call."""
        return functools.partial(mhc_head, *tensors, eps=self.norm_eps, hc_eps=self.hc_eps)


@overriding
class FinalNorm(RMSNorm):
    def forward(self, last_mix: Callable[..., torch.Tensor]) -> torch.Tensor:
        return last_mix(self.weight.data)


WHILE_BUILDING = [(boundary, "HcRead", Read)]


def adopt(model: Any) -> int:
    layers = [module for module in model.modules() if type(module) is deepseek_v4.DeepseekV4CudaDecoderLayer]
    for layer in layers:
        layer.__class__ = DecoderLayer
    model.model.__class__ = Model
    if isinstance(model.model.norm, RMSNorm):  # only a pipeline's last stage has one
        model.model.norm.__class__ = FinalNorm
    # SGLang would compile its own kernels as it loads. Only a draft model still needs them.
    model._mhc_prewarmed_at_load = get_spec().speculative_algorithm is None
    return len(layers)
