"""Random inputs for tests and benchmarks at large sizes. Making them never waits for the GPU, packing aside."""

import torch

from dsv4_cute import Experts, Fp8Tensor, SwiGLU
from testkit.gemm import pack, random_fp4
from testkit.indexer import FP8

V4 = SwiGLU(10.0)


def normal(*shape, device, dtype=torch.bfloat16):
    return torch.randn(shape, dtype=dtype, device=device)


def integers(low, high, *shape, device, dtype=torch.int32):
    """From `low` to `high`, both included."""
    return torch.randint(low, high + 1, shape, dtype=dtype, device=device)


def random_experts(mode, count, hidden, intermediate, device):
    """Packed experts, and the two quantized tensors that they were packed from."""
    shapes = (count, 2 * intermediate, hidden), (count, hidden, intermediate)
    quantized = [random_fp4(mode, shape, device) for shape in shapes]
    return Experts(*(pack(mode, each) for each in quantized), V4), quantized


def mhc_parameters(hidden, device):
    """fn, scale, base and the norm's weight."""
    fn = torch.randn(24, 4 * hidden, device=device) / hidden**0.5
    return fn, torch.rand(3, device=device), torch.randn(24, device=device), 1 + normal(hidden, device=device) / 4


# The indexer's inputs are small whole numbers and powers of two. Every score is then exact in any order of summing,
# so picks can be compared one for one, and there are ties to break.


def whole_queries(*leading, heads, device, dtype=FP8):
    """q and its weights. Each head's largest value is 7, so that quantizing a bf16 q is exact too."""
    q = integers(-2, 2, *leading, heads, 128, device=device, dtype=torch.float32)
    q[..., 5].fill_(7)
    return q.to(dtype), integers(-2, 4, *leading, heads, device=device, dtype=torch.float32).flatten(0, -2)


def whole_keys(count, device):
    values = integers(-2, 2, count, 128, device=device, dtype=torch.float32)
    return Fp8Tensor(values.to(FP8), integers(1, 2, count, 1, device=device, dtype=torch.float32))
