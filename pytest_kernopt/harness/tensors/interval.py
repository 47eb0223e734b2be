"""A tolerance around a small tensor, worked out once, for testing hundreds of timed results."""

from __future__ import annotations

from typing import Any

import torch

from pytest_kernopt.core.settings import Tolerance
from pytest_kernopt.harness.tensors.bits import FOR_THE_HOST, is_plain


class Interval:
    def __init__(self, expected: torch.Tensor, tolerance: Tolerance) -> None:
        self._form = _form(expected)
        centre = expected.detach().cpu().double().numpy()
        radius = (tolerance.atol or 0.0) + (tolerance.rtol or 0.0) * abs(centre)
        self._low, self._high = centre - radius, centre + radius

    @staticmethod
    def suits(expected: Any) -> bool:
        is_small = is_plain(expected) and expected.numel() <= FOR_THE_HOST
        return bool(
            is_small and expected.is_floating_point() and expected.cpu().float().isfinite().all()
        )

    def holds(self, actual: Any) -> bool:
        if type(actual) is not torch.Tensor or vars(actual) or _form(actual) != self._form:
            return False
        values = actual.detach().cpu().double().numpy()
        return bool(((self._low <= values) & (values <= self._high)).all())


def _form(tensor: torch.Tensor) -> tuple[object, ...]:
    return tensor.layout, tensor.shape, tensor.dtype, tensor.device, tensor.is_neg()
