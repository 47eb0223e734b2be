"""The `reference` fixture."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from pytest_kernopt.backends.torch import flags
from pytest_kernopt.core.settings import DEFAULT_SEED
from pytest_kernopt.harness.runtime import Runtime
from pytest_kernopt.problems.format import Contract
from pytest_kernopt.problems.formats import kernelbench
from pytest_kernopt.problems.problem import Problem
from pytest_kernopt.problems.request import load_reference, required
from pytest_kernopt.problems.shapes import Shape

__tracebackhide__ = True


class Reference:
    """Calling it calls `ref_kernel`, `reference` or a `Model`. Attributes are its module's."""

    def __init__(
        self, runtime: Runtime, problem: Problem, contract: Contract, shape: Shape
    ) -> None:
        constants = kernelbench.constants_in(problem.reference, shape) if contract.has_model else {}
        self._runtime = runtime
        self._path = problem.reference
        self._contract = contract
        self._seed = shape.get("seed", DEFAULT_SEED)
        self._enter = functools.partial(load_reference, runtime.loader, problem, constants)
        self._function: Callable[..., Any] | None = None
        self._enter()

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        loaded = self._enter()
        module = loaded.module
        if self._function is None:
            if self._contract.has_model:
                model = kernelbench.reference_model(self._runtime, module, self._seed)
                self._function = kernelbench.forward(model)
            else:
                self._function = required(module, self._contract.reference_names[-1])
        with flags.set_to({**flags.pinned(), **loaded.flags}):
            return self._function(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._enter().module, name)

    def __repr__(self) -> str:
        return f"<reference {self._path}>"
