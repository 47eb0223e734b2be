"""Triton's interpreter, mended where it can be and stopped where it would be wrong."""

import contextlib
import importlib
import inspect
import math
import re
import time
from collections.abc import Callable
from typing import Any, NoReturn

from pytest_kernopt.backends.patching import Feature, assigned, wrapping
from pytest_kernopt.core.errors import NeedsGpu, root_cause

MODULE = "triton.runtime.interpreter"
LAUNCHES = Feature("Triton", "whether a kernel was interpreted, so that its time means nothing")
ROUNDING = Feature("Triton", "whether the interpreter rounds as a GPU does")
REPAIRS = Feature("Triton", "mending Triton's interpreter")

# A launch's first programs are too few to tell its pace.
_PACE_KNOWN_AFTER_S = 1.0


class Interpreter:
    """The patches of Triton's interpreter.

    A launch that would end after `deadline`, on the monotonic clock, is given up.
    """

    def __init__(self) -> None:
        self.deadline = math.inf
        self._on_launch: Callable[[], None] = lambda: None
        self._launch_began = 0.0
        self._programs_begun = 0
        self._float_type = "float32"

    def install(self, has_gpu: bool) -> None:
        LAUNCHES.wrap(f"{MODULE}:InterpretedFunction.run", self._launch)
        ROUNDING.wrap(f"{MODULE}:InterpreterBuilder.create_fp_to_fp", _refuse_narrowing)
        ROUNDING.wrap(f"{MODULE}:_get_np_dtype", _refuse_bfloat16)
        REPAIRS.wrap(f"{MODULE}:InterpreterBuilder.set_grid_idx", self._begin_program)
        REPAIRS.wrap(f"{MODULE}:_implicit_cvt", self._convert_argument)
        REPAIRS.wrap(f"{MODULE}:_patch_lang_tensor", _allow_loop_bounds)
        # Its functions are empty, and would return None.
        libdevice = REPAIRS.find("triton.language.extra.libdevice:")
        for name, function in inspect.getmembers(libdevice, inspect.isfunction):
            setattr(libdevice, name, wrapping(function, _refuse_libdevice))
        if not has_gpu and (set_active := REPAIRS.find("triton.runtime:driver.set_active")):
            set_active(_NoDriver())

    def watch(self, on_launch: Callable[[], None]) -> contextlib.AbstractContextManager[None]:
        """Call `on_launch` before each interpreted launch in a block."""
        return assigned(self, "_on_launch", on_launch)

    def _launch(self, run: Any, kernel: Any, /, *args: Any, **kwargs: Any) -> Any:
        self._on_launch()
        is_wide = re.search("(fp|float)64", str(kernel.fn.__annotations__))
        self._float_type = "float64" if is_wide else "float32"
        self._launch_began, self._programs_begun = time.monotonic(), 0
        try:
            return run(kernel, *args, **kwargs)
        except Exception as error:
            cause = root_cause(error)
            if isinstance(cause, NotImplementedError) and "interpreter" in str(cause):
                raise NeedsGpu(f"Triton's interpreter cannot run this kernel: {cause}") from None
            if isinstance(cause, ValueError) and "`_semantic` argument" in str(cause):
                raise NeedsGpu("Triton's interpreter lacks triton.language.extra.cuda") from None
            raise

    def _convert_argument(self, convert: Any, argument: Any) -> Any:
        """Make a float argument a Triton scalar, with `.to`, as it would be on a GPU."""
        converted = convert(argument)
        if not isinstance(converted, float):
            return converted
        interpreter = importlib.import_module(MODULE)
        dtype = getattr(interpreter.tl, self._float_type)
        values = interpreter.np.array([converted], self._float_type)
        return interpreter.tl.tensor(interpreter.TensorHandle(values, dtype), dtype)

    def _begin_program(self, set_grid_idx: Any, builder: Any, /, *index: int) -> None:
        now = time.monotonic()
        spent_s, left_s = now - self._launch_began, 0.0
        if spent_s > _PACE_KNOWN_AFTER_S and self._programs_begun > 1:
            left_s = spent_s * (math.prod(builder.grid_dim) / self._programs_begun - 1)
        if now + left_s > self.deadline:
            raise NeedsGpu(
                "Triton's interpreter would not finish by the deadline. "
                "Use a smaller shape, or raise --kernopt-timeout"
            )
        self._programs_begun += 1
        set_grid_idx(builder, *index)


class _NoDriver:
    """A stand-in for Triton's driver, which answers what kernel files ask as they are imported."""

    def get_active_torch_device(self) -> Any:
        import torch

        return torch.device("cpu")

    def get_current_target(self) -> Any:
        return importlib.import_module("triton.backends.compiler").GPUTarget("cuda", 90, 32)

    def __getattr__(self, name: str) -> NoReturn:
        raise RuntimeError(f"Triton's driver has no {name} without a GPU")


def _allow_loop_bounds(patch_tensor: Any, tensor: Any, scope: Any) -> None:
    """Let a tensor be a loop bound. Triton 3.6 converts it in a way that numpy 2.4 refuses."""
    patch_tensor(tensor, scope)
    scope.set_attr(tensor, "__index__", lambda value: int(value.handle.data.item()))


def _refuse_bfloat16(get_np_dtype: Any, dtype: Any) -> Any:
    if dtype.scalar.is_bf16():
        raise NeedsGpu("Triton's interpreter gets bfloat16 wrong")
    return get_np_dtype(dtype)


def _refuse_narrowing(convert: Any, builder: Any, value: Any, to: Any, /, *rest: Any) -> Any:
    if to.scalar.primitive_bitwidth < value.dtype.scalar.primitive_bitwidth:
        raise NeedsGpu(f"Triton's interpreter gets this rounding to {to.scalar} wrong")
    return convert(builder, value, to, *rest)


def _refuse_libdevice(function: Any, /, *args: Any, **kwargs: Any) -> NoReturn:
    raise NeedsGpu(f"Triton's interpreter lacks libdevice.{function.__name__}")
