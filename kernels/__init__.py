"""Private: CuTe-DSL kernels. No torch here, and no imports in any `__init__`, so that a cache hit needs no compiler."""
