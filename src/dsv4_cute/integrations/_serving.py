"""What the plug-ins for vLLM and SGLang share: variables, refusals, packing a server's weights, and warm-up."""

import contextlib
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass

import torch

from _dsv4_cute_plugins import NAME, listed_ops, moved_hooks_message
from dsv4_cute.formats.experts import Experts
from dsv4_cute.formats.packed import LAYOUTS, PackedWeights, checked_update, pack_experts, write_update
from dsv4_cute.formats.swiglu import SwiGLU
from dsv4_cute.formats.tensors import Mxfp4Tensor, Nvfp4Tensor
from dsv4_cute.jit import KernelSpec, runtime
from dsv4_cute.ops.common.model import Manifest
from dsv4_cute.ops.common.warmup import Target
from dsv4_cute.warming import families
from dsv4_cute.warming.warm import Warmed, warm_kernels, warmup

OPS = ("experts", "indexer", "attention", "mhc", "linear")
# Each server's name, its flag for our experts, and the operations that we have hooks for in it.
_SERVERS = {
    "vllm": ("vLLM", "--moe-backend", OPS),
    "sglang": ("SGLang", "--moe-runner-backend", ("experts", "mhc", "linear")),
}
_FAMILIES = {
    "indexer": (families.indexer, families.topk, families.compressor),
    "attention": (families.attention, families.compressor),
    "mhc": (families.mhc,),
    "linear": (families.linear,),
}


@contextlib.contextmanager
def hooking_into(server: str) -> Iterator[None]:
    """Around code that imports or patches the internals of "vllm" or "sglang": a changed one says what was tested."""
    try:
        yield
    except (ImportError, AttributeError, TypeError) as error:
        raise RuntimeError(moved_hooks_message(server, error)) from error


def refuse(settings: Mapping[str, object], otherwise: str = "choose another MoE backend") -> None:
    """Raise if any of the settings is in use. Each key names one as the server's user would write it."""
    in_use = [name for name, value in settings.items() if value]
    if in_use:
        raise ValueError(f"{NAME} cannot serve {'; '.join(in_use)}. Change that, or {otherwise}.")


def refuse_for(ops: Iterable[str], settings: Mapping[str, object]) -> None:
    """`refuse`, for settings that stand in the way of those operations alone."""
    refuse(settings, otherwise=f"leave {', '.join(ops)} out of DSV4_CUTE_OPS")


def chosen_ops(server: str, *, has_flag: bool) -> tuple[str, ...]:
    """What DSV4_CUTE_OPS asks of "vllm" or "sglang", in the order of OPS. `has_flag`: we are its MoE backend."""
    title, flag, hooked = _SERVERS[server]
    text = listed_ops() or "experts"
    names = text.lower().replace(",", " ").split() or [text]
    if unknown := [name for name in names if name not in (*OPS, "all")]:
        raise ValueError(
            f"DSV4_CUTE_OPS must be all, or a list from {', '.join(OPS)}, but has {', '.join(map(repr, unknown))}"
        )
    ops = tuple(op for op in OPS if op in names or "all" in names)
    if lacking := [op for op in ops if op not in hooked]:
        raise ValueError(
            f"DSV4_CUTE_OPS={text} asks for {', '.join(lacking)}, "
            f"but in {title} {NAME} takes over only {', '.join(hooked)}"
        )
    if "experts" in ops and not has_flag:
        raise ValueError(f"DSV4_CUTE_OPS={text} asks for experts, which also need {flag} {NAME}")
    return ops


def compute_mode(format: str) -> str:
    """The arithmetic that DSV4_CUTE_COMPUTE asks for, checked against "mxfp4" or "nvfp4" weights."""
    mode = os.environ.get("DSV4_CUTE_COMPUTE", "").strip().lower() or "bf16"
    allowed = [compute for weights, compute in LAYOUTS if weights == format]
    if mode not in allowed:
        raise ValueError(f"DSV4_CUTE_COMPUTE must be {' or '.join(allowed)} for {format.upper()} experts, not {mode!r}")
    return mode


@dataclass(frozen=True)
class Loaded:
    """One projection of this rank's experts, as a server's loader leaves it."""

    codes: torch.Tensor  # (E, N, K / 2)
    scales: torch.Tensor  # (E, N, blocks)
    global_scales: torch.Tensor | None = None  # NVFP4's multipliers: (E,), or (E, 2) where gate and up have one each
    bias: torch.Tensor | None = None  # (E, N)
    interleaved: bool = False  # gate and up rows alternate, as in gpt-oss

    @property
    def format(self) -> str:
        return "mxfp4" if self.global_scales is None else "nvfp4"

    def select(self, experts: int | slice) -> tuple[Mxfp4Tensor | Nvfp4Tensor, torch.Tensor | None]:
        """The weights and bias of one expert or of several, with gate rows first."""
        codes, scales = self._gate_first(self.codes, experts), self._gate_first(self.scales, experts)
        bias = None if self.bias is None else self._gate_first(self.bias[..., None], experts)[..., 0]
        if self.global_scales is None:
            return Mxfp4Tensor(codes, scales), bias
        count, rows, _ = self.codes.shape
        by_matrix = self.global_scales.detach().float().view(count, -1, 1)[experts]
        return Nvfp4Tensor(codes, scales, by_matrix.repeat_interleave(rows // by_matrix.shape[-2], -2)), bias

    def _gate_first(self, stack: torch.Tensor, experts: int | slice) -> torch.Tensor:
        rows = stack.detach()[experts]
        return torch.cat([rows[..., 0::2, :], rows[..., 1::2, :]], -2) if self.interleaved else rows


def pack_layer(gate_up: Loaded, down: Loaded, swiglu: SwiGLU) -> Experts:
    """Pack one expert at a time, so that nothing of a layer's size is allocated but the result."""

    def pack(loaded: Loaded) -> PackedWeights:
        count = len(loaded.codes)
        pieces = map(loaded.select, range(count))
        return pack_experts(pieces, count, compute=compute_mode(loaded.format), device=loaded.codes.device)

    return Experts(pack(gate_up), pack(down), swiglu)


def update_layer(experts: Experts, gate_up: Loaded, down: Loaded) -> None:
    """Pack reloaded weights into the memory that `experts` has, which captured graphs point to."""
    updates = []
    for packed, loaded in (experts.gate_up, gate_up), (experts.down, down):  # both projections change, or neither
        weights, bias = loaded.select(slice(None))
        updates.append((packed, checked_update(packed, weights, None, bias)))
    for packed, update in updates:
        write_update(packed, update)


def packed_tensors(experts: Experts) -> dict[str, torch.Tensor]:
    """All of the layer's memory, by name. Experts are on each tensor's first axis, so a load balancer can move them."""
    return {
        f"{projection}_packed_{index}": tensor
        for projection, packed in (("gate_up", experts.gate_up), ("down", experts.down))
        for index, tensor in enumerate(packed._parts()[0])
    }


def kernels_of_ops(ops: Iterable[str], rank: Manifest, arch: str, max_tokens: int) -> set[KernelSpec]:
    """All that operations other than "experts" may launch. `rank` has one rank's shapes."""
    target = Target(arch, compute=None, tp=1, max_tokens=max_tokens)
    return {spec for op in ops for family in _FAMILIES[op] for spec in family.kernels(rank, target)}


def warm_ops(ops: Iterable[str], rank: Manifest, max_tokens: int) -> Warmed:
    """Load `kernels_of_ops` on the current GPU, and compile those that the cache lacks."""
    device = runtime.current_gpu()
    if device is None:
        return Warmed(0, 0)
    arch, cuda = runtime.resolve_target(None, None, device)
    build = warm_kernels(kernels_of_ops(ops, rank, arch, max_tokens), arch, cuda, device)
    return Warmed(len(build.entries) - build.built, build.built)


def ops_report(layers_by_op: Mapping[str, int], warmed: Warmed) -> str:
    """The line that a rank logs after `warm_ops`."""
    taken = ", ".join(f"{op} in {count} layers" for op, count in layers_by_op.items())
    return f"{NAME} took over {taken}; {warmed.built} kernels compiled, {warmed.found} found in the cache"


class Takeover:
    """Warms each expert layer as it is packed, and logs one line after a model's last."""

    def __init__(self, log: Callable[[str], object]) -> None:
        self._log = log
        self.has_layers = False
        self._awaited = 0
        self._layers: list[str] = []
        self._warmed: set[tuple[str, int]] = set()
        self._bytes = self._found = self._built = 0

    def expect_layer(self) -> None:
        """Call this as each layer is made. Servers make them all before they load any."""
        self.has_layers = True
        self._awaited += 1

    def warm_layer(self, experts: Experts, max_tokens: int) -> None:
        """Call this once for each expected layer, after `pack_layer`. `max_tokens` is the most rows of one call."""
        layer = (
            f"{experts.num_experts} {experts.down._format.upper()} experts "
            f"({experts.hidden_size} x {experts.intermediate_size}, compute={experts.compute})"
        )
        if (layer, max_tokens) not in self._warmed:
            found, built = warmup(experts, max_tokens=max_tokens)
            self._warmed.add((layer, max_tokens))
            self._found += found
            self._built += built
        self._layers.append(layer)
        self._bytes += experts.gate_up.nbytes + experts.down.nbytes
        if len(self._layers) == self._awaited:
            self._report()

    def _report(self) -> None:
        kinds = " and ".join(f"{self._layers.count(kind)} layers of {kind}" for kind in dict.fromkeys(self._layers))
        self._log(
            f"{NAME} took over {kinds}, {self._bytes / 2**30:.2f} GiB; "
            f"{self._built} kernels compiled, {self._found} found in the cache"
        )
        self._layers.clear()  # a draft model may follow, and gets a line of its own
        self._awaited = self._bytes = self._found = self._built = 0
