"""One projection of a layer's experts, from SGLang's loader to our packed layout, and back for a reload.

SGLang's models write a checkpoint into parameters that they find by name, and then ask each layer to finish. Once a
projection is packed, those parameters stay on the layer but are empty. The first write of a reload *opens* it again:
each expert is unpacked into its own packed bytes, and the parameters become views of those. So a reload takes no second
copy of the weights, what it does not send is kept, and the addresses that graphs have captured never change.
"""

import threading
from collections.abc import Callable
from typing import Any

import torch

from _dsv4_cute_plugins import NAME
from dsv4_cute.formats.packed import PackedWeights, unpack_expert
from dsv4_cute.formats.tensors import Nvfp4Tensor
from dsv4_cute.integrations._serving import Loaded
from dsv4_cute.integrations.sglang._formats import Format

_NAN = 0xFF  # in both types of block scale


class Projection:
    """`stem` is "w13" for gate and up, or "w2" for down. `shape` is (E, N, K)."""

    def __init__(
        self,
        layer: Any,
        stem: str,
        format: Format,
        shape: tuple[int, int, int],
        *,
        bias_type: torch.dtype | None,
        interleaved: bool,
        loader: Callable[..., None],
    ) -> None:
        self._format, self._interleaved, self._sglang_loader = format, interleaved, loader
        self._has_fused_shared_expert = layer.num_fused_shared_experts > 0
        self._packed: PackedWeights | None = None
        self._open_experts = set(range(shape[0]))  # those that are in the checkpoint's layout
        self._opening = threading.Lock()  # some models load from a pool of threads

        count, n, k = shape
        by_matrix = (count, 2 if stem == "w13" else 1)
        # Each part's name, shape and type, and the word by which SGLang's loader knows how to shard it.
        parts = {
            "codes": (format.codes, (count, n, k // 2), format.code_type, None),
            "scales": (format.scales, (count, n, k // format.block), format.scale_type, "group"),
            "global_scales": (format.global_scales, by_matrix, torch.float32, "tensor"),
            "input_scales": (format.input_scales, by_matrix, torch.float32, "tensor"),
            "bias": (None if bias_type is None else "weight_bias", (count, n), bias_type, None),
        }
        self._parameters: dict[str, torch.nn.Parameter] = {}
        self._names, self._shapes = {}, {}
        for part, (name, size, dtype, sharding) in parts.items():
            if name is not None:
                parameter = torch.nn.Parameter(torch.zeros(size, dtype=dtype), requires_grad=False)
                vars(parameter).update(weight_loader=self._load, quant_method=sharding)
                layer.register_parameter(f"{stem}_{name}", parameter)
                self._parameters[part], self._shapes[part] = parameter, size
                self._names[part] = f"{layer.layer_name}.{stem}_{name}"
        self._writes: dict[str, set[tuple[str, int | None]]] = {part: set() for part in self._parameters}
        self._parameters["scales"].view(torch.uint8).fill_(_NAN)  # so that packing refuses an expert that never came

    @property
    def is_open(self) -> bool:
        return bool(self._open_experts)

    def loaded(self, experts: slice = slice(None)) -> Loaded:
        parts = {part: parameter.data[experts] for part, parameter in self._parameters.items()}
        global_scales = parts.get("global_scales")
        if global_scales is not None and self._format.divides:
            global_scales = global_scales.reciprocal()
        return Loaded(parts["codes"], parts["scales"], global_scales, parts.get("bias"), self._interleaved)

    def fill_at_random(self) -> None:
        """For `--load-format dummy`, whose own values include negative scales."""
        self._parameters["codes"].data.view(torch.uint8).random_()
        scale_type = torch.float8_e8m0fnu if self._format.number_format == "mxfp4" else torch.float8_e4m3fn
        self._parameters["scales"].data.view(torch.uint8).fill_(torch.tensor(2.0**-8).to(scale_type).view(torch.uint8))
        if "global_scales" in self._parameters:
            self._parameters["global_scales"].data.fill_(1)

    def check_writes(self) -> None:
        """SGLang's models pass over tensors whose names they do not expect, which would leave zeros here."""
        # A reload may leave out any matrix. But packing mixes codes and block scales, so they must come together.
        first_load = self._packed is None
        needed = [part for part in self._writes if part != "input_scales"] if first_load else ["codes", "scales"]
        sent = set().union(*(self._writes[part] for part in needed))
        for part in needed:
            missing = sent - self._writes[part]
            if missing or (first_load and not sent):
                which = "".join(f" for expert {expert}" for _, expert in sorted(missing)[:1] if expert is not None)
                raise ValueError(f"{NAME} was given no {self._names[part]}{which}")

    def adopt(self, packed: PackedWeights) -> None:
        """End the first load, whose tensors are now in `packed`."""
        self._packed = packed
        self._close()

    def repack(self) -> None:
        """End a reload. If an expert is refused, it and those after it stay open for the load that mends them."""
        assert self._packed is not None
        self.check_writes()
        for expert in sorted(self._open_experts):
            weights, bias = self.loaded(slice(expert, expert + 1)).select(0)
            weights.codes, weights.scales = weights.codes.clone(), weights.scales.clone()  # packing overwrites them
            self._packed.update(weights, experts=[expert], bias=bias)
            self._open_experts.remove(expert)
        self._close()

    def _close(self) -> None:
        self._open_experts.clear()
        for part, parameter in self._parameters.items():
            parameter.data = parameter.new_empty(0)
            self._writes[part].clear()

    def _load(
        self,
        parameter: torch.nn.Parameter,
        tensor: torch.Tensor,
        weight_name: str,
        shard_id: str,
        expert_id: int | None,
    ) -> None:
        """The `weight_loader` of each parameter. SGLang's own does the sharding, and places the experts."""
        (part,) = (part for part, ours in self._parameters.items() if ours is parameter)
        self._check_type(part, tensor)
        with self._opening:
            if len(self._open_experts) < self._shapes["codes"][0]:
                self._open()
        if expert_id is None:  # gpt-oss sends all experts at once, and the last ranks' shards are short
            parameter.data.zero_()
        self._sglang_loader(parameter, tensor, weight_name, shard_id=shard_id, expert_id=expert_id)
        self._writes[part].add((shard_id, expert_id))

    def _check_type(self, part: str, tensor: torch.Tensor) -> None:
        """Between bytes and floats, the loader's copy would convert values where we need the bits."""
        wanted = self._parameters[part].dtype
        if self._has_fused_shared_expert and tensor.dtype == torch.float8_e4m3fn:
            return  # the loader rounds V4's FP8 shared expert to MXFP4
        if tensor.is_floating_point() != wanted.is_floating_point:
            raise ValueError(f"{NAME} needs {self._names[part]} as {wanted}, but was given {tensor.dtype}")

    @torch.inference_mode(False)  # the loader's threads are outside it, and could not write what was made inside
    def _open(self) -> None:
        assert self._packed is not None
        if not self.is_open:
            self._make_room(self._packed)
        for expert in set(range(self._shapes["codes"][0])) - self._open_experts:
            self._unpack(self._packed, expert)
            self._open_experts.add(expert)

    def _make_room(self, packed: PackedWeights) -> None:
        """Codes always fit in their expert's packed bytes. Block scales do too, but for the FP8 modes' 4-bit ones."""
        room = packed._data.flatten(1)
        for part, parameter in self._parameters.items():
            shape = self._shapes[part]
            size = torch.Size(shape[1:]).numel()
            if part in ("codes", "scales") and size <= room.shape[1]:
                parameter.data, room = room[:, :size].view(parameter.dtype).view(shape), room[:, size:]
            else:
                parameter.data = parameter.new_zeros(shape)

    def _unpack(self, packed: PackedWeights, expert: int) -> None:
        weights, bias = unpack_expert(packed, expert)
        rows = {"codes": weights.codes, "scales": weights.scales.view(torch.uint8), "bias": bias}
        for part in rows.keys() & self._parameters.keys():
            values = torch.stack(rows[part].chunk(2), 1).flatten(0, 1) if self._interleaved else rows[part]
            target = self._parameters[part].data[expert]
            (target if part == "bias" else target.view(torch.uint8)).copy_(values)
        if isinstance(weights, Nvfp4Tensor):
            target = self._parameters["global_scales"].data[expert]
            by_matrix = weights.global_scale.view(len(target), -1)[:, 0]
            target.copy_(by_matrix.reciprocal() if self._format.divides else by_matrix)
