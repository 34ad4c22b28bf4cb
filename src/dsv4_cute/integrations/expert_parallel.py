"""Expert parallelism on torch.distributed: each rank has its own tokens and a share of a layer's experts."""

from collections.abc import Sequence

import torch
import torch.distributed as dist

from dsv4_cute import Experts, run_moe
from dsv4_cute.checks import INDEX_TYPES, check_tensor
from dsv4_cute.formats.shards import even_share
from dsv4_cute.torch_state import detached

__all__ = ["ExpertParallelMoE", "local_experts"]

_ROW_TYPES = (torch.bfloat16, torch.float16)
_WEIGHT_TYPES = (torch.float32, *_ROW_TYPES)


def local_experts(num_experts: int, group: dist.ProcessGroup | None = None) -> range:
    """The ids of this rank's experts: as even a share as possible, earlier ranks larger."""
    rank, ranks = dist.get_rank(group), dist.get_world_size(group)
    if rank < 0:
        raise ValueError("this process is not a member of group")
    if num_experts < ranks:
        raise ValueError(f"num_experts must be at least the group's {ranks} ranks, but is {num_experts}")
    return even_share(num_experts, rank, ranks)


class ExpertParallelMoE(torch.nn.Module):
    """`run_moe` for a layer whose experts are spread over a process group.

    `experts` holds those of `local_experts(num_experts, group)`, in order. The module stays on their device.
    """

    def __init__(self, experts: Experts, num_experts: int, group: dist.ProcessGroup | None = None) -> None:
        super().__init__()
        if not isinstance(experts, Experts):
            raise TypeError(f"experts must be an Experts, but is a {type(experts).__name__}")
        self.experts, self.num_experts, self.group = experts, num_experts, group
        self._rank, self._ranks = dist.get_rank(group), dist.get_world_size(group)
        self._device, self._hidden, held = experts.device, experts.hidden_size, experts.num_experts
        own = local_experts(num_experts, group)
        if held != len(own):
            raise ValueError(f"rank {self._rank} must hold the {len(own)} experts of {own}, but experts has {held}")

        shares = [even_share(num_experts, rank, self._ranks) for rank in range(self._ranks)]
        self._bounds = torch.tensor([(share.start, share.stop) for share in shares], device=self._device)
        self._expert_map = torch.tensor(
            [expert - own.start if expert in own else -1 for expert in range(num_experts)],
            dtype=torch.int32,
            device=self._device,
        )

    def forward(
        self,
        x: torch.Tensor,
        topk_ids: torch.Tensor,
        topk_weights: torch.Tensor,
        *,
        token_counts: Sequence[int] | None = None,
    ) -> torch.Tensor:
        """This rank's (T, H) result, for global ids. Every rank must call it, also one with no tokens.

        By default a row goes only to the ranks that hold its experts, and the host waits to learn how many do.
        Given `token_counts`, every rank's T, each row goes to all ranks and the host waits for nothing.
        """
        check_tensor("x", x, _ROW_TYPES, ("T", self._hidden), self._device)
        check_tensor("topk_ids", topk_ids, INDEX_TYPES, (len(x), "k"), self._device)
        check_tensor("topk_weights", topk_weights, _WEIGHT_TYPES, topk_ids.shape, self._device)
        x, topk_weights = detached(x), detached(topk_weights)
        if token_counts is None:
            return self._send_where_needed(x, topk_ids, topk_weights)
        if len(token_counts) != self._ranks or token_counts[self._rank] != len(x) or min(token_counts) < 0:
            raise ValueError(
                f"token_counts must hold a count for each of {self._ranks} ranks, with {len(x)} for rank {self._rank}, "
                f"but is {list(token_counts)}"
            )
        fields = [field.repeat(self._ranks, 1) for field in (x, topk_ids, topk_weights)]
        partial_sums = self._round_trip(*fields, sent=[len(x)] * self._ranks, received=list(token_counts))
        # torch adds 16-bit floats in fp32. Naming the type keeps autocast from also returning that.
        return partial_sums.view(self._ranks, *x.shape).sum(0, dtype=x.dtype)

    def _send_where_needed(self, x: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
        starts, stops = self._bounds.T[..., None, None]
        needed = ((ids >= starts) & (ids < stops)).any(-1)  # (ranks, T)
        sent, received = self._exchange_counts(needed.sum(1), top_k=ids.shape[1], dtype=x.dtype)
        tokens = needed.nonzero()[:, 1]
        partial_sums = self._round_trip(x[tokens], ids[tokens], weights[tokens], sent=sent, received=received)

        # One rank at a time: no token repeats within a step, so the order of each sum is fixed.
        total = torch.zeros(x.shape, dtype=torch.float32, device=self._device)
        for rank_tokens, rank_sums in zip(tokens.split(sent), partial_sums.split(sent), strict=True):
            total.index_add_(0, rank_tokens, rank_sums.float())
        return total.to(x.dtype)

    def _exchange_counts(self, counts: torch.Tensor, top_k: int, dtype: torch.dtype) -> tuple[list[int], list[int]]:
        """The rows to send to and to receive from each rank. Ranks that disagree on the layout all raise."""
        layout = [top_k, _ROW_TYPES.index(dtype), self._hidden, self.num_experts]
        outgoing = torch.cat([counts[:, None], counts.new_tensor(layout).expand(self._ranks, -1)], dim=1)
        incoming = self._all_to_all(outgoing, [1] * self._ranks, [1] * self._ranks).tolist()
        for rank, (_, *theirs) in enumerate(incoming):
            if theirs != layout:
                here, there = (f"k={k}, {_ROW_TYPES[t]}, H={h}, {e} experts" for k, t, h, e in (layout, theirs))
                raise ValueError(f"all ranks must agree, but rank {self._rank} has {here} and rank {rank} has {there}")
        return counts.tolist(), [count for count, *_ in incoming]

    def _round_trip(
        self, x: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor, *, sent: list[int], received: list[int]
    ) -> torch.Tensor:
        """Send rows that are grouped by rank, run the rows that arrive, and get back a partial sum for each row."""
        # One message for all three, since a collective's latency outweighs its bytes. The ids are int64
        # and the weights fp32 whatever each rank was given.
        fields = [ids.long(), weights.float(), x]
        parts = [_reinterpret(field, torch.uint8) for field in fields]
        arrived = self._all_to_all(torch.cat(parts, dim=1), sent, received).split([p.shape[1] for p in parts], dim=1)
        ids, weights, x = (_reinterpret(part, field.dtype) for part, field in zip(arrived, fields, strict=True))
        partial_sums = run_moe(x, self.experts, ids, weights, expert_map=self._expert_map, out=x)
        return self._all_to_all(partial_sums, received, sent)

    def _all_to_all(self, rows: torch.Tensor, sent: list[int], received: list[int]) -> torch.Tensor:
        arrived = rows.new_empty((sum(received), rows.shape[1]))
        dist.all_to_all_single(arrived, rows, received, sent, group=self.group)
        return arrived


def _reinterpret(rows: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """A copy of the rows' bytes as another type. `view` alone depends on strides and offset, even with no rows."""
    copy = rows.new_empty(rows.numel())
    copy.view(rows.shape).copy_(rows)
    return copy.view(dtype).view(len(rows), rows.shape[1] * rows.element_size() // dtype.itemsize)
