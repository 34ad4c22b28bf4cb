"""`attention`: the norms, the cache writes, the compressor and sparse attention, on FlashMLA's caches and metadata.

Prefill reads the paged caches as decode does, so nothing is gathered, and heads are not padded. In a piecewise graph
only `forward_mqa` runs again at each step: all else sees the metadata of the capture, whose tensors vLLM refills.
"""

from functools import partial
from typing import Any

import torch
from vllm import envs
from vllm.models.deepseek_v4 import sparse_mla
from vllm.models.deepseek_v4.common.ops import compute_global_topk_indices_and_lens
from vllm.models.deepseek_v4.nvidia import model
from vllm.utils.math_utils import next_power_of_2
from vllm.utils.multi_stream_utils import execute_in_parallel

from dsv4_cute.integrations.vllm._compressor import Compressor
from dsv4_cute.integrations.vllm._linear import GroupedProjection
from dsv4_cute.integrations.vllm._step import metadata_of, once_a_step, pages_of
from dsv4_cute.ops.attention.api import sparse_attention
from dsv4_cute.ops.attention.cache import store_kv
from dsv4_cute.ops.attention.rope import norm_rope


class MetadataBuilder(sparse_mla.DeepseekV4FlashMLAMetadataBuilder):
    def _build_c128a_metadata(self, step: Any, requests: torch.Tensor) -> dict[str, torch.Tensor]:
        """Slots in the paged cache for all tokens. vLLM lists those for decode only, as its prefill gathers."""
        tokens, entries = step.num_actual_tokens, max(step.max_seq_len // self.compress_ratio, 1)
        width = min(max(next_power_of_2(entries), sparse_mla._C128A_TOPK_ALIGNMENT), self.c128a_max_compressed)
        slots, lengths, _ = sparse_mla.build_c128a_topk_metadata(
            positions=step.positions[:tokens],
            compress_ratio=self.compress_ratio,
            num_decode_tokens=tokens,
            token_to_req_indices=requests,
            block_table=step.block_table_tensor,
            block_size=self.kv_cache_spec.block_size // self.compress_ratio,
            slot_mapping=step.slot_mapping,
            global_decode_buffer=self.c128a_global_decode_buffer,
            decode_lens_buffer=self.c128a_decode_lens_buffer,
            prefill_buffer=self.c128a_prefill_buffer,
            max_compressed_tokens=width,
        )
        # A full graph is captured with the model's greatest length as `max_seq_len`.
        return {"c128a_global_decode_topk_indices": slots[:, :entries], "c128a_decode_topk_lens": lengths}


class Backend(sparse_mla.DeepseekV4FlashMLABackend):
    @staticmethod
    def get_builder_cls() -> type:
        return MetadataBuilder


class Attention(model.DeepseekV4FlashMLAAttention):
    backend_cls = Backend

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        if self.compressor is not None:
            self.compressor.__class__ = Compressor

    @classmethod
    def get_padded_num_q_heads(cls, num_heads: int) -> int:
        return num_heads

    def forward(self, positions: torch.Tensor, hidden: torch.Tensor, *unused: Any) -> torch.Tensor:
        """vLLM's steps in another order. It waits for the compressors' products, the slowest, before it starts on the
        queries. Here each compressor has a stream to itself until attention needs its entries."""
        if self.compressor is None or len(hidden) > envs.VLLM_MULTI_STREAM_GEMM_TOKEN_THRESHOLD:
            return super().forward(positions, hidden)

        def compress(compressor: Any) -> None:
            compressor(compressor.fused_wkv_wgate(hidden), positions, self.rotary_emb)

        heads = self._alloc_attn_out(len(hidden), hidden)
        compressors = [partial(compress, self.compressor), self.indexer and partial(compress, self.indexer.compressor)]
        queries, (start, *ends) = partial(self._queries, positions, hidden), self.ln_events[:3]
        inputs, _ = execute_in_parallel(queries, compressors, start, ends, self.aux_stream_list[:2], enable=True)
        self._sparse_indexer_and_attn(hidden, *inputs, positions, heads)
        return self._o_proj(heads, positions)

    def _queries(self, positions: torch.Tensor, hidden: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        """The indexer's queries, their scales and its heads' weights, or three Nones; then q, and kv once stored."""

        def low_rank_and_kv() -> tuple[torch.Tensor, None, torch.Tensor]:
            return self._split_qkv_and_norm(self._fused_wqa_wkv_gemm(hidden))

        def q_and_store() -> torch.Tensor:
            q = self.wq_b(low_rank).view(-1, self.n_local_heads, self.head_dim)
            return self._fused_qnorm_rope_kv_insert(q, kv, positions, None)

        if (indexer := self.indexer) is None:
            low_rank, _, kv = low_rank_and_kv()
            return None, None, None, q_and_store(), kv
        start, end = indexer.ln_events
        beside = partial(
            execute_in_parallel, start_event=start, done_events=[end], aux_streams=[indexer.aux_stream], enable=True
        )
        (low_rank, _, kv), [(weights, _)] = beside(low_rank_and_kv, [partial(indexer.weights_proj, hidden)])
        index = partial(indexer, hidden, low_rank, None, weights, positions, self.rotary_emb, skip_compressor=True)
        q, [index_inputs] = beside(q_and_store, [index])
        return *index_inputs, q, kv

    def _split_qkv_and_norm(self, both: torch.Tensor) -> tuple[torch.Tensor, None, torch.Tensor]:
        """kv is normed as it is stored."""
        low_rank, kv = both.split([self.q_lora_rank, self.head_dim], dim=1)
        return norm_rope(low_rank, eps=self.eps, weight=self.q_norm.weight.data), None, kv

    def _fused_qnorm_rope_kv_insert(
        self, q: torch.Tensor, kv: torch.Tensor, positions: torch.Tensor, _: Any
    ) -> torch.Tensor:
        """q is normed and turned as it is used."""
        if (window := metadata_of(self.swa_cache_layer.prefix)) is not None:
            tokens = len(window.slot_mapping)
            store_kv(
                pages_of(self.swa_cache_layer),
                kv[:tokens],
                window.slot_mapping,
                eps=self.eps,
                weight=self.kv_norm.weight.data,
                rope=self.rotary_emb.cos_sin_cache,
                positions=positions[:tokens],
            )
        return q

    def forward_mqa(self, q: torch.Tensor, kv: torch.Tensor, positions: torch.Tensor, output: torch.Tensor) -> None:
        window = metadata_of(self.swa_cache_layer.prefix)
        if window is None:
            output.zero_()
            return
        decoded, tokens = window.num_decode_tokens, window.num_decode_tokens + window.num_prefill_tokens
        entries = self._visible_entries(window, tokens)
        for rows, slots, lengths in (
            (slice(0, decoded), window.decode_swa_indices, window.decode_swa_lens),
            (slice(decoded, tokens), window.prefill_swa_indices, window.prefill_swa_lens),
        ):
            if rows.stop > rows.start:
                sparse_attention(
                    q[rows],
                    pages_of(self.swa_cache_layer),
                    slots[:, 0],
                    lengths=lengths,
                    extra_cache=pages_of(self) if entries else None,
                    extra_slots=entries[0][rows] if entries else None,
                    extra_lengths=entries[1][rows] if entries else None,
                    sink=self.attn_sink.data,
                    scale=self.scale,
                    eps=self.eps,
                    rope=self.rotary_emb.cos_sin_cache,
                    positions=positions[rows],
                    out=output[rows],
                )

    def _visible_entries(self, window: Any, tokens: int) -> tuple[torch.Tensor, torch.Tensor] | None:
        """Each token's slots among the compressed entries, and their number."""
        if self.compressor is None:
            return None
        step = metadata_of(self.prefix)
        if self.indexer is None:
            return step.c128a_global_decode_topk_indices, step.c128a_decode_topk_lens
        picks, page = self.topk_indices_buffer[:tokens], step.block_size // self.compress_ratio
        return compute_global_topk_indices_and_lens(
            picks, window.token_to_req_indices, step.block_table, page, window.is_valid_token
        )

    def _o_proj(self, heads: torch.Tensor, positions: torch.Tensor) -> torch.Tensor:
        """`sparse_attention` has turned the heads back. vLLM's `wo_a` always turns them, so it gets position 0."""
        if isinstance(self.wo_a, GroupedProjection):
            return self.wo_b(self.wo_a.project(heads.unflatten(1, (self.n_local_groups, -1)).flatten(2)))
        return super()._o_proj(heads, once_a_step(("unturned", len(positions)), lambda: torch.zeros_like(positions)))


def is_ours(module: torch.nn.Module) -> bool:
    return isinstance(module, Attention)


REPLACEMENTS = [(model, "DeepseekV4FlashMLAAttention", Attention)]
