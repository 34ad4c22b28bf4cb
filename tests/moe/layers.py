"""Small expert layers, each with a float64 oracle that goes expert by expert from the quantized weights."""

import collections
import functools
from typing import NamedTuple

import torch

from dsv4_cute import Experts, SwiGLU, moe_workspace_bytes
from dsv4_cute.ops.quantize.reference import quantize_mxfp4, quantize_nvfp4
from testkit.compare import assert_rows_close, row_errors
from testkit.gemm import activate, exact_rows, exact_values, pack

MODES = ["nvfp4", "mxfp4", "mxfp4-fp8", "mxfp4-fp8-fast"]
# One token has kernels of its own. Up to 8 are not sorted, or 2 with FP8; past 256 the GEMM may gather them.
EACH_PATH = [1, 2, 7, 21, 131, 259]
V4 = SwiGLU(10.0)
BOUND = 1e-2
# With FP8 the oracle rounds the activations too, and one near a midpoint may go the other way. That is a step of up to
# 1/8 of its value, which shows in the few rows that it dominates, so the usual bound holds for the median row.
FP8_WORST_ROW = 1 / 8


class Layer(NamedTuple):
    """Packed experts, and the values that they were packed from."""

    experts: Experts
    gate_up: torch.Tensor
    down: torch.Tensor
    biases: tuple

    def exact(self, x, ids, weights, expert_map=None):
        swiglu, fp8 = self.experts.swiglu, "fp8" in self.experts.compute
        mode = "mxfp4-fp8-fast" if self.experts.compute == "fp8_fast" else "mxfp4-fp8"

        def rounded(rows):
            return exact_rows(mode, rows if rows.itemsize == 2 else rows.bfloat16()) if fp8 else rows.double()

        members = collections.defaultdict(list)
        table = None if expert_map is None else dict(enumerate(expert_map.tolist()))
        for slot, expert in enumerate(ids.flatten().tolist()):
            local = expert if table is None else table.get(expert, -1)
            if 0 <= local < len(self.down):
                members[local].append(slot)
        rows = rounded(x) if isinstance(x, torch.Tensor) else exact_rows(mode if fp8 else "mxfp4", x)
        total = torch.zeros_like(rows)
        for expert, slots in sorted(members.items()):
            slots = torch.tensor(slots, dtype=torch.int64, device=x.device)
            tokens = slots // ids.shape[1]
            first, second = (0 if bias is None else bias[expert] for bias in self.biases)
            activations = rounded(activate(rows[tokens] @ self.gate_up[expert].T + first, swiglu))
            results = activations @ self.down[expert].T + second
            total.index_add_(0, tokens, results * weights.flatten()[slots, None].double())
        return total

    def check(self, actual, *routed):
        exact = self.exact(*routed)
        assert_rows_close(actual, exact, FP8_WORST_ROW if "fp8" in self.experts.compute else BOUND)
        assert len(exact) < 7 or row_errors(actual, exact).median() <= BOUND


@functools.lru_cache(maxsize=6)
def make_layer(device, mode, count=4, hidden=256, intermediate=160, swiglu=V4, bias=False):
    with torch.random.fork_rng(devices=[]):  # a cached layer must leave the tests' draws as a new one would
        shapes = (count, 2 * intermediate, hidden), (count, hidden, intermediate)
        values = [torch.randn(shape).to(device) * 4 * shape[2] ** -0.5 for shape in shapes]  # some gates pass the limit
        biases = tuple(torch.randn(shape[:2]).to(device) if bias else None for shape in shapes)
    quantized = [(quantize_nvfp4 if mode == "nvfp4" else quantize_mxfp4)(each) for each in values]
    packed = [pack(mode, each, b) for each, b in zip(quantized, biases, strict=True)]
    return Layer(Experts(*packed, swiglu), *(exact_values(each) for each in quantized), biases)


def draw(layer, tokens, top_k=3, everywhere=None):
    """x, ids with repeats in a row, and weights."""
    experts = layer.experts
    x = torch.randn(tokens, experts.hidden_size, device=experts.device).bfloat16()
    ids = torch.randint(everywhere or experts.num_experts, (tokens, top_k), device=x.device, dtype=torch.int32)
    return x, ids, torch.rand(tokens, top_k, device=x.device) + 0.1


def poisoned_workspace(experts, tokens, top_k, spare=0):
    size = moe_workspace_bytes(experts, tokens, top_k) + spare
    return torch.full((size,), 0xFF, dtype=torch.uint8, device=experts.device)  # NaN in every type
