"""How ranks share out a layer."""

from dsv4_cute.formats.packed import FP8_MODES
from dsv4_cute.formats.tensors import FP8_GROUP, MXFP4_BLOCK, NVFP4_BLOCK


def even_share(count: int, rank: int, ranks: int) -> range:
    """A rank's run of `count` items: as even as possible, earlier ranks larger."""
    size, extra = divmod(count, ranks)
    start = rank * size + min(rank, extra)
    return range(start, start + size + (rank < extra))


def shard_columns(intermediate: int, format: str, compute: str, rank: int, ranks: int) -> range:
    """A rank's slice of the intermediate size, in whole blocks, so that sharding changes no scale."""
    weight_block = NVFP4_BLOCK if format == "nvfp4" else MXFP4_BLOCK
    block = FP8_GROUP if compute in FP8_MODES else weight_block
    blocks = -(-intermediate // block)
    if ranks > blocks:
        raise ValueError(
            f"cannot shard an intermediate size of {intermediate} over {ranks} ranks: "
            f"it has only {blocks} blocks of {block} columns"
        )
    share = even_share(blocks, rank, ranks)
    return range(share.start * block, min(share.stop * block, intermediate))
