"""The launches of `mhc_pre`, `mhc_post`, `mhc_post_pre` and `mhc_head`. They take at least one token."""

import functools
from typing import NamedTuple

import torch

from dsv4_cute import jit
from dsv4_cute.jit import KernelSpec, Overlap, kernel_spec
from dsv4_cute.kernels.mhc.geometry import K_TILE, POST_TOKENS, RECORD, STREAMS, TILE_TOKENS, VECTOR
from dsv4_cute.ops.common.invariance import is_batch_invariant
from dsv4_cute.ops.common.rows import TYPE_NAMES
from dsv4_cute.ops.common.views import dense, is_dense

PROJECT = kernel_spec("mhc.project.MhcProject")
POST = kernel_spec("mhc.post.MhcPost")
POST_WARPS = 4
POST_PROJECT = kernel_spec("mhc.post_project.MhcPostProject", warps=POST_WARPS)
_PROJECTION_BLOCKS_PER_SM = 2
_MAX_INVARIANT_PARTS = 256

Tensors = tuple[torch.Tensor, torch.Tensor, torch.Tensor, torch.Tensor]


class Mixer(NamedTuple):
    """What turns streams into z and the gates."""

    fn: torch.Tensor
    scale: torch.Tensor
    base: torch.Tensor
    norm_weight: torch.Tensor
    eps: float
    hc_eps: float
    iterations: int


def run_pre(X: torch.Tensor, mixer: Mixer, z: torch.Tensor, post: torch.Tensor, comb: torch.Tensor) -> None:
    """For `mhc_head`, fn has A's rows alone, and post and comb have no rows."""
    tokens, _, hidden = X.shape
    X, mixer = _in_vectors(X), _in_kernel_form(mixer)
    # Blocks store their results while others still read X.
    in_place = hidden % VECTOR == 0 and is_dense(z) and z.untyped_storage() is not X.untyped_storage()
    padded_z = z if in_place else z.new_empty((tokens, X.shape[2]))
    parts, k_tiles = _split_projection(tokens, mixer.fn.shape[1], jit.gpu_of(X.device).sms)
    partials = mixer.fn.new_empty((tokens, parts, RECORD))
    overlap = Overlap(writes=[partials])
    jit.launch(PROJECT, X.device, overlap, x=X.flatten(1), fn=mixer.fn, partials=partials, k_tiles_per_part=k_tiles)
    _finish(mixer, partials, (X, padded_z, post, comb), hidden, streams_are_new=False)
    if not in_place:
        z.copy_(padded_z[:, :hidden])


def run_post(y: torch.Tensor, X: torch.Tensor, post: torch.Tensor, comb: torch.Tensor, out: torch.Tensor) -> None:
    hidden, X = X.shape[2], _in_vectors(X)
    padded_out = torch.empty_like(X) if hidden % VECTOR else out
    jit.launch(POST, X.device, y=_in_vectors(y), x=X, post=dense(post), comb=dense(comb), out=padded_out)
    if padded_out is not out:
        out.copy_(padded_out[..., :hidden])


def run_post_pre(inputs: Tensors, mixer: Mixer, results: Tensors) -> None:
    """From y, X, post and comb to the new streams, z, post and comb."""
    (y, X, post, comb), out = inputs, results[0]
    tokens, _, hidden = X.shape
    if hidden % VECTOR:  # padding costs more than fusing saves
        run_post(y, X, post, comb, out)
        run_pre(out, mixer, *results[1:])
        return
    mixer = _in_kernel_form(mixer)
    parts = -(-STREAMS * hidden // (POST_WARPS * K_TILE))
    partials = mixer.fn.new_empty((tokens, parts, RECORD))
    jit.launch(
        POST_PROJECT,
        X.device,
        Overlap(writes=[out, partials]),
        y=dense(y),
        x=dense(X),
        post=dense(post),
        comb=dense(comb),
        fn=mixer.fn,
        out=out,
        partials=partials,
        blocks_per_part=min(-(-tokens // POST_TOKENS), max(1, 8 // POST_WARPS * jit.gpu_of(X.device).sms // parts)),
    )
    _finish(mixer, partials, results, hidden, streams_are_new=True)


def _split_projection(tokens: int, columns: int, sms: int) -> tuple[int, int]:
    """Parts along K, and k-tiles in each: as many parts as fill the GPU once.

    Parts of a single k-tile would cost more in records than they save in time.
    """
    tiles, k_tiles = -(-tokens // TILE_TOKENS), -(-columns // K_TILE)
    if is_batch_invariant():  # parts as long as `mhc_post_pre`'s, whose order never depends on the tokens
        k_tiles_per_part = max(POST_WARPS, -(-k_tiles // _MAX_INVARIANT_PARTS))
    else:
        k_tiles_per_part = max(2, -(-k_tiles // max(1, _PROJECTION_BLOCKS_PER_SM * sms // tiles)))
    return -(-k_tiles // k_tiles_per_part), k_tiles_per_part


@functools.cache
def finish_spec(weight_type: torch.dtype) -> KernelSpec:
    return kernel_spec("mhc.mix.MhcFinish", weight_type=TYPE_NAMES[weight_type])


def _finish(mixer: Mixer, partials: torch.Tensor, tensors: Tensors, hidden: int, streams_are_new: bool) -> None:
    X, z, post, comb = tensors
    jit.launch(
        finish_spec(mixer.norm_weight.dtype),
        X.device,
        Overlap(reads_early=[None if streams_are_new else X, mixer.scale, mixer.base]),
        x=X,
        partials=partials,
        scale=mixer.scale,
        base=mixer.base,
        weight=mixer.norm_weight,
        z=z,
        post=post,
        comb=comb,
        streams_are_new=int(streams_are_new),
        unpadded_hidden=hidden,
        eps=mixer.eps,
        hc_eps=mixer.hc_eps,
        iterations=mixer.iterations,
    )


def _in_kernel_form(mixer: Mixer) -> Mixer:
    fn, scale, base, norm_weight, eps, hc_eps, iterations = mixer
    hidden = len(norm_weight)
    fn = _in_vectors(fn.unflatten(1, (STREAMS, hidden))).flatten(1) if hidden % VECTOR else dense(fn)
    return Mixer(fn, dense(scale, align=4), dense(base, align=4), _in_vectors(norm_weight), eps, hc_eps, iterations)


def _in_vectors(tensor: torch.Tensor) -> torch.Tensor:
    """Dense, with rows filled up with zeros to whole 16-byte accesses."""
    missing = -tensor.shape[-1] % VECTOR
    return dense(torch.nn.functional.pad(tensor, (0, missing)) if missing else tensor)
