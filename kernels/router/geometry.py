"""Sizes that the router's kernel and its launcher agree on."""

VECTOR = 4  # logits in one 16-byte load
MAX_EXPERTS = 1024
MAX_TOP_K = 32  # a pick for each lane
FEW_PART = 1024  # columns of K that a warp of `FewLogits` takes
