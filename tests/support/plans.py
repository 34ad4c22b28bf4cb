"""Running the grouped GEMM on a tile plan of the test's choice."""

import contextlib
from unittest import mock

import pytest

from dsv4_cute import jit
from dsv4_cute.formats.packed import LAYOUTS
from dsv4_cute.ops.grouped_gemm import plans
from testkit.gemm import MODES


def plans_of(mode, *, wgmma, arch="sm_90a", quantize_out=False):
    return plans.plans_for(
        plans.Form(LAYOUTS[MODES[mode]], quantize_out, mode.endswith("fast")), jit.Gpu(arch, 0).shared_bytes, wgmma
    )


# Each as (mode, main loop, plan).
EVERY_PLAN = [
    (mode, loop, name)
    for mode in MODES
    for loop in ("wgmma", "portable")
    for name in plans_of(mode, wgmma=loop == "wgmma")
]


@contextlib.contextmanager
def forced_plan(loop, name):
    def choose(gpu, _wgmma, form, *_):
        if loop == "wgmma" and gpu.arch != "sm_90a":
            pytest.skip("wgmma needs Hopper")
        by_name = plans.plans_for(form, gpu.shared_bytes, loop == "wgmma")
        return by_name.get(name) or by_name["n256"]  # a layer's two GEMMs may differ in form, and so in their plans

    with mock.patch.object(plans, "choose_plan", choose):
        yield
