"""What autograd's graph and its errors tell of a backward pass."""

import contextlib
import re
from collections.abc import Iterable
from typing import Any

import torch
from torch.autograd.graph import get_gradient_edge

_NO_FORMULA = re.compile(
    "must implement either the backward|no autograd formula|derivative for .* is not implemented"
    r"|incompatible with \.grad\(\)|not compatible with \.grad\(\)"
    "|backward.* (not |un)(supported|implemented)|(no|not support.*) backward"
    "|(inference|forward).only",
    re.IGNORECASE,
)


def is_in_backward_pass() -> bool:
    """Return whether this thread is running one."""
    return torch._C._current_graph_task_id() != -1


def without_leaf_status(leaf: torch.Tensor) -> torch.Tensor:
    """Return a tensor on a leaf's memory that may be written to, and passes its gradient on."""
    alias: torch.Tensor = _Alias.apply(leaf)  # type: ignore[no-untyped-call]
    return alias


class _Alias(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, leaf: torch.Tensor) -> torch.Tensor:
        return leaf.data

    @staticmethod
    def backward(ctx: Any, *incoming: torch.Tensor) -> torch.Tensor:
        return incoming[0]


def lacks_formula(error: Exception) -> bool:
    """Return whether an error from a backward pass says that some op has none."""
    return isinstance(error, NotImplementedError) or bool(_NO_FORMULA.search(str(error)))


def is_stub(node: Any) -> bool:
    """Return whether a node stands for an op with no backward, of which autograd may only warn."""
    return bool(node.name().endswith("NotImplemented"))


def is_leaf(node: Any) -> bool:
    """Return whether a node stands for a tensor that the user made to require grad."""
    return bool(node.name().endswith("AccumulateGrad"))


def saved_by_functions(outputs: Iterable[torch.Tensor]) -> list[torch.Tensor]:
    """Return the tensors that the Python `Function`s behind these outputs have saved."""
    saved: list[torch.Tensor] = []
    for node in nodes_behind(outputs):
        with contextlib.suppress(RuntimeError):  # The backward pass meets the same error.
            # Reading a checkpoint's tensors would use them up, and old torch cannot tell those.
            raws = getattr(node, "_raw_saved_tensors", ())
            if all(getattr(raw, "unpack_hook", "unknown") is None for raw in raws):
                saved += [one for one in getattr(node, "saved_tensors", ()) if one is not None]
    return saved


def nodes_behind(outputs: Iterable[torch.Tensor]) -> set[Any]:
    """Return the nodes that a backward pass from these differentiable outputs can reach."""
    with torch.enable_grad():
        pending: list[Any] = [get_gradient_edge(output).node for output in outputs]
    seen = set()
    while pending:
        if (node := pending.pop()) is not None and node not in seen:
            seen.add(node)
            pending += [following for following, _ in node.next_functions]
    return seen
