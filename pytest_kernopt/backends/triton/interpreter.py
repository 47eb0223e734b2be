"""Triton's interpreter, mended where it can be and stopped where it would be wrong."""

import contextlib
import functools
import importlib
import math
import re
import time
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

from pytest_kernopt.backends.patching import Feature, assigned, wrapping
from pytest_kernopt.core.errors import NeedsGpu, root_cause

MODULE = "triton.runtime.interpreter"
LAUNCHES = Feature("Triton", "whether a kernel was interpreted, so that its time means nothing")
ROUNDING = Feature("Triton", "whether the interpreter rounds as a GPU does")
REPAIRS = Feature("Triton", "mending Triton's interpreter")

# A launch's first programs are too few to tell its pace.
_PACE_KNOWN_AFTER_S = 1.0
# These are the first program along an axis and the last two, which may take this long in all.
_PROGRAMS_AT_THE_ENDS, _ENDS_WITHIN_S = 3, 10.0


class Interpreter:
    """The patches of Triton's interpreter.

    A launch that would end after `deadline`, on the monotonic clock, is given up.
    """

    def __init__(self) -> None:
        self.deadline = math.inf
        self.launches = 0
        self._on_launch: Callable[[], None] = lambda: None
        self._launch_began = 0.0
        self._programs_begun = 0
        self._float_type = "float32"
        self._runs_only_ends = False
        # If only the ends of a launch run, this is its real grid.
        self._whole_grid: tuple[int, ...] | None = None

    def install(self, has_gpu: bool) -> None:
        # They import ml_dtypes and numpy, which a session on a GPU can do without.
        from pytest_kernopt.backends.triton import libdevice, narrow_floats

        LAUNCHES.wrap(f"{MODULE}:GridExecutor.__call__", self._launch)
        narrow_floats.install(ROUNDING)
        REPAIRS.wrap(f"{MODULE}:InterpreterBuilder.set_grid_dim", self._set_grid)
        REPAIRS.wrap(f"{MODULE}:InterpreterBuilder.set_grid_idx", self._begin_program)
        REPAIRS.wrap(f"{MODULE}:_implicit_cvt", self._convert_argument)
        REPAIRS.wrap(f"{MODULE}:_patch_lang_tensor", _allow_loop_bounds)
        libdevice.install(REPAIRS)
        if not has_gpu and (set_active := REPAIRS.find("triton.runtime:driver.set_active")):
            set_active(_NoDriver())

    def watch(self, on_launch: Callable[[], None]) -> contextlib.AbstractContextManager[None]:
        """Call `on_launch` before each interpreted launch in a block."""
        return assigned(self, "_on_launch", on_launch)

    @contextlib.contextmanager
    def running_only_the_ends(self) -> Iterator[None]:
        """Run only the first and the last programs along each axis of a grid, in a block."""
        if REPAIRS.why_broken:
            raise NeedsGpu(REPAIRS.why_broken)
        load = f"{MODULE}:InterpreterBuilder.create_masked_load"
        with (
            assigned(self, "_runs_only_ends", True),
            REPAIRS.replaced(load, wrapping(REPAIRS.find(load), self._load_in_time)),
        ):
            yield

    def _load_in_time(self, load: Any, /, *args: Any, **kwargs: Any) -> Any:
        if time.monotonic() > self._launch_began + _ENDS_WITHIN_S:
            raise NeedsGpu("a program loops too long for Triton's interpreter")
        return load(*args, **kwargs)

    def _ends_of(self, grid: Any, arguments: Any) -> tuple[int, ...]:
        self._whole_grid = (*map(int, grid(arguments) if callable(grid) else grid), 1, 1)[:3]
        return tuple(min(size, _PROGRAMS_AT_THE_ENDS) for size in self._whole_grid)

    def _set_grid(self, set_grid_dim: Any, builder: Any, /, *sizes: int) -> None:
        set_grid_dim(builder, *(self._whole_grid or sizes))

    def _launch(self, run: Any, executor: Any, /, *args: Any, **kwargs: Any) -> Any:
        self._on_launch()
        self.launches += 1
        is_wide = re.search("(fp|float)64", str(executor.fn.__annotations__))
        self._float_type = "float64" if is_wide else "float32"
        self._launch_began, self._programs_begun = time.monotonic(), 0
        self._whole_grid = None
        grid = executor.grid
        grid = functools.partial(self._ends_of, grid) if self._runs_only_ends else grid
        try:
            with assigned(executor, "grid", grid):
                return run(executor, *args, **kwargs)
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
        if self._whole_grid is not None:
            skipped = (max(0, size - _PROGRAMS_AT_THE_ENDS) for size in self._whole_grid)
            index = tuple(at and at + gap for at, gap in zip(index, skipped, strict=True))
        elif spent_s > _PACE_KNOWN_AFTER_S and self._programs_begun > 1:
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


def _allow_loop_bounds(patch_tensor: Any, tensor: Any, *scope: Any) -> None:
    """Let a tensor be a loop bound. Older Tritons convert it in a way that numpy 2.4 refuses."""
    patch_tensor(tensor, *scope)
    set_attribute = scope[0].set_attr if scope else setattr  # Triton 3.6 brought the scope.
    set_attribute(tensor, "__index__", lambda value: int(value.handle.data.item()))
