"""Private: which kernels a model needs, and building and loading them ahead of time."""
