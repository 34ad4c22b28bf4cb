import contextlib
import functools
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import torch

from dsv4_cute import SwiGLU, jit, quantize_mxfp4, run_grouped_gemm
from dsv4_cute.jit import loader, runtime
from dsv4_cute.ops.common.warmup import Inputs

SPEC = jit.kernel_spec("quantize.swizzle.Swizzle", inverse=False, scale_bytes=1)


@pytest.fixture
def gpus(monkeypatch, nothing_loaded, stand_in_compiler):
    """Three made-up GPUs of different kinds. `launches` gets (the kernel's arch, the current device) for each."""
    state = SimpleNamespace(current=0, launches=[], loads=[])
    cards = [("H100", 9, 0), ("RTX 5090", 12, 0), ("A100", 8, 0)]

    memory = {"memory_clock_rate": 2_619_000, "memory_bus_width": 5120}

    def properties(device):
        name, major, minor = cards[device.index]
        return SimpleNamespace(name=name, major=major, minor=minor, multi_processor_count=100, **memory)

    @contextlib.contextmanager
    def on_device(device):
        before, state.current = state.current, device.index
        try:
            yield
        finally:
            state.current = before

    def load(entry):
        state.loads.append(entry)
        return lambda plain, tiles: state.launches.append((entry.recipe["arch"], state.current))

    monkeypatch.setattr(torch.cuda, "get_device_properties", properties)
    monkeypatch.setattr(torch.cuda, "device", on_device)
    monkeypatch.setattr(runtime, "_current_device", lambda: state.current)
    monkeypatch.setattr(runtime, "_real_gpu", functools.cache(runtime._real_gpu.__wrapped__))
    monkeypatch.setattr(loader, "load", load)
    monkeypatch.setattr(loader, "share_cuda_runtime", lambda cuda: None)
    return state


def test_a_launch_takes_the_tensors_gpu_and_leaves_the_current_one(gpus):
    for index in 1, 0, 1:
        jit.launch(SPEC, torch.device("cuda", index), plain=1, tiles=2)
        assert gpus.current == 0
    assert gpus.launches == [("sm_120a", 1), ("sm_90a", 0), ("sm_120a", 1)]


def test_arguments_go_by_name(gpus, monkeypatch):
    calls = []
    monkeypatch.setattr(loader, "load", lambda entry: lambda *arguments: calls.append(arguments))
    jit.launch(SPEC, torch.device("cuda", 0), tiles="second", plain="first")
    assert calls == [("first", "second")]
    with pytest.raises(TypeError, match="takes plain, tiles, but got plain, tiles, more"):
        jit.launch(SPEC, torch.device("cuda", 0), plain=1, tiles=2, more=3)
    with pytest.raises(KeyError, match="tiles"):
        jit.launch(SPEC, torch.device("cuda", 0), plain=1, tile=2)


def test_an_unsupported_device_is_named(gpus):
    with pytest.raises(RuntimeError, match=r"A100 \(compute capability 8.0\) is not supported"):
        jit.launch(SPEC, torch.device("cuda", 2))
    with pytest.raises(ValueError, match="tensors on meta are not supported"):
        jit.launch(SPEC, torch.device("meta"))


def test_threads_compile_and_load_once(gpus, stand_in_compiler):
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(functools.partial(jit.launch, plain=1, tiles=2), [SPEC] * 32, [torch.device("cuda", 0)] * 32))
    assert (len(stand_in_compiler), len(gpus.loads), len(gpus.launches)) == (1, 1, 32)


def test_the_portable_switch_acts_on_hopper_alone():
    hopper, blackwell = jit.Gpu("sm_90a", 132), jit.Gpu("sm_100a", 148)
    with jit.portable_kernels(False):
        with jit.portable_kernels():
            assert not hopper.wgmma
        assert hopper.wgmma and not blackwell.wgmma


def test_the_first_call_ever_may_be_inside_a_capture(cuda, nothing_loaded):
    inputs = Inputs(cuda)
    weights, x = inputs.packed("nvfp4", "bf16", 1, 256, 1024, False), inputs.normal(5, 1024)

    def call():
        return run_grouped_gemm(quantize_mxfp4(x), weights, swiglu=SwiGLU())

    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        captured = call()
    x.normal_()
    graph.replay()
    assert captured.any() and torch.equal(captured, call())
