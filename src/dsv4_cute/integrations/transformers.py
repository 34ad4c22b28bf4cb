"""An experts backend for transformers.

from dsv4_cute.integrations.transformers import register

register()
model = AutoModelForCausalLM.from_pretrained(path, experts_implementation="dsv4_cute", device_map="cuda")
"""

import functools
from collections.abc import Iterator
from typing import Any, NoReturn

import torch

from dsv4_cute import Experts, Mxfp4Tensor, Nvfp4Tensor, SwiGLU, quantize_mxfp4, quantize_nvfp4, run_moe
from dsv4_cute.formats.packed import LAYOUTS, pack_experts
from dsv4_cute.integrations._transformers_guards import (
    CHANGED_AFTER_PACKING,
    DROPPED_SCALES,
    NAME,
    FreedWeight,
    watch_models,
)

__all__ = ["register"]

_PROJECTIONS = ("gate_up_proj", "down_proj")
_QUANTIZERS: dict[str, Any] = {"nvfp4": quantize_nvfp4, "mxfp4": quantize_mxfp4}
# Weights that are not quantized here are MXFP4, so the modes are those that it has.
_FORMATS_OF_COMPUTE = {
    compute: (None, *(format for format in sorted(_QUANTIZERS) if (format, compute) in LAYOUTS))
    for format, compute in LAYOUTS
    if format == "mxfp4"
}

# A module's flags that the kernels cannot honour, each with the value that they can.
_FIXED_FLAGS = {
    "has_gate": True,
    "has_post_expert_norm": False,
    "activation_scheme": "dynamic",
    "limit_after_act": False,
    "gate_softcap": None,
    "up_softcap": None,
}


def register(*, compute: str = "bf16", quantize: str | None = None) -> None:
    """Make `experts_implementation="dsv4_cute"` available.

    Each experts module is packed in its first forward pass, with the settings registered at that time, and its own
    weights are freed. `compute` is as in `pack_weights`. MXFP4 weights are used exactly, also where transformers
    has dequantized them while loading. Other 16- or 32-bit weights are refused, unless `quantize` is "nvfp4" or
    "mxfp4", which rounds them.
    """
    if compute not in _FORMATS_OF_COMPUTE:
        raise ValueError(f"compute must be {' or '.join(map(repr, _FORMATS_OF_COMPUTE))}, but is {compute!r}")
    if quantize not in _FORMATS_OF_COMPUTE[compute]:
        allowed = " or ".join(map(repr, _FORMATS_OF_COMPUTE[compute]))
        raise ValueError(f"with compute={compute!r}, quantize must be {allowed}, but is {quantize!r}")
    try:
        from transformers import PreTrainedModel
        from transformers.integrations.finegrained_fp8 import ALL_FP8_EXPERTS_FUNCTIONS
        from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS
    except ImportError as error:
        raise ImportError("this needs transformers 5.17 or later: pip install 'dsv4-cute[transformers]'") from error
    # Modules that hold FP4 codes dispatch through the FP8 registry, and dequantized ones through the plain one.
    for registry in (ALL_EXPERTS_FUNCTIONS, ALL_FP8_EXPERTS_FUNCTIONS):
        registry.register(NAME, functools.partial(_forward, compute=compute, quantize=quantize))
    watch_models(PreTrainedModel)


def _forward(
    module: Any,
    hidden_states: torch.Tensor,
    top_k_index: torch.Tensor,
    top_k_weights: torch.Tensor,
    *,
    compute: str,
    quantize: str | None,
) -> torch.Tensor:
    if module.training and torch.is_grad_enabled():
        _refuse(module, "it is in training mode, and there is no backward pass; call model.eval()")
    if not hasattr(module, "_dsv4_cute_experts"):
        _pack(module, compute, quantize)
    _require_unchanged(module)
    rows = hidden_states.bfloat16() if hidden_states.dtype == torch.float32 else hidden_states
    # Under expert parallelism, transformers sends the id num_experts for another rank's expert, which adds zero.
    routed = run_moe(rows, module._dsv4_cute_experts, top_k_index, top_k_weights)
    return routed.to(hidden_states.dtype)


@torch.compiler.disable
@torch.no_grad()
def _pack(module: Any, compute: str, quantize: str | None) -> None:
    for flag, supported in _FIXED_FLAGS.items():
        if getattr(module, flag, supported) != supported:
            _refuse(module, f"it has {flag}={getattr(module, flag)!r}")
    if getattr(getattr(module, "_hf_hook", None), "offload", False):
        _refuse(module, "the device_map offloads it, and packed weights stay on their device")
    count, device = len(module.gate_up_proj), module.gate_up_proj.device
    if device.type == "cuda" and torch.cuda.is_current_stream_capturing():
        raise RuntimeError("the first forward pass packs the experts: run one before capturing a CUDA graph")

    swiglu = _activation(module)
    gate_up, down = (
        pack_experts(_pieces(module, name, quantize), count, compute=compute, device=device) for name in _PROJECTIONS
    )
    module._dsv4_cute_experts = Experts(gate_up, down, swiglu)
    _free_originals(module)


def _require_unchanged(module: Any) -> None:
    """The packed copy cannot follow a new weight or activation. `FreedWeight` refuses changes in place."""
    swiglu = module._dsv4_cute_experts.swiglu
    if _limit_and_alpha(module) != (swiglu.limit, swiglu.alpha if swiglu.up_offset else None):
        raise RuntimeError(CHANGED_AFTER_PACKING)
    for name, stand_in in getattr(module, "_dsv4_cute_stand_ins", {}).items():
        weight = getattr(module, name)
        # A sharded model hands its experts a new view of the stand-in, a plain tensor, for each pass.
        if weight is not stand_in and (weight.numel() or type(weight) is torch.nn.Parameter):
            raise RuntimeError(CHANGED_AFTER_PACKING)


def _limit_and_alpha(module: Any) -> tuple[Any, Any]:
    limit = getattr(module, "limit", getattr(module, "swiglu_limit", None))
    return limit, getattr(module, "swiglu_alpha", getattr(module, "alpha", None))


def _activation(module: Any) -> SwiGLU:
    limit, alpha = _limit_and_alpha(module)
    swiglu = SwiGLU(limit) if alpha is None else SwiGLU(limit, alpha, 1.0)

    # Any model may bring its own `_apply_gate`, so the attributes are only a guess until the function agrees.
    levels = torch.tensor([-300.0, -9.0, -1.5, -0.3, 0.2, 1.0, 4.0, 9.0, 300.0], dtype=torch.float32, device="cpu")
    gate, up = torch.cartesian_prod(levels, levels).unbind(1)
    probe = torch.stack([gate, up], dim=0 if module.is_concatenated else 1).reshape(1, -1)
    if limit is not None:
        gate, up = gate.clamp(max=limit), up.clamp(-limit, limit)
    ours = gate * torch.sigmoid(swiglu.alpha * gate) * (up + swiglu.up_offset)
    if not torch.allclose(module._apply_gate(probe).flatten(), ours, rtol=1e-4, atol=1e-6):
        function = type(getattr(module, "act_fn", None)).__name__
        _refuse(module, f"its _apply_gate (act_fn is {function}) does not compute {swiglu}")
    return swiglu


def _pieces(
    module: Any, name: str, quantize: str | None
) -> Iterator[tuple[Nvfp4Tensor | Mxfp4Tensor, torch.Tensor | None]]:
    """Each expert's (out, in) matrix, with gate rows before up rows, and its bias."""
    interleaved = name == "gate_up_proj" and not module.is_concatenated

    def rows_of(suffix: str, expert: int) -> torch.Tensor:
        rows = getattr(module, name + suffix)[expert]
        rows = rows.t() if module.is_transposed else rows
        return torch.cat([rows[0::2], rows[1::2]]) if interleaved else rows

    weights = getattr(module, name)
    holds_codes = weights.dtype in (torch.int8, torch.uint8, torch.float4_e2m1fn_x2)
    if not holds_codes and weights.element_size() == 1:
        _refuse(module, f"{name} is {weights.dtype}, not 4-bit")
    if holds_codes and getattr(module, f"{name}_scale_inv", None) is None:
        _refuse(module, f"{name} holds codes but no scales: {DROPPED_SCALES}")
    for expert in range(len(weights)):
        matrix: Nvfp4Tensor | Mxfp4Tensor
        values = rows_of("", expert)
        if holds_codes:
            matrix = Mxfp4Tensor(values, _e8m0_scales(module, name, rows_of("_scale_inv", expert)))
            if _looks_unwritten(matrix):
                _refuse(module, f"{name}_scale_inv was never loaded: {DROPPED_SCALES}")
        elif quantize is not None:
            matrix = _QUANTIZERS[quantize](values)
        else:
            # Dequantized MXFP4 quantizes to the same values again; any other weights would be changed.
            matrix = quantize_mxfp4(values)
            if not torch.equal(matrix.dequantize(values.dtype), values):
                _refuse(module, f'{name} does not hold MXFP4 values; register(quantize="nvfp4") would round it')
        yield matrix, rows_of("_bias", expert).float() if module.has_bias else None


def _e8m0_scales(module: Any, name: str, scales: torch.Tensor) -> torch.Tensor:
    """transformers keeps the scales in fp32 unless the config has scale_fmt: ue8m0."""
    if scales.element_size() == 1:
        return scales
    exponents = scales.to(torch.float8_e8m0fnu)
    if not torch.equal(exponents.to(scales.dtype), scales):
        _refuse(module, f"{name}_scale_inv holds scales that are not powers of two, or was not read: {DROPPED_SCALES}")
    return exponents


def _looks_unwritten(matrix: Mxfp4Tensor) -> bool:
    """For a model loaded under another backend: fresh memory reads as scales of 2^-127, which no weight has."""
    has_values = (matrix.codes & 0x77).unflatten(-1, (-1, 16)).amax(-1) != 0
    return bool((has_values & (matrix.scales.view(torch.uint8) == 0)).any())


def _free_originals(module: Any) -> None:
    # Emptied, not deleted: transformers sums the ranks' outputs only while the module has sharded parameters.
    module._dsv4_cute_stand_ins = {}
    for name, parameter in list(module.named_parameters(recurse=False)):
        if name.startswith(_PROJECTIONS):
            shape = (len(parameter), *[0] * (parameter.dim() - 1))
            empty = torch.empty(shape, dtype=parameter.dtype, device=parameter.device)
            module._dsv4_cute_stand_ins[name] = FreedWeight(empty, requires_grad=False)
            setattr(module, name, module._dsv4_cute_stand_ins[name])
    module.register_forward_pre_hook(_refuse_other_backends)
    module.register_state_dict_pre_hook(_refuse_saving)


def _refuse_other_backends(module: Any, _arguments: Any) -> None:
    if module.config._experts_implementation != NAME:
        raise RuntimeError(f"{NAME} has packed these experts and freed their weights: reload to switch backends")


def _refuse_saving(*_arguments: Any) -> None:
    raise RuntimeError(f"{NAME} has packed these experts and freed their weights: save before the first forward pass")


def _refuse(module: Any, reason: str) -> NoReturn:
    raise ValueError(f'experts_implementation="{NAME}" cannot run {type(module).__name__}: {reason}')
