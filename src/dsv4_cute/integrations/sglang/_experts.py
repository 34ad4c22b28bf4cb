"""The quantization method of each expert layer, and the runner that turns SGLang's dispatches into our calls."""

from typing import Any

import torch
from sglang.srt.distributed.device_communicators.pynccl_allocator import use_symmetric_memory
from sglang.srt.layers import deep_gemm_wrapper
from sglang.srt.layers.dp_attention import is_allocation_symmetric
from sglang.srt.layers.moe.moe_runner.base import DispatchMoeRunnerCore
from sglang.srt.layers.moe.moe_runner.runner import MoeRunner
from sglang.srt.layers.moe.token_dispatcher.deepep import (
    DeepEPLLCombineInput,
    DeepEPLLDispatchOutput,
    DeepEPNormalCombineInput,
    DeepEPNormalDispatchOutput,
)
from sglang.srt.layers.moe.token_dispatcher.standard import StandardCombineInput
from sglang.srt.layers.moe.utils import get_deepep_mode, get_moe_a2a_backend, resolve_moe_runner_backend
from sglang.srt.layers.quantization.base_config import FusedMoEMethodBase
from sglang.srt.runtime_context import get_exec, get_model, get_parallel

from _dsv4_cute_plugins import NAME
from dsv4_cute import Experts, Fp8Tensor, SwiGLU, run_moe, run_moe_masked
from dsv4_cute.formats.tensors import FP8_GROUP
from dsv4_cute.integrations._serving import Takeover, compute_mode, hooking_into, pack_layer, packed_tensors, refuse
from dsv4_cute.integrations.sglang._formats import GPT_OSS, Format, format_of
from dsv4_cute.integrations.sglang._patching import MAX_TOKENS, log_takeover
from dsv4_cute.integrations.sglang._weights import Projection

_takeover = Takeover(log_takeover)


class ExpertMethod(FusedMoEMethodBase):
    """SGLang calls these methods in the order in which they stand."""

    fuse_routed_scaling_factor_in_topk = True  # the router's weights then include the routed scale

    @hooking_into("sglang")
    def create_weights(
        self,
        layer: Any,
        num_experts: int,
        hidden_size: int,
        intermediate_size_per_partition: int,
        params_dtype: torch.dtype,
        *,
        weight_loader: Any,
        with_bias: bool,
        **unused: Any,
    ) -> None:
        format = format_of(layer)
        self.compute = compute_mode(format.number_format)
        self.experts: Experts | None = None
        config, width = layer.moe_runner_config, intermediate_size_per_partition
        interleaved = config.gemm1_alpha is not None and config.gate_up_interleaved
        if format is GPT_OSS and interleaved:
            width += -width % format.block  # gpt-oss deals out whole blocks, and leaves the last ranks short
        _check_layer(layer, format, width, interleaved)
        refuse(
            {"experts that are stacked in one tensor, but for gpt-oss's MXFP4": weight_loader != layer.weight_loader}
        )

        shared: dict[str, Any] = {"bias_type": params_dtype if with_bias else None, "loader": weight_loader}
        gate_up_shape, down_shape = (num_experts, 2 * width, hidden_size), (num_experts, hidden_size, width)
        self.gate_up = Projection(layer, "w13", format, gate_up_shape, interleaved=interleaved, **shared)
        self.down = Projection(layer, "w2", format, down_shape, interleaved=False, **shared)

    def create_moe_runner(self, layer: Any, config: Any) -> None:
        self.runner = MoeRunner(resolve_moe_runner_backend(NAME), config)

    @hooking_into("sglang")
    def configure_dispatcher(self, layer: Any) -> None:
        """DeepEP sends FP8 rows unless it is told otherwise, which would round rows that we multiply as bf16."""
        if get_moe_a2a_backend().is_deepep():
            # On Blackwell, SGLang has DeepEP pack the rows' scales into words, for DeepGEMM.
            fp8_is_readable = not deep_gemm_wrapper.DEEPGEMM_SCALE_UE8M0 and self.compute != "fp4"
            asked = get_exec().moe.deepep_dispatcher_output_dtype  # this overrides our choice
            readable = ("auto", "bf16", "fp8") if fp8_is_readable else ("auto", "bf16")
            mode = get_deepep_mode()
            refuse(
                {
                    f"--deepep-dispatcher-output-dtype {asked}": asked not in readable,
                    f"--deepep-mode {mode.value} with DSV4_CUTE_COMPUTE=fp4": (
                        self.compute == "fp4" and mode.enable_low_latency()
                    ),
                }
            )
            fp8 = self.compute.startswith("fp8") and fp8_is_readable and layer.hidden_size % FP8_GROUP == 0
            layer.dispatcher.set_quant_config({"dispatcher_output_dtype": "fp8" if fp8 else "bf16"})
        _takeover.expect_layer()

    @hooking_into("sglang")
    def process_weights_after_loading(self, layer: Any) -> None:
        projections = self.gate_up, self.down
        if self.experts is not None:
            for projection in projections:
                projection.repack()
            return
        for projection in projections:
            if get_model().load_format == "dummy":
                projection.fill_at_random()
            else:
                projection.check_writes()
        self.experts = pack_layer(self.gate_up.loaded(), self.down.loaded(), _swiglu_of(layer.moe_runner_config))
        self.gate_up.adopt(self.experts.gate_up)
        self.down.adopt(self.experts.down)
        # The load balancer moves experts by copying along the first axis of each of the layer's parameters.
        for name, tensor in packed_tensors(self.experts).items():
            layer.register_parameter(name, torch.nn.Parameter(tensor, requires_grad=False))
        _takeover.warm_layer(self.experts, MAX_TOKENS)

    def apply(self, layer: Any, dispatch_output: Any) -> Any:
        if self.gate_up.is_open or self.down.is_open:
            raise RuntimeError(f"{layer.layer_name} cannot run until its weight update has ended")
        return self.runner.run(dispatch_output, self.experts)


def _check_layer(layer: Any, format: Format, width: int, interleaved: bool) -> None:
    config, a2a = layer.moe_runner_config, get_moe_a2a_backend()
    row_types = (torch.bfloat16,) if a2a.is_deepep() else (torch.bfloat16, torch.float16)
    has_alpha = config.gemm1_alpha is not None
    refuse(
        {
            f"--moe-a2a-backend {a2a.value}": not (a2a.is_none() or a2a.is_deepep()),
            f"--dtype {str(config.params_dtype).removeprefix('torch.')}": config.params_dtype not in row_types,
            f"--tp-size {get_parallel().tp_size}, which leaves a rank {width} of an expert's columns: "
            f"not a multiple of {format.block} (--ep-size keeps experts whole)": width % format.block,
            f"the activation {config.activation}": config.activation != "silu",
            "experts with is_gated=False": not config.is_gated,
            "apply_router_weight_on_input": config.apply_router_weight_on_input,
            "no_combine": config.no_combine or config.no_combine_rows,
            f"gemm1_beta={config.gemm1_beta}": config.gemm1_beta not in ((None, 1) if has_alpha else (None,)),
            # That one limits the gate after SiLU, and ours before.
            "gemm1_clamp_limit without gemm1_alpha": config.gemm1_clamp_limit is not None and not has_alpha,
            "swiglu_limit with gemm1_alpha": config.swiglu_limit and has_alpha,
            "gate_up_interleaved, but for gpt-oss's MXFP4": interleaved and format is not GPT_OSS,
            "experts with_bias, but for gpt-oss's MXFP4": layer.with_bias and format is not GPT_OSS,
        }
    )


def _swiglu_of(config: Any) -> SwiGLU:
    if config.gemm1_alpha is not None:
        return SwiGLU(config.gemm1_clamp_limit, config.gemm1_alpha, up_offset=1.0)
    return SwiGLU(config.swiglu_limit or None)


class ExpertRunner(DispatchMoeRunnerCore):
    @property
    def runner_backend(self) -> Any:
        return resolve_moe_runner_backend(NAME)

    def run_from_dispatch(self, dispatched: Any, experts: Experts, config: Any, hooks: Any = None) -> Any:
        if isinstance(dispatched, DeepEPLLDispatchOutput):
            return _run_low_latency(dispatched, experts)
        if isinstance(dispatched, DeepEPNormalDispatchOutput):
            return _run_deepep_normal(dispatched, experts)
        return _run_standard(dispatched, experts, config.num_experts)


def _run_standard(dispatched: Any, experts: Experts, global_experts: int) -> Any:
    """Each rank has every token, with local ids and -1. The model sums the ranks' results."""
    x, picks = dispatched.hidden_states, dispatched.topk_output
    with use_symmetric_memory(get_parallel().tp_group, disabled=not is_allocation_symmetric()):
        out = torch.empty_like(x)  # where SGLang's fastest all-reduce needs it
    expected_rows = -(-picks.topk_ids.numel() * experts.num_experts // global_experts)
    run_moe(x, experts, picks.topk_ids, picks.topk_weights, expected_rows=expected_rows, out=out)
    return StandardCombineInput(out)


def _run_deepep_normal(dispatched: Any, experts: Experts) -> Any:
    """A rank has the tokens that picked any of its experts, with local ids and -1. DeepEP sums without weights."""
    ids, weights = dispatched.topk_ids, dispatched.topk_weights
    # DeepEP rounds each expert's count up to 128, which says little about a small batch.
    expected_rows = min(sum(dispatched.num_recv_tokens_per_expert), ids.numel())
    out = run_moe(_rows_of(dispatched), experts, ids, weights, expected_rows=expected_rows)
    return DeepEPNormalCombineInput(out, ids, weights)


def _run_low_latency(dispatched: Any, experts: Experts) -> Any:
    """Each expert has a buffer of rows, and a count of those in use. DeepEP applies the weights."""
    expected_rows = dispatched.expected_m * experts.num_experts
    out = run_moe_masked(_rows_of(dispatched), experts, dispatched.masked_m, expected_rows=expected_rows)
    return DeepEPLLCombineInput(out, dispatched.topk_ids, dispatched.topk_weights)


def _rows_of(dispatched: Any) -> torch.Tensor | Fp8Tensor:
    rows, scales = dispatched.hidden_states, dispatched.hidden_states_scale
    return rows if scales is None else Fp8Tensor(rows, scales)
