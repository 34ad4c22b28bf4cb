"""`run_moe` as a torch module."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, Self

import torch

from dsv4_cute.formats.experts import Experts
from dsv4_cute.formats.packed import PackedWeights, write_update
from dsv4_cute.formats.state import checked_state, state_fields, to_state
from dsv4_cute.ops.common.rows import Rows
from dsv4_cute.ops.moe.api import run_moe

_Conversion = Callable[[torch.Tensor], torch.Tensor]


class MoeLayer(torch.nn.Module):
    """An `nn.Module` around `run_moe`. It shares the memory of `experts`.

    `state_dict()` holds plain codes and scales, `load_state_dict` packs them in place, and `.to(device)` moves the
    layer. Casts such as `.half()` leave it as it is.
    """

    def __init__(self, experts: Experts) -> None:
        super().__init__()
        if not isinstance(experts, Experts):
            raise TypeError(f"experts must be an Experts, but is a {type(experts).__name__}")
        # Not buffers: code that walks a model's buffers would cast the fp32 factors, or save the private layout.
        self.experts = experts

    def forward(self, x: Rows, topk_ids: torch.Tensor, topk_weights: torch.Tensor, **keywords: Any) -> torch.Tensor:
        """`run_moe` with this layer's experts, and with any of its keywords."""
        return run_moe(x, self.experts, topk_ids, topk_weights, **keywords)

    def extra_repr(self) -> str:
        experts = self.experts
        return (
            f"{experts.num_experts} {experts.gate_up._format} experts, hidden_size={experts.hidden_size}, "
            f"intermediate_size={experts.intermediate_size}, compute={experts.compute!r}, {experts.swiglu}"
        )

    def _projections(self) -> dict[str, PackedWeights]:
        return {"gate_up": self.experts.gate_up, "down": self.experts.down}

    def _apply(self, fn: _Conversion, recurse: bool = True) -> Self:
        """torch's one path for `.to`, `.cuda`, `.to_empty`, `.half` and their like."""
        gate_up, down = (_converted(packed, fn) for packed in self._projections().values())
        if gate_up is not self.experts.gate_up or down is not self.experts.down:
            self.experts = replace(self.experts, gate_up=gate_up, down=down)
        return super()._apply(fn, recurse)

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        for name, packed in self._projections().items():
            destination.update({f"{prefix}{name}.{field}": tensor for field, tensor in to_state(packed).items()})

    def _load_from_state_dict(
        self,
        state_dict: dict[str, Any],
        prefix: str,
        local_metadata: dict[str, Any],
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        unknown: list[str] = []  # to torch, which knows only parameters and buffers
        super()._load_from_state_dict(state_dict, prefix, local_metadata, strict, missing_keys, unknown, error_msgs)
        keys = [
            f"{prefix}{name}.{field}" for name, packed in self._projections().items() for field in state_fields(packed)
        ]
        unexpected_keys.extend(key for key in unknown if key not in keys)
        missing = [key for key in keys if key not in state_dict]
        missing_keys.extend(missing)
        if missing == keys:
            return
        try:
            if missing:  # new codes under old scales would be nobody's weights, so `strict=False` cannot allow it
                raise ValueError(f"a MoeLayer's tensors must be loaded together, but {missing[0]} is missing")
            self._load(state_dict, prefix, assign=local_metadata.get("assign_to_params_buffers", False))
        except ValueError as error:
            error_msgs.append(str(error))

    def _load(self, state_dict: dict[str, Any], prefix: str, assign: bool) -> None:
        """Check both projections before writing either."""
        experts = self.experts
        if assign and experts.device.type == "meta":  # no memory to update, so take some where the state is
            device = state_dict[f"{prefix}down.codes"].device
            experts = MoeLayer(experts).to_empty(device=device).experts
        updates = []
        for name, packed in ("gate_up", experts.gate_up), ("down", experts.down):
            state = {field: state_dict[f"{prefix}{name}.{field}"] for field in state_fields(packed)}
            try:
                updates.append((packed, checked_state(packed, state)))
            except (TypeError, ValueError) as error:
                raise ValueError(f"{prefix}{name} cannot be loaded into {packed}: {error}") from error
        for packed, update in updates:
            write_update(packed, update)
        self.experts = experts


def _converted(packed: PackedWeights, convert: _Conversion) -> PackedWeights:
    """The weights wherever `convert` puts a tensor. It sees flat bytes, which casts and memory formats pass over."""
    tensors, numbers = packed._parts()
    target = convert(tensors[0].new_empty(0))
    if target.dtype != torch.uint8:  # `Module.type` casts even bytes
        return packed if target.device == packed.device else packed.to(target.device)
    before = [tensor.view(-1).view(torch.uint8) for tensor in tensors]
    after = [convert(raw) for raw in before]
    if all(new is old for new, old in zip(after, before, strict=True)):
        return packed
    moved = [raw.view(tensor.dtype).view(tensor.shape) for raw, tensor in zip(after, tensors, strict=True)]
    return PackedWeights._from_parts(moved, numbers)
