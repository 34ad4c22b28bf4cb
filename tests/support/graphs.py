"""CUDA graphs."""

import torch


def capture(call):
    """Run `call` once, then capture it. Returns a function that replays it, and the captured call's result."""
    call()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = call()
    return graph.replay, result
