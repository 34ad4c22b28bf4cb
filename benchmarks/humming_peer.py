"""Humming's grouped GEMM (humming-kernels 0.1.21.post1) on the same operands as ours."""

import functools
import json
import math
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch

from benchmarks.gemm_cases import MODES, Gemm, Rows, Weights
from dsv4_cute import Fp8Tensor, Nvfp4Tensor

ERROR_BOUND = 2e-2  # enough to show that it computes the same product
_NVFP4 = {"dtype": "float4e2m1", "group_size": 16, "scale_dtype": "float8e4m3", "scale_2_type": "tensor"}
_MXFP4 = {"dtype": "float4e2m1", "group_size": 32, "scale_dtype": "float8e8m0"}
_GEMM_TYPE = "grouped_contiguous"


def supports(mode: str, gemm: Gemm) -> bool:
    """Its FP8 rows need whole groups."""
    return not MODES[mode].fp8 or gemm.k % 128 == 0


def packed_layer(mode: str, weights: Weights) -> Any:
    """A `HummingLayer` that holds these codes and scales."""
    from humming.layer import HummingLayer

    experts, n, k = weights.shape
    tensors = {"weight": weights.codes.view(torch.int32), "weight_scale": weights.scales}
    if isinstance(weights, Nvfp4Tensor):
        tensors["weight_scale_2"] = weights.global_scale.view(experts)
    rows = {"dtype": "float8e4m3"} | ({"group_size": MODES[mode].group} if MODES[mode].group else {})
    layer = HummingLayer(
        n,
        k,
        dict(_NVFP4 if isinstance(weights, Nvfp4Tensor) else _MXFP4),
        rows if MODES[mode].fp8 else {},
        num_experts=experts,
        torch_dtype=torch.bfloat16,
        pad_n_to_multiple=256,
        pad_k_to_multiple=128,
    )
    for name, tensor in tensors.items():
        setattr(layer, name, torch.nn.Parameter(tensor, requires_grad=False))
    layer.transform()
    return layer


class Setting(NamedTuple):
    """Humming's options that change its speed and not its result. Both are off by default on Hopper."""

    dependent_launch: bool
    token_major_scales: bool


def settings(mode: str) -> list[Setting]:
    layouts = (False, True) if MODES[mode].group else (False,)
    return [Setting(dependent, token_major) for dependent in (False, True) for token_major in layouts]


class HummingGemm:
    def __init__(self, mode: str, weights: Weights, row_counts: Iterable[int]) -> None:
        """Only the kernels that Humming's own heuristics choose for `row_counts` are compiled."""
        self.layer, counts = packed_layer(mode, weights), sorted(set(row_counts))
        self.options = {setting: self._options(setting, counts) for setting in settings(mode)}

    def _options(self, setting: Setting, row_counts: list[int]) -> dict[str, str]:
        from humming.tune import get_heuristics_config

        compute = {"gemm_type": _GEMM_TYPE, "use_m_major_input_scale": setting.token_major_scales}
        # By default it spends seconds on choosing for every count, in steps of 8, and then compiles them all.
        choose = functools.partial(get_heuristics_config, self.layer.humming_config, **compute)
        launch = {"use_pdl": setting.dependent_launch}
        needed = [[rows - 1, rows, choose(shape_m=math.ceil(rows / 8) * 8) | launch] for rows in row_counts]
        return {"compute_config": json.dumps(compute), "tuning_config": json.dumps(needed)}

    def call(self, setting: Setting, x: Rows, counts: torch.Tensor, out: torch.Tensor) -> Callable[[], object]:
        offsets = torch.cat([counts.new_zeros(1), counts.cumsum(0)]).to(out.device)
        values, scales = (x.values, x.scales) if isinstance(x, Fp8Tensor) else (x, None)
        if setting.token_major_scales:
            scales = torch.nn.functional.pad(scales.T, (0, -len(values) % 4)).contiguous()
        options = self.options[setting]
        return lambda: self.layer(values, outputs=out, input_scale=scales, expert_layout=offsets, **options)
