"""The router's kernels for warm-up, and its cases for `dsv4-cute check`."""

from collections.abc import Iterator
from typing import Any

import torch

from dsv4_cute.jit import KernelSpec
from dsv4_cute.ops.common.model import Manifest
from dsv4_cute.ops.common.warmup import BF16, BOTH, Inputs, Target, Workload, forms
from dsv4_cute.ops.router.api import route_tokens
from dsv4_cute.ops.router.launch import router_kernels
from dsv4_cute.ops.router.product import invariant_product, product_kernels


def kernels(model: Manifest, target: Target) -> set[KernelSpec]:
    return router_kernels(target.arch) | product_kernels(target.arch) if model.router else set()


def workloads(model: Manifest, compute: str | None) -> Iterator[Workload]:
    if model.router:
        yield from forms(model, _route_tokens, 1e-4, experts=(model.router.count,), batch=(1,), hashed=BOTH)
        # The wide tiles are for thousands of tokens.
        yield from forms(model, _route_tokens, 1e-4, experts=(256, 384), batch=(8,), hashed=(False,))
        yield from forms(model, _invariant_product, 1e-4)


def _invariant_product(model: Manifest, inputs: Inputs, tokens: int) -> Any:
    return invariant_product(inputs.normal(tokens, 1024), inputs.normal(256, 1024))


def _route_tokens(model: Manifest, inputs: Inputs, tokens: int, experts: int, batch: int, hashed: bool) -> Any:
    """Small whole numbers make the logits exact, so that rounding cannot change a pick."""
    assert model.router
    tokens, top_k = tokens * batch, model.router.top_k
    x = inputs.integers(-2, 3, tokens, model.hidden, dtype=BF16)
    gate = inputs.integers(-2, 3, experts, model.hidden, dtype=BF16) / 64
    if not hashed:
        return route_tokens(x, gate, top_k, bias=inputs.scales(experts), scale=1.5)
    table = inputs.integers(0, experts, 50, top_k, dtype=torch.int32)
    return route_tokens(x, gate, top_k, table=table, token_ids=inputs.integers(0, 50, tokens, dtype=torch.int64))
