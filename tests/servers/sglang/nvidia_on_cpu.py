"""Has SGLang's engine run, on the CPU, the V4 that it builds for an NVIDIA GPU: its CUDA decoder layer, the boundaries
between that layer's blocks, and the whole of `MQALayer`. Only window layers run, since only they have stand-ins here.

An operation in DSV4_CUTE_OPS gets no stand-in. Where a hook misses, SGLang calls its own kernel, and fails.
"""

import os
from unittest.mock import patch

import torch
from sglang.srt.plugins.hook_registry import HookType

from dsv4_cute import Mxfp4Tensor
from tests.servers.sglang.stand_ins import FP8, V4, swiglu
from tests.servers.sglang.worker_hooks import replace, withdraw, worker_hook

MOE = "sglang.srt.layers.quantization.fp8.Fp8MoEMethod"
POOL = "sglang.srt.mem_cache.deepseek_v4_memory_pool.DeepSeekV4TokenToKVPool"
RUNNER = "sglang.srt.model_executor.model_runner.ModelRunner"
WINDOW, TURNED = 128, 64
OPS = os.environ.get("DSV4_CUTE_OPS", "")

withdraw(f"{V4}.MQALayer.forward")
if "linear" in OPS:
    withdraw(f"{FP8}.apply", f"{FP8}.process_weights_after_loading")
if "mhc" in OPS:
    withdraw(*(f"{V4}.DeepseekV4{name}" for name in ("DecoderLayerBase.hc_pre", "DecoderLayerBase.hc_post")))
    withdraw(f"{V4}.DeepseekV4Model.hc_head")
    del os.environ["SGLANG_OPT_USE_TILELANG_MHC_PRE"]  # by default SGLang fuses across layers, and warms its kernels


@worker_hook(f"{RUNNER}.__init__", HookType.BEFORE)
def as_on_cuda(*args, **kwargs):
    from sglang.srt.models import deepseek_v4

    deepseek_v4._is_cuda = True
    deepseek_v4.DeepseekV4DecoderLayer = deepseek_v4.DeepseekV4CudaDecoderLayer
    if os.environ.get("DSV4_TEST_BLACKWELL"):  # its defaults for `wo_a`
        deepseek_v4._FP8_WO_A_GEMM = deepseek_v4._FP8_WO_A_UE8M0 = True


@worker_hook(f"{V4}.DeepseekV4Model.__init__", HookType.AROUND)
def without_side_streams(init, *args, **kwargs):
    with patch("torch.cuda.Stream", lambda: None):
        init(*args, **kwargs)


@replace("sglang.srt.distributed.parallel_state.inplace_all_reduce")
def all_reduce(tensor, group_name):
    from sglang.srt.runtime_context import get_parallel

    torch.distributed.all_reduce(tensor, group=get_parallel().tp_group.device_group)


def experts(method, layer, dispatch_output):
    """SGLang's own MXFP4 experts."""
    from sglang.srt.layers.moe.token_dispatcher.standard import StandardCombineInput

    def product(rows, codes, scales):
        weights = Mxfp4Tensor(codes.data.view(torch.uint8), scales.data.to(torch.float8_e8m0fnu))
        return rows @ weights.dequantize(torch.float32).mT

    x, (weights, ids, _), config = dispatch_output.hidden_states, dispatch_output.topk_output, layer.moe_runner_config
    hidden = torch.empty(len(layer.w2_weight), len(x), layer.intermediate_size_per_partition)
    swiglu(product(x.float(), layer.w13_weight, layer.w13_weight_scale_inv), hidden, config.swiglu_limit)
    picked = product(hidden, layer.w2_weight, layer.w2_weight_scale_inv)[ids, torch.arange(len(x))[:, None]]
    scale = 1 if layer.should_fuse_routed_scaling_factor_in_topk else config.routed_scaling_factor
    return StandardCombineInput((picked * weights[..., None] * scale).sum(1).to(x.dtype))


if "experts" not in OPS:
    replace(f"{MOE}.apply")(experts)
    replace(f"{MOE}.process_weights_after_loading")(lambda method, layer: None)


def turned(rows, turns):
    """`rows` are (T, heads, width), and their last columns turn in pairs."""
    pairs = torch.view_as_complex(rows[..., -TURNED:].float().unflatten(-1, (-1, 2)).contiguous())
    return torch.cat([rows[..., :-TURNED], torch.view_as_real(pairs * turns[:, None]).flatten(-2)], -1)


def normed(rows, eps):
    return torch.nn.functional.rms_norm(rows.float(), rows.shape[-1:], eps=eps)


@replace(f"{V4}.fused_q_norm_rope")
def q_norm_rope(q, out, eps, turns, positions):
    out.copy_(turned(normed(q, eps), turns[positions]))


@replace(f"{V4}.fused_rope_inplace")
def rope(q, k, turns, positions, inverse=False):
    q.copy_(turned(q, turns[positions].conj() if inverse else turns[positions]))


KEYS = {}  # by layer and slot


@replace(f"{POOL}.set_swa_key_buffer_radix_fused_norm_rope")
def store_keys(pool, layer_id, swa_loc, kv, kv_weight, eps, freqs_cis, positions):
    keys = turned((normed(kv, eps) * kv_weight)[:, None], freqs_cis[positions])[:, 0]
    KEYS.update({(layer_id, slot): key for slot, key in zip(swa_loc.tolist(), keys, strict=True)})


def attend(backend, q, layer, forward_batch, attn_sink, compress_ratio, **unused):
    """Like FlashMLA, this takes and gives padded heads."""
    assert compress_ratio == 0
    requests, heads = forward_batch.req_pool_indices, layer.tp_q_head_num
    if forward_batch.forward_mode.is_extend():
        requests = requests.repeat_interleave(forward_batch.extend_seq_lens)
    out = torch.full_like(q, torch.nan)
    out[:, :heads] = 0  # for rows of padding
    for row, (request, position) in enumerate(zip(requests, forward_batch.positions.tolist(), strict=False)):
        slots = backend.req_to_token_pool.req_to_token[request, max(0, position + 1 - WINDOW) : position + 1]
        keys = torch.stack([KEYS[layer.layer_id, slot] for slot in slots.tolist()])
        scores = torch.cat([q[row, :heads].float() @ keys.T * layer.scaling, attn_sink[:heads, None]], 1)
        out[row, :heads] = scores.softmax(1)[:, :-1] @ keys
    return out


@worker_hook(f"{V4}.DeepseekV4ForCausalLM.load_weights", HookType.BEFORE)
def window_attention(*args, **kwargs):
    from sglang.srt.layers.attention.torch_native_backend import TorchNativeAttnBackend

    TorchNativeAttnBackend.forward = attend
    TorchNativeAttnBackend.get_swa_out_cache_loc = lambda backend, batch: batch.out_cache_loc
    TorchNativeAttnBackend.get_cpu_graph_seq_len_fill_value = lambda backend: 1  # for data-parallel padding
