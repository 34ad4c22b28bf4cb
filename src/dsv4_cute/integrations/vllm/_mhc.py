"""`mhc`: vLLM's layer and model, with our operations where they call its TileLang functions."""

import types
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from vllm.model_executor.layers.layernorm import RMSNorm
from vllm.models.deepseek_v4.nvidia import model, mtp

from dsv4_cute.kernels.mhc.geometry import STREAMS
from dsv4_cute.ops.mhc.api import mhc_head, mhc_post, mhc_post_pre, mhc_pre

Tensors = tuple[torch.Tensor, ...]


def _mixer(
    fn: torch.Tensor,
    scale: torch.Tensor,
    base: torch.Tensor,
    eps: float,
    hc_eps: float,
    sinkhorn_eps: float,
    post_gain: float,
    iterations: int,
    *,
    norm_weight: torch.Tensor,
    norm_eps: float,
    **tuning: Any,
) -> dict[str, Any]:
    """vLLM's arguments for a block's mix, as ours."""
    if (sinkhorn_eps, post_gain, norm_eps) != (hc_eps, 2, eps):
        raise ValueError(f"mHC needs a gain of 2 and shared epsilons, but got {post_gain}, {sinkhorn_eps}, {norm_eps}")
    tensors = {"fn": fn, "scale": scale, "base": base, "norm_weight": norm_weight}
    return tensors | {"eps": eps, "hc_eps": hc_eps, "sinkhorn_iterations": iterations}


def _pre(streams: torch.Tensor, *args: Any, **kwargs: Any) -> Tensors:
    z, post, comb = mhc_pre(streams, **_mixer(*args, **kwargs))
    return post, comb, z


def _first_pre(embeddings: torch.Tensor, *args: Any, **kwargs: Any) -> Tensors:
    streams = embeddings[:, None].repeat(1, STREAMS, 1)
    return streams, *_pre(streams, *args, **kwargs)


def _post_pre(
    y: torch.Tensor, streams: torch.Tensor, post: torch.Tensor, comb: torch.Tensor, *args: Any, **kwargs: Any
) -> Tensors:
    streams, z, post, comb = mhc_post_pre(y, streams, post, comb, **_mixer(*args, **kwargs))
    return streams, post, comb, z


class LastMix(NamedTuple):
    """The arguments of vLLM's last mix. It passes the result straight to the final norm, which `mhc_head` includes."""

    streams: torch.Tensor
    fn: torch.Tensor
    scale: torch.Tensor
    base: torch.Tensor
    eps: float
    hc_eps: float


class FinalNorm(RMSNorm):
    def forward(self, mix: LastMix) -> torch.Tensor:
        return mhc_head(mix.streams, mix.fn, mix.scale, mix.base, self.weight.data, eps=mix.eps, hc_eps=mix.hc_eps)


def _calling(method: Any, **functions: Callable[..., Any]) -> Callable[..., Any]:
    """A copy of `method` that finds `functions` in place of its module's own, which stay as they are."""
    if missing := functions.keys() - set(method.__code__.co_names):
        raise AttributeError(f"{method.__qualname__} does not call {', '.join(sorted(missing))}")
    names = method.__globals__ | functions
    return types.FunctionType(method.__code__, names, method.__name__, method.__defaults__, method.__closure__)


class DecoderLayer(model.DeepseekV4DecoderLayer):
    forward = _calling(
        model.DeepseekV4DecoderLayer.forward,
        mhc_pre_tilelang=_pre,
        mhc_pre_broadcast_tilelang=_first_pre,
        mhc_fused_post_pre_tilelang=_post_pre,
        mhc_fused_post_pre_tilelang_reuse_residual=_post_pre,
    )


class Model(model.DeepseekV4Model):
    forward = _calling(model.DeepseekV4Model.forward, mhc_post_tilelang=mhc_post, hc_head_fused_kernel_tilelang=LastMix)

    def __init__(self, **settings: Any) -> None:
        super().__init__(**settings)
        if isinstance(self.norm, RMSNorm):  # only a pipeline's last stage has one
            self.norm.__class__ = FinalNorm


def is_ours(module: torch.nn.Module) -> bool:
    return isinstance(module, DecoderLayer)


REPLACEMENTS = [
    (model, "DeepseekV4DecoderLayer", DecoderLayer),
    (mtp, "DeepseekV4DecoderLayer", DecoderLayer),
    (model.DeepseekV4ForCausalLM, "model_cls", Model),
]
