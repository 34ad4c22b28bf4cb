"""Watches our operations inside an engine's process: which ran, and what they launch on a GPU."""

import functools
from collections import Counter
from typing import NamedTuple
from unittest.mock import patch

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from dsv4_cute.integrations import _serving
from dsv4_cute.jit import Gpu, runtime
from dsv4_cute.ops import attention, compressor, indexer, linear, mhc, moe
from dsv4_cute.warming import warm

# The body that each public operation ends in.
BODIES = {
    "run_moe": (moe.api, "_run"),
    "indexer_queries": (indexer.queries, "_indexer_queries"),
    "store_indexer_keys": (indexer.paged, "_store_indexer_keys"),
    "paged_indexer_topk": (indexer.paged, "_paged_indexer_topk"),
    "indexer_topk": (indexer.dense, "_indexer_topk"),
    "compress_kv": (compressor.api, "_compress_kv"),
    "norm_rope": (attention.rope, "_norm_rope"),
    "store_kv": (attention.cache, "_store_kv"),
    "sparse_attention": (attention.api, "_sparse_attention"),
    "mhc_pre": (mhc.api, "_pre"),
    "mhc_post_pre": (mhc.api, "_post_pre"),
    "mhc_post": (mhc.api, "_post"),
    "mhc_head": (mhc.api, "_head"),
    "fp8_linear": (linear.api, "_linear"),
}
H100 = Gpu("sm_90a", 132)

_calls, _warmed, _launched, _copiers = Counter(), set(), set(), set()


class Report(NamedTuple):
    calls: Counter
    cold: set[str]  # kernels that were needed, and that warm-up had not loaded
    copiers: set[str]  # operations that cannot use vLLM's tensors in place on a GPU


def install():
    for name, (module, body) in BODIES.items():
        setattr(module, body, functools.partial(_watch, name, getattr(module, body)))
    if torch.cuda.is_available():
        _serving.warm_kernels = warm.warm_kernels = functools.partial(_watch_warm_up, warm.warm_kernels)
    else:
        _serving.warm_ops = functools.partial(_warm_for_an_h100, _serving.warm_ops)


def _watch_warm_up(warm_kernels, specs, *arguments, **keywords):
    _warmed.update(specs)
    return warm_kernels(specs, *arguments, **keywords)


def _warm_for_an_h100(warm_ops, *arguments):
    with runtime.recording(H100) as loads, patch("torch.cuda.is_available", lambda: True):
        result = warm_ops(*arguments)
    _warmed.update(spec for spec, _ in loads)
    return result


def _watch(name, body, *arguments):
    _calls[name] += 1
    body(*arguments)
    if name != "run_moe" and arguments[0].is_cpu:  # take the GPU's path too, on tensors that lie as these do
        twins = [_on_meta(each) if isinstance(each, torch.Tensor) else each for each in arguments]
        with runtime.recording(H100) as launches, _NoteCopies(name):
            body(*twins)
        _launched.update(spec for spec, _ in launches)


def _on_meta(tensor):
    memory = torch.empty(tensor.untyped_storage().nbytes() // tensor.itemsize, dtype=tensor.dtype, device="meta")
    return memory.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())


class _NoteCopies(TorchDispatchMode):
    def __init__(self, name):
        super().__init__()
        self.name = name

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if function.__name__.startswith(("copy_", "clone", "_to_copy")):
            _copiers.add(self.name)
        return function(*args, **kwargs or {})


def report(llm):
    needed = _launched | {spec for spec, _ in runtime._by_device}
    return Report(_calls, {str(spec) for spec in needed - _warmed}, _copiers)
