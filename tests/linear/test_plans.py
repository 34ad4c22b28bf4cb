"""Each kernel of `fp8_linear` in each of its plans, whether or not the estimates would choose it."""

from unittest import mock

import pytest
import torch

from dsv4_cute import SwiGLU, fp8_linear, jit
from dsv4_cute.jit import Gpu
from dsv4_cute.kernels.linear.geometry import RESIDENT_ROWS, RESIDENT_SPLIT
from dsv4_cute.ops.linear import plans
from testkit.compare import assert_same_bits, row_errors
from testkit.linear import exact_linear, random_rows, random_weight
from tests.support.guards import Guards

# Tokens, groups, weight rows of each, and k-tiles. The simplest come first.
SKINNY = [(1, 1, 64, 1), (8, 1, 64, 2), (3, 1, 200, 19), (16, 1, 64, 1), (13, 2, 128, 70)]
RESIDENT = [(1, 1, 64, 1), (8, 1, 128, 2), (3, 1, 200, 19), (16, 1, 256, 14), (13, 2, 128, 66), (1, 1, 128, 224)]
TILED = [(64, 1, 64, 1), (17, 1, 128, 2), (256, 1, 256, 8), (300, 1, 328, 11), (70, 3, 192, 9), (4500, 1, 1280, 5)]
KERNELS = [
    *(pytest.param(f"fp8_rows={fp8}", True, SKINNY, id=f"skinny-fp8={fp8}") for fp8 in (True, False)),
    pytest.param("resident_sm90", True, RESIDENT, id="resident"),
    *(
        pytest.param(str(each.spec(True)), True, TILED, id=f"wgmma-{each.tokens}x{each.rows}x{each.stages}")
        for each in plans.HOPPER
    ),
    *(
        pytest.param(str(each.spec(False)), False, TILED, id=f"mma-{each.tokens}x{each.rows}")
        for each in plans.PORTABLE
    ),
]


def wrong_places(result, exact):
    """Which tokens and outputs are wrong, or "" if all is within the bound."""
    if (row_errors(result, exact) <= 6e-3).all():
        return ""
    wrong = ~((result - exact).abs() <= 0.02 * exact.abs() + 0.01 * exact.abs().mean())
    tokens, outputs = (wrong.any(dim=axis).nonzero()[:, 0].tolist() for axis in (1, 0))
    first = f"{result[wrong][:3].tolist()} for {exact[wrong][:3].tolist()}"
    return f"{len(tokens)} tokens {tokens[:10]}, {len(outputs)} outputs {outputs[:10]}: {first}"


@pytest.mark.parametrize(
    "swiglu", [None, pytest.param(SwiGLU(10.0), marks=pytest.mark.no_dry_run)], ids=["plain", "swiglu"]
)
@pytest.mark.parametrize(("kernel", "wgmma", "cases"), KERNELS)
def test_every_plan(cuda, kernel, wgmma, cases, swiglu):
    gpu, faults, count = jit.gpu_of(cuda), [], 0
    if "sm90" in kernel and gpu.arch != "sm_90a":
        pytest.skip("wgmma needs Hopper")
    for tokens, groups, rows, k_tiles in (case for case in cases if not swiglu or case[1] == 1):
        fp8, blocks = kernel not in ("fp8_rows=False", "resident_sm90"), not swiglu or rows % 128 == 0
        x = random_rows(tokens, *[groups] * (groups > 1), 128 * k_tiles, device=cuda, fp8=fp8)
        weight = random_weight(groups * rows, 128 * k_tiles, cuda, row_scaled=rows % 64 > 0, block_scaled=blocks)
        exact = exact_linear(x, weight, swiglu)
        shape = plans.Shape(tokens, groups, rows, k_tiles, fp8, exact.shape[1] % 8 == 0, straddles=False)
        for plan in (plan for plan in plans.all_plans(gpu, wgmma, shape) if kernel in str(plan.spec)):
            guards, count = Guards(cuda), count + 1
            with mock.patch.object(plans, "choose", return_value=plan):
                result = fp8_linear(x, weight, swiglu=swiglu, out=guards.empty(exact.shape, torch.bfloat16))
            if places := wrong_places(result, exact):
                faults.append(f"{shape[:4]}, split {plan.split}, {plan.warps} warps: {places}")
            guards.check()
    assert count >= 4
    assert not faults, "\n".join([f"{len(faults)} of {count} are wrong", *faults[:8]])


@pytest.mark.parametrize(("tokens", "k_tiles"), [(1, 40), (5, 9), (16, 12)])
def test_resident_and_tiled_plans_of_one_split_give_the_same_bits(cuda, tokens, k_tiles):
    x, weight = random_rows(tokens, 128 * k_tiles, device=cuda), random_weight(256, 128 * k_tiles, cuda)
    gpu, first = jit.gpu_of(cuda), {}
    for plan in plans.all_plans(gpu, gpu.wgmma, plans.Shape(tokens, 1, 256, k_tiles, False, False, False)):
        if not plan.is_skinny:
            with mock.patch.object(plans, "choose", return_value=plan):
                result = fp8_linear(x, weight, out_dtype=torch.float32)
            assert_same_bits(result, first.setdefault(plan.split, result))


@pytest.mark.parametrize("k_tiles", [32, 35])
def test_one_block_can_sum_in_the_order_of_a_split(cuda, k_tiles):
    x, weight = random_rows(4100, 128 * k_tiles, device=cuda), random_weight(768, 128 * k_tiles, cuda)
    gpu, shape = jit.gpu_of(cuda), plans.Shape(4100, 1, 768, k_tiles, False, True, False)
    if not gpu.wgmma:
        pytest.skip("only Hopper has that plan")
    assert plans.choose_invariant(gpu, True, shape, cuda).spec == plans.IN_PARTS.spec(True)
    with mock.patch.object(plans, "choose", plans.choose_invariant):
        assert_same_bits(fp8_linear(x, weight)[-70:], fp8_linear(x[-70:], weight))


def test_a_token_has_the_same_bits_in_any_batch_of_one_plan(cuda):
    x, weight = random_rows(8, 4096, device=cuda), random_weight(512, 4096, cuda)
    assert_same_bits(torch.cat([fp8_linear(row[None], weight) for row in x]), fp8_linear(x, weight))


@pytest.mark.parametrize("gpu", [Gpu("sm_90a", 132), Gpu("sm_90a", 7), Gpu("sm_120a", 188)])
@pytest.mark.parametrize("tokens", [1, 16, 17, 128, 4096, 2**20])
def test_plans_fit_their_kernels(gpu, tokens):
    for rows, k_tiles in (1, 1), (512, 32), (7168, 3), (129280, 56):
        for plan in plans.all_plans(gpu, gpu.wgmma, plans.Shape(tokens, 1, rows, k_tiles, False, True, False)):
            settings = dict(plan.spec.settings)
            assert plan.spec in plans.product_kernels(gpu.wgmma)
            assert plan.split <= k_tiles and plan.blocks % plan.split == 0
            if plan.is_resident:
                assert tokens * -(-k_tiles // plan.split) <= RESIDENT_ROWS and plan.split <= RESIDENT_SPLIT
            elif not plan.is_skinny:
                stages = settings["stages"] * (settings["tokens"] + settings["rows"]) * 128
                assert stages * settings["blocks_per_sm"] < gpu.shared_bytes
                # A split tile's sums pass through the stages: up to 8 warps' or 8 blocks' worth, of 16 tokens each.
                assert plan.split == 1 or 8 * 16 * settings["rows"] * 4 <= stages
                assert not settings["multicast"] or plan.blocks % 2 == 0


@pytest.mark.parametrize(("rows", "k_tiles"), [(1536, 32), (2048, 56), (768, 56), (512, 32), (1024, 32)])
def test_a_split_plan_fits_the_clusters_that_the_card_holds(monkeypatch, rows, k_tiles):
    held = {4: 30, 8: 14}
    monkeypatch.setattr(plans, "resident_clusters", lambda device, size: held[size])
    shape = plans.Shape(128, 1, rows, k_tiles, True, True, False)
    plan = plans.choose.__wrapped__(Gpu("sm_90a", 132), True, shape, torch.device("cuda", 0))
    assert plan.split > 1
    assert plan.blocks // plan.split <= held.get(plan.split, 66) * dict(plan.spec.settings)["blocks_per_sm"]
