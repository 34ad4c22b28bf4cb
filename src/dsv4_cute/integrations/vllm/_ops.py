"""Has vLLM build its V4 from our subclasses of its layers, and warms their kernels.

Each operation's module lists its REPLACEMENTS, as (owner, name, ours). They stand only while a worker makes its models,
so another engine in the same process gets vLLM's own. `is_ours(module)` finds the operation in a finished model.
"""

import contextlib
import functools
import importlib
from collections.abc import Sequence
from typing import Any
from unittest.mock import patch

import torch
from vllm.logger import init_logger

from _dsv4_cute_plugins import NAME
from dsv4_cute.integrations._serving import ops_report, refuse_for, warm_ops
from dsv4_cute.integrations.vllm._refusals import check_engine_for_ops
from dsv4_cute.ops.common.model import COMPRESS_RATIOS, IndexerShapes, Manifest

logger = init_logger(f"vllm.{NAME}")


def take_over_ops(worker: Any, ops: Sequence[str]) -> None:
    """`ops` are names from DSV4_CUTE_OPS, other than "experts"."""
    config, load_model = worker.vllm_config, worker.load_model
    check_engine_for_ops(config, ops)
    hooks = {op: importlib.import_module(f"{__package__}._{op}") for op in ops}
    replacements = [each for hook in hooks.values() for each in hook.REPLACEMENTS]
    for owner, name, _ in replacements:
        getattr(owner, name)  # a version that lacks one fails here, where it is told what was tested

    @functools.wraps(load_model)
    def load_with_our_layers(*args: Any, **kwargs: Any) -> None:
        with contextlib.ExitStack() as stack:
            for replacement in replacements:
                stack.enter_context(patch.object(*replacement))
            load_model(*args, **kwargs)
        models = torch.nn.ModuleList(filter(None, [worker.get_model(), worker.get_draft_model()]))
        counts = {op: sum(map(hook.is_ours, models.modules())) for op, hook in hooks.items()}
        # A stage of a pipeline may have no layer of ratio 4, and so no indexer.
        bypassed = [op for op in ops if not counts[op] and (op != "indexer" or _has_indexer(models))]
        refuse_for(bypassed, {f"{type(models[0]).__name__}, which does not use the layers that it replaces": bypassed})
        warmed = warm_ops(ops, _shapes(config), config.scheduler_config.max_num_batched_tokens)
        logger.info(ops_report(counts, warmed))

    worker.load_model = load_with_our_layers


def _has_indexer(models: torch.nn.Module) -> bool:
    return any(name.endswith(".indexer") for name, _ in models.named_modules())


def _shapes(config: Any) -> Manifest:
    """Of this rank."""
    sizes = config.model_config.hf_config
    return Manifest(
        sizes.hidden_size,
        streams=sizes.hc_mult,
        indexer=IndexerShapes(sizes.index_n_heads, sizes.index_topk),
        attention_heads=sizes.num_attention_heads // config.parallel_config.tensor_parallel_size,
        compress_ratios=COMPRESS_RATIOS,
        fp8_linear=True,
    )
