"""After warm-up nothing compiles: on the meta device for every chip, and on the GPU for real."""

import dataclasses

import pytest
import torch

import dsv4_cute
from dsv4_cute import Experts, SwiGLU, jit, warmup
from dsv4_cute.jit import Gpu, cache, runtime
from dsv4_cute.jit.errors import KernelError
from dsv4_cute.jit.runtime import recording
from dsv4_cute.ops.common.warmup import Inputs
from dsv4_cute.warming.families import model_kernels, weight_kernels, workloads
from dsv4_cute.warming.manifest import read_manifest
from dsv4_cute.warming.self_check import Comparer, plan_trials, row_error

CPU, META = torch.device("cpu"), torch.device("meta")
H100, H100_PCIE, H200 = Gpu("sm_90a", 132), Gpu("sm_90a", 114), Gpu("sm_90a", 132, 4.8e12)
B200, RTX = Gpu("sm_100a", 148), Gpu("sm_120a", 188)
TOKEN_COUNTS = (1, 3, 17, 127, 129, 1000, 4097, 8191, 8192)


def with_experts(model, **changes):
    return dataclasses.replace(model, experts=dataclasses.replace(model.experts, **changes))


def launched(model, gpu, token_counts=TOKEN_COUNTS, **options):
    inputs = Inputs(META)
    with recording(gpu) as launches:
        for workload in workloads(model, **options):
            for tokens in token_counts:
                workload.run(inputs, tokens)
    return {spec for spec, _ in launches}


@pytest.mark.parametrize(("name", "gpu"), [("v4-pro", H100), ("v4-flash", RTX), ("gpt-oss", B200)])
def test_the_list_holds_all_that_a_model_launches(name, gpu):
    model = read_manifest(name)
    assert launched(model, gpu) - model_kernels(model, gpu.arch) == set()


def test_the_list_holds_what_each_rank_launches():
    model = read_manifest("gpt-oss")
    listed = model_kernels(model, "sm_90a", compute="fp8", tp=8, max_tokens=64)
    for count, intermediate in (1, 2880), (16, 2880), (128, 384), (128, 192):
        rank = with_experts(model, count=count, intermediate=intermediate)
        assert launched(rank, H100_PCIE, (1, 64), compute="fp8") - listed == set()
    assert listed < model_kernels(model, "sm_90a", tp=8)


def test_the_workloads_call_every_operation():
    not_kernels = {"load_experts", "moe_workspace_bytes", "pack_weights", "warmup"}
    operations = {name for name in dsv4_cute.__all__ if name.islower()} - not_kernels - {"unswizzle_scales"}
    assert operations <= {workload.operation for workload in workloads(read_manifest("v4-pro"))}


@pytest.mark.parametrize("gpus", [(H100, H200), (RTX,)], ids=["hopper", "rtx"])
def test_the_self_check_reaches_every_listed_kernel(gpus):
    model = read_manifest("v4-pro")
    reached = set().union(*(trial.kernels for gpu in gpus for trial in plan_trials(model, gpu)))
    assert reached == model_kernels(model, gpus[0].arch)


@pytest.mark.parametrize(("format", "compute"), [("nvfp4", "bf16"), ("mxfp4", "fp8")])
def test_weights_warm_every_row_type_with_and_without_swiglu(format, compute):
    model, inputs = with_experts(read_manifest("v4-flash"), formats=(format,)), Inputs(META)
    gate_up, down = (inputs.packed(format, compute, 256, n, k, False) for n, k in ((4096, 4096), (4096, 2048)))
    for weights, operations in (down, ["run_grouped_gemm"]), (Experts(gate_up, down, SwiGLU()), ["run_moe"]):
        with recording(H100) as warmed:
            warmup(weights)
        with recording(H100) as launches:
            for workload in workloads(model, compute=compute):
                for tokens in TOKEN_COUNTS if workload.operation in operations else ():
                    workload.run(inputs, tokens)
        assert launches and {spec for spec, _ in launches} <= {spec for spec, _ in warmed}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"arch": "sm_80"}, "arch must be one of sm_90a"),
        ({"cuda": 11}, "cuda must be 12 or 13"),
        ({"compute": "int8"}, "compute must be 'bf16'"),
        ({"tp": 0}, "tp must be a positive integer"),
        ({"tp": 1000}, "cannot shard"),
        ({"max_tokens": "8k"}, "max_tokens must be a positive integer"),
        ({"jobs": 0}, "jobs must be a positive integer"),
    ],
)
def test_a_wrong_option_is_named(options, message):
    with pytest.raises(ValueError, match=message):
        warmup("v4-pro", **{"arch": "sm_90a", **options})


def test_without_a_gpu(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    weights = Inputs(CPU).packed("nvfp4", "bf16", 1, 32, 64, False)
    assert warmup(weights) == (0, 0)
    with pytest.raises(ValueError, match="compute must be None or 'bf16'"):
        warmup(weights, compute="fp8")
    with pytest.raises(ValueError, match="no GPU here, so name the arch"):
        warmup("v4-pro")
    with pytest.raises(TypeError, match="model must be"):
        warmup(torch.ones(1))


def test_a_refused_miss_names_the_command(empty_cache, monkeypatch):
    monkeypatch.setenv("DSV4_CUTE_NO_COMPILE", "1")
    command = "dsv4-cute warmup v4-pro --arch sm_100a --cuda 12 --tp 4 --max-tokens 64 --compute fp8"
    with pytest.raises(KernelError, match=f"cannot load .* more for sm_100a .*{command}"):
        warmup("v4-pro", arch="sm_100a", cuda=12, compute="fp8", tp=4, max_tokens=64)
    assert not empty_cache.exists()


def test_warming_builds_once_and_counts(empty_cache, stand_in_compiler):
    weights = Inputs(CPU).packed("nvfp4", "bf16", 1, 32, 64, False)
    first, all_of_them = (
        len(weight_kernels(weights, "sm_100a", 1)),
        len(model_kernels(read_manifest("v4-pro"), "sm_100a")),
    )
    assert warmup(weights, arch="sm_100a", cuda=12) == (0, first)
    assert warmup("v4-pro", arch="sm_100a", cuda=12) == (first, all_of_them - first)
    assert warmup("v4-pro", arch="sm_100a", cuda=12)._asdict() == {"found": all_of_them, "built": 0}
    assert len(stand_in_compiler) == all_of_them


@pytest.mark.parametrize(
    ("actual", "expected", "error"),
    [
        ([[3.0, 4.0], [1.0, -torch.inf]], [[3.0, 4.0], [1.0, -torch.inf]], 0),
        ([[300.0, 400.0], [3.0, 5.0]], [[300.0, 400.0], [3.0, 4.0]], 0.2),
        ([[1.0, torch.nan]], [[1.0, 2.0]], torch.inf),
        ([[1.0, 0.0]], [[1.0, -torch.inf]], torch.inf),
        ([[4, 3, 2, 1]], [[1, 2, 3, 4]], 0),
        ([[4, 3, 2, 9]], [[1, 2, 3, 4]], 0.25),
    ],
)
def test_the_self_checks_measure(actual, expected, error):
    dtype = torch.int32 if isinstance(actual[0][0], int) else torch.float32
    assert row_error(torch.tensor(actual, dtype=dtype), torch.tensor(expected, dtype=dtype)) == pytest.approx(error)


def test_the_self_checks_inputs_are_the_same_on_both_sides():
    trials = {trial.workload.operation: trial for trial in reversed(plan_trials(read_manifest("v4-flash"), H100))}
    comparer = Comparer(CPU)
    assert {name: comparer.error(trial) for name, trial in trials.items()} == dict.fromkeys(trials, 0)


def test_after_warm_up_every_operation_runs_at_any_token_count(cuda, nothing_loaded, monkeypatch):
    warmup("v4-pro")
    monkeypatch.setattr(cache, "obtain", lambda spec, *_: pytest.fail(f"{spec} was not warmed"))
    model, inputs = with_experts(read_manifest("v4-pro"), count=4), Inputs(cuda)
    for workload in workloads(model):
        for tokens in TOKEN_COUNTS:
            workload.run(inputs, tokens)
    torch.cuda.synchronize()
    assert set(runtime._by_arch) == {
        (spec, jit.gpu_of(cuda).arch) for spec in model_kernels(model, jit.gpu_of(cuda).arch)
    }
