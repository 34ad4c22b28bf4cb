"""ReLU."""

from cutlass import Float32

from dsv4_cute.kernels.common.ptx.inline import pure


def add_weighted_relu(total: Float32, weight: Float32, x: Float32) -> Float32:
    """total + weight x max(x, 0), rounded once. A NaN in x stays a NaN."""
    text = "{.reg .f32 r; max.NaN.f32 r, $3, 0f00000000; fma.rn.f32 $0, r, $2, $1;}"
    return pure(text, Float32, total, weight, x)
