"""The experts' activation, from config.json.

A wrong activation gives plausible numbers, and models keep inventing keys for theirs. So a key that is unknown here,
but whose name speaks of the activation, is refused.
"""

import math
import re
from collections.abc import Iterator
from typing import Any

from dsv4_cute.checkpoints.config import Config
from dsv4_cute.formats.swiglu import SplitLimitSwiGLU, SwiGLU

_ADVICE = "pass the activation as swiglu=, for DeepSeek-V4 swiglu=SwiGLU(10.0)"
_SILU_NAMES = ("silu", "swish")
_FUNCTION_KEYS = ("hidden_activation", "hidden_act")
_LIMIT_LIST_KEYS = ("expert_swiglu_limit_list", "swiglu_limits")  # Ling's and Step's: one limit for each layer
_KNOWN_KEYS = ("swiglu_limit", "swiglu_alpha", *_FUNCTION_KEYS, *_LIMIT_LIST_KEYS)

# By `Config.family`, the limit and alpha that the model's own code assumes where its config has none.
_DEFAULT_LIMITS = dict.fromkeys(("deepseekv4", "deepseekv41", "glm5next", "hyv4", "hyv4vl"), 10.0)
_DEFAULT_LIMITS |= dict.fromkeys(("gptoss", "minimaxm3vl"), 7.0)
_DEFAULT_ALPHAS = dict.fromkeys(("gptoss", "minimaxm3vl"), 1.702)

# A key's name is split into words, and each of these patterns must match a whole word.
_ACTIVATION = re.compile(r"\w*(glu|silu|gelu|swish)\w*|relu\d?|situ|act|activations?|nonlinearity|clamp\w*|softcap\w*")
_LIMIT = re.compile(r"limits?|clip\w*|cap|clamp\w*|softcap\w*")
_EXPERTS = re.compile("experts?|moe|mlp|ffn|gate|up")
_OTHER_PART = re.compile(
    "shared?|dense|router|routing|attn|attention|qkv?|linear|mamba|kda|gdp|conv|logits?|classifier|pooler|projector|"
    "connector|mm|vision|vt|vit|image|video|audio|dropout|checkpoint(ing)?|quant(ization)?|scheme"
)


def read_activation(config: Config, layer: int, *, gpt_oss_tensors: bool) -> SwiGLU:
    if not config.found:
        raise FileNotFoundError(f"{config.file} is missing: {_ADVICE}")
    settings, family = config.settings, config.family or ""
    if unknown := ", ".join(f"{key} to {value!r:.100}" for key, value in _unknown_settings(settings)):
        raise ValueError(
            f"{config.file} sets {unknown}, which may change the experts' activation, and which "
            f"load_experts does not know. If a SwiGLU can express it, or it does not apply, {_ADVICE}"
        )
    # DeepSeek writes 0 for no limit.
    limit = config.number("swiglu_limit", settings.get("swiglu_limit", _DEFAULT_LIMITS.get(family))) or None
    alpha = config.number("swiglu_alpha", settings.get("swiglu_alpha"))
    alpha = _DEFAULT_ALPHAS.get(family) if alpha is None else alpha

    function = str(next(filter(None, map(settings.get, _FUNCTION_KEYS)), "silu")).lower()
    if function not in _SILU_NAMES and not (alpha is not None and "swiglu" in function):  # MiniMax has "swigluoai"
        raise ValueError(f"{config.file} has the activation {function!r}, and the kernels compute only SwiGLU")
    if alpha is None and gpt_oss_tensors:
        raise ValueError(
            f"these tensors are laid out as gpt-oss's, but model_type in {config.file} is not gpt_oss: "
            "pass the activation, for gpt-oss swiglu=SwiGLU(7.0, 1.702, 1.0)"
        )
    if after_silu := _limit_after_silu(config, layer):
        if limit is not None or alpha is not None:
            raise ValueError(f"{config.file} has both a list of limits and swiglu_limit or swiglu_alpha: {_ADVICE}")
        return SplitLimitSwiGLU(after_silu, gate_limit=_inverse_silu(after_silu))
    if alpha is not None:
        return SwiGLU(limit, alpha, 1.0)
    if not family and "swiglu_limit" not in settings:
        raise ValueError(f"{config.file} has no model_type or swiglu_limit: {_ADVICE}")
    return SwiGLU(limit)


def _unknown_settings(settings: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Those that may change the activation, also inside a section about the experts, such as moe_config."""
    for key, value in settings.items():
        name = prefix + key
        words = re.findall("[a-z0-9]+", re.sub("(?<=[a-z])(?=[A-Z][a-z])", "_", name).lower())
        activation, limit, experts, other_part = (
            any(map(pattern.fullmatch, words)) for pattern in (_ACTIVATION, _LIMIT, _EXPERTS, _OTHER_PART)
        )
        if name in _KNOWN_KEYS or other_part:
            continue
        if isinstance(value, dict) and experts and not activation:
            yield from _unknown_settings(value, f"{name}.")
        elif (activation or (limit and (experts or len(words) == 1))) and not _changes_nothing(value, is_limit=limit):
            yield name, value


def _changes_nothing(value: Any, *, is_limit: bool) -> bool:
    if isinstance(value, list):
        return all(_changes_nothing(item, is_limit=is_limit) for item in value)
    # A limit of 0 is off, but a gain or an offset of 0 is a value like any other.
    return value is None or value is False or str(value).lower() in _SILU_NAMES or (is_limit and value == 0)


def _limit_after_silu(config: Config, layer: int) -> float | None:
    """This layer's L in min(silu(gate), L) * clamp(up, -L, L). 0 and null are no limit."""
    for key in _LIMIT_LIST_KEYS:
        if limits := config.settings.get(key):
            if not isinstance(limits, list) or layer >= len(limits):
                raise config.wrong(key, f"a list with an entry for layer {layer}", limits)
            return config.number(f"{key}[{layer}]", limits[layer])
    return None


def _inverse_silu(value: float) -> float:
    """The gate g at which silu(g) = value > 0. The kernels clamp before SiLU, and clamping there at g is the same."""
    gate = value
    for _ in range(40):  # g = value / sigmoid(g) is a contraction, by at least 3 a step
        gate = value * (1 + math.exp(-gate))
    return gate
