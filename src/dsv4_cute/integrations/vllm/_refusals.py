"""The settings that we cannot serve. Each is refused by name while the model is made, before any weight is read."""

from collections.abc import Sequence
from typing import Any

import torch
from vllm import envs
from vllm.model_executor.layers.fused_moe.activation import MoEActivation
from vllm.platforms import current_platform
from vllm.utils.deep_gemm import mqa_logits_use_mx_scales

from dsv4_cute.formats.swiglu import SwiGLU
from dsv4_cute.formats.tensors import FP8_GROUP
from dsv4_cute.integrations._serving import refuse, refuse_for
from dsv4_cute.kernels.attention.geometry import HEAD_DIM
from dsv4_cute.kernels.indexer.geometry import HEAD_DIM as INDEXER_HEAD_DIM
from dsv4_cute.kernels.mhc.geometry import STREAMS
from dsv4_cute.ops.attention.api import MAX_WIDTH
from dsv4_cute.ops.common.model import INDEXER_HEADS, MAX_ATTENTION_HEADS
from dsv4_cute.ops.common.transform import TURNED
from dsv4_cute.ops.topk.api import MAX_K

DISPATCHERS = ("allgather_reducescatter", "deepep_high_throughput", "deepep_low_latency")
PROCESSED_FORMATS = ("sharded_state", "runai_streamer_sharded", "ipc_cache")  # they hold another backend's tensors
DRAFT_METHODS = ("mtp",)
V4 = "DeepseekV4ForCausalLM"
GPT_OSS_SWIGLU = SwiGLU(7.0, 1.702, 1.0)  # vLLM's layer does not carry these numbers: its kernels know them


def check_engine(config: Any) -> None:
    """For the experts."""
    model, offload, load_format = config.model_config, config.offload_config, config.load_config.load_format
    experts_override = getattr(model.quantization_config, "moe", None)
    refuse(
        {
            f"{model.architecture}, which has no routed experts": not model.is_moe,
            f"--dtype {str(model.dtype).removeprefix('torch.')} (it needs bfloat16)": model.dtype != torch.bfloat16,
            "--enable-lora": config.lora_config is not None,
            "--enable-elastic-ep": config.parallel_config.enable_elastic_ep,
            # These four would move or overwrite the checkpoint's tensors, which are gone once they are packed.
            "--cpu-offload-gb": offload.uva.cpu_offload_gb,
            "--offload-group-size": offload.prefetch.offload_group_size,
            f"--load-format {load_format}": load_format in PROCESSED_FORMATS,
            "VLLM_RELOAD_MODE=direct (layerwise reloads work)": envs.VLLM_RELOAD_MODE == "direct",
            "--quantization-config for moe (DSV4_CUTE_COMPUTE picks the arithmetic)": experts_override is not None,
            "VLLM_STRICT_QUANT_SCHEME (DSV4_CUTE_COMPUTE picks the arithmetic)": envs.VLLM_STRICT_QUANT_SCHEME,
        }
    )


def check_engine_for_ops(config: Any, ops: Sequence[str]) -> None:
    """For any of the other operations, which are hooks into vLLM's NVIDIA model of V4."""
    model, parallel, offload = config.model_config, config.parallel_config, config.offload_config
    drafts, load_format = config.speculative_config, config.load_config.load_format
    refuse_for(ops, {f"{model.architecture} (it needs {V4})": model.architecture != V4})
    from vllm.models import deepseek_v4
    from vllm.models.deepseek_v4.nvidia import model as nvidia

    sizes, kernels = model.hf_config, config.kernel_config
    refuse_for(
        ops,
        {
            f"the model that vLLM has for {current_platform.device_name} (it needs the one for NVIDIA GPUs)": (
                getattr(deepseek_v4, V4) is not getattr(nvidia, V4)
            ),
            f"--dtype {str(model.dtype).removeprefix('torch.')} (it needs bfloat16)": model.dtype != torch.bfloat16,
            "--enable-lora": config.lora_config is not None,
            "--cpu-offload-gb": offload.uva.cpu_offload_gb,
            "--offload-group-size": offload.prefetch.offload_group_size,
            f"--load-format {load_format}": load_format in PROCESSED_FORMATS,
            "--enable-dbo or --ubatch-size": parallel.use_ubatching,
            "--decode-context-parallel-size": parallel.decode_context_parallel_size > 1,
            "--prefill-context-parallel-size": parallel.prefill_context_parallel_size > 1,
            f"the speculative method {drafts and drafts.method} (it takes {', '.join(DRAFT_METHODS)})": (
                drafts and drafts.method not in DRAFT_METHODS
            ),
            "enable_adaptive_verification": drafts and drafts.enable_adaptive_verification,
            # vLLM orders a short request's picks by whether the step has a long one, so its V4 is not invariant.
            "VLLM_BATCH_INVARIANT": envs.VLLM_BATCH_INVARIANT,
        },
    )
    backend = nvidia._select_dsv4_attn_cls(config)
    not_flashmla = {
        f"{backend.__name__} (it needs --attention-backend FLASHMLA_SPARSE_DSV4)": (
            backend is not nvidia.DeepseekV4FlashMLAAttention
        )
    }
    heads = sizes.num_attention_heads // parallel.tensor_parallel_size
    turned = {f"qk_rope_head_dim {sizes.qk_rope_head_dim} (it needs {TURNED})": sizes.qk_rope_head_dim != TURNED}
    by_op = {
        "indexer": turned
        | {
            f"an indexer with {sizes.index_n_heads} heads of {sizes.index_head_dim} (it needs 32 or 64 of 128)": (
                sizes.index_n_heads not in INDEXER_HEADS or sizes.index_head_dim != INDEXER_HEAD_DIM
            ),
            f"index_topk {sizes.index_topk} (it takes up to {MAX_K})": sizes.index_topk > MAX_K,
            "indexer_kv_dtype mxfp4": config.attention_config.resolve_indexer_kv_dtype("fp8") != "fp8",
            # There vLLM's own keys have E8M0 scales, and ours fp32 ones: a peer could misread them.
            "--kv-transfer-config on sm_100": config.kv_transfer_config and mqa_logits_use_mx_scales(),
        },
        "attention": turned
        | not_flashmla
        | {
            f"{heads} attention heads a rank (it needs a multiple of 8, up to {MAX_ATTENTION_HEADS})": (
                heads % 8 or heads > MAX_ATTENTION_HEADS
            ),
            f"head_dim {sizes.head_dim} (it needs {HEAD_DIM})": sizes.head_dim != HEAD_DIM,
            f"--max-model-len over {128 * MAX_WIDTH}": model.max_model_len > 128 * MAX_WIDTH,
        },
        "mhc": {f"hc_mult {sizes.hc_mult} (it needs {STREAMS})": sizes.hc_mult != STREAMS},
        "linear": not_flashmla
        | {
            "projections that are not FP8 in blocks of 128 x 128": (
                getattr(config.quant_config, "weight_block_size", None) != [FP8_GROUP, FP8_GROUP]
            ),
            f"--linear-backend {kernels.linear_backend}": kernels.linear_backend != "auto",
            "linear_backend_per_quant for fp8_block_w8a8": "fp8_block_w8a8" in (kernels.linear_backend_per_quant or {}),
        },
    }
    for op in ops:
        refuse_for([op], by_op[op])


def check_layer(layer: Any, compute: str, block: int, is_gpt_oss: bool) -> None:
    """`block` is the number of columns that share a scale."""
    moe = layer.moe_config
    parallel, columns = moe.moe_parallel_config, moe.intermediate_size_per_partition
    # gpt-oss's loader deals out whole blocks. The others cut codes and scales evenly, each on its own.
    cut = f"--tensor-parallel-size {moe.tp_size}, which cuts blocks of {block} at {columns} columns a rank"
    refuse(
        {
            f"{cut} (--enable-expert-parallel does not)": columns % block and not is_gpt_oss,
            f"--all2all-backend {parallel.all2all_backend} (it takes {', '.join(DISPATCHERS)})": (
                parallel.use_all2all_kernels and parallel.all2all_backend not in DISPATCHERS
            ),
            "DSV4_CUTE_COMPUTE=fp4 with deepep_low_latency": compute == "fp4" and moe.use_deepep_ll_kernels,
            "apply_router_weight_on_input": layer.apply_router_weight_on_input,
            "shared experts that are fused into the routed ones": layer.expert_map_manager.num_fused_shared_experts,
            "NVFP4 experts with biases": moe.has_bias and block == 16,  # vLLM makes no parameters for them
        }
    )


def activation_of(layer: Any, is_gpt_oss: bool) -> SwiGLU:
    kind, limit, alpha, beta = layer.activation, layer.swiglu_limit or None, layer.swiglu_alpha, layer.swiglu_beta
    if kind == MoEActivation.SWIGLUOAI and is_gpt_oss:
        return GPT_OSS_SWIGLU
    if kind == MoEActivation.SWIGLUOAI_UNINTERLEAVE:
        return SwiGLU(limit, 1.0 if alpha is None else alpha, beta or 0.0)
    refuse(
        {
            f"the activation {kind.value} on these weights": kind != MoEActivation.SILU,
            "swiglu_alpha with the activation silu": alpha not in (None, 1),  # vLLM's own backends disagree on these
            "swiglu_beta with the activation silu": beta,
        }
    )
    return SwiGLU(limit)
