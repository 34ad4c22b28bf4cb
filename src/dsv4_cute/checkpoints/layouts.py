"""Where each writer puts an expert's matrices, and the checks that they pass on the way in.

Every writer stores (out, in), packed along in, with unswizzled scales. The tensors' names tell the writers apart:
config.json does not, since a conversion keeps its source's settings.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from dsv4_cute.checkpoints.config import EXPERT_COUNT_KEYS, HIDDEN_KEYS, INTERMEDIATE_KEYS, MAX_EXPERT_COUNT, Config
from dsv4_cute.checkpoints.files import TensorFiles
from dsv4_cute.checks import check_tensor
from dsv4_cute.formats.tensors import MXFP4_BLOCK, NVFP4_BLOCK, Mxfp4Tensor, Nvfp4Tensor

Piece = tuple[Nvfp4Tensor | Mxfp4Tensor, torch.Tensor | None]  # one expert's matrix, and its bias

_EXPERT_TENSOR = re.compile(r"(?P<prefix>(?:.*\.)?layers\.(?P<layer>\d+)\.\w+\.experts\.)(?P<rest>.+)")
_MATRIX_NAMES = (("w1", "w3", "w2"), ("gate_proj", "up_proj", "down_proj"))  # gate, up, down
_ACTIVATION_SCALES = {"input_scale", "input_global_scale"}  # not needed: rows are scaled as they come

_CODE_TYPES = (torch.uint8, torch.int8, torch.float4_e2m1fn_x2)
_SCALE_TYPES = {"nvfp4": (torch.float8_e4m3fn, torch.uint8), "mxfp4": (torch.float8_e8m0fnu, torch.uint8)}
_FLOAT_TYPES = (torch.float32, torch.bfloat16, torch.float16)
_BLOCKS = {"nvfp4": NVFP4_BLOCK, "mxfp4": MXFP4_BLOCK}


@dataclass(frozen=True)
class _Suffixes:
    """The last part of the names of one matrix's tensors."""

    codes: str
    scales: str
    global_scale: str | None = None
    divides: bool = False


# The first whose tensors are all there is the layer's, so NVFP4's three come before MXFP4's two.
_WRITERS = (
    _Suffixes("weight", "weight_scale", "weight_scale_2"),  # ModelOpt
    _Suffixes("weight_packed", "weight_scale", "weight_global_scale", divides=True),  # compressed-tensors, NVFP4
    _Suffixes("weight_packed", "weight_scale"),  # compressed-tensors, MXFP4
    _Suffixes("weight", "scale"),  # DeepSeek-V4
    _Suffixes("weight", "weight_scale"),  # MXFP4 in ModelOpt's and Quark's names
    _Suffixes("weight", "weight_scale_inv"),  # MXFP4 in the names of block FP8, where the scale multiplies too
)


class Layer:
    """One layer's experts. `columns` is a slice of the intermediate size, in whole blocks."""

    format: str
    count: int
    hidden: int
    intermediate: int
    is_stacked = False

    def __init__(self, files: TensorFiles, prefix: str) -> None:
        self._files = files
        self._prefix = prefix

    def gate_up(self, expert: int, columns: range) -> Piece:
        """(2 x columns, H): gate rows, then up rows."""
        raise NotImplementedError

    def down(self, expert: int, columns: range) -> Piece:
        """(H, columns)."""
        raise NotImplementedError

    def _read(self, name: str, dtypes: Sequence[torch.dtype], shape: Sequence[int | str] | None) -> torch.Tensor:
        """In `shape`, a string names a size that is free."""
        tensor = self._files.read(self._prefix + name)
        if tensor.dtype not in dtypes:
            advice = ": these experts are not 4-bit" if dtypes is _CODE_TYPES else ""
            if dtypes is _SCALE_TYPES["mxfp4"] and tensor.dtype == torch.float8_e4m3fn:
                advice = ": that is NVFP4's, whose global scale (weight_scale_2 or weight_global_scale) is missing"
            needed = " or ".join(map(str, dtypes))
            raise ValueError(f"{self._cite(name)} must have dtype {needed}, but has {tensor.dtype}{advice}")
        if shape is not None:
            check_tensor(self._cite(name), tensor, dtypes, shape)
        return tensor.view(torch.uint8) if tensor.element_size() == 1 else tensor

    def _check_scales(self, name: str, expert: int, scales: torch.Tensor) -> None:
        # Compared as bytes. E8M0's NaN is 0xFF; E4M3's are 0x7F and 0xFF, and 0x80 is a harmless minus zero.
        if self.format == "mxfp4" and (scales == 0xFF).any():
            raise ValueError(f"{self._cite(name)} holds a NaN scale for expert {expert}")
        if self.format == "nvfp4" and ((scales == 0x7F) | (scales > 0x80)).any():
            raise ValueError(f"{self._cite(name)} holds a NaN or negative scale for expert {expert}")

    def _checked_bias(self, name: str, expert: int, bias: torch.Tensor) -> torch.Tensor:
        if not bias.isfinite().all():
            raise ValueError(f"{self._cite(name)} holds a NaN or an infinity for expert {expert}")
        return bias.float()

    def _refuse_unknown(self, names: Sequence[str]) -> None:
        # A zero point or a smoothing scale changes what the weights mean, so it cannot be skipped.
        if names:
            raise ValueError(f"{self._cite(names[0])} is no part of a format that load_experts reads")

    def _cite(self, name: str) -> str:
        return self._files.cite(self._prefix + name)


class _SeparateExperts(Layer):
    """DeepSeek-V4, ModelOpt and compressed-tensors: tensors named `EXPERT.MATRIX.SUFFIX`."""

    def __init__(self, files: TensorFiles, prefix: str, names: list[str], config: Config, first: int) -> None:
        super().__init__(files, prefix)
        self._refuse_unknown([name for name in names if not re.fullmatch(r"\d+\.\w+\.\w+", name)])
        ids, matrices, suffixes = zip(*(name.split(".") for name in names), strict=True)
        matrix_names = max(_MATRIX_NAMES, key=lambda triple: len(set(triple) & set(matrices)))
        self._gate, self._up, self._down = matrix_names
        self._suffixes = self._find_writer(set(suffixes), names[0])
        known = {self._suffixes.codes, self._suffixes.scales, self._suffixes.global_scale, "bias", *_ACTIVATION_SCALES}
        self._refuse_unknown([name for name, matrix in zip(names, matrices, strict=True) if matrix not in matrix_names])
        self._refuse_unknown([name for name, suffix in zip(names, suffixes, strict=True) if suffix not in known])
        self._biased = {matrix for matrix, suffix in zip(matrices, suffixes, strict=True) if suffix == "bias"}
        self.format = "nvfp4" if self._suffixes.global_scale else "mxfp4"

        stored = max(map(int, ids)) + 1
        if stored > MAX_EXPERT_COUNT:
            raise ValueError(f"{files.listing} has {prefix}{stored - 1}, but ids must be below {MAX_EXPERT_COUNT}")
        self.count = config.size(*EXPERT_COUNT_KEYS) or stored
        if stored > self.count:
            raise ValueError(f"{files.listing} has {prefix}{stored - 1}, but {config.file} says {self.count} experts")
        # A sample from this rank's own experts: the other ranks' files need not be there.
        sample = self._read(f"{min(first, self.count - 1)}.{self._gate}.{self._suffixes.codes}", _CODE_TYPES, "IH")
        self.intermediate = config.size(*INTERMEDIATE_KEYS) or sample.shape[0]
        self.hidden = config.size(*HIDDEN_KEYS) or 2 * sample.shape[1]

    def gate_up(self, expert: int, columns: range) -> Piece:
        shape = (self.intermediate, self.hidden)
        gate, up = (self._matrix(expert, name, shape, columns, range(self.hidden)) for name in self._halves)
        codes, scales, global_scales = (torch.cat(halves) for halves in zip(gate, up, strict=True))
        bias = None
        if self._biased.intersection(self._halves):
            bias = torch.cat([self._bias(expert, name, self.intermediate, columns) for name in self._halves])
        return self._quantized(codes, scales, global_scales), bias

    def down(self, expert: int, columns: range) -> Piece:
        rows = range(self.hidden)
        matrix = self._matrix(expert, self._down, (self.hidden, self.intermediate), rows, columns)
        bias = self._bias(expert, self._down, self.hidden, rows) if self._down in self._biased else None
        return self._quantized(*matrix), bias

    @property
    def _halves(self) -> tuple[str, str]:
        return self._gate, self._up

    def _find_writer(self, suffixes: set[str], sample: str) -> _Suffixes:
        for writer in _WRITERS:
            if {writer.codes, writer.scales, writer.global_scale} <= suffixes | {None}:
                return writer
        raise ValueError(
            f"{self._cite(sample)} is not in a 4-bit format that load_experts reads (DeepSeek-V4, ModelOpt, "
            f"compressed-tensors or gpt-oss): this layer's experts have only {', '.join(sorted(suffixes))}"
        )

    def _matrix(
        self, expert: int, matrix: str, shape: tuple[int, int], rows: range, columns: range
    ) -> tuple[torch.Tensor, ...]:
        """Codes, scales, and a global scale for each row."""
        block, scales_name = _BLOCKS[self.format], f"{expert}.{matrix}.{self._suffixes.scales}"
        codes = self._read(f"{expert}.{matrix}.{self._suffixes.codes}", _CODE_TYPES, (shape[0], shape[1] // 2))
        scales = self._read(scales_name, _SCALE_TYPES[self.format], (shape[0], shape[1] // block))
        scales = scales[_slice(rows), _slice(columns, block)]
        self._check_scales(scales_name, expert, scales)
        return codes[_slice(rows), _slice(columns, 2)], scales, self._global_scale(expert, matrix).expand(len(rows), 1)

    def _global_scale(self, expert: int, matrix: str) -> torch.Tensor:
        if self._suffixes.global_scale is None:
            return torch.ones((), dtype=torch.float32, device="cpu")
        name = f"{expert}.{matrix}.{self._suffixes.global_scale}"
        stored = self._read(name, _FLOAT_TYPES, None).float()
        if stored.numel() != 1:
            raise ValueError(f"{self._cite(name)} must hold one number, but has shape {tuple(stored.shape)}")
        factor = stored.reciprocal() if self._suffixes.divides else stored
        if not (stored.isfinite() and factor.isfinite() and factor >= 0):
            raise ValueError(f"{self._cite(name)} is {stored.item()}, which cannot be expert {expert}'s global scale")
        return factor.reshape(())

    def _bias(self, expert: int, matrix: str, size: int, rows: range) -> torch.Tensor:
        name = f"{expert}.{matrix}.bias"
        return self._checked_bias(name, expert, self._read(name, _FLOAT_TYPES, (size,))[_slice(rows)])

    def _quantized(self, *fields: torch.Tensor) -> Nvfp4Tensor | Mxfp4Tensor:
        codes, scales, global_scales = fields
        return Nvfp4Tensor(codes, scales, global_scales) if self.format == "nvfp4" else Mxfp4Tensor(codes, scales)


class _StackedExperts(Layer):
    """gpt-oss: one tensor holds all experts, and gate and up alternate row by row."""

    format = "mxfp4"
    is_stacked = True

    def __init__(self, files: TensorFiles, prefix: str, names: list[str], config: Config) -> None:
        super().__init__(files, prefix)
        known = re.compile("(gate_up|down)_proj_(blocks|scales|bias)")
        self._refuse_unknown([name for name in names if not known.fullmatch(name)])
        count, hidden, blocks, _ = self._read("down_proj_blocks", _CODE_TYPES, ("E", "H", "I/32", 16)).shape
        self.count = config.size(*EXPERT_COUNT_KEYS) or count
        self.hidden = config.size(*HIDDEN_KEYS) or hidden
        self.intermediate = config.size(*INTERMEDIATE_KEYS) or blocks * MXFP4_BLOCK
        if (self.count, self.hidden, self.intermediate) != (count, hidden, blocks * MXFP4_BLOCK):
            raise ValueError(
                f"{self._cite('down_proj_blocks')} has {count} experts of {hidden} x {blocks * MXFP4_BLOCK}, "
                f"but {config.file} says {self.count} of {self.hidden} x {self.intermediate}"
            )

    def gate_up(self, expert: int, columns: range) -> Piece:
        gate_rows = 2 * torch.arange(columns.start, columns.stop, device="cpu")
        rows = torch.cat([gate_rows, gate_rows + 1])
        return self._matrix("gate_up_proj", (2 * self.intermediate, self.hidden), expert, rows, range(self.hidden))

    def down(self, expert: int, columns: range) -> Piece:
        return self._matrix("down_proj", (self.hidden, self.intermediate), expert, slice(None), columns)

    def _matrix(
        self, name: str, shape: tuple[int, int], expert: int, rows: torch.Tensor | slice, columns: range
    ) -> Piece:
        grid, blocks = (self.count, shape[0], shape[1] // MXFP4_BLOCK), _slice(columns, MXFP4_BLOCK)
        codes = self._read(f"{name}_blocks", _CODE_TYPES, (*grid, 16))[expert][rows, blocks]
        scales = self._read(f"{name}_scales", _SCALE_TYPES["mxfp4"], grid)[expert][rows, blocks]
        bias = self._read(f"{name}_bias", _FLOAT_TYPES, grid[:2])[expert][rows]
        self._check_scales(f"{name}_scales", expert, scales)
        return Mxfp4Tensor(codes.flatten(1), scales), self._checked_bias(f"{name}_bias", expert, bias)


def find_layer(files: TensorFiles, config: Config, layer: int, first_expert: int) -> Layer:
    """`first_expert` is one that the caller will read."""
    layers: dict[int, dict[str, list[str]]] = {}
    for name in files.locations:
        match = _EXPERT_TENSOR.fullmatch(name)
        if match and "mtp" not in match["prefix"].split("."):  # draft layers count from 0 again
            layers.setdefault(int(match["layer"]), {}).setdefault(match["prefix"], []).append(match["rest"])
    if layer not in layers:
        found = f"only for layers {', '.join(map(str, sorted(layers)))}" if layers else "nor for any other"
        raise ValueError(f"{files.listing} has no experts for layer {layer}, {found}")
    if len(layers[layer]) > 1:
        raise ValueError(f"{files.listing} has experts for layer {layer} under {' and '.join(sorted(layers[layer]))}")

    ((prefix, names),) = layers[layer].items()
    names.sort()
    found_layer: Layer
    if any(name.endswith(("_blocks", "_scales")) and "." not in name for name in names):
        found_layer = _StackedExperts(files, prefix, names, config)
    else:
        found_layer = _SeparateExperts(files, prefix, names, config, first_expert)
    block = _BLOCKS[found_layer.format]
    if found_layer.hidden % block or found_layer.intermediate % block:
        raise ValueError(
            f"the hidden and intermediate sizes of {prefix}* in {files.listing} must be multiples of {block}, "
            f"but are {found_layer.hidden} and {found_layer.intermediate}"
        )
    return found_layer


def _slice(span: range, per_item: int = 1) -> slice:
    return slice(span.start // per_item, span.stop // per_item)
