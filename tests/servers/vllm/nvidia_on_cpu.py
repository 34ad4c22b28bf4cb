"""Has vLLM's CPU engine run the V4 that it builds for NVIDIA GPUs, whose classes DSV4_CUTE_OPS replaces.

Torch stands in for its CUDA, TileLang, DeepGEMM and FlashMLA kernels, on the real caches. Its Triton kernels run in
Triton's interpreter, but for the slowest there, unless NVIDIA_MODEL is "interpreted". None of it calls our code.
"""

import os
from unittest.mock import patch

import torch
from torch.nn.functional import linear, pad, rms_norm, silu
from vllm import _custom_ops
from vllm.forward_context import get_forward_context
from vllm.model_executor.kernels.mhc.torch import mhc_post_torch, mhc_pre_torch
from vllm.model_executor.layers.fused_moe.experts import cpu_moe
from vllm.model_executor.layers.linear import MergedColumnParallelLinear
from vllm.model_executor.layers.sparse_attn_indexer import SparseAttnIndexer
from vllm.models import deepseek_v4
from vllm.models.deepseek_v4 import attention, compressor, sparse_mla
from vllm.models.deepseek_v4.common.ops import cache_utils
from vllm.models.deepseek_v4.nvidia import flashmla, model, mtp
from vllm.models.deepseek_v4.nvidia.ops import o_proj
from vllm.platforms.cpu import CpuPlatform
from vllm.v1.attention.backends.mla import sparse_swa
from vllm.v1.worker.utils import KVBlockZeroer
from vllm.v1.worker.workspace import init_workspace_manager

from testkit.attention import FP8, exact_entries, exact_transform, read_entries, write_entries
from tests.servers.vllm import graphs_on_cpu
from tests.servers.vllm.stand_ins import NVIDIA_MODEL, attend, hc_head_fused_cpu

E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])


def rounded(rows):
    """E4M3 values, and a power-of-two scale for each 128."""
    groups = rows.float().unflatten(-1, (-1, 128))
    scales = (groups.abs().amax(-1, keepdim=True).clamp(min=1e-4) / 448).log2().ceil().exp2()
    return (groups / scales).flatten(-2).to(FP8), scales[..., 0]


def widened(values, scales):
    return values.float() * scales.float().repeat_interleave(128, -1)


# mHC, from vLLM's own references.


def mhc_pre(streams, *mix, norm_weight, norm_eps, **unused):
    post, comb, x = mhc_pre_torch(streams, *mix)
    return post, comb, rms_norm(x, x.shape[1:], norm_weight, norm_eps)


def mhc_first_pre(x, *mix, **norm):
    streams = x[:, None].repeat(1, 4, 1)
    return streams, *mhc_pre(streams, *mix, **norm)


def mhc_post(y, streams, post, comb):
    return mhc_post_torch(y, streams, post.view(-1, 4, 1), comb)


def mhc_post_pre(y, streams, post, comb, *mix, **norm):
    streams = mhc_post(y, streams, post, comb)
    return streams, *mhc_pre(streams, *mix, **norm)


def mhc_head(streams, fn, scale, base, eps, hc_eps):
    return hc_head_fused_cpu(streams, fn, scale, base, hc_eps, eps)


# Products. As on a GPU, rows are rounded to FP8.


def fp8_scaled_mm_cpu(x, weight, scales, *unused):
    return linear(widened(*rounded(x)), widened(weight, scales.float().repeat_interleave(128, 0))).to(x.dtype)


def fp8_einsum(formula, rows, weight, out, recipe):
    matrices = widened(weight[0], weight[1].float().repeat_interleave(128, 0)).unflatten(0, (out.shape[1], -1))
    out.copy_(torch.einsum(formula, widened(*rows), matrices))


def turn_back_and_round(heads, positions, cos_sin_cache, heads_per_group, *sizes):
    groups = exact_transform(heads, rope=cos_sin_cache, positions=positions, back=True)
    return rounded(groups.view(len(heads), -1, 512 * heads_per_group).transpose(0, 1).contiguous())


class Fp32Projection(MergedColumnParallelLinear):
    def forward(self, x):
        return self.quant_method.apply(self, x).float()


def fused_experts_cpu(out, x, gate_up, down, weights, ids, _, gate_up_scales, down_scales, *rest):
    def matrices(codes, scales):
        values = E2M1[torch.stack([codes & 15, codes >> 4], -1).flatten(-2).long()]
        return values * (scales.float() - 127).exp2().repeat_interleave(32, -1)

    limit = rest[6]
    gate, up = torch.einsum("th,eih->tei", x.float(), matrices(gate_up, gate_up_scales)).chunk(2, -1)
    shares = torch.zeros(len(x), len(down)).scatter_add_(1, ids.long().clamp(min=0), weights.float())
    rows = silu(gate.clamp(max=limit)) * up.clamp(-limit, limit) * shares[..., None]
    out.copy_(torch.einsum("tei,ehi->th", rows, matrices(down, down_scales)))


# Attention.


def norm_q_and_kv(q, kv, q_weight, kv_weight, eps):
    return exact_transform(q, eps=eps, weight=q_weight).bfloat16(), exact_transform(
        kv, eps=eps, weight=kv_weight
    ).bfloat16()


def turn_q_and_store_kv(q, kv, pages, slots, positions, rope, heads, eps, page):
    keys = exact_transform(kv, rope=rope, positions=positions)[: len(slots)]
    write_entries(pages.view(len(pages), page, -1), slots[slots >= 0], keys[slots >= 0])
    q = exact_transform(q, eps=eps, rope=rope, positions=positions).bfloat16()
    return pad(q, (0, 0, 0, heads - q.shape[1]))


def listed(slots, lengths):
    return (slots[:, 0] >= 0) & (torch.arange(slots.shape[2]) < lengths[:, None])


def attend_to(q, keys, visible, scale, sinks):
    """Only for the heads that are not padding, whose sinks are finite."""
    heads, keys = int(sinks.isfinite().sum()), keys.float().where(visible[..., None], 0)
    shares = attend(torch.einsum("qhd,qkd->hqk", q[:, :heads].float(), keys) * scale, visible, sinks[:heads])
    return pad(torch.einsum("hqk,qkd->qhd", shares, keys), (0, 0, 0, len(sinks) - heads))


def flash_mla_with_kvcache(*, q, k_cache, indices, topk_length, softmax_scale, attn_sink, out, **rest):
    lists = [(k_cache, indices, topk_length)]
    if rest["extra_k_cache"] is not None:
        lists.append((rest["extra_k_cache"], rest["extra_indices_in_kvcache"], rest["extra_topk_length"]))
    keys = [read_entries(cache, slots.flatten().clamp(min=0).long()).view(len(q), -1, 512) for cache, slots, _ in lists]
    visible = torch.cat([listed(slots, lengths) for _, slots, lengths in lists], 1)
    out[:, 0] = attend_to(q[:, 0], torch.cat(keys, 1), visible, softmax_scale, attn_sink)
    return out, None


def flash_mla_sparse_fwd(*, q, kv, indices, sm_scale, attn_sink, topk_length, out):
    visible = listed(indices, topk_length)
    out.copy_(attend_to(q, kv[indices[:, 0].where(visible, 0), 0], visible, sm_scale, attn_sink))


def dequantize_and_gather_k_cache(out, cache, *, seq_lens, gather_lens, block_table, block_size, offset):
    for request, end in enumerate(seq_lens.tolist()):
        at = torch.arange(0 if gather_lens is None else end - int(gather_lens[request]), end)
        slots = block_table[request, at // block_size] * block_size + at % block_size
        out[request, offset : offset + len(at)] = read_entries(cache, slots)


# The indexer.


def fused_indexer_q_rope_quant(positions, q, rope, weights, softmax_scale, head_scale, use_fp4):
    values, scales = rounded(exact_transform(q, rope=rope, positions=positions))
    return values, weights.float() * scales[..., 0] * softmax_scale * head_scale


def keys_of(cache, pages, count):
    """The bytes of a request's first keys, and of their scales."""
    values, scales = cache[pages[: -(-count // 64)]].flatten(1).split([64 * 128, 64 * 4], 1)
    return values.reshape(-1, 128)[:count], scales.reshape(-1, 4)[:count]


def cp_gather_indexer_k_quant_cache(cache, values, scales, block_table, starts):
    for pages, start, end in zip(block_table, starts.tolist(), starts[1:].tolist(), strict=False):
        values.view(torch.uint8)[start:end], scales[start:end] = keys_of(cache, pages, end - start)


def sparse_attn_indexer(self, hidden_states, q, _, weights):
    by_cache = get_forward_context().attn_metadata
    if by_cache is None:
        return
    step, picks = by_cache[self.k_cache.prefix], self.topk_indices_buffer.fill_(-1)
    starts = by_cache[self.k_cache.prefix.removesuffix(".indexer.k_cache")].query_start_loc.tolist()
    for pages, length, start, end in zip(step.block_table, step.seq_lens.tolist(), starts, starts[1:], strict=False):
        values, scales = keys_of(self.k_cache.kv_cache, pages, length // 4)
        keys = values.view(FP8).float() * scales.view(torch.float32)
        scores = torch.einsum("th,thk->tk", weights[start:end], (q[start:end].float() @ keys.T).relu())
        unseen = torch.arange(len(keys)) >= torch.arange(length - (end - start) + 1, length + 1)[:, None] // 4
        best, indices = scores.masked_fill(unseen, -torch.inf).topk(min(self.topk_tokens, len(keys)))
        picks[start:end, : best.shape[1]] = indices.where(best > -torch.inf, -1)


# Triton kernels with a program for each token, which takes the interpreter 10 ms.


def save_states(*, kv, score, ape, positions, state_cache, slot_mapping, block_size, **unused):
    (live,) = (slot_mapping >= 0).nonzero(as_tuple=True)
    rows = torch.cat([kv, score + ape[positions % len(ape)]], 1)
    state_cache[slot_mapping[live] // block_size, slot_mapping[live] % block_size] = rows[live]


def compress_and_store(*, state_cache, positions, block_table, block_size, kv_cache, compress_ratio, **rest):
    slots, window = rest["k_cache_metadata"].slot_mapping, compress_ratio * (1 + rest["overlap"])
    for token in (slots >= 0).nonzero():
        at = torch.arange(max(int(positions[token]) + 1 - window, 0), int(positions[token]) + 1)
        rows = state_cache[block_table[rest["token_to_req_indices"][token], at // block_size], at % block_size]
        entry = exact_entries(rows, torch.zeros(compress_ratio, rows.shape[1] // 2))[-1:]
        turn = {"rope": rest["cos_sin_cache"], "positions": positions[token] + 1 - compress_ratio}
        entry = exact_transform(entry, eps=rest["rms_norm_eps"], weight=rest["rms_norm_weight"], **turn)
        if rest["head_dim"] == 512:
            write_entries(kv_cache, slots[token], entry)
        else:
            page, place = divmod(int(slots[token]), 64)
            for part, field in zip(kv_cache[page].flatten().split([64 * 128, 64 * 4]), rounded(entry), strict=True):
                part.view(64, -1)[place] = field[0].view(torch.uint8)


def slots_of(places, table, requests, page):
    pages = table[requests[:, None].where(places >= 0, 0), places.clamp(min=0) // page]
    return (pages * page + places % page).where(places >= 0, -1)


def window_slots(slots, lengths, window, width, _, __, starts, ends, requests, valid, table, page, *unused, **rows):
    tokens = torch.arange(rows["num_tokens"]) + rows["token_offset"]
    positions = ends[requests[tokens]] - starts[requests[tokens] + 1] + tokens
    places = (positions - window + 1).clamp(min=0)[:, None] + torch.arange(width)
    visible = (places <= positions[:, None]) & valid[tokens, None]
    slots[: len(tokens), 0] = slots_of(places.where(visible, -1), table, requests[tokens], page)
    lengths[: len(tokens)] = visible.sum(1)


def picked_slots(slots, lengths, picks, requests, table, page, valid):
    slots[:] = slots_of(picks, table, requests[: len(picks)], page)
    lengths[:] = (picks >= 0).sum(1) * valid[: len(picks)]


def all_slots(slots, lengths, prefill_places, positions, ratio, width, decoded, requests, table, page, own_slots):
    places = torch.arange(width).where(torch.arange(width) < (positions[:, None] + 1) // ratio, -1)
    picked_slots(slots[:decoded, :width], lengths[:decoded], places[:decoded], requests, table, page, own_slots >= 0)
    prefill_places[: len(places) - decoded, :width] = places[decoded:]


def install():
    deepseek_v4.DeepseekV4ForCausalLM, deepseek_v4.DeepSeekV4MTP = model.DeepseekV4ForCausalLM, mtp.DeepSeekV4MTP
    # Without AMX the platform would turn chunked prefill and prefix caching off, for the sake of its own kernels.
    with_amx = patch("torch.cpu._is_amx_tile_supported", lambda: True)
    CpuPlatform.check_and_update_config = staticmethod(with_amx(CpuPlatform.check_and_update_config))
    cpu_moe.CPUExpertsMxfp4._supports_current_device = staticmethod(lambda: True)
    cpu_moe.fused_experts_cpu = fused_experts_cpu
    graphs_on_cpu.install()
    init_workspace_manager(torch.device("cpu"))

    model.mhc_pre_tilelang, model.mhc_pre_broadcast_tilelang = mhc_pre, mhc_first_pre
    model.mhc_fused_post_pre_tilelang = model.mhc_fused_post_pre_tilelang_reuse_residual = mhc_post_pre
    for module in model, mtp:
        module.mhc_post_tilelang, module.hc_head_fused_kernel_tilelang = mhc_post, mhc_head
    vars(torch.ops._C).update(
        fp8_scaled_mm_cpu=fp8_scaled_mm_cpu,
        convert_scale_packed=lambda scales: scales.data,
        fused_deepseek_v4_qnorm_rope_kv_rope_quant_insert=turn_q_and_store_kv,
    )
    vars(torch.ops.vllm).update(fused_inv_rope_fp8_quant_kernel=turn_back_and_round)
    o_proj.fp8_einsum, flashmla.compute_fp8_einsum_recipe = fp8_einsum, lambda: ((1, 128, 128), False)
    compressor.MergedColumnParallelLinear = Fp32Projection
    attention.fused_q_kv_rmsnorm, attention.fused_indexer_q_rope_quant = norm_q_and_kv, fused_indexer_q_rope_quant
    sparse_swa.get_mla_metadata = lambda: ("FlashMLA's plan", None)
    flashmla.flash_mla_with_kvcache, flashmla.flash_mla_sparse_fwd = flash_mla_with_kvcache, flash_mla_sparse_fwd
    flashmla.dequantize_and_gather_k_cache = dequantize_and_gather_k_cache
    _custom_ops.cp_gather_indexer_k_quant_cache = cp_gather_indexer_k_quant_cache
    SparseAttnIndexer.forward_cpu = sparse_attn_indexer
    if os.environ[NVIDIA_MODEL] != "interpreted":
        compressor._SAVE_PARTIAL_STATES_KERNEL = save_states
        compressor.compress_norm_rope_store_triton = compress_and_store
        sparse_swa._COMPUTE_SWA_INDICES_AND_LENS_KERNEL = window_slots
        cache_utils._COMPUTE_GLOBAL_TOPK_INDICES_AND_LENS_KERNEL = picked_slots
        sparse_mla._BUILD_C128A_TOPK_METADATA_KERNEL = all_slots
        KVBlockZeroer.zero_block_ids = lambda *unused: None  # so a new block holds what its last owner left
