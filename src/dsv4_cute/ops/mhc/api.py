"""The manifold-constrained hyper-connection (mHC) around each attention and MoE block."""

import functools
import itertools

import torch

from dsv4_cute import jit
from dsv4_cute.checks import check_tensor
from dsv4_cute.formats.tensors import NVFP4_BLOCK, Nvfp4Tensor
from dsv4_cute.jit import KernelSpec, kernel_spec
from dsv4_cute.kernels.mhc.geometry import PROJECTIONS, STREAMS
from dsv4_cute.ops.common.custom_op import opaque
from dsv4_cute.ops.common.invariance import by_rows
from dsv4_cute.ops.common.rows import TYPE_NAMES, check_matrix_size, check_number
from dsv4_cute.ops.common.views import dense
from dsv4_cute.ops.mhc import launch, reference
from dsv4_cute.ops.quantize.reference import NVFP4_DIVISOR

_BF16 = (torch.bfloat16,)
_FP32 = (torch.float32,)
_EITHER = (*_BF16, *_FP32)


def mhc_rmsnorm_quantize_nvfp4(
    X: torch.Tensor, A: torch.Tensor, weight: torch.Tensor, eps: float = 1e-6
) -> Nvfp4Tensor:
    """Mix one to four streams X (T, streams, H) by A (T, streams), apply RMSNorm, and quantize with row scales."""
    return mhc_quantize_with_divisor(X, A, weight, eps, NVFP4_DIVISOR)


def mhc_quantize_with_divisor(
    X: torch.Tensor, A: torch.Tensor, weight: torch.Tensor, eps: float, divisor: float
) -> Nvfp4Tensor:
    """`mhc_rmsnorm_quantize_nvfp4`, where a row's global scale is its largest magnitude over `divisor`."""
    tokens, streams, hidden = _check_streams(X, "streams")
    if not 1 <= streams <= STREAMS or hidden % NVFP4_BLOCK:
        raise ValueError(
            f"X must have shape (T, 1 to {STREAMS}, H) with H a multiple of {NVFP4_BLOCK}, but has {tuple(X.shape)}"
        )
    check_tensor("A", A, _EITHER, (tokens, streams), X.device)
    check_tensor("weight", weight, _EITHER, (hidden,), X.device)
    numbers = check_number("eps", eps, allow_zero=True), check_number("divisor", divisor)
    codes = X.new_empty((tokens, hidden // 2), dtype=torch.uint8)
    scales = X.new_empty((tokens, hidden // NVFP4_BLOCK), dtype=torch.uint8)
    row_scales = X.new_empty((tokens, 1), dtype=torch.float32)
    _quantize(X, A, weight, codes, scales, row_scales, *numbers)
    return Nvfp4Tensor(codes, scales, row_scales)


def mhc_pre(
    X: torch.Tensor,
    fn: torch.Tensor,
    scale: torch.Tensor,
    base: torch.Tensor,
    norm_weight: torch.Tensor,
    *,
    eps: float = 1e-6,
    hc_eps: float = 1e-6,
    sinkhorn_iterations: int = 20,
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """From the streams X (T, 4, H): a block's normalized input z (T, H), and `mhc_post`'s post and comb."""
    _check_parameters(X, fn, scale, base, norm_weight, PROJECTIONS)
    numbers = *_checked_epsilons(eps, hc_eps), _checked_iterations(sinkhorn_iterations)
    z, post, comb = _empty_results(X)
    _pre(X, fn, scale, base, norm_weight, z, post, comb, *numbers)
    return z, post, comb


def mhc_post(y: torch.Tensor, X: torch.Tensor, post: torch.Tensor, comb: torch.Tensor) -> torch.Tensor:
    """The new streams (T, 4, H) after a block's output y (T, H): X'[k] = post[k] y + sum of comb[j, k] X[j]."""
    _check_block_output(y, X, post, comb)
    out = X.new_empty(X.shape)
    _post(y, X, post, comb, out)
    return out


def mhc_post_pre(
    y: torch.Tensor,
    X: torch.Tensor,
    post: torch.Tensor,
    comb: torch.Tensor,
    fn: torch.Tensor,
    scale: torch.Tensor,
    base: torch.Tensor,
    norm_weight: torch.Tensor,
    *,
    eps: float = 1e-6,
    hc_eps: float = 1e-6,
    sinkhorn_iterations: int = 20,
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor, torch.Tensor]:
    """`mhc_post` after one block, and then `mhc_pre` for the next: the new streams, and their z, post and comb."""
    _check_block_output(y, X, post, comb)
    _check_parameters(X, fn, scale, base, norm_weight, PROJECTIONS)
    numbers = *_checked_epsilons(eps, hc_eps), _checked_iterations(sinkhorn_iterations)
    out, (z, next_post, next_comb) = X.new_empty(X.shape), _empty_results(X)
    _post_pre(y, X, post, comb, fn, scale, base, norm_weight, out, z, next_post, next_comb, *numbers)
    return out, z, next_post, next_comb


def mhc_head(
    X: torch.Tensor,
    fn: torch.Tensor,
    scale: torch.Tensor,
    base: torch.Tensor,
    norm_weight: torch.Tensor,
    *,
    eps: float = 1e-6,
    hc_eps: float = 1e-6,
    out: torch.Tensor | None = None,
) -> torch.Tensor:
    """The model's last mix and norm: `mhc_pre`'s z (T, H) alone, from fn (4, 4H), scale (1,) and base (4,)."""
    tokens, hidden = _check_parameters(X, fn, scale, base, norm_weight, STREAMS)
    epsilons = _checked_epsilons(eps, hc_eps)
    if out is None:
        out = X.new_empty((tokens, hidden))
    else:
        check_tensor("out", out, _BF16, (tokens, hidden), X.device)
    _head(X, fn, scale, base, norm_weight, out, *epsilons)
    return out


def _check_block_output(y: torch.Tensor, X: torch.Tensor, post: torch.Tensor, comb: torch.Tensor) -> None:
    tokens, _, hidden = _check_streams(X, STREAMS)
    check_tensor("y", y, _BF16, (tokens, hidden), X.device)
    check_tensor("post", post, _FP32, (tokens, STREAMS), X.device)
    check_tensor("comb", comb, _FP32, (tokens, STREAMS, STREAMS), X.device)


def _check_parameters(
    X: torch.Tensor, fn: torch.Tensor, scale: torch.Tensor, base: torch.Tensor, norm_weight: torch.Tensor, rows: int
) -> tuple[int, int]:
    """T and H. fn has `rows` rows: A's alone, or post's and comb's too."""
    tokens, _, hidden = _check_streams(X, STREAMS)
    check_tensor("fn", fn, _FP32, (rows, STREAMS * hidden), X.device)
    check_tensor("scale", scale, _FP32, (3 if rows == PROJECTIONS else 1,), X.device)
    check_tensor("base", base, _FP32, (rows,), X.device)
    check_tensor("norm_weight", norm_weight, _EITHER, (hidden,), X.device)
    return tokens, hidden


def _checked_epsilons(eps: float, hc_eps: float) -> tuple[float, float]:
    return check_number("eps", eps, allow_zero=True), check_number("hc_eps", hc_eps, allow_zero=True)


def _checked_iterations(iterations: int) -> int:
    if isinstance(iterations, bool) or not isinstance(iterations, int):
        raise TypeError(f"sinkhorn_iterations must be an int, but is a {type(iterations).__name__}")
    if not 1 <= iterations < 2**31:
        raise ValueError(f"sinkhorn_iterations must be from 1 to 2^31 - 1, but is {iterations}")
    return iterations


def _empty_results(X: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """z, post and comb."""
    tokens, _, hidden = X.shape
    post = X.new_empty((tokens, STREAMS), dtype=torch.float32)
    return X.new_empty((tokens, hidden)), post, post.new_empty((tokens, STREAMS, STREAMS))


def _check_streams(X: torch.Tensor, wanted: int | str) -> tuple[int, int, int]:
    check_tensor("X", X, _BF16, ("T", wanted, "H"))
    tokens, streams, hidden = X.shape
    if hidden == 0:
        raise ValueError(f"X must have shape (T, {wanted}, H) with H positive, but has {tuple(X.shape)}")
    check_matrix_size("flat(X)", (tokens, streams * hidden))
    return tokens, streams, hidden


@opaque("mhc_rmsnorm_quantize_nvfp4", mutates=("codes", "scales", "row_scales"))
def _quantize(
    X: torch.Tensor,
    A: torch.Tensor,
    weight: torch.Tensor,
    codes: torch.Tensor,
    scales: torch.Tensor,
    row_scales: torch.Tensor,
    eps: float,
    divisor: float,
) -> None:
    if X.device.type == "cpu":
        result = reference.mhc_rmsnorm_quantize_nvfp4(X, A, weight, eps, divisor)
        codes.copy_(result.codes)
        scales.copy_(result.scales.view(torch.uint8))
        row_scales.copy_(result.global_scale)
    elif X.numel():
        spec = _quantize_spec(X.shape[1], A.dtype, weight.dtype)
        jit.launch(
            spec,
            X.device,
            x=dense(X),
            gates=dense(A, align=A.element_size()),
            weight=dense(weight),
            codes=codes,
            scales=scales,
            row_scales=row_scales,
            eps=eps,
            divisor=divisor,
        )


@opaque("mhc_pre", mutates=("z", "post", "comb"))
def _pre(
    X: torch.Tensor,
    fn: torch.Tensor,
    scale: torch.Tensor,
    base: torch.Tensor,
    norm_weight: torch.Tensor,
    z: torch.Tensor,
    post: torch.Tensor,
    comb: torch.Tensor,
    eps: float,
    hc_eps: float,
    iterations: int,
) -> None:
    mixer = launch.Mixer(fn, scale, base, norm_weight, eps, hc_eps, iterations)
    if X.is_cpu:
        _copy_all((z, post, comb), by_rows(lambda rows: reference.mhc_pre(rows, *mixer), X))
    elif len(X):
        launch.run_pre(X, mixer, z, post, comb)


@opaque("mhc_post", mutates=("out",))
def _post(y: torch.Tensor, X: torch.Tensor, post: torch.Tensor, comb: torch.Tensor, out: torch.Tensor) -> None:
    if X.is_cpu:
        out.copy_(reference.mhc_post(y, X, post, comb))
    elif len(X):
        launch.run_post(y, X, post, comb, out)


@opaque("mhc_post_pre", mutates=("out", "z", "next_post", "next_comb"))
def _post_pre(
    y: torch.Tensor,
    X: torch.Tensor,
    post: torch.Tensor,
    comb: torch.Tensor,
    fn: torch.Tensor,
    scale: torch.Tensor,
    base: torch.Tensor,
    norm_weight: torch.Tensor,
    out: torch.Tensor,
    z: torch.Tensor,
    next_post: torch.Tensor,
    next_comb: torch.Tensor,
    eps: float,
    hc_eps: float,
    iterations: int,
) -> None:
    mixer = launch.Mixer(fn, scale, base, norm_weight, eps, hc_eps, iterations)
    if X.is_cpu:
        out.copy_(reference.mhc_post(y, X, post, comb))
        _copy_all((z, next_post, next_comb), by_rows(lambda rows: reference.mhc_pre(rows, *mixer), out))
    elif len(X):
        launch.run_post_pre((y, X, post, comb), mixer, (out, z, next_post, next_comb))


@opaque("mhc_head", mutates=("z",))
def _head(
    X: torch.Tensor,
    fn: torch.Tensor,
    scale: torch.Tensor,
    base: torch.Tensor,
    norm_weight: torch.Tensor,
    z: torch.Tensor,
    eps: float,
    hc_eps: float,
) -> None:
    if X.is_cpu:
        z.copy_(by_rows(lambda rows: reference.mhc_head(rows, fn, scale, base, norm_weight, eps, hc_eps), X))
    elif len(X):
        no_gates = fn.new_empty((0, STREAMS)), fn.new_empty((0, STREAMS, STREAMS))
        launch.run_pre(X, launch.Mixer(fn, scale, base, norm_weight, eps, hc_eps, 0), z, *no_gates)


def _copy_all(targets: tuple[torch.Tensor, ...], results: tuple[torch.Tensor, ...]) -> None:
    for target, result in zip(targets, results, strict=True):
        target.copy_(result)


@functools.cache
def _quantize_spec(streams: int, gate_type: torch.dtype, weight_type: torch.dtype) -> KernelSpec:
    types = {"gate_type": TYPE_NAMES[gate_type], "weight_type": TYPE_NAMES[weight_type]}
    return kernel_spec("mhc.mix.MhcQuantize", streams=streams, **types)


def mhc_kernels(arch: str, streams: int = STREAMS) -> set[KernelSpec]:
    """Every kernel of these operations. None depends on T or H."""
    quantizers = {_quantize_spec(streams, *types) for types in itertools.product(_EITHER, repeat=2)}
    return {launch.PROJECT, launch.POST, launch.POST_PROJECT, *map(launch.finish_spec, _EITHER), *quantizers}
