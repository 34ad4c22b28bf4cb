"""The settings that we cannot serve. Each is refused by name while the model is made, before any weight is read."""

from typing import Any

import torch
from vllm import envs
from vllm.model_executor.layers.fused_moe.activation import MoEActivation

from dsv4_cute.formats.swiglu import SwiGLU
from dsv4_cute.integrations._serving import refuse

DISPATCHERS = ("allgather_reducescatter", "deepep_high_throughput", "deepep_low_latency")
GPT_OSS_SWIGLU = SwiGLU(7.0, 1.702, 1.0)  # vLLM's layer does not carry these numbers: its kernels know them


def check_engine(config: Any) -> None:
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
            f"--load-format {load_format}": load_format in ("sharded_state", "runai_streamer_sharded", "ipc_cache"),
            "VLLM_RELOAD_MODE=direct (layerwise reloads work)": envs.VLLM_RELOAD_MODE == "direct",
            "--quantization-config for moe (DSV4_CUTE_COMPUTE picks the arithmetic)": experts_override is not None,
            "VLLM_STRICT_QUANT_SCHEME (DSV4_CUTE_COMPUTE picks the arithmetic)": envs.VLLM_STRICT_QUANT_SCHEME,
            "VLLM_BATCH_INVARIANT": envs.VLLM_BATCH_INVARIANT,
        }
    )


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
