"""Each tile plan, whatever the load that it is meant for."""

import pytest
import torch

from dsv4_cute import Fp8Tensor, SwiGLU, jit, quantize_fp8, run_grouped_gemm
from dsv4_cute.jit import Gpu
from dsv4_cute.kernels.grouped_gemm.tiling import SCALE_K_TILES
from dsv4_cute.ops.grouped_gemm import plans
from dsv4_cute.ops.grouped_gemm.launch import gemm_kernels, launch_gemm
from testkit.compare import assert_rows_close, assert_same_bits
from testkit.gemm import MODES, ends_of, error_bound, exact_gemm, pack, random_fp4
from tests.support.guards import Guards
from tests.support.plans import EVERY_PLAN, forced_plan, plans_of

ARCHS = ["sm_90a", "sm_100a", "sm_120a"]
EVERY_WIDTH = [*range(1, 100, 7), *range(100, 270, 15), 0, 330, 2500]


@pytest.fixture
def plan(loop, name):
    with forced_plan(loop, name):
        yield


@pytest.mark.parametrize(("mode", "loop", "name"), EVERY_PLAN)
@pytest.mark.parametrize(("n", "k"), [(16, 32), (400, 672), (1024, 2304)])
def test_every_width_of_every_plan(cuda, plan, mode, n, k):
    weights, bias = random_fp4(mode, (len(EVERY_WIDTH), n, k), cuda), torch.randn(len(EVERY_WIDTH), n, device=cuda)
    packed, x = pack(mode, weights, bias), torch.randn(sum(EVERY_WIDTH), k, device=cuda).bfloat16()
    for swiglu in None, SwiGLU(10.0):
        y = run_grouped_gemm(x, packed, ends_of(EVERY_WIDTH, cuda), swiglu=swiglu)
        assert_rows_close(y, exact_gemm(mode, x, weights, EVERY_WIDTH, bias, swiglu), error_bound(mode, swiglu))


@pytest.mark.parametrize(("loop", "name"), [plan[1:] for plan in EVERY_PLAN if plan[0] == "mxfp4-fp8"])
@pytest.mark.parametrize("n", [64, 576, 1024])
def test_the_quantizing_epilogue_equals_quantizing_afterwards(cuda, plan, n):
    packed, ends = pack("mxfp4-fp8", random_fp4("mxfp4", (len(EVERY_WIDTH), n, 672), cuda)), ends_of(EVERY_WIDTH, cuda)
    x = quantize_fp8(torch.randn(sum(EVERY_WIDTH), 672, device=cuda).bfloat16())
    expected = quantize_fp8(run_grouped_gemm(x, packed, ends, swiglu=SwiGLU(10.0)), power_of_two=True)
    guards = Guards(cuda)
    values, scales = guards.empty(expected.shape, torch.uint8), guards.empty(expected.scales.shape, torch.float32)
    options = {"out_scales": scales, "expected_rows": 1, "zero_tail": False}
    launch_gemm(x.values.view(torch.uint8), x.scales, packed, ends, SwiGLU(10.0), values, **options)
    assert_same_bits(scales, expected.scales)
    assert_same_bits(Fp8Tensor(values, scales).values, expected.values)
    guards.check()


@pytest.mark.parametrize("arch", ARCHS)
@pytest.mark.parametrize(("mode", "quantize_out"), [*((mode, False) for mode in MODES), ("mxfp4-fp8", True)])
def test_plans_fit_their_chip(arch, mode, quantize_out):
    for _, tiling in plans_of(mode, wgmma=jit.uses_wgmma(arch), arch=arch, quantize_out=quantize_out).values():
        assert tiling.shared_bytes <= Gpu(arch, 0).shared_bytes
        assert tiling.stages >= 2
        assert tiling.warpgroups * tiling.slabs_per_warpgroup == tiling.slabs * tiling.splits
        if tiling.fp8:  # or new row scales could overwrite some that are still in use
            assert tiling.scale_slots >= (tiling.stages - 1) * tiling.splits + SCALE_K_TILES


@pytest.mark.parametrize(
    ("experts", "rows_each", "name"),
    [(48, 2, "split_k"), (48, 16, "n32"), (48, 64, "n96"), (48, 100, "n144"), (48, 192, "n256"), (1, 128, "n256")],
)
def test_the_load_picks_the_plan(experts, rows_each, name):
    spec, _ = plans.choose_plan(Gpu("sm_90a", 132), True, "nvfp4", False, experts, 96, 56, experts * rows_each)
    assert spec == plans_of("nvfp4", wgmma=True)[name].spec


@pytest.mark.parametrize("arch", ARCHS)
def test_every_chosen_plan_is_one_that_warm_up_builds(arch):
    chosen = {
        plans.choose_plan(Gpu(arch, sms), jit.uses_wgmma(arch), "nvfp4", False, experts, slabs, 32, rows)[0]
        for sms in (16, 132)
        for experts in (1, 48, 384)
        for slabs in (1, 12, 96)
        for rows in (0, 1, 6, 40, 100, 1000, 5000, 10**6)
    }
    assert chosen == gemm_kernels(arch, "nvfp4", "bf16")
