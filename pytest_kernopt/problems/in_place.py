"""`reference(**inputs)`, which writes its outputs in place. It serves solve and run_kernel."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterable
from types import ModuleType
from typing import Any

from pytest_kernopt.core.errors import SetupError
from pytest_kernopt.problems.request import required, takes_any_name
from pytest_kernopt.problems.shapes import Shape

__tracebackhide__ = True


def reference_function(module: ModuleType | None, shape: Shape) -> Callable[..., Any] | None:
    return None if module is None else by_name(module, "reference", shape)


def dont_care_function(module: ModuleType | None, shape: Shape) -> Callable[..., Any] | None:
    has_one = module is not None and callable(getattr(module, "dont_care", None))
    return by_name(module, "dont_care", shape) if module and has_one else None


def by_name(module: ModuleType, name: str, shape: Shape) -> Callable[..., Any]:
    """The module's function, given the inputs that it takes, and any dimensions that it names."""
    function = required(module, name)
    signature = inspect.signature(function)
    takes_all, takes = takes_any_name(signature), signature.parameters
    dimensions = {key: value for key, value in shape.items() if key in takes}
    needs = _needs(signature)

    def call(**inputs: Any) -> Any:
        given = {**dimensions, **{key: inputs[key] for key in inputs if takes_all or key in takes}}
        if not needs <= given.keys():
            check_names(module, name, given, inputs)
        return function(**given)

    return call


def check_names(module: ModuleType, name: str, given: Iterable[str], inputs: Iterable[str]) -> None:
    if missing := _needs(inspect.signature(required(module, name))) - set(given):
        raise SetupError(
            f"{name} in {module.__file__} needs {', '.join(sorted(missing))}, and the "
            f"candidate's inputs are {', '.join(inputs) or 'none'}. Use the same names in both."
        )


def _needs(signature: inspect.Signature) -> set[str]:
    return {
        key
        for key, each in signature.parameters.items()
        if each.default is each.empty and each.kind not in (each.VAR_KEYWORD, each.VAR_POSITIONAL)
    }
