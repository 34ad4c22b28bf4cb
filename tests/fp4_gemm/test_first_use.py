"""When compute="fp4" refuses to run, and what warm-up does for it."""

import pytest
import torch

from dsv4_cute import Experts, SwiGLU, compat, jit, pack_weights, run_grouped_gemm, run_moe, warmup
from dsv4_cute.jit import Gpu
from dsv4_cute.jit.errors import SelfCheckFailed, UnsupportedGpu
from dsv4_cute.jit.runtime import recording
from dsv4_cute.ops.common.warmup import Inputs
from dsv4_cute.ops.fp4_gemm import first_use
from dsv4_cute.warming.families import model_kernels, workloads
from dsv4_cute.warming.manifest import read_manifest
from dsv4_cute.warming.self_check import Comparer, plan_trials
from testkit.gemm import ones
from tools.signature import launch_mismatches

META = torch.device("meta")
B200 = Gpu("sm_100a", 148)
GEMMS = "run_grouped_gemm", "run_moe"


def small_problem(device):
    x = torch.ones(2, 256, dtype=torch.bfloat16, device=device)
    return x, pack_weights(ones("nvfp4", 1, 32, device), compute="fp4")


@pytest.mark.parametrize("arch", ["sm_90a", "sm_120a"])
def test_other_gpus_are_refused_before_any_launch(arch):
    x, weights = small_problem(META)
    experts = Experts(weights, pack_weights(ones("nvfp4", 1, 256, META, k=16), compute="fp4"), SwiGLU())
    calls = (
        lambda: run_grouped_gemm(x, weights),
        lambda: run_moe(x, experts, x[:, :1].int(), x[:, :1]),
        lambda: warmup(experts),
        lambda: warmup("v4-pro", arch=arch, compute="fp4"),
        lambda: compat.warmup_compilation(1, 128, 16, META, compute="fp4"),
    )
    for call in calls:
        with (
            recording(Gpu(arch, 132)) as launches,
            pytest.raises(UnsupportedGpu, match=f'sm_100a or sm_103a, but the GPU is {arch}: .* compute="bf16"'),
        ):
            call()
        assert launches == []


@pytest.mark.parametrize("gpu", [B200, Gpu("sm_103a", 160)])
def test_warm_up_lists_all_that_is_launched_and_each_launch_fits_its_kernel(gpu):
    pytest.importorskip("cutlass")
    model, inputs = read_manifest("v4-pro"), Inputs(META)
    with recording(gpu) as launches:
        first_use.run_both_kernels(META)
        for workload in workloads(model, compute="fp4"):
            for tokens in (1, 129, 8192) if workload.operation in GEMMS else ():
                workload.run(inputs, tokens)
    launched = {spec for spec, _ in launches}
    assert launched <= model_kernels(model, gpu.arch, compute="fp4")
    assert {spec.name for spec in launched - model_kernels(model, gpu.arch)} == {
        "fp4_gemm.arrange_rows.ArrangeRows",
        "fp4_gemm.sm100.Fp4Gemm",
    }
    assert not any(launch_mismatches(spec, arguments) for spec, arguments in launches if arguments)


@pytest.mark.parametrize("value", [1.5, torch.nan])
def test_one_wrong_value_is_found(value):
    portable = torch.ones(9, 272, dtype=torch.bfloat16)
    native = portable.clone()
    native[0, 0] += 2**-7  # the last bit may differ
    first_use.compare_kernels("here", native, portable)
    native[7, 33] = value
    with pytest.raises(SelfCheckFailed, match=f"1 of 9 rows; at row 7, column 33 it gives {value} for 1"):
        first_use.compare_kernels("here", native, portable)


def test_a_wrong_kernel_is_refused_every_time(cuda, tensor_cores, monkeypatch):
    launch = first_use.launch_fp4_gemm

    def with_one_wrong_scale(x, weights, *arguments, **options):
        weights._data[3, 1, 2, -1] += 8
        launch(x, weights, *arguments, **options)

    monkeypatch.setattr(first_use, "launch_fp4_gemm", with_one_wrong_scale)
    x, weights = small_problem(cuda)
    for call in lambda: run_grouped_gemm(x, weights), lambda: warmup(weights):
        with pytest.raises(SelfCheckFailed, match="dsv4-cute check --compute fp4"):
            call()


def test_warm_up_runs_the_check_so_that_a_capture_need_not(cuda, tensor_cores):
    (x, weights), graph = small_problem(cuda), torch.cuda.CUDAGraph()
    with torch.cuda.graph(torch.cuda.CUDAGraph()), pytest.raises(RuntimeError, match=r"warmup\(weights\) before"):
        run_grouped_gemm(x + 0, weights)
    state = torch.get_rng_state()
    warmup(weights)
    assert torch.equal(state, torch.get_rng_state())
    with torch.cuda.graph(graph):
        y = run_grouped_gemm(x, weights)
    graph.replay()
    assert (y == 256).all()


def test_the_trials_of_the_check_command_pass(cuda, tensor_cores):
    trials, comparer = plan_trials(read_manifest("v4-flash"), jit.gpu_of(cuda), "fp4"), Comparer(cuda)
    errors = [(trial, comparer.error(trial)) for trial in trials if trial.workload.operation in GEMMS]
    assert {trial.workload.operation for trial, _ in errors} == set(GEMMS)
    assert [(trial.workload.form, error) for trial, error in errors if error > trial.workload.tolerance] == []
