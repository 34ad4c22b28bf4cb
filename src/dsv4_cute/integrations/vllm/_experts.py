"""The step between vLLM's dispatch and its combine, for each of the two layouts in which rows arrive."""

from typing import Any

import torch
from vllm.model_executor.layers.fused_moe.config import FUSED_MOE_UNQUANTIZED_CONFIG, FusedMoEQuantConfig
from vllm.model_executor.layers.fused_moe.modular_kernel import FusedMoEActivationFormat, FusedMoEExpertsModular
from vllm.model_executor.layers.fused_moe.topk_weight_and_reduce import (
    TopKWeightAndReduceDelegate,
    TopKWeightAndReduceNoOP,
)

from dsv4_cute.formats.experts import Experts
from dsv4_cute.formats.packed import FP8_MODES
from dsv4_cute.formats.tensors import FP8_GROUP, Fp8Tensor
from dsv4_cute.ops.moe.api import moe_workspace_bytes, run_moe
from dsv4_cute.ops.moe.masked import run_moe_masked

Shapes = tuple[tuple[int, ...], tuple[int, ...], tuple[int, ...]]  # two workspaces and the result, in bf16 elements


def dispatch_quantization(moe: Any, compute: str) -> Any:
    """The rows that vLLM should send. FP8 halves DeepEP's traffic; elsewhere `run_moe` rounds rows as it sorts them."""
    if compute in FP8_MODES and (moe.use_deepep_ht_kernels or moe.use_deepep_ll_kernels):
        return FusedMoEQuantConfig.make(torch.float8_e4m3fn, block_shape=[FP8_GROUP, FP8_GROUP])
    return FUSED_MOE_UNQUANTIZED_CONFIG


class _Experts(FusedMoEExpertsModular):
    # Abstract in vLLM, but asked only when it chooses among its own backends.
    _supports_current_device = _supports_no_act_and_mul = _supports_quant_scheme = None
    _supports_activation = _supports_parallel_config = None

    def __init__(self, *, experts: Experts, **settings: Any) -> None:
        super().__init__(**settings)
        self.experts = experts


class TokenExperts(_Experts):
    """Rows (T, H) with global expert ids: no dispatch, an all-gather, or DeepEP's high-throughput mode."""

    @staticmethod
    def activation_format() -> Any:
        return FusedMoEActivationFormat.Standard

    @property
    def expects_unquantized_inputs(self) -> bool:
        return self.quant_dtype is None

    def finalize_weight_and_reduce_impl(self) -> Any:
        return TopKWeightAndReduceNoOP()  # `run_moe` has weighted and summed each token's slots

    def workspace_shapes(self, tokens: int, _: int, hidden: int, top_k: int, *unused: Any) -> Shapes:
        # vLLM may put the result in the first workspace's memory, so ours is the second.
        return (0,), ((moe_workspace_bytes(self.experts, tokens, top_k) + 1) // 2,), (tokens, hidden)

    def apply(
        self,
        *,
        output: torch.Tensor,
        hidden_states: torch.Tensor,
        a1q_scale: torch.Tensor | None,
        topk_ids: torch.Tensor,
        topk_weights: torch.Tensor,
        expert_map: torch.Tensor | None,
        expert_tokens_meta: Any,
        workspace2: torch.Tensor,
        **unused: Any,
    ) -> None:
        # DeepEP sends only tokens that have a slot here, so more are local than `expert_map` suggests. It counts them.
        counts = None if expert_tokens_meta is None else expert_tokens_meta.expert_num_tokens_cpu
        run_moe(
            *(_rows(hidden_states, a1q_scale), self.experts, topk_ids, topk_weights),
            expert_map=expert_map,
            expected_rows=None if counts is None else int(counts.sum()),
            out=output,
            workspace=workspace2.view(torch.uint8),
        )


class MaskedExperts(_Experts):
    """Rows (E, M, H), of which each expert's first few are in use: DeepEP's low-latency mode."""

    @staticmethod
    def activation_format() -> Any:
        return FusedMoEActivationFormat.BatchedExperts

    def finalize_weight_and_reduce_impl(self) -> Any:
        return TopKWeightAndReduceDelegate()  # DeepEP's combine applies the router's weights

    def workspace_shapes(self, capacity: int, _: int, hidden: int, *unused: Any) -> Shapes:
        return (0,), (0,), (self.experts.num_experts, capacity, hidden)

    def apply(
        self,
        *,
        output: torch.Tensor,
        hidden_states: torch.Tensor,
        a1q_scale: torch.Tensor | None,
        topk_ids: torch.Tensor,
        expert_tokens_meta: Any,
        **unused: Any,
    ) -> None:
        # `topk_ids` are those that this rank sent. Under an even load it receives as many slots.
        rows, counts = _rows(hidden_states, a1q_scale), expert_tokens_meta.expert_num_tokens
        run_moe_masked(rows, self.experts, counts, expected_rows=topk_ids.numel(), out=output)


def _rows(values: torch.Tensor, scales: torch.Tensor | None) -> torch.Tensor | Fp8Tensor:
    return values if scales is None else Fp8Tensor(values, scales)
