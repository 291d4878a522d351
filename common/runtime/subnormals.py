"""Removing subnormal numbers, on which Intel CPUs compute many times slower.

`torch.set_flush_denormal` affects only the calling thread, and is not available on every CPU.
"""

import torch
from torch import Tensor

# Adding and subtracting this rounds a float32 to a multiple of 2⁻¹²⁴, and leaves all above 2⁻⁷⁵ unchanged.
ROUNDING_OFFSET = 2.0**-100


def flush_subnormals(tensors: list[Tensor]) -> None:
    """Set the subnormal values in `tensors` to 0, in place and in two operator calls."""
    if tensors:
        torch._foreach_add_(tensors, ROUNDING_OFFSET)
        torch._foreach_sub_(tensors, ROUNDING_OFFSET)
