"""Triton's interpreter, mended where it can be and stopped where it would be wrong.

With triton_hooks.py, every use of Triton's private API.
"""

from __future__ import annotations

import contextlib
import importlib
import inspect
import math
import time
import traceback
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

from pytest_kernopt.base.errors import NeedsGpu
from pytest_kernopt.device.patching import wrap

__tracebackhide__ = True

# A launch's first programs are too few to tell its pace.
_PACE_KNOWN_AFTER_S = 1.0


class Interpreter:
    def __init__(self) -> None:
        # On the monotonic clock. A launch that would end later is given up.
        self.deadline = math.inf
        self._on_launch: Callable[[], None] = lambda: None
        self._launch_began = 0.0
        self._programs_begun = 0
        self._turn = 0
        self._turns = 1
        self._forced: dict[str, None] = {}

    def install(self, has_gpu: bool) -> None:
        interpreter = importlib.import_module("triton.runtime.interpreter")
        wrap(interpreter.InterpretedFunction, "run", self._launch)
        wrap(interpreter.InterpreterBuilder, "set_grid_idx", self._begin_program)
        wrap(interpreter.InterpreterBuilder, "create_fp_to_fp", _refuse_narrowing)
        wrap(interpreter, "_get_np_dtype", _refuse_bfloat16)
        wrap(interpreter, "_patch_lang_tensor", _allow_loop_bounds)
        wrap(importlib.import_module("triton.runtime.autotuner").Autotuner, "run", self._tune)
        # Its functions are empty, and would return None.
        libdevice = importlib.import_module("triton.language.extra.libdevice")
        for name, _ in inspect.getmembers(libdevice, inspect.isfunction):
            wrap(libdevice, name, _refuse_libdevice)
        if not has_gpu:
            importlib.import_module("triton.runtime.driver").driver.set_active(_NoDriver())

    @contextlib.contextmanager
    def watch(self, on_launch: Callable[[], None]) -> Iterator[None]:
        before, self._on_launch = self._on_launch, on_launch
        try:
            yield
        finally:
            self._on_launch = before

    def each_configuration(self, check: Callable[[], list[str]]) -> list[str]:
        """The faults of `check`, run as often as its autotuned kernels have configurations."""
        self._turns = 1
        try:
            while self._turn < self._turns:
                self._forced = {}
                if faults := check():
                    return [*faults, *(f"  with {each}" for each in self._forced)]
                self._turn += 1
            return []
        finally:
            self._turn = 0

    def _tune(self, run: Any, tuner: Any, /, *args: Any, **kwargs: Any) -> Any:
        if len(tuner.configs) < 2:
            return run(tuner, *args, **kwargs)
        tuner.nargs = dict(zip(tuner.arg_names, args, strict=False))
        allowed = tuner.prune_configs(kwargs)
        self._turns = max(self._turns, len(allowed))
        # The first turn tunes as a GPU would, so that the trials' side effects show.
        tuner.do_bench = _run_trial_once
        every_config = tuner.configs
        if self._turn:
            tuner.configs = [allowed[self._turn % len(allowed)]]
        try:
            result = run(tuner, *args, **kwargs)
        except Exception as error:
            if not (self._turn and _is_static_assert(error)):
                raise
            tuner.configs = every_config
            result = run(tuner, *args, **kwargs)
        finally:
            tuner.configs = every_config
        self._forced[f"{tuner.base_fn.__name__} configured as {tuner.best_config}"] = None
        return result

    def _launch(self, run: Any, /, *args: Any, **kwargs: Any) -> Any:
        self._on_launch()
        self._launch_began, self._programs_begun = time.monotonic(), 0
        try:
            return run(*args, **kwargs)
        except Exception as error:
            cause = _root_cause(error)
            if isinstance(cause, NotImplementedError) and "interpreter" in str(cause):
                raise NeedsGpu(f"Triton's interpreter cannot run this kernel: {cause}") from None
            if isinstance(cause, ValueError) and "`_semantic` argument" in str(cause):
                raise NeedsGpu("Triton's interpreter lacks triton.language.extra.cuda") from None
            raise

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
    """Answers what kernel files ask Triton's driver when they are imported."""

    def get_active_torch_device(self) -> Any:
        import torch

        return torch.device("cpu")

    def get_current_target(self) -> Any:
        return importlib.import_module("triton.backends.compiler").GPUTarget("cuda", 90, 32)

    def __getattr__(self, name: str) -> NoReturn:
        raise RuntimeError(f"Triton's driver has no {name} without a GPU")


def _run_trial_once(trial: Callable[[], None], quantiles: tuple[float, ...]) -> list[float]:
    try:
        trial()
    except Exception as error:
        if not _is_static_assert(error):
            raise
        return [math.inf] * len(quantiles)  # As on a GPU, the configuration drops out.
    return [1.0] * len(quantiles)


def _root_cause(error: BaseException) -> BaseException:
    return error if error.__cause__ is None else _root_cause(error.__cause__)


def _is_static_assert(error: BaseException) -> bool:
    frames = traceback.extract_tb(_root_cause(error).__traceback__)
    return frames[-1].name == "_new_static_assert"


def _allow_loop_bounds(patch_tensor: Any, tensor: Any, scope: Any) -> None:
    """Triton 3.6 turns a loop bound into an int in a way that numpy 2.4 refuses."""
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
