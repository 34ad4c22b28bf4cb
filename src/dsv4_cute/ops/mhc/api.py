"""The manifold-constrained hyper-connection (mHC) around each attention and MoE block."""

import functools
import itertools

import torch

from dsv4_cute import jit
from dsv4_cute.checks import check_tensor
from dsv4_cute.formats.tensors import NVFP4_BLOCK, Nvfp4Tensor
from dsv4_cute.jit import KernelSpec, Overlap, kernel_spec
from dsv4_cute.kernels.mhc.geometry import K_TILE, PROJECTIONS, RECORD, STREAMS, TILE_TOKENS, VECTOR
from dsv4_cute.ops.common.custom_op import opaque
from dsv4_cute.ops.common.rows import TYPE_NAMES, check_matrix_size, check_number
from dsv4_cute.ops.common.views import dense
from dsv4_cute.ops.mhc import reference
from dsv4_cute.ops.quantize.reference import NVFP4_DIVISOR

_BF16 = (torch.bfloat16,)
_FP32 = (torch.float32,)
_EITHER = (*_BF16, *_FP32)
_PROJECT = kernel_spec("mhc.project.MhcProject")
_POST = kernel_spec("mhc.post.MhcPost")
_PROJECTION_BLOCKS_PER_SM = 2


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
    tokens, _, hidden = _check_streams(X, STREAMS)
    check_tensor("fn", fn, _FP32, (PROJECTIONS, STREAMS * hidden), X.device)
    check_tensor("scale", scale, _FP32, (3,), X.device)
    check_tensor("base", base, _FP32, (PROJECTIONS,), X.device)
    check_tensor("norm_weight", norm_weight, _EITHER, (hidden,), X.device)
    epsilons = check_number("eps", eps, allow_zero=True), check_number("hc_eps", hc_eps, allow_zero=True)
    if isinstance(sinkhorn_iterations, bool) or not isinstance(sinkhorn_iterations, int):
        raise TypeError(f"sinkhorn_iterations must be an int, but is a {type(sinkhorn_iterations).__name__}")
    if not 1 <= sinkhorn_iterations < 2**31:
        raise ValueError(f"sinkhorn_iterations must be from 1 to 2^31 - 1, but is {sinkhorn_iterations}")
    z = X.new_empty((tokens, hidden))
    post, comb = fn.new_empty((tokens, STREAMS)), fn.new_empty((tokens, STREAMS, STREAMS))
    _pre(X, fn, scale, base, norm_weight, z, post, comb, *epsilons, sinkhorn_iterations)
    return z, post, comb


def mhc_post(y: torch.Tensor, X: torch.Tensor, post: torch.Tensor, comb: torch.Tensor) -> torch.Tensor:
    """The new streams (T, 4, H) after a block's output y (T, H): X'[k] = post[k] y + sum of comb[j, k] X[j]."""
    tokens, _, hidden = _check_streams(X, STREAMS)
    check_tensor("y", y, _BF16, (tokens, hidden), X.device)
    check_tensor("post", post, _FP32, (tokens, STREAMS), X.device)
    check_tensor("comb", comb, _FP32, (tokens, STREAMS, STREAMS), X.device)
    out = X.new_empty(X.shape)
    _post(y, X, post, comb, out)
    return out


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
    device, (tokens, _, hidden) = X.device, X.shape
    if device.type == "cpu":
        results = reference.mhc_pre(X, fn, scale, base, norm_weight, eps, hc_eps, iterations)
        for target, result in zip((z, post, comb), results, strict=True):
            target.copy_(result)
        return
    if not tokens:
        return
    X, norm_weight = _in_vectors(X), _in_vectors(norm_weight)
    fn = _in_vectors(fn.unflatten(1, (STREAMS, hidden))).flatten(1) if hidden % VECTOR else dense(fn)
    scale, base = dense(scale, align=4), dense(base, align=4)
    padded_z = z.new_empty((tokens, X.shape[2])) if hidden % VECTOR else z
    parts, k_tiles_per_part = _split_projection(tokens, fn.shape[1], jit.gpu_of(device).sms)
    partials = fn.new_empty((tokens, parts, RECORD))
    jit.launch(
        _PROJECT,
        device,
        Overlap(writes=[partials]),
        x=X.flatten(1),
        fn=fn,
        partials=partials,
        k_tiles_per_part=k_tiles_per_part,
    )
    jit.launch(
        _finish_spec(norm_weight.dtype),
        device,
        Overlap(reads_early=[X, scale, base]),
        x=X,
        partials=partials,
        scale=scale,
        base=base,
        weight=norm_weight,
        z=padded_z,
        post=post,
        comb=comb,
        unpadded_hidden=hidden,
        eps=eps,
        hc_eps=hc_eps,
        iterations=iterations,
    )
    if padded_z is not z:
        z.copy_(padded_z[:, :hidden])


@opaque("mhc_post", mutates=("out",))
def _post(y: torch.Tensor, X: torch.Tensor, post: torch.Tensor, comb: torch.Tensor, out: torch.Tensor) -> None:
    if X.device.type == "cpu":
        out.copy_(reference.mhc_post(y, X, post, comb))
    elif X.numel():
        hidden, X = X.shape[2], _in_vectors(X)
        padded_out = torch.empty_like(X) if hidden % VECTOR else out
        jit.launch(_POST, X.device, y=_in_vectors(y), x=X, post=dense(post), comb=dense(comb), out=padded_out)
        if padded_out is not out:
            out.copy_(padded_out[..., :hidden])


def _in_vectors(tensor: torch.Tensor) -> torch.Tensor:
    """Dense, with rows filled up with zeros to whole 16-byte accesses."""
    missing = -tensor.shape[-1] % VECTOR
    return dense(torch.nn.functional.pad(tensor, (0, missing)) if missing else tensor)


def _split_projection(tokens: int, columns: int, sms: int) -> tuple[int, int]:
    """Parts along K, and k-tiles in each: as many parts as fill the GPU once.

    Parts of a single k-tile would cost more in records than they save in time.
    """
    tiles, k_tiles = -(-tokens // TILE_TOKENS), -(-columns // K_TILE)
    k_tiles_per_part = max(2, -(-k_tiles // max(1, _PROJECTION_BLOCKS_PER_SM * sms // tiles)))
    return -(-k_tiles // k_tiles_per_part), k_tiles_per_part


@functools.cache
def _quantize_spec(streams: int, gate_type: torch.dtype, weight_type: torch.dtype) -> KernelSpec:
    types = {"gate_type": TYPE_NAMES[gate_type], "weight_type": TYPE_NAMES[weight_type]}
    return kernel_spec("mhc.mix.MhcQuantize", streams=streams, **types)


@functools.cache
def _finish_spec(weight_type: torch.dtype) -> KernelSpec:
    return kernel_spec("mhc.mix.MhcFinish", weight_type=TYPE_NAMES[weight_type])


def mhc_kernels(arch: str, streams: int = STREAMS) -> set[KernelSpec]:
    """Every kernel of the three operations. None depends on T or H."""
    quantizers = {_quantize_spec(streams, *types) for types in itertools.product(_EITHER, repeat=2)}
    return {_PROJECT, _POST, *map(_finish_spec, _EITHER), *quantizers}
