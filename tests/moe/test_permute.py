"""The kernels on either side of the expert layer's GEMMs, against sorts and sums written out here."""

import pytest
import torch

from dsv4_cute.ops.moe.permute import launch_combine, launch_permute
from dsv4_cute.ops.moe.reference import sort_slots
from dsv4_cute.ops.quantize.reference import quantize_fp8
from testkit.compare import assert_same_bits
from tests.support.guards import GUARD, Guards


def sorted_in_python(ids, expert_map, experts):
    """Each slot's place, and each expert's end."""
    local = ids.flatten().tolist()
    if expert_map is not None:
        table = dict(enumerate(expert_map.tolist()))
        local = [table.get(expert, -1) for expert in local]
    members = [[] for _ in range(experts)]
    for slot, expert in enumerate(local):
        if 0 <= expert < experts:
            members[expert].append(slot)
    places, ends, row = [-1] * len(local), [], 0
    for slots in members:
        for slot in slots:
            places[slot], row = row, row + 1
        ends.append(row)
    return torch.tensor(places, dtype=torch.int32), torch.tensor(ends, dtype=torch.int32)


def draw_routing(tokens, top_k, experts, id_type, map_type):
    """Skewed ids with repeats and garbage among them, and a map with garbage of its own."""
    everywhere = experts if map_type is None else 3 * experts
    ids = torch.randint(-1, everywhere + 1, (tokens, top_k), dtype=id_type)
    ids[torch.rand(ids.shape) < 0.3] = experts // 2
    limits = torch.iinfo(id_type)
    for garbage in limits.max, limits.min, limits.min + 1, limits.max // 2 + 1:  # as int64, some have a valid low word
        ids[torch.rand(ids.shape) < 0.02] = garbage
    if map_type is None:
        return ids, None
    expert_map = torch.randperm(everywhere).to(map_type) - experts  # a third below the range, a third above
    expert_map[0], expert_map[experts // 2] = torch.iinfo(map_type).min, experts - 1
    return ids, expert_map


ROUTINGS = [  # tokens, top_k, experts, hidden, the ids' type, the map's type
    (1, 6, 384, 7168, torch.int32, None),
    (1, 1, 1, 32, torch.int64, None),
    (5, 6, 48, 2880, torch.int64, torch.int32),
    (128, 8, 512, 160, torch.int32, torch.int64),
    (7, 256, 5, 288, torch.int32, None),
    (129, 6, 32, 4096, torch.int32, torch.int32),
    (700, 33, 3, 96, torch.int64, torch.int64),
    (16384, 6, 384, 1056, torch.int32, None),
    (30011, 6, 1024, 32, torch.int64, torch.int32),
]


@pytest.mark.parametrize(("tokens", "top_k", "experts", "hidden", "id_type", "map_type"), ROUTINGS[:7])
def test_reference_sort(tokens, top_k, experts, hidden, id_type, map_type):
    ids, expert_map = draw_routing(tokens, top_k, experts, id_type, map_type)
    places, ends = sorted_in_python(ids, expert_map, experts)
    slots, found_ends = sort_slots(ids, expert_map, experts)
    assert found_ends.tolist() == ends.tolist()
    assert places[slots].tolist() == list(range(ends[-1]))


@pytest.mark.parametrize(("dtype", "fp8"), [(torch.bfloat16, False), (torch.bfloat16, True), (torch.float16, False)])
@pytest.mark.parametrize(("tokens", "top_k", "experts", "hidden", "id_type", "map_type"), ROUTINGS)
def test_permute(cuda, tokens, top_k, experts, hidden, id_type, map_type, dtype, fp8):
    ids, expert_map = draw_routing(tokens, top_k, experts, id_type, map_type)
    x = torch.randn(tokens, hidden + 8, device=cuda) * torch.randn(tokens, 1, device=cuda).mul(2).exp()
    x[:, hidden:] = torch.nan
    x[1::7, 3], x[2::7], x[3::7, 9] = torch.nan, 0, -torch.inf
    x[4::7, :8], x[5::7, :8] = 448 * 64, 450 * 64  # on either side of a step in the FP8 scale
    x = x.to(dtype)[:, :hidden]
    slots = tokens * top_k
    guards = Guards(cuda)
    places, ends = guards.empty((slots,), torch.int32), guards.empty((experts,), torch.int32)
    rows = guards.empty((slots, hidden), torch.uint8 if fp8 else torch.bfloat16)
    scales = guards.empty((slots, -(-hidden // 128)), torch.float32)
    places.fill_(-2)

    on_gpu = None if expert_map is None else expert_map.to(cuda)
    launch_permute(x, ids.to(cuda), on_gpu, places, ends, rows, scales if fp8 else None)

    expected_places, expected_ends = sorted_in_python(ids, expert_map, experts)
    assert_same_bits(ends, expected_ends)
    assert_same_bits(places, expected_places)
    live = int(expected_ends[-1])
    sources = x[(expected_places.argsort()[slots - live :] // top_k).to(cuda)]
    if fp8:
        expected = quantize_fp8(sources, power_of_two=True)
        assert_same_bits(scales[:live], expected.scales)
        assert_same_bits(rows[:live], expected.values.view(torch.uint8))
    else:
        torch.testing.assert_close(rows[:live], sources.bfloat16(), rtol=0, atol=0, equal_nan=True)
    for unused in rows[live:], scales[live:]:
        assert (unused.view(torch.uint8) == GUARD).all()
    guards.check()


@pytest.mark.parametrize(
    ("tokens", "top_k", "hidden", "dtype", "weight_type"),
    [
        (1, 6, 7168, torch.bfloat16, torch.float32),
        (3, 1, 16, torch.bfloat16, torch.float32),
        (128, 41, 2880, torch.bfloat16, torch.float32),
        (9, 8, 272, torch.float16, torch.bfloat16),
        (129, 41, 2880, torch.bfloat16, torch.float32),
        (5000, 6, 1040, torch.bfloat16, torch.float32),
    ],
)
@pytest.mark.no_dry_run  # alone, the launch follows no GEMM, which recording refuses
def test_combine(cuda, tokens, top_k, hidden, dtype, weight_type):
    slots = tokens * top_k
    rows = torch.randn(slots, hidden, device=cuda).bfloat16()
    places = torch.randperm(slots, device=cuda).int()
    live = torch.rand(tokens, top_k, device=cuda) < 0.7
    live[1::4] = False
    # A product of two bf16 values is exact in fp32, so a fused multiply-add gives the same bits as these two steps.
    weights = torch.randn(tokens, top_k, device=cuda).bfloat16().to(weight_type)
    terms = torch.where(live[..., None], rows[places].view(tokens, top_k, hidden).float() * weights[..., None], 0)
    expected = sum(terms.unbind(1), torch.zeros(tokens, hidden, device=cuda)).to(dtype)

    guards = Guards(cuda)
    out = guards.empty((tokens, hidden), dtype, row_padding=8)
    places, weights = torch.where(live.flatten(), places, -1), torch.where(live, weights, torch.nan)
    torch.cuda.synchronize()  # the kernel reads these two before it waits
    launch_combine(rows, places, weights, out)
    assert_same_bits(out, expected)
    guards.check()
