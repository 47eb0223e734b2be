"""The CPU standing in for a GPU, for code that has "cuda" written into it."""

import contextlib
import linecache
import re
import sys
import traceback
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from types import FrameType
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from pytest_kernopt.backends.patching import Feature
from pytest_kernopt.core.errors import KernoptError
from pytest_kernopt.core.introspection import is_users

_GENERATOR = type(torch.default_generator)
_IS_CUDA = torch.Tensor.is_cuda.__get__  # type: ignore[attr-defined]
_TORCH_CUDA = str(Path(torch.cuda.__file__).parent)
_NO_CUDA = re.compile("not compiled with CUDA|no NVIDIA driver|No CUDA GPUs are|driver has no ")
_ASKS_FOR_GPU = re.compile(r"cuda\.(is_available|device_count)|\.(type|device)\b.*\bcuda|is_cpu")


class _MakesCpuGenerators(type):
    def __call__(cls, device: object = "cpu") -> object:
        return _GENERATOR("cpu")

    def __instancecheck__(cls, instance: object) -> bool:
        return isinstance(instance, _GENERATOR)


class _Generator(metaclass=_MakesCpuGenerators):
    """A stand-in for torch.Generator, which makes a CPU generator for any device."""


class _AnyDevice(contextlib.nullcontext[None]):
    """A stand-in for torch.cuda.device, which does nothing."""

    def __init__(self, device: object) -> None:
        super().__init__()


EMULATION = Feature("torch", "running code that names the GPU on the CPU")
_REPLACEMENTS: dict[str, object] = {
    "torch:Generator": _Generator,
    "torch.cuda:device": _AnyDevice,
    "torch.cuda:current_device": lambda: 0,
    "torch.cuda:set_device": lambda device: None,
    "torch.cuda:synchronize": lambda device=None: None,
}


class CudaOnCpu(TorchFunctionMode):
    """A mode in which what is asked of the GPU happens on the CPU."""

    # Code that never asked for a GPU may have a CPU path, which `is_cuda` must not hide.
    poses_as_gpu = False

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        with contextlib.ExitStack() as undo:
            for target, replacement in _REPLACEMENTS.items():
                undo.enter_context(EMULATION.replaced(target, replacement))
            with self:
                yield

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: object,
        args: tuple[Any, ...] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        kwargs = dict(kwargs or {})
        if func is torch.Tensor.cuda:
            self.poses_as_gpu = True
            return args[0]
        if func is torch.Tensor.pin_memory:
            return args[0]
        if func is torch.Tensor.to:
            args = (args[0], *map(self._on_cpu, args[1:2]), *args[2:])
        elif func is torch.device and args and _is_called_by_user():
            args = ("cpu",) if self._on_cpu(args[0]) == "cpu" else args
        elif func == _IS_CUDA and self.poses_as_gpu and _is_called_by_user():
            return True
        if "device" in kwargs:
            kwargs["device"] = self._on_cpu(kwargs["device"])
        kwargs.pop("pin_memory", None)
        return func(*args, **kwargs)

    def _on_cpu(self, device: object) -> object:
        is_named = isinstance(device, (str, torch.device)) and str(device).startswith("cuda")
        if not is_named and type(device) is not int:
            return device
        self.poses_as_gpu = True
        return "cpu"


def why_it_needs_a_gpu(
    error: BaseException, test_file: Path | None, poses_as_gpu: bool
) -> str | None:
    """Return the reason to skip, if this error says no more than that there is no GPU."""
    if isinstance(error, KernoptError):
        cause = error.__cause__
        return why_it_needs_a_gpu(cause, test_file, poses_as_gpu) if cause else None
    frames = traceback.extract_tb(error.__traceback__)
    frame = frames[-1]
    text, line = str(error).strip().partition("\n")[0], frame.line or ""
    if frame.filename.startswith(_TORCH_CUDA) or _NO_CUDA.search(text):
        caller = next((outer for outer in reversed(frames) if is_users(outer.filename)), None)
        where = f"{Path(caller.filename).name}, line {caller.lineno}," if caller else "the code"
        return f"{where} calls CUDA itself: {text}"
    # A test's own assertion is a verdict, whatever words it holds.
    if not re.search(r"\b(assert|raise) ", line) or frame.filename == str(test_file):
        return None
    above = linecache.getline(frame.filename, (frame.lineno or 1) - 1)
    condition = above if line.startswith("raise ") else line
    # While the CPU poses as a GPU, is_cuda is true, so it is the rest of the condition that failed.
    if _ASKS_FOR_GPU.search(condition) or ("is_cuda" in condition and not poses_as_gpu):
        return f"{Path(frame.filename).name}, line {frame.lineno}, asks for a GPU: {text or line}"
    return None


def _is_called_by_user() -> bool:
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and frame.f_code.co_name == "__torch_function__":
        frame = frame.f_back
    package = str(frame.f_globals.get("__name__")).partition(".")[0] if frame else None
    return package not in ("torch", "triton", "pytest_kernopt")
