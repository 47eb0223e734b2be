"""The `huge-stride` check: inputs whose rows are spread over more than 2**31 elements."""

from collections.abc import Iterator

import torch

from pytest_kernopt.harness.checks.layouts import LayoutCheck


class HugeStride(LayoutCheck):
    name = "huge-stride"
    order = 170
    remedy = "compute offsets in 64 bits"

    def layouts(self, tensor: torch.Tensor) -> Iterator[tuple[str, torch.Tensor]]:
        """Yield a stride that fits in 32 bits, with offsets that do not.

        Its gaps stay untouched.
        """
        if tensor.ndim > 1 and len(tensor) > 2:
            inner = tensor[0].contiguous()
            step = max(inner.numel(), (2**31 // (len(tensor) - 1) // 16 + 1) * 16)
            spread = tensor.new_empty_strided(tensor.shape, (step, *inner.stride()))
            yield "spans more than 2**31 elements", spread
