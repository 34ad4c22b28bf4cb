"""A real call of every public function and method, recorded so that a test can make it again under other conditions.

To join, a name only has to be called below. An operation joins by itself, through its case for `dsv4-cute check`.
"""

import copy
import inspect
import random
import sys
from typing import Any, NamedTuple

import torch

import dsv4_cute
from dsv4_cute import Experts, Fp8Weight, MoeLayer, SwiGLU, compat, pack_weights
from dsv4_cute.formats.packed import LAYOUTS
from dsv4_cute.integrations import expert_parallel
from dsv4_cute.ops.common.model import ExpertShapes, IndexerShapes, Manifest, RouterShapes
from dsv4_cute.ops.common.warmup import FP32, Inputs
from dsv4_cute.warming.families import workloads
from tests.support.checkpoints import LAYER, make_sample
from tests.support.packed import awkward_weights, random_experts, routed_tokens

# It must have every part, or that family has no cases.
MODEL = Manifest(
    hidden=128,
    experts=ExpertShapes(("nvfp4", "mxfp4"), intermediate=128, count=2, top_k=2, bias=True),
    streams=4,
    indexer=IndexerShapes(heads=32, top_k=64),
    vocabulary=256,
    attention_heads=8,
    compress_ratios=(4, 128),
    fp8_linear=True,
    router=RouterShapes(count=8, top_k=2),
)
TOKENS = 3
MAX_CALLS = 8  # of one function, which keeps the tests quick


def public_functions():
    """By name: each public function, and each public class's constructor and public methods."""
    found = {}
    for module, prefix in (dsv4_cute, ""), (compat, "compat."), (expert_parallel, ""):
        for name in module.__all__:
            value = getattr(module, name)
            if inspect.isfunction(value):
                found[prefix + name] = value
            elif inspect.isclass(value):
                found |= {f"{prefix}{name}.{member}": method for member, method in _own_methods(value)}
    del found["PackedWeights.__init__"]  # users call `pack_weights`
    # Inherited from torch, but with our code behind them.
    return found | {f"MoeLayer.{name}": getattr(MoeLayer, name) for name in ("state_dict", "load_state_dict", "to")}


def _own_methods(cls):
    for name, method in inspect.getmembers(cls, inspect.isfunction):
        if method.__module__.startswith("dsv4_cute") and (name == "__init__" or not name.startswith("_")):
            yield name, method


FUNCTIONS = public_functions()


class Call(NamedTuple):
    name: str
    arguments: dict[str, Any]  # by name, with `self` for a method

    def copied(self, convert=copy.deepcopy):
        """With `convert` of each tensor among the arguments, at any depth."""
        copies = {id(tensor): convert(tensor) for tensor in tensors_in(self.arguments)}
        return Call(self.name, copy.deepcopy(self.arguments, copies))

    def run(self):
        """The result; a constructor's is its `self`."""
        bound = inspect.BoundArguments(inspect.signature(FUNCTIONS[self.name]), self.arguments)
        result = FUNCTIONS[self.name](*bound.args, **bound.kwargs)
        return self.arguments["self"] if self.name.endswith("__init__") else result


def tensors_in(value):
    """Every tensor in a value, through containers and the library's objects."""
    if isinstance(value, torch.Tensor):
        return [value]
    if type(value).__module__.startswith("dsv4_cute") and hasattr(value, "__dict__"):
        value = vars(value)
    if isinstance(value, dict):
        value = list(value.values())
    return [tensor for part in value for tensor in tensors_in(part)] if isinstance(value, list | tuple) else []


def record_public_calls(device, folder):
    """By name, the calls that the functions below make, leaving out those that public functions make of each other.

    A process group of one rank must be open.
    """
    names = {}  # a method that several classes inherit has several
    for name, function in FUNCTIONS.items():
        names.setdefault(id(inspect.unwrap(function).__code__), []).append(name)
    calls, frames = {}, []

    def on_event(frame, event, _):
        if event == "call" and not frames and id(frame.f_code) in names:
            frames.append(frame)
            owner = type(frame.f_locals.get("self")).__name__
            for name in names[id(frame.f_code)]:
                if "self" not in frame.f_locals or name.startswith(f"{owner}."):
                    arguments = {key: frame.f_locals[key] for key in inspect.signature(FUNCTIONS[name]).parameters}
                    calls.setdefault(name, []).append(Call(name, arguments).copied())
        elif event == "return" and frames and frames[0] is frame:
            frames.pop()

    inputs = Inputs(device, source=torch.device("cpu"))
    sys.setprofile(on_event)
    try:
        for workload in workloads(MODEL):
            workload.run(inputs, TOKENS)
        _call_the_rest(inputs)
        _call_weights(device, folder)
        _call_compat(inputs)
    finally:
        sys.setprofile(None)
    return {name: _sample(group) for name, group in calls.items()}


def _sample(calls):
    """The last calls are kept, since they are the ones that were written for these tests."""
    if len(calls) <= MAX_CALLS:
        return calls
    return random.Random(0).sample(calls[:-2], MAX_CALLS - 2) + calls[-2:]


def _call_the_rest(inputs):
    """What `dsv4-cute check` has no case for, since it launches no kernel of its own."""
    device = inputs.device
    for format in "nvfp4", "mxfp4", "fp8":
        inputs.rows(format, TOKENS, 128).to(device)
    dsv4_cute.Nvfp4Tensor(inputs.integers(0, 256, 2, 8), inputs.integers(0, 127, 2, 1), 0.1)
    dsv4_cute.swizzle_scales(inputs.scales(TOKENS, 5))
    dsv4_cute.unswizzle_scales(inputs.scales(512), TOKENS, 4)
    dsv4_cute.quantize_fp8_weight(inputs.normal(16, 128), residual=True).to(device).dequantize()
    Fp8Weight(inputs.normal(16, 128, dtype=torch.float8_e4m3fn), None, inputs.integers(120, 130, 1, 1)).dequantize()
    q = inputs.normal(TOKENS, 32, 128, dtype=torch.float8_e4m3fn)
    dsv4_cute.indexer_scores(q, inputs.rows("fp8", 70, 128), inputs.normal(TOKENS, 32))


def _call_weights(device, folder):
    for format, compute in LAYOUTS:
        weights = awkward_weights(format, (2, 16, 64), device)
        packed = pack_weights(weights, bias=torch.randn(2, 16, device=device).bfloat16(), compute=compute)
        packed.update(awkward_weights(format, (1, 16, 64), device), experts=[1], bias=torch.randn(1, 16, device=device))
        packed.to(device).dequantize()

    experts = random_experts(("mxfp4", "fp8"), device)
    experts = Experts(experts.gate_up, experts.down, SwiGLU(7.0)).to(device)
    dsv4_cute.warmup(experts, max_tokens=16)
    workspace = torch.zeros(dsv4_cute.moe_workspace_bytes(experts, 9, 2), dtype=torch.uint8, device=device)
    x, *routing = routed_tokens(device)
    dsv4_cute.run_moe(x, experts, *routing, add=torch.randn_like(x), workspace=workspace)
    layer = MoeLayer(experts).to(device)
    layer.load_state_dict(layer.state_dict())
    layer(x, *routing)
    layer.extra_repr()
    parallel = expert_parallel.ExpertParallelMoE(experts, len(expert_parallel.local_experts(experts.num_experts)))
    parallel(x, *routing, token_counts=[len(x)])
    if device.type == "cpu":  # the dry run cannot follow counts that are read from the GPU
        parallel(x, *routing)

    for writer in "deepseek", "modelopt", "gpt-oss":
        checkpoint = make_sample(writer, experts=2, hidden=64, intermediate=64).save(folder / writer)
        dsv4_cute.load_experts(checkpoint, LAYER, device=device, shard=(0, 2))


def _call_compat(inputs):
    device, experts, n, k = inputs.device, 2, 32, 128
    x, w = inputs.normal(TOKENS, k), inputs.rows("nvfp4", experts, n, k)
    compat.ceil_div(3, 2)
    compat.round_up(3, 2)
    compat.quantize_to_nvfp4(x)
    compat.quantize_weight_to_nvfp4(x.T)
    compat.rmsnorm_quantize_nvfp4(x, inputs.normal(k))
    compat.quantize_to_e2m1(x)
    compat.quantize_activation_nvfp4(x, 0.01)
    compat.mhc_rmsnorm_quantize_nvfp4(inputs.normal(TOKENS, 4, k), inputs.normal(TOKENS, 4), inputs.normal(k))
    codes, scales, row_scales = compat.quantize_nvfp4_gpu_fused(x)
    compat.dequantize_nvfp4(codes, scales, row_scales)
    compat.pad_and_swizzle_single(scales)
    compat.assemble_raw_scales_2d3d_3d_side(w.scales)
    compat.deinterleave_l1_weights(compat.interleave_l1_weights(x))

    compat.warmup_compilation(experts, k // 2, n // 2, device)
    compat.warmup_fused_swiglu_compilation(experts, k // 2, n // 2, device)
    compat.cutlass_nvfp4_blockscaled_gemm(codes, scales, w.codes[0].T, w.scales[0].T, TOKENS, n, k, 0.5)
    operands = (
        codes,
        compat.make_b_k_major(w.codes.mT),
        compat.assemble_scales_2d_side([scales[:1], scales[1:]]),
        compat.assemble_scales_3d_side(w.scales.mT),
        compat.compute_expert_offsets([1, TOKENS - 1], experts, device),
        inputs.scales(experts),
    )
    compat.run_nvfp4_grouped_gemm(*operands)
    compat.run_fused_swiglu_grouped_gemm(*operands, swiglu_limit=10.0)
    compat.forget_weights()

    keys, weights = inputs.rows("fp8", 70, 128), inputs.normal(32, dtype=FP32)
    for dtype in torch.int32, torch.int64:
        picks = torch.zeros(8, dtype=dtype, device=device)
        compat.indexer_fp8_score_topk(inputs.normal(32, 128), keys.values, keys.scales, weights, picks, 32, 128, 8)
