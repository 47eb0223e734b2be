"""A pytest plugin that checks, times and profiles GPU kernels. docs/api.md describes these names.

The classes load on first use, since some of them import torch.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from pytest_kernopt import compare
    from pytest_kernopt.core.errors import (
        BuildFailed,
        CandidateError,
        KernoptError,
        SetupError,
        WrongResult,
    )
    from pytest_kernopt.harness.case import Case
    from pytest_kernopt.harness.check import Call, Check
    from pytest_kernopt.harness.result import Result
    from pytest_kernopt.plugin.worker.cases import Kernopt
    from pytest_kernopt.problems.format import Format
    from pytest_kernopt.problems.request import Reference, Request

__all__ = [
    "BuildFailed",
    "Call",
    "CandidateError",
    "Case",
    "Check",
    "Format",
    "Kernopt",
    "KernoptError",
    "Reference",
    "Request",
    "Result",
    "SetupError",
    "WrongResult",
    "compare",
]

_ERRORS = ("BuildFailed", "CandidateError", "KernoptError", "SetupError", "WrongResult")
_MODULES = {
    **dict.fromkeys(_ERRORS, "core.errors"),
    "Call": "harness.check",
    "Case": "harness.case",
    "Check": "harness.check",
    "Format": "problems.format",
    "Kernopt": "plugin.worker.cases",
    "Reference": "problems.request",
    "Request": "problems.request",
    "Result": "harness.result",
}


def __getattr__(name: str) -> Any:
    if name == "compare":
        return importlib.import_module(f"{__name__}.compare")
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_MODULES[name]}"), name)
