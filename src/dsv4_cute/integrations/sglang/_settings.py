"""The server's settings that we cannot serve. They are refused in its first process, before any worker starts."""

from typing import Any

from sglang.srt.arg_groups.model_override_base import resolved_view

from _dsv4_cute_plugins import NAME
from dsv4_cute.integrations._serving import refuse

# These pass a checkpoint's tensors through the layer's loader. The others copy another backend's finished weights.
_LOAD_FORMATS = (
    *("auto", "safetensors", "fastsafetensors", "instanttensor", "runai_streamer"),
    *("pt", "npcache", "mistral", "dummy"),
)


def is_deterministic(server_args: Any) -> bool:
    """--rl-on-policy-target implies the flag."""
    return bool(resolved_view(server_args).enable_deterministic_inference)


def check_server(server_args: Any) -> None:
    args = resolved_view(server_args)  # `server_args` itself holds only what the user typed
    draft_format = args.speculative_draft_load_format or args.load_format
    refuse(
        {
            f"--quantization {args.quantization}, for which SGLang chooses {args.moe_runner_backend}": (
                server_args.moe_runner_backend == NAME != args.moe_runner_backend
            ),
            f"--load-format {args.load_format}": args.load_format not in _LOAD_FORMATS,
            f"--speculative-draft-load-format {draft_format}": draft_format not in (args.load_format, *_LOAD_FORMATS),
            # These move or share the weights behind our back, or expect them in the checkpoint's layout.
            "--cpu-offload-gb": args.cpu_offload_gb > 0,
            "--offload-group-size": args.offload_group_size > 0,
            "--enable-paged-experts": args.enable_paged_experts,
            "--kt-weight-path": args.kt_weight_path,
            "--dwdp-size": args.dwdp_size > 1,
            "--enable-elastic-expert-backup": args.enable_elastic_expert_backup,
            "--weight-cache-mode": args.weight_cache_mode != "off",
            "--startup-weight-load-mode": args.startup_weight_load_mode != "serial",
            "--cuda-graph-persistence": args.cuda_graph_persistence,
            # These need a step between our two GEMMs, or a signal from inside the second.
            "--enable-lora": args.enable_lora or args.lora_paths,
            "--enable-single-batch-overlap": args.enable_single_batch_overlap,
        }
    )
