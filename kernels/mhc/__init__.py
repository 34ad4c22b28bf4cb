"""The manifold-constrained hyper-connection."""
