"""The `offset` check: inputs that start one element into their memory."""

from collections.abc import Iterator

import torch

from pytest_kernopt.harness.checks.layouts import LayoutCheck, poisoned


class Offset(LayoutCheck):
    name = "offset"
    order = 160
    remedy = "assume no alignment, or test the pointer before using wide loads"
    needs_strides = False

    def layouts(self, tensor: torch.Tensor) -> Iterator[tuple[str, torch.Tensor]]:
        shifted = poisoned(tensor, tensor.numel() + 1)[1:].view(tensor.shape)
        yield "starts one element into its memory", shifted
