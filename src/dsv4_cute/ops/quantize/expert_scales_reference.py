"""Scales kept expert by expert, as scales for each row, in plain torch."""

import torch

from dsv4_cute.formats.swizzle import padded_shape, unswizzle


def gather_expert_scales(
    swizzled: torch.Tensor, ends: torch.Tensor, global_scales: list[torch.Tensor], rows: int, columns: int
) -> tuple[torch.Tensor, torch.Tensor]:
    scales = swizzled.new_zeros((rows, columns))
    row_scales = swizzled.new_ones((rows, 1), dtype=torch.float32)
    start = taken = 0
    for expert, end in enumerate(ends.tolist()):
        if not start <= end <= rows:
            raise ValueError(
                f"expert_offsets must neither decrease nor pass the {rows} rows, but expert {expert} "
                f"starts at {start} and ends at {end}"
            )
        height = padded_shape(end - start, columns)[0]
        if taken + height > len(swizzled):
            raise ValueError(
                f"scale_a must have at least {taken + height} rows for these expert_offsets, but has {len(swizzled)}"
            )
        scales[start:end] = unswizzle(swizzled[taken : taken + height].flatten(), end - start, columns)
        for global_scale in global_scales:
            row_scales[start:end] *= global_scale[expert]
        start, taken = end, taken + height
    return scales, row_scales
