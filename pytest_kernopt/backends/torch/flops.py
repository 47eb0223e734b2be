"""Counting a call's floating-point operations by the formulas of torch's FlopCounterMode.

That mode itself imports torch's compiler, which takes seconds.
"""

import collections
import re
from collections.abc import Mapping
from typing import Any

import torch

from pytest_kernopt.backends.torch.hooks import OperatorWatcher

# Only these have formulas, whose import brings in Triton.
_COUNTED = re.compile("mm|conv|attention")


class FlopCounter(OperatorWatcher):
    """A mode that counts the operations of products, convolutions and attention, by their dtype."""

    def __init__(self) -> None:
        super().__init__()
        self.counts: collections.Counter[torch.dtype] = collections.Counter()

    def run_op(self, name: str, op: Any, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Any:
        if torch.is_inference_mode_enabled():  # There an op such as linear arrives whole.
            with self:
                if (parts := op.decompose(*args, **kwargs)) is not NotImplemented:
                    return parts
        result = op(*args, **kwargs)
        if _COUNTED.search(name):
            from torch.utils.flop_counter import flop_registry

            if formula := flop_registry.get(op.overloadpacket):
                self.counts[args[0].dtype] += formula(*args, **kwargs, out_val=result)
        return result
