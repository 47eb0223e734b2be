"""Testing on the host what torch's GPU kernels assert, since a failed assert ruins the context."""

from collections.abc import Callable, Mapping
from typing import Any

import torch

from pytest_kernopt.backends.torch.hooks import OperatorWatcher

Arguments = tuple[Any, ...]


class AssertsOnHost(OperatorWatcher):
    """A mode that raises ValueError in place of launching an op that would fail an assert."""

    def run_op(self, name: str, op: Any, args: Arguments, kwargs: Mapping[str, Any]) -> Any:
        is_valid = _TESTS.get(name) or _TESTS.get(name.strip("_"))
        if is_valid is not None and not is_valid(args):
            raise ValueError(f"{name} gets an index or a value that it does not take")
        return op(*args, **kwargs)


def _within(values: torch.Tensor, least: float, most: float) -> bool:
    return bool(((values >= least) & (values <= most)).all())


def _indexes_an_axis(args: Arguments, may_be_negative: bool = False) -> bool:
    tensor, axis, index = args[:3]
    size = tensor.shape[axis] if tensor.ndim else 1
    return _within(index, -size if may_be_negative else 0, size - 1)


def _indexes_axes(args: Arguments) -> bool:
    tensor, axis = args[0], 0
    for index in args[1]:
        is_mask = index is not None and index.dtype in (torch.bool, torch.uint8)
        size = tensor.shape[axis] if axis < tensor.ndim else 0
        if index is not None and not is_mask and not _within(index, -size, size - 1):
            return False
        axis += index.ndim if is_mask else 1
    return True


def _names_classes(args: Arguments) -> bool:
    scores, target, ignored = args[0], args[1], args[4]
    classes = scores.shape[min(1, scores.ndim - 1)]
    return _within(target.where(target != ignored, 0), 0, classes - 1)


def _can_be_drawn_from(args: Arguments) -> bool:
    weights = args[0]
    return _within(weights, 0, torch.finfo(weights.dtype).max) and bool(weights.any(-1).all())


def _are_probabilities(args: Arguments) -> bool:
    return all(_within(one, 0, 1) for one in args[:2] if isinstance(one, torch.Tensor))


_ALONG_AN_AXIS = "gather scatter scatter_add scatter_reduce index_select index_add index_copy"
_TESTS: dict[str, Callable[[Arguments], bool]] = {
    **dict.fromkeys([*_ALONG_AN_AXIS.split(), "index_reduce"], _indexes_an_axis),
    "index_fill": lambda args: _indexes_an_axis(args, may_be_negative=True),
    **dict.fromkeys(("index", "index_put", "index_put_impl"), _indexes_axes),
    **dict.fromkeys(("nll_loss_forward", "nll_loss2d_forward"), _names_classes),
    "embedding": lambda args: _within(args[1], 0, len(args[0]) - 1),
    "take": lambda args: _within(args[1], -args[0].numel(), args[0].numel() - 1),
    "masked_scatter": lambda args: int(args[1].expand_as(args[0]).sum()) <= args[2].numel(),
    "binary_cross_entropy": _are_probabilities,
    "bernoulli": lambda args: _are_probabilities(args[-1:]),
    "bernoulli_": lambda args: _are_probabilities(args[1:]),
    "multinomial": _can_be_drawn_from,
    "poisson": lambda args: _within(args[0], 0, torch.inf),
    # With more arguments, the first is what is repeated.
    "repeat_interleave": lambda args: len(args) > 1 or _within(args[0], 0, torch.inf),
    "assert_async": lambda args: bool(args[0]),
}
