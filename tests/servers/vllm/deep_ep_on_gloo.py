"""DeepEP's `Buffer` over gloo, so that vLLM's own DeepEP classes run on the CPU with tensors in DeepEP's layouts."""

import sys
from types import SimpleNamespace

import torch
import torch.distributed as dist

from dsv4_cute import quantize_fp8
from tests.servers.vllm.stand_ins import gathered, own_share_of_sum

DONE = SimpleNamespace(event=None)
Config = EventOverlap = object  # vLLM names them in annotations


def install():
    """In place of the `deep_ep` package, which vLLM imports only beside a GPU."""
    sys.modules["deep_ep"] = sys.modules[__name__]
    from vllm.model_executor.layers.fused_moe import all2all_utils, utils
    from vllm.model_executor.layers.fused_moe.prepare_finalize import deepep_ht, deepep_ll

    all2all_utils.DeepEPHTPrepareAndFinalize = deepep_ht.DeepEPHTPrepareAndFinalize
    all2all_utils.DeepEPLLPrepareAndFinalize = deepep_ll.DeepEPLLPrepareAndFinalize
    all2all_utils.DEEPEP_QUANT_BLOCK_SHAPE = deepep_ll.DEEPEP_QUANT_BLOCK_SHAPE
    utils.per_token_group_quant_fp8 = in_fp8  # vLLM's is Triton's, whose interpreter rounds to FP8 wrongly
    ranks, buffer = dist.get_world_size(), Buffer()
    manager = SimpleNamespace(rank=dist.get_rank(), world_size=ranks, dp_world_size=ranks, get_handle=lambda _: buffer)
    all2all_utils.get_ep_all2all_manager = lambda: manager
    return buffer


def in_fp8(rows, group=128, **unused):
    rounded = quantize_fp8(rows, group=group)
    return rounded.values, rounded.scales


class Buffer:
    sent_type = None  # of the rows in the last dispatch
    capture = get_dispatch_config = get_combine_config = staticmethod(lambda *_: None)

    # High throughput: a rank gets each token that has a slot there, with local ids, and -1 for the other slots.

    def get_dispatch_layout(self, num_experts, **unused):
        self.local = num_experts // dist.get_world_size()
        return None, None, None, None, DONE

    def dispatch(self, x, topk_idx, topk_weights, **unused):
        ids = gathered(topk_idx) - dist.get_rank() * self.local
        ids[(ids < 0) | (ids >= self.local)] = -1
        here = (ids >= 0).any(1)
        rows = tuple(gathered(part)[here] for part in x) if isinstance(x, tuple) else gathered(x)[here]
        self.sent_type = (x[0] if isinstance(x, tuple) else x).dtype
        counts = ids[ids >= 0].bincount(minlength=self.local).tolist()
        return rows, ids[here], (gathered(topk_weights) * (ids >= 0))[here], counts, (here, len(topk_idx)), DONE

    def combine(self, x, handle, **unused):
        here, tokens = handle
        total = torch.zeros(len(here), x.shape[1])
        total[here] = x.float()
        return own_share_of_sum(total, tokens).bfloat16(), None, DONE

    # Low latency: each local expert has room for every token, and only its first rows are written.

    def low_latency_dispatch(self, x, topk_idx, max_tokens, num_experts, use_fp8, **unused):
        ranks, x, ids = dist.get_world_size(), gathered(x), gathered(topk_idx)
        experts = torch.arange(num_experts).chunk(ranks)[dist.get_rank()]
        places = [(ids == expert).nonzero(as_tuple=True) for expert in experts]
        rows = torch.full((len(experts), ranks * max_tokens, x.shape[1]), torch.nan, dtype=x.dtype)
        for block, (tokens, _) in zip(rows, places, strict=True):
            block[: len(tokens)] = x[tokens]
        self.sent_type = rows.dtype
        if use_fp8:
            values, scales = in_fp8(rows)
            rows, self.sent_type = (values, scales.mT.contiguous().mT), values.dtype  # scales lie by columns
        counts = torch.tensor([len(tokens) for tokens, _ in places], dtype=torch.int32)
        return rows, counts, places, DONE, lambda: None

    def low_latency_combine(self, x, topk_idx, topk_weights, handle, out, **unused):
        weights = gathered(topk_weights)
        total = torch.zeros(len(weights), x.shape[2])
        for block, (tokens, slots) in zip(x, handle, strict=True):
            total[tokens] += weights[tokens, slots, None] * block[: len(tokens)]
        return out.copy_(own_share_of_sum(total, len(out))), DONE, lambda: None
