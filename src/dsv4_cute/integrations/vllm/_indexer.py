"""`indexer`: its keys, its queries and its picks, on vLLM's key cache and metadata.

As in vLLM, keys and queries get no Hadamard transform, and a pick counts from its request's first entry.
"""

from typing import Any

import torch
from vllm import _custom_ops
from vllm.config import get_current_vllm_config
from vllm.models.deepseek_v4 import attention
from vllm.v1.worker.workspace import current_workspace_manager

from dsv4_cute.formats.tensors import Fp8Tensor
from dsv4_cute.integrations.vllm._compressor import Compressor
from dsv4_cute.integrations.vllm._step import metadata_of, pages_of
from dsv4_cute.kernels.indexer.geometry import HEAD_DIM, PAGE_KEYS
from dsv4_cute.ops.indexer.dense import indexer_topk
from dsv4_cute.ops.indexer.paged import paged_indexer_topk
from dsv4_cute.ops.indexer.queries import indexer_queries

_PREFILL_WORKSPACE_BYTES = 64 * 2**20


class Picker(torch.nn.Module):
    """In place of `SparseAttnIndexer`. It fills the model's buffer of picks, with -1 where there are too few keys."""

    def __init__(
        self,
        cache: Any,
        quant_block_size: int,
        scale_format: str,
        top_k: int,
        head_dim: int,
        max_keys: int,
        max_gathered_keys: int,
        picks: torch.Tensor,
        *,
        compress_ratio: int,
        **unused: Any,
    ) -> None:
        super().__init__()
        self.k_cache, self.picks, self.top_k, self.ratio = cache, picks, top_k, compress_ratio
        self.max_gathered_keys = max_gathered_keys
        config = get_current_vllm_config()
        scheduler = config.scheduler_config
        rows = min(scheduler.max_num_seqs * (1 + config.num_speculative_tokens), scheduler.max_num_batched_tokens)
        self.max_score_bytes = max(4 * rows * (max_keys + PAGE_KEYS), _PREFILL_WORKSPACE_BYTES)

    def forward(self, hidden_states: torch.Tensor, q: torch.Tensor, keys: None, weights: torch.Tensor) -> None:
        step = metadata_of(self.k_cache.prefix)
        if step is None:  # take the most that a step can, so that vLLM leaves room for it
            _room_for_keys(self.max_gathered_keys)
            torch.empty(self.max_score_bytes, dtype=torch.uint8, device=q.device)
            return
        decoded = self._pick_for_decode(step, q, weights) if step.num_decode_tokens else 0
        # No chunk covers padding, or prompts that have not yet closed an entry.
        self.picks[decoded : step.num_decode_tokens + step.num_prefill_tokens].fill_(-1)
        for chunk in step.prefill.chunks if step.prefill else ():
            self._pick_for_chunk(chunk, q, weights)

    def _pick_for_decode(self, step: Any, q: torch.Tensor, weights: torch.Tensor) -> int:
        """Returns the number of tokens served. Requests bring equally many, except for padding, which comes last."""
        lengths, table = step.decode.seq_lens, step.decode.block_table
        queries = lengths.shape[1]  # more than one with draft tokens
        requests = min(len(table), step.num_decode_tokens // queries)
        # The scores are as wide as the table. A full graph is captured with the greatest length as `max_seq_len`.
        tokens, pages = requests * queries, step.max_seq_len // (self.ratio * PAGE_KEYS) + 1
        paged_indexer_topk(
            q[:tokens].unflatten(0, (requests, queries)),
            pages_of(self.k_cache),
            weights[:tokens],
            lengths[:requests],
            table[:requests, :pages],
            self.top_k,
            out=self.picks[:tokens],
        )
        return tokens

    def _pick_for_chunk(self, chunk: Any, q: torch.Tensor, weights: torch.Tensor) -> None:
        """A chunk is several prompts, whose keys vLLM's kernel lays end to end, or some of one prompt's tokens."""
        values, scales = _room_for_keys(chunk.total_seq_lens)
        if not chunk.skip_kv_gather:  # or else the chunk before left the same keys there
            _custom_ops.cp_gather_indexer_k_quant_cache(
                self.k_cache.kv_cache, values, scales, chunk.block_table, chunk.cu_seq_lens
            )
        rows = slice(chunk.token_start, chunk.token_end)
        indexer_topk(
            q[rows],
            Fp8Tensor(values, scales.view(torch.float32)),
            weights[rows],
            self.top_k,
            starts=chunk.cu_seqlen_ks,
            ends=chunk.cu_seqlen_ke,
            max_workspace_bytes=_PREFILL_WORKSPACE_BYTES,
            out=self.picks[rows],
        )


def _room_for_keys(count: int) -> list[torch.Tensor]:
    """Their values, and the bytes of their scales, in the workspace that vLLM's layers share."""
    shapes = ((count, HEAD_DIM), torch.float8_e4m3fn), ((count, 4), torch.uint8)
    return current_workspace_manager().get_simultaneous(*shapes)


class Indexer(attention.DeepseekV4Indexer):
    def _get_compressor_cls(self) -> type:
        return Compressor

    def _get_attn_cls(self) -> type:
        return Picker

    def _q_rope_quant(
        self, positions: torch.Tensor, q: torch.Tensor, rotary_emb: Any, weights: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor]:
        scale = self.softmax_scale * self.n_head**-0.5
        return indexer_queries(q, weights, rope=rotary_emb.cos_sin_cache, positions=positions, scale=scale)


def is_ours(module: torch.nn.Module) -> bool:
    return isinstance(module, Indexer)


REPLACEMENTS = [(attention.DeepseekV4Attention, "_get_indexer_cls", lambda *_: Indexer)]
