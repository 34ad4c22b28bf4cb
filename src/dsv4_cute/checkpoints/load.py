"""From a checkpoint on disk to one layer's `Experts`."""

import operator
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch

from dsv4_cute.checkpoints.config import Config
from dsv4_cute.checkpoints.files import TensorFiles
from dsv4_cute.checkpoints.layouts import find_layer
from dsv4_cute.formats.experts import Experts
from dsv4_cute.formats.packed import pack_experts
from dsv4_cute.formats.shards import shard_columns
from dsv4_cute.formats.swiglu import SwiGLU

# These turn the activation into something that `SwiGLU` cannot express, or into one that differs between layers.
_OTHER_ACTIVATION_KEYS = ("limit_after_act", "mlp_gate_softcap", "mlp_up_softcap", "swiglu_limits")


def load_experts(
    path: str | os.PathLike[str],
    layer: int,
    *,
    device: torch.device | str | int,
    compute: str = "bf16",
    experts: Iterable[int] | None = None,
    shard: tuple[int, int] = (0, 1),
    swiglu: SwiGLU | None = None,
) -> Experts:
    """Read and pack one layer's routed experts from a safetensors file or a Hugging Face folder.

    DeepSeek-V4's, ModelOpt's, compressed-tensors' and gpt-oss's formats are told apart by their tensors' names.
    `experts` lists the ids to load, in their local order. `shard=(rank, ranks)` takes a slice of the intermediate
    size, such that the ranks' outputs sum to the layer's. The activation is `swiglu`, or else comes from config.json.
    Only these tensors are read, one expert at a time.
    """
    path, device, layer = Path(path).expanduser(), torch.device(device), _integer("layer", layer)
    rank, ranks = _check_shard(shard)
    chosen = None if experts is None else _check_experts(experts)
    if swiglu is not None and not isinstance(swiglu, SwiGLU):
        raise TypeError(f"swiglu must be a SwiGLU or None, but is a {type(swiglu).__name__}")

    files, config = TensorFiles(path), Config(path)
    source = find_layer(files, config, layer, chosen[0] if chosen else 0)
    _refuse_online_transforms(config)
    swiglu = swiglu or _activation(config)
    chosen = chosen or list(range(source.count))
    if max(chosen) >= source.count:
        raise ValueError(f"experts holds {max(chosen)}, but layer {layer} of {path} has {source.count} experts")
    columns = shard_columns(source.intermediate, source.format, compute, rank, ranks)

    gate_ups = (source.gate_up(expert, columns) for expert in chosen)
    downs = (source.down(expert, columns) for expert in chosen)
    if rank > 0:  # the shards' outputs are summed, so one of them adds the bias
        downs = ((matrix, None) for matrix, _ in downs)
    gate_up, down = (pack_experts(pieces, len(chosen), compute=compute, device=device) for pieces in (gate_ups, downs))
    return Experts(gate_up, down, swiglu)


def _activation(config: Config) -> SwiGLU:
    advice = "pass the activation, for DeepSeek-V4 swiglu=SwiGLU(10.0)"
    if not config.found:
        raise FileNotFoundError(f"{config.file} is missing: {advice}")
    settings = config.settings
    model_type = settings.get("model_type")
    # The defaults are those of the models' own code. DeepSeek writes 0 for no limit.
    limit = config.number("swiglu_limit", {"deepseek_v4": 10.0, "gpt_oss": 7.0}.get(str(model_type))) or None
    alpha = config.number("swiglu_alpha", 1.702 if model_type == "gpt_oss" else None)
    for key in _OTHER_ACTIVATION_KEYS:
        if settings.get(key):
            raise ValueError(f"{config.file} sets {key}, which load_experts cannot honour")
    if alpha is not None:
        return SwiGLU(limit, alpha, 1.0)
    function = settings.get("hidden_activation") or settings.get("hidden_act") or "silu"
    if function not in ("silu", "swish"):
        raise ValueError(f"{config.file} has the activation {function!r}, and the kernels compute only SwiGLU")
    if model_type is None and "swiglu_limit" not in settings:
        raise ValueError(f"{config.file} has no model_type or swiglu_limit: {advice}")
    return SwiGLU(limit)


def _refuse_online_transforms(config: Config) -> None:
    """compressed-tensors can rotate the weights and leave the inverse rotation of the rows to run time."""
    transforms = config.section("quantization_config").get("transform_config") or {}
    for name, group in transforms.get("config_groups", {}).items():
        if any(step.get("location") in ("input", "output") for step in group.get("apply", ())):
            raise ValueError(f"transform_config in {config.file} has {name}, which transforms rows at run time")


def _check_shard(shard: tuple[int, int]) -> tuple[int, int]:
    if not isinstance(shard, tuple | list) or len(shard) != 2:
        raise TypeError(f"shard must be (rank, ranks), but is {shard!r}")
    rank, ranks = (_integer("each of shard", value) for value in shard)
    if not 0 <= rank < ranks:
        raise ValueError(f"shard must be (rank, ranks) with 0 <= rank < ranks, but is {shard!r}")
    return rank, ranks


def _check_experts(experts: Iterable[int]) -> list[int]:
    if not isinstance(experts, Iterable):
        raise TypeError(f"experts must be a list or range of ids, but is {experts!r}")
    chosen = [_integer("each of experts", expert) for expert in experts]
    if not chosen or min(chosen) < 0:
        raise ValueError(f"experts must hold at least one id, and none below 0, but is {chosen}")
    return chosen


def _integer(name: str, value: Any) -> int:
    # A mask of booleans would otherwise pass for the ids 0 and 1.
    if not isinstance(value, bool) and getattr(value, "dtype", None) != torch.bool:
        try:
            return operator.index(value)
        except TypeError:
            pass
    raise TypeError(f"{name} must be an integer, but is {value!r}")
