"""Expert weights as the grouped GEMM reads them. Packing is one-off work at load time, in torch on any device."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch.nn.functional import pad

from dsv4_cute.checks import as_integer, check_tensor
from dsv4_cute.formats import levels as block_levels
from dsv4_cute.formats.fp4_tiles import pack_tiles, unpack_tiles
from dsv4_cute.formats.slabs import pack_k_tiles, unpack_k_tiles
from dsv4_cute.formats.tensors import Mxfp4Tensor, Nvfp4Tensor
from dsv4_cute.kernels.fp4_gemm import layout as fp4_tiles
from dsv4_cute.kernels.grouped_gemm.layout import K_TILE, K_TILE_BYTES, SLAB_COLUMNS
from dsv4_cute.kernels.grouped_gemm.tiling import MAX_EXPERTS
from dsv4_cute.torch_state import plain_torch

Fp4Tensor = Nvfp4Tensor | Mxfp4Tensor

# (format, compute) to the name of a layout.
LAYOUTS = {
    ("nvfp4", "bf16"): "nvfp4",
    ("mxfp4", "bf16"): "mxfp4",
    ("mxfp4", "fp8"): "mxfp4_fp8",
    ("nvfp4", "fp4"): "nvfp4_fp4",
    ("mxfp4", "fp8_fast"): "mxfp4_fp8",  # the same bytes as "fp8": only the rows' scales and the accumulation differ
}
FP8_MODES = ("fp8", "fp8_fast")  # the modes whose weights and rows are multiplied as E4M3
_KINDS = list(LAYOUTS)
# A pickle is marked with its layout's name and revision. Raise the revision with any change to the layout's bytes or to
# their meaning, and have `__setstate__` convert the old one: what it does not know, it refuses.
_REVISIONS = {"nvfp4": 1, "mxfp4": 1, "mxfp4_fp8": 1, "nvfp4_fp4": 1}
_CHUNK_WEIGHTS = 2**26  # packed at a time, which bounds the scratch memory
_FLOATS = (torch.bfloat16, torch.float16, torch.float32)


class PackedWeights:
    """What `pack_weights` returns. The layout is private; a pickle carries a mark of it."""

    def __init__(self, data: torch.Tensor, factors: torch.Tensor, shape: tuple[int, ...], kind: int) -> None:
        self._data = data  # (E, slabs, k-tiles, bytes); with compute="fp4" a slab is a tile, twice as high
        self._factors = factors  # (E, slabs x 32 x [gate factor, gate bias, up factor, up bias])
        self._kind = kind
        self._format, self.compute = _KINDS[kind]
        self._layout = LAYOUTS[self._format, self.compute]
        self.shape = torch.Size(shape)
        self._sizes = (data.shape[0], shape[-2], shape[-1])  # E, N, K, also where `shape` is (N, K)

    @property
    def device(self) -> torch.device:
        return self._data.device

    @property
    def nbytes(self) -> int:
        return self._data.nbytes + self._factors.nbytes

    def to(self, device: torch.device | str | int) -> "PackedWeights":
        device = torch.device(device)
        return PackedWeights(self._data.to(device), self._factors.to(device), self.shape, self._kind)

    def update(
        self, weights: Fp4Tensor, *, experts: Iterable[int] | None = None, bias: torch.Tensor | None = None
    ) -> None:
        """Pack new values into the same memory, so that captured graphs see them. A refused update changes nothing.

        `weights` and `bias` are as for `pack_weights`, on any device, and no bias means a bias of zero. They hold every
        expert, or those listed in `experts`, in that order.
        """
        write_update(self, checked_update(self, weights, experts, bias))

    def dequantize(self, dtype: torch.dtype = torch.bfloat16) -> torch.Tensor:
        """The weights as the GEMM multiplies them, without the bias."""
        values = torch.empty(self._sizes, dtype=dtype, device=self.device)
        for expert in range(len(values)):
            values[expert] = unpack_expert(self, expert)[0].dequantize(dtype)
        return values.view(self.shape)

    def _parts(self) -> tuple[list[torch.Tensor], list[int]]:
        """Tensors and ints, which an opaque function can take."""
        return [self._data, self._factors], [self._kind, self._sizes[1], self._sizes[2]]

    @staticmethod
    def _from_parts(tensors: list[torch.Tensor], numbers: list[int]) -> "PackedWeights":
        data, factors = tensors
        return PackedWeights(data, factors, (data.shape[0], numbers[1], numbers[2]), numbers[0])

    def __repr__(self) -> str:
        return f"PackedWeights({self._format}, shape={tuple(self.shape)}, compute={self.compute!r}, {self.device})"

    def __getstate__(self) -> dict[str, Any]:
        """Only names and tensors: a kind is a place in a list, which means nothing to another release."""
        mark = {"layout": self._layout, "revision": _REVISIONS[self._layout]}
        kind = {"format": self._format, "compute": self.compute}
        return {**mark, **kind, "shape": tuple(self.shape), "data": self._data, "factors": self._factors}

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "_data" in state:  # the first release pickled its attributes
            state = {name.removeprefix("_"): value for name, value in state.items()}
            state["revision"] = state.get("version", 1)
        kind, layout, revision = (state.get("format"), state.get("compute")), state.get("layout"), state.get("revision")
        if kind not in LAYOUTS or (layout, revision) != (LAYOUTS[kind], _REVISIONS[LAYOUTS[kind]]):
            raise ValueError(
                f"these PackedWeights were pickled by another release, in revision {revision} of layout {layout!r} "
                f"for compute={kind[1]!r}, which this one cannot read: pack them again"
            )
        PackedWeights.__init__(self, state["data"], state["factors"], state["shape"], _KINDS.index(kind))


def pack_weights(weights: Fp4Tensor, *, bias: torch.Tensor | None = None, compute: str = "bf16") -> PackedWeights:
    """Pack weights of shape (E, N, K), or (N, K) for one expert, with a bias of shape (E, N) or (N,).

    Gate rows are the first half of N and up rows the second. The result serves with and without SwiGLU.
    """
    _kind_of(weights, compute)
    shape = weights.shape
    if len(shape) not in (2, 3) or 0 in shape:
        raise ValueError(f"weights must have shape (E, N, K) or (N, K), with no size 0, but has {tuple(shape)}")
    if bias is not None:
        check_tensor("bias", bias, _FLOATS, shape[:-1], weights.device)
    if len(shape) == 2:
        packed = pack_experts([(weights, bias)], 1, compute=compute, device=weights.device)
        packed.shape = shape
        return packed
    return pack_experts(_pieces_of(weights, bias), shape[0], compute=compute, device=weights.device)


@plain_torch()  # `pieces` may be a generator, whose torch code then runs in here too
def pack_experts(
    pieces: Iterable[tuple[Fp4Tensor, torch.Tensor | None]],
    count: int,
    *,
    compute: str,
    device: torch.device | str,
    ids: Sequence[int] | None = None,
) -> PackedWeights:
    """Pack `count` experts, each an (N, K) tensor and a bias or None, holding one of them at a time.

    `ids` are the caller's own numbers for them, which errors then use.
    """
    ids = range(count) if ids is None else ids
    packed = None
    for expert, (weights, bias) in zip(range(count), pieces, strict=True):
        kind = _kind_of(weights, compute)
        if packed is None:
            packed = empty_packed((count, *weights.shape), kind, device)
        if (kind, weights.shape) != (packed._kind, packed.shape[1:]):
            raise ValueError(f"expert {ids[expert]} is {weights}, unlike expert {ids[0]} of {packed}")
        if packed.device.type == "meta":  # no values to pack
            return packed
        weights = weights.to(device)
        _check_scales(weights, ids[expert])
        _pack_expert(packed, expert, weights, bias)
    if packed is None:
        raise ValueError("there must be at least one expert")
    return packed


class ExpertUpdate(NamedTuple):
    expert: int
    weights: Fp4Tensor
    bias: torch.Tensor | None


def checked_update(
    packed: PackedWeights, weights: Fp4Tensor, experts: Iterable[int] | None, bias: torch.Tensor | None
) -> list[ExpertUpdate]:
    """The half of `update` that can refuse. It writes nothing, and returns views of the caller's tensors."""
    wanted = Nvfp4Tensor if packed._format == "nvfp4" else Mxfp4Tensor
    if not isinstance(weights, wanted):
        raise TypeError(f"weights must be an {wanted.__name__} like those packed, but is a {type(weights).__name__}")
    count, n, k = packed._sizes
    ids = list(range(count)) if experts is None else _distinct_ids(experts, count)
    is_matrix = len(ids) == 1 and weights.shape == (n, k)
    if not is_matrix and weights.shape != (len(ids), n, k):
        raise ValueError(f"weights must have shape {(len(ids), n, k)}, but has {tuple(weights.shape)}")
    if bias is not None:
        check_tensor("bias", bias, _FLOATS, weights.shape[:-1], weights.device)
    if packed.device.type == "meta":  # no values to replace
        return []
    if weights.device.type == "meta":
        raise ValueError("weights must have values, but is on the meta device")
    pieces = [(weights, bias)] if is_matrix else _pieces_of(weights, bias)
    updates = [ExpertUpdate(expert, *piece) for expert, piece in zip(ids, pieces, strict=True)]
    for update in updates:
        _check_scales(update.weights, update.expert)
    return updates


@plain_torch()
@torch.inference_mode()  # only here may weights that were packed in inference mode be written
def write_update(packed: PackedWeights, updates: list[ExpertUpdate]) -> None:
    """The half of `update` that writes. One expert at a time comes to the device, which bounds the scratch memory."""
    for expert, weights, bias in updates:
        _pack_expert(packed, expert, weights.to(packed.device), bias)


def empty_packed(shape: tuple[int, ...], kind: int, device: torch.device | str) -> PackedWeights:
    experts, n, k = shape
    if experts > MAX_EXPERTS:
        raise ValueError(f"weights must have at most {MAX_EXPERTS} experts, but has {experts}")
    if n % 16:
        raise ValueError(f"weights must have an N that is a multiple of 16, but N is {n}")
    columns, k_tile, k_tile_bytes = _geometry(LAYOUTS[_KINDS[kind]])
    slabs, k_tiles = -(-n // 2 // columns), -(-k // k_tile)
    data = torch.empty(experts, slabs, k_tiles, k_tile_bytes, dtype=torch.uint8, device=device)
    factors = torch.zeros(experts, slabs * columns * 4, dtype=torch.float32, device=device)
    return PackedWeights(data, factors, shape, kind)


def unpack_expert(packed: PackedWeights, expert: int) -> tuple[Fp4Tensor, torch.Tensor]:
    """One expert's weights (N, K) and fp32 bias (N,)."""
    _, n, k = packed._sizes
    block = 16 if packed._format == "nvfp4" else 32
    data = packed._data[expert]
    codes, levels = unpack_tiles(data) if packed.compute == "fp4" else unpack_k_tiles(data, packed.compute in FP8_MODES)
    codes = codes[:, : n // 2, : k // 2].flatten(0, 1).contiguous()
    levels = levels[:, : n // 2, : k // block].flatten(0, 1).contiguous()
    factor, bias = _row_factors(packed, expert).flatten(0, 1).unbind(1)
    factor = factor[:, None].contiguous()
    if packed._format == "nvfp4":
        return Nvfp4Tensor(
            codes, levels if packed.compute == "fp4" else block_levels.nvfp4_scales(levels), factor
        ), bias
    return Mxfp4Tensor(codes, block_levels.mxfp4_scales(levels, factor, packed._layout)), bias


def _geometry(layout: str) -> tuple[int, int, int]:
    """A slab's rows in each half of N, a k-tile's columns, and the bytes of one k-tile of one slab."""
    if layout == "nvfp4_fp4":
        return fp4_tiles.TILE_COLUMNS, fp4_tiles.K_TILE, fp4_tiles.K_TILE_BYTES
    return SLAB_COLUMNS, K_TILE, K_TILE_BYTES[layout]


def _kind_of(weights: object, compute: str) -> int:
    if not isinstance(weights, Nvfp4Tensor | Mxfp4Tensor):
        raise TypeError(f"weights must be an Nvfp4Tensor or an Mxfp4Tensor, but is a {type(weights).__name__}")
    name = "nvfp4" if isinstance(weights, Nvfp4Tensor) else "mxfp4"
    if (name, compute) not in _KINDS:
        allowed = " or ".join(repr(mode) for other, mode in _KINDS if other == name)
        raise ValueError(f"compute must be {allowed} for {name.upper()} weights, but is {compute!r}")
    return _KINDS.index((name, compute))


def _distinct_ids(experts: Iterable[int], count: int) -> list[int]:
    listed = experts.tolist() if isinstance(experts, torch.Tensor) else experts
    if not isinstance(listed, Iterable):
        raise TypeError(f"experts must be a list or range of ids, but is {experts!r}")
    ids: list[int] = []
    for value in listed:
        expert = as_integer("each of experts", value)
        if not 0 <= expert < count:
            raise ValueError(f"experts must hold local ids from 0 to {count - 1}, but holds {expert}")
        if expert in ids:
            raise ValueError(f"experts must hold each id once, but holds {expert} twice")
        ids.append(expert)
    return ids


def _pieces_of(weights: Fp4Tensor, bias: torch.Tensor | None) -> Iterator[tuple[Fp4Tensor, torch.Tensor | None]]:
    """Weights (E, N, K) and their bias, expert by expert."""
    for expert in range(weights.shape[0]):
        yield _expert_of(weights, expert), None if bias is None else bias[expert]


def _expert_of(weights: Fp4Tensor, expert: int) -> Fp4Tensor:
    if isinstance(weights, Mxfp4Tensor):
        return Mxfp4Tensor(weights.codes[expert], weights.scales[expert])
    global_scale = weights.global_scale.expand(*weights.shape[:2], 1)
    return Nvfp4Tensor(weights.codes[expert], weights.scales[expert], global_scale[expert])


def _row_factors(packed: PackedWeights, expert: int) -> torch.Tensor:
    """A view (gate or up, N/2, factor or bias)."""
    return packed._factors[expert].view(-1, 2, 2)[: packed._sizes[1] // 2].transpose(0, 1)


def _pack_expert(packed: PackedWeights, expert: int, weights: Fp4Tensor, bias: torch.Tensor | None) -> None:
    """Write every byte of one expert, padding included, from weights whose scales have been checked."""
    packed._factors[expert].zero_()
    factors = _row_factors(packed, expert)
    if bias is not None:
        factors[..., 1] = bias.to(packed.device).unflatten(0, (2, -1))
    if isinstance(weights, Nvfp4Tensor):
        factors[..., :1] = weights.global_scale.expand(weights.shape[0], 1).unflatten(0, (2, -1))
    columns, k_tile, _ = _geometry(packed._layout)
    for rows, codes, scales in _padded_chunks(weights, columns, k_tile):
        if packed.compute == "fp4":
            k_tiles = pack_tiles(codes, scales)
        elif isinstance(weights, Nvfp4Tensor):
            k_tiles = pack_k_tiles(*block_levels.nvfp4_levels(codes, scales), fp8=False)
        else:
            codes, levels, largest = block_levels.mxfp4_levels(codes, scales, packed._layout)
            factors[:, rows, :1] = largest[:, : rows.stop - rows.start]
            k_tiles = pack_k_tiles(codes, levels, packed.compute in FP8_MODES)
        packed._data[expert].narrow(0, rows.start // columns, len(k_tiles)).copy_(k_tiles)


def _padded_chunks(weights: Fp4Tensor, columns: int, k_tile: int) -> Iterator[tuple[slice, torch.Tensor, torch.Tensor]]:
    """Runs of rows from both halves of N, as code and scale bytes, padded with zeros to whole slabs and k-tiles."""
    n, k = weights.shape
    height = max(1, _CHUNK_WEIGHTS // (2 * k * columns)) * columns
    for first in range(0, n // 2, height):
        rows = slice(first, min(first + height, n // 2))
        halves = (field.view(torch.uint8).unflatten(0, (2, -1))[:, rows] for field in (weights.codes, weights.scales))
        codes, scales = (
            pad(half, (0, -k % k_tile * half.shape[2] // k, 0, -half.shape[1] % columns)).contiguous()
            for half in halves
        )
        yield rows, codes, scales


def _check_scales(weights: Fp4Tensor, expert: int) -> None:
    raw = weights.scales.view(torch.uint8)
    if isinstance(weights, Nvfp4Tensor):
        # 0x7F is NaN, and all above 0x80, which is -0, are negative or NaN.
        faults = [("a NaN or negative block scale", ((raw == 0x7F) | (raw > 0x80)).any(1))]
        global_scale = weights.global_scale.expand(len(raw), 1)[:, 0]
        faults.append(("a NaN or negative global scale", ~(global_scale >= 0)))
        # The epilogue multiplies it by 2^8 first. A quantizer's is below 2^117.
        faults.append(("a global scale of 2^120 or more", global_scale >= 2.0**120))
    else:
        faults = [("a NaN block scale", (raw == 0xFF).any(1))]
    for what, rows in faults:
        if rows.any():
            raise ValueError(
                f"weights must have finite, non-negative scales, "
                f"but expert {expert}, row {int(rows.nonzero()[0])} has {what}"
            )
