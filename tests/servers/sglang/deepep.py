"""A stand-in for DeepEP's buffer, which needs several GPUs. SGLang's own dispatchers and DeepEPMoE drive it.

It delivers this rank's tokens to this rank's experts in DeepEP's layouts, and combines those experts' results alone. So
the layer's result is the sum over a test's ranks.
"""

import contextlib
from unittest import mock

import torch
from sglang.srt.layers import deep_gemm_wrapper
from sglang.srt.layers.moe.token_dispatcher import deepep

from tests.servers.checkpoints import EXPERTS
from tests.servers.sglang.layers import worker

RANKS = 2
LOCAL = EXPERTS // RANKS


def fp8_rows(x, *unused, **unused_too):
    """E4M3 values, and a scale for each 128."""
    groups = x.float().unflatten(-1, (-1, 128))
    scales = groups.abs().amax(-1).clamp(min=1e-4) / 448
    return (groups / scales[..., None]).flatten(-2).to(torch.float8_e4m3fn), scales


class Buffer:
    group_size, num_sms, low_latency_mode = RANKS, 20, False
    capture = staticmethod(mock.Mock)  # an event

    def __init__(self, rank):
        self.first = rank * LOCAL
        self.row_type = None  # of the last dispatch

    def get_dispatch_layout(self, *unused, **unused_too):
        return None, None, None, None, None

    def dispatch(self, x, topk_idx, topk_weights, expert_alignment, **unused):
        """The normal layout: only tokens with an expert here, whose other ids are -1."""
        ids = topk_idx - self.first
        ids = torch.where((ids >= 0) & (ids < LOCAL), ids, -1)
        kept = (ids >= 0).any(1)
        counts = [-(-int((ids == expert).sum()) // expert_alignment) * expert_alignment for expert in range(LOCAL)]
        if isinstance(x, tuple):
            rows, self.row_type = (x[0].view(torch.uint8)[kept].view(x[0].dtype), x[1][kept]), x[0].dtype
        else:
            rows, self.row_type = x[kept], x.dtype
        return rows, ids[kept], (topk_weights * (ids >= 0))[kept], counts, kept, mock.Mock()

    def combine(self, x, kept, **unused):
        assert x.dtype == torch.bfloat16
        combined = x.new_zeros(len(kept), x.shape[1])
        combined[kept] = x
        return combined, None, mock.Mock()

    def low_latency_dispatch(self, x, topk_idx, most_tokens, experts, use_fp8, **unused):
        """(experts, ranks x most tokens, H), with NaN in unused rows, and scales by columns. It can be captured."""
        capacity = RANKS * most_tokens
        picked = topk_idx == self.first + torch.arange(LOCAL, device=x.device)[:, None, None]  # (expert, token, slot)
        sent = picked.any(2)
        places = torch.where(sent, sent.cumsum(1) - 1, capacity - 1)[..., None].expand(-1, -1, x.shape[1])
        rows = x.new_full((LOCAL, capacity, x.shape[1]), torch.nan).scatter_(1, places, x.expand(LOCAL, -1, -1))
        self.row_type = torch.float8_e4m3fn if use_fp8 else x.dtype
        if use_fp8:
            values, scales = fp8_rows(rows)
            rows = values, scales.mT.contiguous().mT
        return rows, sent.sum(1).int(), (picked, places), None, lambda: None

    def low_latency_combine(self, x, topk_weights, handle, **unused):
        assert x.dtype == torch.bfloat16
        assert x.is_contiguous()
        picked, places = handle
        weighted = x.gather(1, places).float() * (picked * topk_weights).sum(2, keepdim=True)
        return torch.where(picked.any(2, keepdim=True), weighted, 0).sum(0).to(x.dtype), None, lambda: None


@contextlib.contextmanager
def deepep_worker(rank, mode, **settings):
    buffer = Buffer(rank)
    names = {"use_deepep": True, "Buffer": Buffer, "sglang_per_token_group_quant_fp8": fp8_rows}
    with (
        worker(rank, tp_size=RANKS, ep_size=RANKS, moe_a2a_backend="deepep", deepep_mode=mode, **settings),
        mock.patch.multiple(deepep, create=True, **names),
        mock.patch.object(deepep.DeepEPBuffer, "get_deepep_buffer", lambda *unused, **unused_too: buffer),
        mock.patch.object(deep_gemm_wrapper, "ENABLE_JIT_DEEPGEMM", True),  # SGLang's dispatchers insist on it
    ):
        yield buffer
