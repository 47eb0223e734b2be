"""A pytest plugin that checks, times and profiles GPU kernels.

The names here are for type annotations. They load on first use, as they import torch.
"""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from pytest_kernopt.harness.case import Case
    from pytest_kernopt.harness.result import Result
    from pytest_kernopt.plugin.worker.cases import Kernopt
    from pytest_kernopt.problems.request import Reference

__all__ = ["Case", "Kernopt", "Reference", "Result"]

_MODULES = {
    "Case": "harness.case",
    "Kernopt": "plugin.worker.cases",
    "Reference": "problems.request",
    "Result": "harness.result",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_MODULES[name]}"), name)
