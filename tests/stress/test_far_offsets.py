"""A decoder layer's steps on rows that lie past 2^31 bytes, and past 2^31 elements where the memory allows."""

import pytest
import torch

from dsv4_cute.ops.common.invariance import batch_invariance
from testkit.compare import assert_same_bits
from tests.support.token_cases import CASES, Case, bytes_by_row

SPAN = 2**32 + 2**20  # bytes from the first row to the last


@pytest.fixture(autouse=True)
def _give_the_memory_back():
    yield
    torch.cuda.empty_cache()


def spread(tensor, memory):
    """A copy whose first axis spans `memory`."""
    stride = SPAN // (len(tensor) - 1) // 256 * 256 // tensor.itemsize
    inner = torch.empty(tensor.shape[1:], device="meta").stride()
    return memory.view(tensor.dtype).as_strided(tensor.shape, (stride, *inner)).copy_(tensor)


@pytest.mark.parametrize(
    ("name", "tokens"),
    [
        *(("attention-8", 5), ("attention-matrix", 5), ("attention-64", 70), ("store_kv", 9), ("narrow_norm_rope", 5)),
        *(("compressor-4", 5), ("compressor-128", 5), ("linear-swiglu", 5), ("linear-wide", 300), ("router-256", 5)),
    ],
)
def test_rows_and_pages_far_apart(cuda, name, tokens):
    """These kernels take strides, and so read or write each of their matrices where it lies."""
    case, memory = CASES[name](tokens, cuda), torch.empty(SPAN + 2**20, dtype=torch.uint8, device=cuda)
    tensors, count = [*case.rows, *case.shared], len(case.rows)
    before = [tensor.clone() for tensor in tensors]
    expected = bytes_by_row(case.run())
    for place in (place for place, tensor in enumerate(tensors) if tensor.dim() > 1):
        moved = [*tensors[:place], spread(before[place], memory), *tensors[place + 1 :]]
        assert_same_bits(bytes_by_row(Case(case.function, moved[:count], moved[count:]).run()), expected)


@pytest.mark.parametrize(
    ("name", "tokens"),
    [
        *(("mhc_post_pre", 2**18), ("mhc_head", 2**19), ("indexer_queries", 2**18), ("attention-64", 2**16)),
        *(("narrow_norm_rope", 2**22), ("linear-grouped", 2**18), ("linear-wide", 2**20), ("router-256", 2**19)),
        *(("masked-mxfp4-fp8-fast", 310_000), ("moe-mxfp4-fp8-fast", 310_000)),
    ],
)
def test_the_last_tokens_of_a_huge_batch(cuda, name, tokens):
    """In the batch-invariant mode, they must have the bits that they have in a small one."""
    case, last = CASES[name](tokens + 77, cuda), slice(-300, None)
    with batch_invariance():
        assert_same_bits(bytes_by_row([result[last] for result in case.run()]), bytes_by_row(case.run(last)))
