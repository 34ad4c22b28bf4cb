"""A model's shapes, which decide the kernels that each family warms."""

from dataclasses import dataclass

INDEXER_HEADS = (32, 64)
MAX_ATTENTION_HEADS = 128
COMPRESS_RATIOS = (4, 128)


@dataclass(frozen=True)
class ExpertShapes:
    formats: tuple[str, ...]
    intermediate: int
    count: int
    top_k: int
    bias: bool = False


@dataclass(frozen=True)
class IndexerShapes:
    heads: int
    top_k: int


@dataclass(frozen=True)
class RouterShapes:
    count: int
    top_k: int


@dataclass(frozen=True)
class Manifest:
    """A part that the model lacks is None."""

    hidden: int
    experts: ExpertShapes | None = None
    streams: int | None = None
    indexer: IndexerShapes | None = None
    vocabulary: int | None = None
    attention_heads: int | None = None
    compress_ratios: tuple[int, ...] = ()
    fp8_linear: bool = False
    router: RouterShapes | None = None
