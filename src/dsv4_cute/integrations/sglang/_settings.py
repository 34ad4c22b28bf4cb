"""The settings that we cannot serve. The server's own are refused in its first process, before any worker starts."""

from collections.abc import Sequence
from typing import Any

import torch
from sglang.srt.arg_groups.model_override_base import resolved_view
from sglang.srt.environ import envs

from _dsv4_cute_plugins import NAME
from dsv4_cute.integrations._serving import refuse, refuse_for
from dsv4_cute.kernels.mhc.geometry import STREAMS

V4 = "DeepseekV4ForCausalLM"
# These pass a checkpoint's tensors through the layer's loader. The others copy another backend's finished weights.
_LOAD_FORMATS = (
    *("auto", "safetensors", "fastsafetensors", "instanttensor", "runai_streamer"),
    *("pt", "npcache", "mistral", "dummy"),
)


def is_deterministic(server_args: Any) -> bool:
    """--rl-on-policy-target implies the flag."""
    return bool(resolved_view(server_args).enable_deterministic_inference)


def _loading(args: Any) -> dict[str, object]:
    return {
        f"--load-format {args.load_format}": args.load_format not in _LOAD_FORMATS,
        # These move or share the weights behind our back, or expect them in the checkpoint's layout.
        "--cpu-offload-gb": args.cpu_offload_gb > 0,
        "--offload-group-size": args.offload_group_size > 0,
        "--weight-cache-mode": args.weight_cache_mode != "off",
        "--startup-weight-load-mode": args.startup_weight_load_mode != "serial",
        "--cuda-graph-persistence": args.cuda_graph_persistence,
    }


def check_server(server_args: Any) -> None:
    """For the experts."""
    args = resolved_view(server_args)  # `server_args` itself holds only what the user typed
    draft_format = args.speculative_draft_load_format or args.load_format
    refuse(
        {
            f"--quantization {args.quantization}, for which SGLang chooses {args.moe_runner_backend}": (
                server_args.moe_runner_backend == NAME != args.moe_runner_backend
            ),
            **_loading(args),
            f"--speculative-draft-load-format {draft_format}": draft_format not in (args.load_format, *_LOAD_FORMATS),
            "--enable-paged-experts": args.enable_paged_experts,
            "--kt-weight-path": args.kt_weight_path,
            "--dwdp-size": args.dwdp_size > 1,
            "--enable-elastic-expert-backup": args.enable_elastic_expert_backup,
            # These need a step between our two GEMMs, or a signal from inside the second.
            "--enable-lora": args.enable_lora or args.lora_paths,
            "--enable-single-batch-overlap": args.enable_single_batch_overlap,
        }
    )


def check_server_for_ops(server_args: Any, ops: Sequence[str]) -> None:
    """For any of the other operations."""
    args = resolved_view(server_args)
    refuse_for(
        ops,
        {
            **_loading(args),
            "--enable-lora": args.enable_lora or args.lora_paths,
            # These take other paths through a layer. Context parallelism also slices weights, and sends rows as FP8.
            "--enable-two-batch-overlap": args.enable_two_batch_overlap,
            "--enable-prefill-cp": args.enable_prefill_cp,
            "--enable-cp-decode-attn-tp": args.enable_cp_decode_attn_tp,
            "--attn-cp-size": args.attn_cp_size > 1,
            "--dcp-size": args.dcp_size > 1,
        },
    )
    if "linear" in ops:
        gemm = server_args.fp8_gemm_runner_backend
        refuse_for(
            ["linear"],
            {
                f"--fp8-gemm-backend {gemm}": gemm != "auto",
                "SGLANG_FORCE_FP8_MARLIN": envs.SGLANG_FORCE_FP8_MARLIN.get(),
                # The first rounds the shared expert's rows for DeepGEMM, and the second runs that expert itself.
                "SGLANG_OPT_MOE_QUANT_ONCE": envs.SGLANG_OPT_MOE_QUANT_ONCE.get(),
                f"--moe-a2a-backend {args.moe_a2a_backend}": args.moe_a2a_backend == "megamoe",
            },
        )


def check_model(model: Any, ops: Sequence[str]) -> None:
    """The other operations are hooks into SGLang's V4 for NVIDIA GPUs. `model` is a worker's ModelConfig."""
    sizes = model.hf_config
    refuse_for(ops, {f"{sizes.architectures[0]} (it needs {V4})": sizes.architectures[0] != V4})
    from sglang.srt.models import deepseek_v4

    layer = deepseek_v4.DeepseekV4DecoderLayer
    refuse_for(
        ops,
        {
            f"the model type {sizes.model_type} (it needs deepseek_v4)": sizes.model_type != "deepseek_v4",
            "hc_pre_from_prev_sublayer": sizes.hc_pre_from_prev_sublayer,
            f"{layer.__name__} (it needs the layer for NVIDIA GPUs)": (
                layer is not deepseek_v4.DeepseekV4CudaDecoderLayer
            ),
            f"--dtype {str(model.dtype).removeprefix('torch.')} (it needs bfloat16)": model.dtype != torch.bfloat16,
        },
    )
    if "mhc" in ops:
        refuse_for(["mhc"], {f"hc_mult {sizes.hc_mult} (it needs {STREAMS})": sizes.hc_mult != STREAMS})
