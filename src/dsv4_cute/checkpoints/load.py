"""From a checkpoint on disk to one layer's `Experts`."""

import itertools
import os
from collections.abc import Iterable
from pathlib import Path

import torch

from dsv4_cute.checkpoints.activation import read_activation
from dsv4_cute.checkpoints.config import Config, refuse_online_transforms
from dsv4_cute.checkpoints.files import TensorFiles
from dsv4_cute.checkpoints.layouts import find_layer
from dsv4_cute.checks import as_integer
from dsv4_cute.formats.experts import Experts
from dsv4_cute.formats.packed import pack_experts
from dsv4_cute.formats.shards import shard_columns
from dsv4_cute.formats.swiglu import SwiGLU
from dsv4_cute.kernels.grouped_gemm.tiling import MAX_EXPERTS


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
    path, device, layer = Path(path).expanduser(), torch.device(device), as_integer("layer", layer)
    rank, ranks = _check_shard(shard)
    chosen = None if experts is None else _check_experts(experts)
    if swiglu is not None and not isinstance(swiglu, SwiGLU):
        raise TypeError(f"swiglu must be a SwiGLU or None, but is a {type(swiglu).__name__}")

    files, config = TensorFiles(path), Config(path)
    source = find_layer(files, config, layer, chosen[0] if chosen else 0)
    refuse_online_transforms(config)
    swiglu = swiglu or read_activation(config, layer, gpt_oss_tensors=source.is_stacked)
    if chosen is None and source.count > MAX_EXPERTS:
        raise ValueError(
            f"layer {layer} of {path} has {source.count} experts, and one Experts holds at most {MAX_EXPERTS}: "
            "choose some with experts="
        )
    chosen = chosen or list(range(source.count))
    if max(chosen) >= source.count:
        raise ValueError(f"experts holds {max(chosen)}, but layer {layer} of {path} has {source.count} experts")
    columns = shard_columns(source.intermediate, source.format, compute, rank, ranks)

    gate_ups = (source.gate_up(expert, columns) for expert in chosen)
    downs = (source.down(expert, columns) for expert in chosen)
    if rank > 0:  # the shards' outputs are summed, so one of them adds the bias
        downs = ((matrix, None) for matrix, _ in downs)
    gate_up, down = (
        pack_experts(pieces, len(chosen), compute=compute, device=device, ids=chosen) for pieces in (gate_ups, downs)
    )
    return Experts(gate_up, down, swiglu)


def _check_shard(shard: tuple[int, int]) -> tuple[int, int]:
    if not isinstance(shard, tuple | list) or len(shard) != 2:
        raise TypeError(f"shard must be (rank, ranks), but is {shard!r}")
    rank, ranks = (as_integer("each of shard", value) for value in shard)
    if not 0 <= rank < ranks:
        raise ValueError(f"shard must be (rank, ranks) with 0 <= rank < ranks, but is {shard!r}")
    return rank, ranks


def _check_experts(experts: Iterable[int]) -> list[int]:
    if not isinstance(experts, Iterable):
        raise TypeError(f"experts must be a list or range of ids, but is {experts!r}")
    chosen = [as_integer("each of experts", expert) for expert in itertools.islice(experts, MAX_EXPERTS + 1)]
    if len(chosen) > MAX_EXPERTS:
        raise ValueError(f"experts must hold at most {MAX_EXPERTS} ids, but holds more")
    if not chosen or min(chosen) < 0:
        raise ValueError(f"experts must hold at least one id, and none below 0, but is {chosen}")
    return chosen
