"""How the batch-invariant mode is turned on, and what it launches. None of this needs a GPU."""

import pytest
import torch

import dsv4_cute as dc
from dsv4_cute.cli import main
from dsv4_cute.jit import Gpu
from dsv4_cute.jit.runtime import recording
from dsv4_cute.ops.common import invariance
from dsv4_cute.ops.common.invariance import batch_invariance, enable_batch_invariance, is_batch_invariant
from dsv4_cute.ops.common.warmup import Inputs
from dsv4_cute.warming.families import model_kernels, workloads
from dsv4_cute.warming.manifest import read_manifest
from tests.support.token_cases import CASES

META = torch.device("meta")
H100, RTX = Gpu("sm_90a", 132), Gpu("sm_120a", 188)
VARIABLE = "DSV4_CUTE_BATCH_INVARIANT"


@pytest.fixture
def set_variable(monkeypatch):
    def set_as_in_a_new_process(value):
        monkeypatch.setenv(VARIABLE, value)
        invariance._enabled = None  # `batch_invariance` puts it back

    return set_as_in_a_new_process


@pytest.mark.parametrize(
    ("value", "enabled"), [("1", True), (" True", True), ("0", False), ("off", False), ("", False)]
)
def test_the_variable_and_the_plug_ins_switch(set_variable, value, enabled):
    set_variable(value)
    assert is_batch_invariant() is enabled
    enable_batch_invariance()
    assert is_batch_invariant()


def test_a_bad_value_is_named(set_variable, capsys):
    set_variable("2")
    x, message = torch.ones(1, 64).bfloat16(), f"{VARIABLE} must be 1 or 0, or unset, but is '2'"
    for call in enable_batch_invariance, lambda: dc.warmup("v4-pro", arch="sm_90a"), lambda: dc.route_tokens(x, x, 1):
        with pytest.raises(ValueError, match=message):
            call()
    for command in ["warmup", "v4-pro", "--arch", "sm_90a"], ["check"]:
        with pytest.raises(SystemExit, match="2"):
            main(command)
        assert message in capsys.readouterr().err


@pytest.mark.parametrize(("name", "gpu", "max_tokens"), [("v4-pro", H100, 1), ("v4-flash", RTX, 4097)])
def test_warm_up_in_the_default_mode_lists_all_that_this_one_launches(name, gpu, max_tokens):
    model, inputs = read_manifest(name), Inputs(META)
    with batch_invariance(False):
        listed = model_kernels(model, gpu.arch, max_tokens=max_tokens)
    with recording(gpu) as launches:
        for workload in workloads(model):
            for tokens in {1, max_tokens}:
                workload.run(inputs, tokens)
    assert launches and {spec for spec, _ in launches} <= listed


def order_of_sums(spec, arguments):
    """What in a launch decides a token's bits, or None for a kernel whose every form gives the same."""
    family, kernel = spec.name.split(".")[:2]
    settings = dict(spec.settings)
    if family == "grouped_gemm":
        return spec.name, settings["splits"], settings["quantize_out"], settings.get("row_scale")
    if "split" in arguments:  # the dense kernels
        return (
            kernel == "skinny",
            arguments["split"] * settings.get("parts", 1),
            arguments["warps"],
            arguments["k_tiles"],
        )
    if kernel in ("small_batch", "one_token_sm90", "few_logits", "persistent_sm90", "gemv"):
        return spec
    if kernel in ("sparse", "sparse_sm90"):
        return spec, arguments["splits"]
    return arguments.get("k_tiles_per_part")


@pytest.mark.parametrize("gpu", [H100, RTX], ids=lambda gpu: gpu.arch)
@pytest.mark.parametrize(
    "name",
    [
        "gemm-nvfp4",
        "moe-mxfp4-fp8-fast",
        "linear-long",
        "linear-across-scales",
        "router-384",
        "mhc_pre",
        "attention-16",
    ],
)
def test_only_the_default_mode_sums_by_the_load(name, gpu):
    """The modes take turns on the same shapes, so a plan that was cached for the other would show."""
    orders = {False: set(), True: set()}
    with recording(gpu) as launches:
        case = CASES[name](8192, META)
        for tokens in 1, 16, 129, 8192:
            for invariant, seen in orders.items():
                launches.clear()
                with batch_invariance(invariant):
                    case.run(slice(tokens))
                seen.add(tuple(filter(None, (order_of_sums(*launch) for launch in launches))))
    assert len(orders[True]) == 1 < len(orders[False])
