"""DeepGEMM's FP8 products (sgl-deep-gemm 0.1.4.post1), and SGLang's quantizer and router (sglang 0.5.16)."""

from collections.abc import Callable

import torch

from benchmarks.sglang_kernels import sglang_kernels
from dsv4_cute import Fp8Weight

Call = Callable[[], torch.Tensor]


def linear(x: torch.Tensor, weight: Fp8Weight, out: torch.Tensor) -> Call:
    """SGLang's quantizer, and then DeepGEMM. x is (T, K), or (T, G, K) as vLLM runs `wo_a`."""
    import deep_gemm

    deep_gemm.set_pdl(True)  # dependent launch is off by default
    quantize = sglang_kernels("per_token_group_quant_8bit_v2").per_token_group_quant_8bit_v2
    rows, tokens = x.flatten(1), len(x)
    codes = torch.empty_like(rows, dtype=torch.float8_e4m3fn)
    scales = torch.empty(rows.shape[1] // 128, tokens + -tokens % 4, device=x.device)[:, :tokens].T  # as DeepGEMM reads

    def call() -> torch.Tensor:
        quantize(rows, codes, scales, 128, 1e-10, -448.0, 448.0)
        if x.dim() == 2:
            deep_gemm.fp8_gemm_nt((codes, scales), (weight.values, weight.block_scales), out, compiled_dims="nk")
        else:
            groups = x.shape[1], -1
            a = codes.unflatten(1, groups), scales.unflatten(1, groups)
            b = weight.values.unflatten(0, groups), weight.block_scales.unflatten(0, groups)
            deep_gemm.fp8_einsum("bhr,hdr->bhd", a, b, out.unflatten(1, groups), recipe=(1, 128, 128))
        return out

    return call


def router(x: torch.Tensor, gate: torch.Tensor, top_k: int, bias: torch.Tensor, scale: float) -> torch.Tensor:
    """The weights. The product is chosen by SGLang's own rule."""
    if len(x) <= 16:
        logits = sglang_kernels("dsv3_router_gemm").dsv3_router_gemm(x, gate, out_dtype=torch.float32)
    else:
        logits = torch.mm(x, gate.T, out_dtype=torch.float32)
    pick = sglang_kernels("moe_fused_gate").moe_fused_gate
    return pick(logits, bias, top_k, "sqrtsoftplus", 0, True, scale, True)[0]
