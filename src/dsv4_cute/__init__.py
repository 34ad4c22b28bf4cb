"""CuTe-DSL kernels for serving DeepSeek-V4.

The names in `__all__`, `dsv4_cute.compat` and `dsv4_cute.integrations` are public. Every other module is private.
"""

__all__: list[str] = []
