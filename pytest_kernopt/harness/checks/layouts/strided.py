"""The `strided` check: inputs with gaps between their elements, and transposed ones."""

from collections.abc import Iterator

import torch

from pytest_kernopt.harness.checks.layouts import LayoutCheck, poisoned


class Strided(LayoutCheck):
    name = "strided"
    order = 150
    remedy = "pass the tensor's strides to the kernel, or call .contiguous()"

    def layouts(self, tensor: torch.Tensor) -> Iterator[tuple[str, torch.Tensor]]:
        if tensor.ndim:
            *outer, last = tensor.shape
            yield "has gaps between its elements", poisoned(tensor, *outer, 2 * last)[..., ::2]
        if tensor.ndim > 1:
            yield "is transposed", poisoned(tensor, *outer[:-1], last, outer[-1]).mT
