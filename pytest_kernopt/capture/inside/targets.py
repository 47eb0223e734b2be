"""Getting between a program and the function, module or op that it calls."""

import functools
import importlib
import inspect
import sys
import threading
from collections.abc import Callable
from pathlib import Path
from types import FrameType, ModuleType
from typing import Any, NamedTuple

from pytest_kernopt.backends.patching import once_imported
from pytest_kernopt.capture import plan as plans
from pytest_kernopt.capture.plan import Plan, Target

MAIN = "__main__"


class Intercepted(NamedTuple):
    """One call. `original` takes its arguments, and is a bound `forward` if there is a module."""

    original: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    module: Any
    # This is the function, the class or the op, and the module in which it was found.
    target: Any
    home: ModuleType | None


Handler = Callable[[Intercepted], Any]


def intercept(plan: Plan, target: Target, get_handler: Callable[[], Handler]) -> None:
    """Have the handler make each call of the target, from when the program has defined that."""
    interceptor = _Interceptor(plan, target, get_handler)

    def wait_for_module() -> None:
        once_imported(target.module, lambda: interceptor.patch(sys.modules[target.module]))

    if target.namespace:
        once_imported("torch", interceptor.patch_op)
    elif target.module.startswith("torch."):  # torch must not be patched while it is half loaded.
        once_imported("torch", wait_for_module)
    elif target.module == MAIN or target.module in map(_as_module, sys.orig_argv):
        sys.settrace(interceptor.watch_for_script)
        if target.module != MAIN:
            wait_for_module()
    else:
        wait_for_module()


def _as_module(argument: str) -> str:
    return Path(argument).stem if argument.endswith(".py") else argument


class _Interceptor:
    def __init__(self, plan: Plan, target: Target, get_handler: Callable[[], Handler]) -> None:
        self._plan, self._target, self._get_handler = plan, target, get_handler
        self._thread = threading.local()

    def watch_for_script(self, frame: FrameType, event: str, argument: object) -> Any:
        """Follow the script's top level until it defines the name, since no import will end."""
        names = frame.f_globals
        if frame.f_code.co_name != "<module>" or names.get("__name__") != MAIN:
            return None
        own = MAIN, Path(names.get("__file__", "")).stem, getattr(names.get("__spec__"), "name", "")
        is_ours = self._target.module in own
        if is_ours and self._target.name not in names:
            return self.watch_for_script
        sys.settrace(None)
        frame.f_trace = None
        if is_ours:
            self.patch(sys.modules[MAIN])
        return None

    def patch(self, home: ModuleType) -> None:
        name, torch = self._target.name, sys.modules.get("torch")
        found = getattr(home, name, None)
        if isinstance(found, type) and torch and issubclass(found, torch.nn.Module):
            self._patch_class(found, home)
        elif inspect.isroutine(found) or isinstance(found, functools.partial):
            self._patch_function(found, home)
        else:
            what = "nothing" if found is None else f"a {type(found).__name__}"
            plans.append(
                self._plan.own_file(plans.NOTES),
                f"{self._target} is {what}. Name a function, a subclass of torch.nn.Module, or "
                "an op as in aten::silu.",
            )

    def patch_op(self) -> None:
        operators = importlib.import_module("pytest_kernopt.backends.torch.operators")

        def around(original: Any, op: Any, args: Any, kwargs: Any) -> Any:
            return self._call(Intercepted(original, args, kwargs, None, op, None))

        operators.intercept(str(self._target.namespace), self._target.name, around)

    def _patch_class(self, kind: Any, home: ModuleType) -> None:
        original = kind.forward

        @functools.wraps(original)
        def forward(module: Any, /, *args: Any, **kwargs: Any) -> Any:
            if type(module) is not kind or _is_compiling():
                return original(module, *args, **kwargs)
            return self._call(
                Intercepted(original.__get__(module), args, kwargs, module, kind, home)
            )

        kind.forward = forward

    def _patch_function(self, original: Any, home: ModuleType) -> None:
        @functools.wraps(original)
        def function(*args: Any, **kwargs: Any) -> Any:
            if _is_compiling():
                return original(*args, **kwargs)
            return self._call(Intercepted(original, args, kwargs, None, original, home))

        vars(function)["__prepare_scriptable__"] = lambda: original
        setattr(home, self._target.name, function)
        if inspect.isfunction(original):
            # A circular import, or a table of functions, may have taken it already.
            modules = (one for one in list(sys.modules.values()) if isinstance(one, ModuleType))
            tables = (one for one in vars(home).values() if type(one) is dict)
            for names in (*map(vars, modules), *tables):
                names.update({key: function for key, one in names.items() if one is original})

    def _call(self, call: Intercepted) -> Any:
        # A candidate may fall back on the original, and the original may call itself.
        if getattr(self._thread, "is_inside", False):
            return call.original(*call.args, **call.kwargs)
        self._thread.is_inside = True
        try:
            return self._get_handler()(call)
        finally:
            self._thread.is_inside = False


def _is_compiling() -> bool:
    return "torch._dynamo" in sys.modules and bool(sys.modules["torch"].compiler.is_compiling())
