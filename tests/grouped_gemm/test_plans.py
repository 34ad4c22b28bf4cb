"""Each tile plan, whatever the load that it is meant for."""

import pytest
import torch

from dsv4_cute import Fp8Tensor, SwiGLU, jit, quantize_fp8, run_grouped_gemm
from dsv4_cute.formats.packed import LAYOUTS
from dsv4_cute.jit import Gpu, occupancy
from dsv4_cute.jit.runtime import recording
from dsv4_cute.kernels.grouped_gemm.tiling import SCALE_K_TILES
from dsv4_cute.ops.common.rows import row_parts
from dsv4_cute.ops.grouped_gemm import plans
from dsv4_cute.ops.grouped_gemm.launch import gemm_kernels, launch_gemm
from dsv4_cute.ops.grouped_gemm.rows import Operand, prepare_rows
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


@pytest.mark.parametrize(
    ("mode", "loop", "name"), [plan for plan in EVERY_PLAN if "fp8" in plan[0] and plan[2] != "paired"]
)
@pytest.mark.parametrize("n", [64, 576, 1024])
def test_the_quantizing_epilogue_equals_quantizing_afterwards(cuda, plan, mode, n):
    packed, ends = pack(mode, random_fp4("mxfp4", (len(EVERY_WIDTH), n, 672), cuda)), ends_of(EVERY_WIDTH, cuda)
    x = quantize_fp8(torch.randn(sum(EVERY_WIDTH), 672, device=cuda).bfloat16(), None if mode.endswith("fast") else 128)
    expected = quantize_fp8(run_grouped_gemm(x, packed, ends, swiglu=SwiGLU(10.0)), power_of_two=True)
    guards = Guards(cuda)
    values, scales = guards.empty(expected.shape, torch.uint8), guards.empty(expected.scales.shape, torch.float32)
    options = {"out_scales": scales, "expected_rows": 1, "zero_tail": False}
    launch_gemm(Operand(x.values.view(torch.uint8), x.scales), packed, ends, SwiGLU(10.0), values, **options)
    assert_same_bits(scales, expected.scales)
    assert_same_bits(Fp8Tensor(values, scales).values, expected.values)
    guards.check()


@pytest.mark.parametrize(("mode", "loop", "name"), EVERY_PLAN)
@pytest.mark.parametrize("k", [32, 1184])
def test_gathering_gives_the_bits_of_sorted_rows(cuda, plan, mode, k):
    packed, ends = pack(mode, random_fp4(mode, (len(EVERY_WIDTH), 400, k), cuda)), ends_of(EVERY_WIDTH, cuda)
    x = random_fp4("nvfp4", (301, k), cuda) if mode == "nvfp4" else torch.randn(301, k, device=cuda).bfloat16()
    guards, sources = Guards(cuda), torch.randint(301, (sum(EVERY_WIDTH),), device=cuda, dtype=torch.int32)
    parts = [each for each in prepare_rows(*row_parts(x), packed.compute) if each is not None]
    gathered, expected = (guards.empty((len(sources), 400), torch.bfloat16) for _ in range(2))
    options = {"expected_rows": 1, "zero_tail": False}
    launch_gemm(Operand(*map(guards.copy, parts))._replace(sources=sources), packed, ends, None, gathered, **options)
    launch_gemm(Operand(*(each[sources] for each in parts)), packed, ends, None, expected, **options)
    assert expected.isfinite().all()
    assert_same_bits(gathered, expected)
    guards.check()


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(("n", "k"), [(64, 640), (400, 1184), (3072, 3200)])
def test_two_blocks_share_the_tiles_of_a_thin_last_wave(cuda, mode, n, k):
    """With 132 SMs the first two are one thin wave, and the last is a full wave and 12 tiles."""
    counts = [1, 0, 16, 9]
    weights, bias = random_fp4(mode, (4, n, k), cuda), torch.randn(4, n, device=cuda)
    packed, x = pack(mode, weights, bias), torch.randn(sum(counts), k, device=cuda).bfloat16()
    for swiglu in None, SwiGLU(10.0):
        with forced_plan("wgmma", "paired"):
            y = run_grouped_gemm(x, packed, ends_of(counts, cuda), swiglu=swiglu)
        assert_rows_close(y, exact_gemm(mode, x, weights, counts, bias, swiglu), error_bound(mode, swiglu))


@pytest.mark.no_dry_run
def test_the_driver_says_how_many_clusters_fit_even_inside_a_capture(cuda):
    occupancy._ask_driver.cache_clear()
    sms, scratch = jit.gpu_of(cuda).sms, torch.zeros(1, device=cuda)
    with torch.cuda.graph(torch.cuda.CUDAGraph()):
        scratch += 1
        alone, pairs, fours = (occupancy.resident_clusters(cuda, size) for size in (1, 2, 4))
    assert alone == sms and sms // 2 < 4 * fours <= 2 * pairs <= sms


@pytest.mark.parametrize("quantize_out", [False, True])
def test_the_widest_fp8_plan_keeps_its_fifth_stage(quantize_out):
    """It has a few hundred bytes of shared memory to spare."""
    assert plans_of("mxfp4-fp8", wgmma=True, quantize_out=quantize_out)["n256"].tiling.stages == 5


def test_the_grid_follows_the_drivers_answer(monkeypatch):
    monkeypatch.setattr("dsv4_cute.ops.grouped_gemm.launch.resident_clusters", lambda device, size: 27)
    packed, x = pack("mxfp4-fp8", random_fp4("mxfp4", (256, 1024), "meta")), torch.empty(1, 1024, device="meta")
    with recording(Gpu("sm_90a", 114)) as launches:
        rows, out = Operand(x.byte(), x[:, :8]), x[:, :128].byte()
        launch_gemm(rows, packed, None, SwiGLU(), out, out_scales=x[:, :1], expected_rows=1, zero_tail=False)
    assert [arguments["blocks"] for _, arguments in launches] == [27 * 4]


@pytest.mark.parametrize("arch", ARCHS)
@pytest.mark.parametrize(
    ("mode", "quantize_out"), [*((mode, False) for mode in MODES), ("mxfp4-fp8", True), ("mxfp4-fp8-fast", True)]
)
def test_plans_fit_their_chip(arch, mode, quantize_out):
    for _, tiling in plans_of(mode, wgmma=jit.uses_wgmma(arch), arch=arch, quantize_out=quantize_out).values():
        assert tiling.shared_bytes <= Gpu(arch, 0).shared_bytes
        assert tiling.stages >= 2
        assert tiling.warpgroups * tiling.slabs_per_warpgroup == tiling.slabs * tiling.splits
        if tiling.group_scales:  # or new row scales could overwrite some that are still in use
            assert tiling.scale_slots >= (tiling.stages - 1) * tiling.splits + SCALE_K_TILES


@pytest.mark.parametrize(
    ("experts", "rows_each", "name"),
    [
        *[(6, 3, "paired"), (4, 3, "split_k"), (48, 2, "split_k"), (48, 16, "n32"), (48, 64, "n96")],
        *[(48, 100, "n144"), (48, 128, "n144"), (48, 192, "n256"), (1, 128, "n256")],
    ],
)
def test_the_load_picks_the_plan(experts, rows_each, name):
    spec, _ = plans.choose_plan(Gpu("sm_90a", 132), True, plans.Form("nvfp4"), experts, 96, 56, experts * rows_each)
    assert spec == plans_of("nvfp4", wgmma=True)[name].spec


@pytest.mark.parametrize(("rows_each", "name"), [(2, "split_k"), (16, "n32")])
def test_h200_gets_deeper_fp8_plans_than_h100(rows_each, name):
    for rate, expected in (3.35e12, name), (4.8e12, f"deep_{name}"):
        plan = plans.choose_plan(Gpu("sm_90a", 132, rate), True, plans.Form("mxfp4_fp8"), 48, 96, 56, 48 * rows_each)
        assert plan == plans_of("mxfp4-fp8", wgmma=True)[expected]


@pytest.mark.no_dry_run
def test_the_cards_memory_rate_is_near_that_of_its_data_sheet(cuda):
    if "H100 80GB HBM3" not in (name := torch.cuda.get_device_name(cuda)) and name != "NVIDIA H200":
        pytest.skip("another card")
    assert jit.gpu_of(cuda).memory_rate == pytest.approx(4.8e12 if "H200" in name else 3.35e12, rel=0.03)


@pytest.mark.parametrize("arch", ARCHS)
@pytest.mark.parametrize("mode", ["nvfp4", "mxfp4-fp8"])
def test_every_chosen_plan_is_one_that_warm_up_builds(arch, mode):
    form = plans.Form(LAYOUTS[MODES[mode]])
    chosen = {
        plans.choose_plan(Gpu(arch, sms, 3.35e12), jit.uses_wgmma(arch), form, experts, slabs, 32, rows)[0]
        for sms in (16, 132)
        for experts in (1, 48, 384)
        for slabs in (1, 12, 96)
        for rows in (0, 1, 6, 40, 100, 1000, 5000, 10**6)
    }
    assert chosen == gemm_kernels(arch, *MODES[mode])
