"""A kernel that reads before its `griddepcontrol_wait` directly follows one that allows it: see jit/overlap.py."""

import re
from unittest import mock

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from dsv4_cute import jit
from dsv4_cute.jit import Gpu, Overlap, key, runtime
from dsv4_cute.jit.overlap import BrokenPromise
from dsv4_cute.ops.common.warmup import Inputs
from dsv4_cute.warming.families import workloads
from dsv4_cute.warming.manifest import read_manifest

META, H100 = torch.device("meta"), Gpu("sm_90a", 132)
FIRST, SECOND = jit.kernel_spec("first.Kernel"), jit.kernel_spec("second.Kernel")


class TorchKernelsPromiseNothing(TorchDispatchMode):
    def __init__(self, launches):
        super().__init__()
        self.launches = launches

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        if not operation.is_view and "empty" not in operation.name():
            self.launches.previous = None
        return operation(*args, **(kwargs or {}))


@pytest.fixture(scope="module")
def stated():
    """Each kernel with its `Overlap`, over a form of every operation. Recording raises where a promise is broken."""
    found, inputs, check = [], Inputs(META), runtime.check_overlap
    # One form for each kind of weights and rows. The other choices change types, not the order of launches.
    kinds = r"(?:compute|rows)=[\w ]+"
    forms = {(each.operation, *re.findall(kinds, each.form)): each for each in workloads(read_manifest("v4-flash"))}

    def noting(kernel, overlap, previous):
        found.append((kernel, overlap or Overlap()))
        check(kernel, overlap, previous)

    for workload in forms.values():
        for tokens in 1, 2, 17, 8192:
            with runtime.recording(H100) as launches, TorchKernelsPromiseNothing(launches):  # noqa: SIM117
                with mock.patch.object(runtime, "check_overlap", noting):
                    workload.run(inputs, tokens)
    return found


def test_every_operation_keeps_its_promises(stated):
    readers = {kernel for kernel, overlap in stated if overlap.reads_early}
    assert readers >= {
        "grouped_gemm.sm90.GroupedGemm",
        "mhc.mix.MhcFinish",
        "moe.combine.Combine",
        "moe.one_token_sm90.Down",
        "moe.small_batch.Down",
    }


def test_a_kernel_that_states_its_writes_waits_before_it_lets_the_next_start(stated):
    for kernel in {kernel for kernel, overlap in stated if overlap.writes is not None}:
        modules = [name.split(".")[1:] for name in key._closure(kernel, key._read_source_once)]
        paths = [key.PACKAGE.joinpath(*parts).with_suffix(".py") for parts in modules]
        source = "".join(path.read_text() for path in paths if path.is_file())
        before = re.findall(r"(\S*)\n *cute.arch.griddepcontrol_launch_dependents", source)
        assert set(before) == {"cute.arch.griddepcontrol_wait()"}, kernel


def launch_pair(first, second):
    with runtime.recording(H100) as launches:
        jit.launch(FIRST, META, first)
        jit.launch(SECOND, META, second)
    return len(launches)


def test_a_broken_promise_is_an_error():
    memory = torch.empty(8, device=META)
    low, high = memory[:4], memory[4:]
    assert launch_pair(Overlap(writes=[low, None]), Overlap(reads_early=[high, None])) == 2
    with pytest.raises(BrokenPromise, match="what the launch before it writes"):
        launch_pair(Overlap(writes=[memory[:5]]), Overlap(reads_early=[high]))
    with pytest.raises(BrokenPromise, match="must directly follow"):
        launch_pair(None, Overlap(reads_early=[high]))
    with pytest.raises(BrokenPromise, match=r"first\.Kernel .* must directly follow"):
        launch_pair(Overlap(reads_early=[high]), Overlap(writes=[low]))
