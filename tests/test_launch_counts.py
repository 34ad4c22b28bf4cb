"""At decode a launch costs as much as a small kernel's work, so the counts are part of the interface."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import dsv4_cute
from dsv4_cute.jit import Gpu
from dsv4_cute.jit.runtime import recording

H = 7168


class TorchWork(TorchDispatchMode):
    """Lists the torch operations that would launch a kernel: all but allocations and views."""

    def __init__(self):
        super().__init__()
        self.operations = []

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        if not operation.is_view and "empty" not in operation.name():
            self.operations.append(operation.name())
        return operation(*args, **(kwargs or {}))


def fp32(*shape):
    return torch.empty(shape, device="meta")


def bf16(*shape):
    return fp32(*shape).bfloat16()


def head(residual=False):
    return dsv4_cute.quantize_fp8_weight(bf16(129280, H), residual=residual)


def indices(*shape):
    return fp32(*shape).long()


def kv_cache():
    return fp32(8, 64, 1, 584).byte()


def compressor(T):
    return [fp32(T, 2048), fp32(4, 1024), fp32(8, 4, 2048), indices(2, 8), indices(T), indices(T)]


# The operation, its launches, and its arguments for T tokens.
CASES = {
    "nvfp4, row scale": ("quantize_nvfp4", 1, lambda T: [bf16(T, H)]),
    "nvfp4, given scale": ("quantize_nvfp4", 1, lambda T: [bf16(T, H), 0.5]),
    "nvfp4, tensor scale": ("quantize_nvfp4", 2, lambda T: [bf16(T, H), "tensor"]),
    "mxfp4": ("quantize_mxfp4", 1, lambda T: [bf16(T, H)]),
    "fp8": ("quantize_fp8", 1, lambda T: [bf16(T, H)]),
    "fp8, row scale": ("quantize_fp8", 1, lambda T: [bf16(T, H), None]),
    "fused mhc": ("mhc_rmsnorm_quantize_nvfp4", 1, lambda T: [bf16(T, 4, H), fp32(T, 4), bf16(H)]),
    "mhc_pre": ("mhc_pre", 2, lambda T: [bf16(T, 4, H), fp32(24, 4 * H), fp32(3), fp32(24), bf16(H)]),
    "mhc_post": ("mhc_post", 1, lambda T: [bf16(T, H), bf16(T, 4, H), fp32(T, 4), fp32(T, 4, 4)]),
    "mhc_post_pre": ("mhc_post_pre", 2, lambda T: [*CASES["mhc_post"][2](T), *CASES["mhc_pre"][2](T)[1:]]),
    "mhc_head": ("mhc_head", 2, lambda T: [bf16(T, 4, H), fp32(4, 4 * H), fp32(1), fp32(4), bf16(H)]),
    "router": ("route_tokens", 2, lambda T: [bf16(T, H), bf16(384, H), 6]),
    "linear, fp8 rows": ("fp8_linear", 1, lambda T: [dsv4_cute.quantize_fp8(bf16(T, H)), head()]),
    "linear, 8 bf16 rows": ("fp8_linear", 1, lambda T: [bf16(8, H), head()]),
    "linear, over 16, in groups": ("fp8_linear", 2, lambda T: [bf16(16 + T, 2, H), head()]),
    "norm_rope": ("norm_rope", 1, lambda T: [bf16(T, 2048)[:, :1536]]),
    "store_kv": ("store_kv", 1, lambda T: [kv_cache(), bf16(T, 2048)[:, 1536:], indices(T)]),
    "attention": ("sparse_attention", 1, lambda T: [bf16(T, 128, 512), kv_cache(), indices(T, 1152)]),
    "compress_kv": ("compress_kv", 1, compressor),
    "indexer_queries": ("indexer_queries", 1, lambda T: [bf16(T, 64, 128), bf16(T, 64)]),
    "head, fp8 rows": ("fp8_gemv", 1, lambda T: [dsv4_cute.quantize_fp8(bf16(T, H)), head()]),
    "head, bf16 rows": ("fp8_gemv", 1, lambda T: [bf16(T, H), head()]),
    "head, residual": ("fp8_gemv", 1, lambda T: [bf16(T, H), head(residual=True)]),
}


@pytest.mark.parametrize("tokens", [1, 8192])
@pytest.mark.parametrize("case", CASES)
def test_launches(case, tokens, monkeypatch):
    monkeypatch.setattr("dsv4_cute.ops.linear.api.overlap", lambda a, b: False)  # all meta tensors lie at address 0
    name, count, arguments_for = CASES[case]
    with recording(Gpu("sm_90a", 132)) as launches:
        arguments = arguments_for(tokens)
        launches.clear()
        with TorchWork() as work:
            getattr(dsv4_cute, name)(*arguments)
    assert len(launches) == count
    assert work.operations == []
