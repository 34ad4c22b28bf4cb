"""The size of the running block."""

from cutlass import Int32

from dsv4_cute.kernels.common.ptx.inline import pure


def block_threads(axis: str = "x") -> Int32:
    """Use it in place of the DSL's `block_dim`. DSL 4.8 takes that to be below 1024, and miscompiles a full block.

    The mask tells the compiler that the result is small and not negative, which keeps loops and divisions cheap.
    """
    return pure(f"mov.u32 $0, %ntid.{axis};", Int32) & 2047
