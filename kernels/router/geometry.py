"""Sizes that the router's kernel and its launcher agree on."""

RUN = 4  # experts in a thread
MAX_EXPERTS = 1024
MAX_TOP_K = 32  # a pick for each lane
