"""Each tile plan, whatever the load that it is meant for."""

import pytest
import torch

from dsv4_cute import Fp8Tensor, SwiGLU, jit, quantize_fp8, run_grouped_gemm
from dsv4_cute.formats.packed import LAYOUTS
from dsv4_cute.jit import Gpu
from dsv4_cute.ops import gemm_plans
from dsv4_cute.ops.gemm_launch import gemm_kernels, launch_gemm
from tests.support.compare import assert_rows_close, assert_same_bits
from tests.support.gemm import MODES, ends_of, error_bound, exact_gemm, pack, random_fp4
from tests.support.guards import Guards

ARCHS = ["sm_90a", "sm_100a", "sm_120a"]
EVERY_WIDTH = [*range(1, 100, 7), *range(100, 270, 15), 0, 330, 2500]


@pytest.fixture(params=gemm_plans.PLAN_NAMES)
def forced_plan(request, monkeypatch):
    def choose(gpu, wgmma, layout, quantize_out, *_):
        plan = gemm_plans.named_plan(request.param, layout, quantize_out, gpu.shared_bytes, wgmma)
        return plan.spec, gemm_plans.count_blocks(gpu, plan.tiling)

    monkeypatch.setattr(gemm_plans, "choose_plan", choose)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(("n", "k"), [(16, 32), (400, 672), (1024, 2304)])
def test_every_width_of_every_plan(cuda, forced_plan, mode, n, k):
    weights, bias = random_fp4(mode, (len(EVERY_WIDTH), n, k), cuda), torch.randn(len(EVERY_WIDTH), n, device=cuda)
    packed, x = pack(mode, weights, bias), torch.randn(sum(EVERY_WIDTH), k, device=cuda).bfloat16()
    for swiglu in None, SwiGLU(10.0):
        y = run_grouped_gemm(x, packed, ends_of(EVERY_WIDTH, cuda), swiglu=swiglu)
        assert_rows_close(y, exact_gemm(mode, x, weights, EVERY_WIDTH, bias, swiglu), error_bound(mode, swiglu))


@pytest.mark.parametrize("n", [64, 576, 1024])
def test_the_quantizing_epilogue_equals_quantizing_afterwards(cuda, forced_plan, n):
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
@pytest.mark.parametrize("name", gemm_plans.PLAN_NAMES)
@pytest.mark.parametrize(("mode", "quantize_out"), [*((mode, False) for mode in MODES), ("mxfp4-fp8", True)])
def test_plans_fit_their_chip(arch, name, mode, quantize_out):
    limit = Gpu(arch, 0).shared_bytes
    tiling = gemm_plans.named_plan(name, LAYOUTS[MODES[mode]], quantize_out, limit, jit.uses_wgmma(arch)).tiling
    assert tiling.shared_bytes <= limit
    assert tiling.stages >= 2
    assert tiling.groups * tiling.slabs_per_group == tiling.slabs * tiling.splits


@pytest.mark.parametrize("arch", ARCHS)
def test_every_chosen_plan_is_one_that_warm_up_builds(arch):
    chosen = {
        gemm_plans.choose_plan(Gpu(arch, sms), jit.uses_wgmma(arch), "nvfp4", False, experts, slabs, 32, rows)[0]
        for sms in (16, 132)
        for experts in (1, 48, 384)
        for slabs in (1, 12, 96)
        for rows in (0, 1, 6, 40, 100, 1000, 10**6)
    }
    assert chosen == gemm_kernels(arch, "nvfp4", "bf16")
