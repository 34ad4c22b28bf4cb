import copy

import pytest
import torch

from dsv4_cute import pack_weights, run_moe
from dsv4_cute.formats.packed import pack_experts
from testkit.compare import assert_same_bits
from testkit.gemm import exact_values, ones, random_fp4
from tests.support.graphs import capture
from tests.support.packed import (
    addresses_of,
    assert_same_packing,
    awkward_weights,
    each_kind,
    each_kind_that_runs,
    random_experts,
    routed_tokens,
    select,
)

SHAPE = (4, 80, 160)


def packed_with_bias(kind, device):
    weights, bias = awkward_weights(kind[0], SHAPE, device), torch.randn(SHAPE[:2], device=device)
    return pack_weights(weights, bias=bias, compute=kind[1]), weights, bias


@each_kind
@pytest.mark.parametrize("has_bias", [False, True])
def test_an_update_leaves_what_packing_would_in_the_same_memory(device, kind, has_bias):
    packed, _, _ = packed_with_bias(kind, device)
    addresses = addresses_of(packed)
    new = random_fp4(kind[0], SHAPE, device)
    bias = torch.randn(SHAPE[:2], device=device, dtype=torch.bfloat16, requires_grad=True) if has_bias else None
    packed.update(new, bias=bias)
    assert addresses_of(packed) == addresses
    assert torch.equal(packed.dequantize(torch.float64), exact_values(new))
    assert_same_packing(packed, pack_weights(new, bias=bias, compute=kind[1]))


@each_kind
@pytest.mark.parametrize("listed", [list, torch.tensor, iter])
def test_only_the_listed_experts_change_and_they_may_come_from_the_cpu(device, kind, listed):
    packed, weights, bias = packed_with_bias(kind, device)
    packed.update(select(weights, [0, 2]).to("cpu"), experts=listed([3, 0]), bias=bias[[0, 2]].cpu())
    now = [2, 1, 2, 0]
    assert_same_packing(packed, pack_weights(select(weights, now), bias=bias[now], compute=kind[1]))


def test_one_expert_may_be_a_matrix_and_none_may_be_listed():
    packed, weights, bias = packed_with_bias(("nvfp4", "bf16"), "cpu")
    packed.update(select(weights, 1), experts=[2], bias=bias[1])
    packed.update(select(weights, slice(0)), experts=[])
    assert_same_packing(packed, pack_weights(select(weights, [0, 1, 1, 3]), bias=bias[[0, 1, 1, 3]]))
    matrix = pack_weights(select(weights, 0))
    matrix.update(select(weights, 3))
    assert matrix.shape == SHAPE[1:]
    assert_same_packing(matrix, pack_weights(select(weights, 3)))


def test_weights_packed_in_inference_mode_can_be_updated_outside_it(device):
    with torch.inference_mode():
        packed = pack_weights(ones("mxfp4", 2, 16, device))
    new = random_fp4("mxfp4", (2, 16, 256), device)
    packed.update(new)
    assert torch.equal(packed.dequantize(torch.float64), exact_values(new))


def nan_in_the_last(experts):
    weights = random_fp4("mxfp4", (experts, *SHAPE[1:]), "cpu")
    weights.scales.view(torch.uint8)[-1, 21, 3] = 0xFF
    return weights


def sound(*shape, format="mxfp4"):
    return random_fp4(format, shape, "cpu")


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda update: update(nan_in_the_last(4)), ValueError, "expert 3, row 21 has a NaN"),
        (lambda update: update(nan_in_the_last(2), experts=[0, 2]), ValueError, "expert 2, row 21 has a NaN"),
        (lambda update: update(sound(*SHAPE, format="nvfp4")), TypeError, "Mxfp4Tensor like those packed"),
        (lambda update: update(torch.ones(SHAPE)), TypeError, "but is a Tensor"),
        (lambda update: update(sound(2, 80, 160)), ValueError, r"\(4, 80, 160\), but has \(2, 80, 160\)"),
        (lambda update: update(sound(80, 160)), ValueError, r"but has \(80, 160\)"),
        (lambda update: update(sound(4, 80, 192)), ValueError, r"but has \(4, 80, 192\)"),
        (lambda update: update(sound(*SHAPE), experts=[0, 1]), ValueError, r"\(2, 80, 160\), but has"),
        (lambda update: update(sound(2, 80, 160), experts=[0, 4]), ValueError, "0 to 3, but holds 4"),
        (lambda update: update(sound(2, 80, 160), experts=[0, -1]), ValueError, "but holds -1"),
        (lambda update: update(sound(2, 80, 160), experts=range(10**12)), ValueError, "but holds 4"),
        (lambda update: update(sound(2, 80, 160), experts=[1, 1]), ValueError, "1 twice"),
        (lambda update: update(sound(2, 80, 160), experts=torch.tensor([True, False])), TypeError, "but is True"),
        (lambda update: update(sound(2, 80, 160), experts=[0, 1.0]), TypeError, "integer"),
        (lambda update: update(sound(80, 160), experts=1), TypeError, "list or range"),
        (lambda update: update(sound(*SHAPE), bias=torch.ones(80)), ValueError, r"bias .* \(4, 80\)"),
        (lambda update: update(sound(*SHAPE).to("meta")), ValueError, "meta device"),
    ],
)
def test_a_refused_update_changes_nothing(call, error, words):
    packed, _, _ = packed_with_bias(("mxfp4", "fp8"), "cpu")
    before = copy.deepcopy(packed)
    with pytest.raises(error, match=words):
        call(packed.update)
    assert_same_packing(packed, before)


def test_packing_names_a_bad_expert_by_the_callers_number():
    pieces = [(sound(80, 160), None), (select(nan_in_the_last(1), 0), None)]
    with pytest.raises(ValueError, match="expert 17, row 21"):
        pack_experts(pieces, 2, compute="bf16", device="cpu", ids=[40, 17])


@each_kind_that_runs
def test_a_captured_graph_sees_an_update(cuda, kind):
    experts, inputs = random_experts(kind, cuda), routed_tokens(cuda)
    replay, result = capture(lambda: run_moe(inputs[0], experts, *inputs[1:]))
    replay()
    before = result.clone()
    experts.down.update(random_fp4(kind[0], experts.down.shape, cuda))
    replay()
    assert_same_bits(result, run_moe(inputs[0], experts, *inputs[1:]))
    assert not torch.equal(result, before)


@pytest.mark.parametrize("source", ["cpu", "cuda"])
def test_scratch_memory_is_that_of_one_expert(cuda, source):
    def scratch_bytes(experts):
        weights = ones("mxfp4", experts, 512, cuda, k=1024)
        packed, new = pack_weights(weights), weights.to(source)
        torch.cuda.reset_peak_memory_stats()
        held = torch.cuda.memory_allocated()
        packed.update(new)
        return torch.cuda.max_memory_allocated() - held

    assert scratch_bytes(64) <= 1.5 * scratch_bytes(1)
