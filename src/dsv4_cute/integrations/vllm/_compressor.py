"""The compressor, for attention's entries and for the indexer's keys, on vLLM's state cache."""

from typing import Any

import torch
from vllm.models.deepseek_v4.compressor import DeepseekCompressor

from dsv4_cute.integrations.vllm._step import metadata_of, once_a_step, pages_of
from dsv4_cute.kernels.attention.geometry import HEAD_DIM
from dsv4_cute.ops.attention.cache import store_kv
from dsv4_cute.ops.compressor.api import compress_kv
from dsv4_cute.ops.indexer.paged import store_indexer_keys


class Compressor(DeepseekCompressor):
    def forward(self, projected: torch.Tensor, positions: torch.Tensor, rotary_emb: Any) -> None:
        state = metadata_of(self.state_cache.prefix)
        if state is None:
            return
        slots = metadata_of(self.k_cache_prefix).slot_mapping  # -1 for the tokens that close no entry
        tokens = len(slots)
        positions = positions[:tokens]

        def requests_and_entry_positions() -> tuple[torch.Tensor, torch.Tensor]:
            # vLLM gives a graph's padding to request 0, or leaves an earlier step's requests there. Only slots mark it.
            requests = torch.where(state.slot_mapping[:tokens] >= 0, state.token_to_req_indices[:tokens], -1)
            return requests, positions & -self.compress_ratio

        # A layer's two compressors run on different streams at once, so they must not share these.
        key = id(state), self.head_dim, self.compress_ratio
        requests, entry_positions = once_a_step(key, requests_and_entry_positions)
        entries = compress_kv(
            projected[:tokens], self.ape.data, self.state_cache.kv_cache, state.block_table, requests, positions
        )
        store = store_kv if self.head_dim == HEAD_DIM else store_indexer_keys
        store(
            pages_of(self._static_forward_context[self.k_cache_prefix]),
            entries,
            slots,
            eps=self.rms_norm_eps,
            weight=self.norm.weight.data,
            rope=rotary_emb.cos_sin_cache,
            positions=entry_positions,
        )
