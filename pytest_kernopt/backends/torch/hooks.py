"""Hooks into torch: the extensions that it builds, the streams that it makes, the ops that run."""

import contextlib
import inspect
import os
import sys
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from pytest_kernopt.backends.patching import Feature, assigned, once_imported
from pytest_kernopt.backends.torch.memory import is_plain
from pytest_kernopt.core import cache
from pytest_kernopt.core.errors import BuildFailed, NeedsGpu
from pytest_kernopt.core.records import Device

EXTENSION_BUILDS = Feature("torch", "watching the builds of C++ extensions")
NEW_STREAMS = Feature("torch", "seeing new streams")
OPERATORS = Feature("torch", "seeing what a candidate allocates")
COMPILED_CODE = Feature("torch", "the bounds and the new memory of torch.compile's code")
TIMING_EVENTS = Feature("torch", "whether an autotuner had the GPU to itself")
COMPILES = Feature("torch", "leaving the GPU to others while torch.compile works")

_FOLDER_VARIABLE = "TORCH_EXTENSIONS_DIR"

# Streams share a few hardware queues, so holding many would hold the caller's too.
_MOST_RECENT = 4
_MOST_COMPILES = 10_000


class Extensions:
    """The patch of torch.utils.cpp_extension. Each of its builds runs inside `building`."""

    def __init__(
        self, device: Device, building: Callable[[], contextlib.AbstractContextManager[object]]
    ) -> None:
        self._device = device
        self._building = building
        self._users_folder = os.environ.get(_FOLDER_VARIABLE)
        self._installed = False

    def prepare_for(self, candidate: Path) -> None:
        """Give a candidate its own build folder, as torch would mix up extensions of one name."""
        # A sweep's copies are built side by side, so they cannot share the user's folder either.
        if self._users_folder is None or candidate.is_relative_to(
            cache.cache_root() / cache.SWEEPS
        ):
            key = cache.digest(candidate, self._device.torch_version, sys.version)
            os.environ[_FOLDER_VARIABLE] = str(cache.entry(cache.EXTENSIONS, key))
        else:
            os.environ[_FOLDER_VARIABLE] = self._users_folder
        if not self._installed:  # This waits until it is needed, as the import is slow.
            self._installed = True
            EXTENSION_BUILDS.wrap("torch.utils.cpp_extension:_jit_compile", self._compile)

    def _compile(self, jit_compile: Any, /, *args: Any, **kwargs: Any) -> Any:
        bound = inspect.signature(jit_compile).bind(*args, **kwargs)
        given = bound.arguments
        has_cuda = given["with_cuda"] or any(str(path).endswith(".cu") for path in given["sources"])
        if has_cuda and self._device.kind != "cuda":
            raise NeedsGpu(f"the CUDA extension {given['name']} is built only where there is a GPU")
        flags = list(given["extra_cuda_cflags"] or ())
        # It is there in every build, since adding it only for a profile would build twice.
        if has_cuda and not {"-G", "--device-debug", "-lineinfo"} & set(flags):
            given["extra_cuda_cflags"] = [*flags, "-lineinfo"]
        folder = Path(given["build_directory"])
        # torch's lock is a plain file, which a killed build leaves for later ones to wait on.
        with self._building(), FileLock(folder / "kernopt.lock"):
            (folder / "lock").unlink(missing_ok=True)
            try:
                return jit_compile(*bound.args, **bound.kwargs)
            except RuntimeError as error:
                if str(error).startswith("Error building extension"):
                    raise BuildFailed(str(error)) from None
                raise


class SideStreams:
    """The streams that have been made besides the default one, from the oldest to the latest."""

    def __init__(self) -> None:
        self._handles: dict[int, None] = {}
        self._on_new: Callable[[int], None] | None = None

    def install(self) -> None:
        NEW_STREAMS.wrap("torch.cuda:Stream.__new__", self._make_and_note)

    def _make_and_note(self, make: Any, /, *args: Any, **kwargs: Any) -> Any:
        stream = make(*args, **kwargs)
        if "stream_id" not in kwargs:  # With one, it only stands for an existing stream.
            self.note(stream.cuda_stream, is_alive=True)
        return stream

    def note(self, handle: int, is_alive: bool) -> None:
        self._handles.pop(handle, None)
        if is_alive:
            self._handles[handle] = None
            if self._on_new is not None:
                self._on_new(handle)

    @contextlib.contextmanager
    def applying(self, action: Callable[[int], None]) -> Iterator[None]:
        """Call `action` on the latest streams now, and on each stream that the block makes."""
        for handle in list(self._handles)[-_MOST_RECENT:]:
            action(handle)
        with assigned(self, "_on_new", action):
            yield


def watch_timing_events(before: Callable[[], None]) -> None:
    """Call `before` ahead of making a CUDA event that can time, as every autotuner does."""

    def make_event(
        make: Any, cls: type, enable_timing: bool = False, *args: Any, **kwargs: Any
    ) -> Any:
        if enable_timing:
            before()
        return make(cls, enable_timing, *args, **kwargs)

    TIMING_EVENTS.wrap("torch.cuda:Event.__new__", make_event, "cls", "enable_timing")


def watch_compiles(compiling: Callable[[], contextlib.AbstractContextManager[object]]) -> None:
    """Have torch.compile's tracing and code generation run inside `compiling`."""

    @contextlib.contextmanager
    def around(
        install: Any, handler: Any, trigger: Any, *args: Any, **kwargs: Any
    ) -> Iterator[None]:
        # The other triggers are for autotuning and for recording graphs, which use the GPU.
        is_compile = trigger.name in ("DYNAMO", "LAZY_BACKWARD")
        with (
            compiling() if is_compile else contextlib.nullcontext(),
            install(handler, trigger, *args, **kwargs),
        ):
            yield

    target = "torch._dynamo.callback:CompilationCallbackHandler.install_callbacks"
    once_imported("torch._dynamo", lambda: COMPILES.wrap(target, around, "self", "trigger"))


class OperatorWatcher(TorchDispatchMode):
    """A mode that passes torch's own ops to `run_op`, also inside a custom op or an extension."""

    supports_higher_order_operators = True

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.has_seen_op = False

    def run_op(self, name: str, op: Any, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Any:
        return op(*args, **kwargs)

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """Keep torch from importing its compiler, which takes seconds."""
        return False

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        """Keep torch.compile working, so that the checked code is the timed code."""
        return True

    def __torch_dispatch__(
        self,
        func: Any,
        types: object,
        args: tuple[Any, ...] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        kwargs = kwargs or {}
        if not hasattr(func, "overloadpacket"):  # It is a higher-order operator, like torch.cond.
            return func(*args, **kwargs)
        if func.namespace in ("aten", "prim", "prims", "profiler"):
            self.has_seen_op = True
            return self.run_op(func.overloadpacket.__name__, func, args, kwargs)
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
        if not tensors or not all(map(is_plain, tensors)) or OPERATORS.why_broken:
            return func(*args, **kwargs)
        # torch switches a mode off while it handles an op, which would hide a custom op's body.
        keys = torch._C.DispatchKey
        key = keys.CUDA if any(tensor.is_cuda for tensor in tensors) else keys.CPU
        with self:
            return func.redispatch(torch._C.DispatchKeySet(key), *args, **kwargs)


def verify_operator_watcher() -> None:
    """Note in `OPERATORS` whatever this torch lacks for an `OperatorWatcher` to see every op."""
    needed = ("_should_skip_dynamo", "ignore_compile_internals")
    for name in () if OPERATORS.is_before(2, 11) else needed:
        OPERATORS.find(f"torch.utils._python_dispatch:TorchDispatchMode.{name}")
    OPERATORS.find("torch._ops:OpOverload.redispatch")
    watcher = OperatorWatcher()
    with watcher:
        torch.empty(1, device="cpu")
    if not watcher.has_seen_op:
        OPERATORS.note_fault("does not show its ops to a dispatch mode")


def keep_compiled_code_from_watchers() -> None:
    """Have torch before 2.11 run a compiled function eagerly for just the calls that are watched.

    It would otherwise do so for good after a few such calls, and the eager code would be timed.
    """

    def choose_callback(from_stance: Any, callback: Any) -> Any:
        modes = torch.utils._python_dispatch._get_current_dispatch_mode_stack()
        if callback and any(isinstance(mode, OperatorWatcher) for mode in modes):
            COMPILED_CODE.note_fault("runs it eagerly in the checked calls")
            return None
        return from_stance(callback)

    if COMPILED_CODE.is_before(2, 11):
        target = "torch._dynamo.eval_frame:_callback_from_stance"
        once_imported("torch._dynamo", lambda: COMPILED_CODE.wrap(target, choose_callback))


def without_compiling() -> contextlib.AbstractContextManager[object]:
    """Run compiled functions eagerly in a block, which spares their limit on recompiling."""
    if "torch._dynamo" not in sys.modules:
        return contextlib.nullcontext()
    eager: contextlib.AbstractContextManager[object] = torch.compiler.set_stance("force_eager")
    return eager


def with_room_to_recompile() -> contextlib.AbstractContextManager[object]:
    """Lift torch.compile's limit in a block. From the ninth shape on it would run eagerly."""
    if (dynamo := sys.modules.get("torch._dynamo")) is None:
        return contextlib.nullcontext()
    lifted: contextlib.AbstractContextManager[object] = dynamo.config.patch(
        recompile_limit=_MOST_COMPILES, accumulated_recompile_limit=_MOST_COMPILES
    )
    return lifted


def returns_alias(op: Any) -> bool:
    """Return whether an op's schema says that its result is a view of an argument."""
    return op._schema.returns[0].alias_info is not None


def write_count(tensor: torch.Tensor) -> int | None:
    """Return how often torch has written to a tensor, or None if it does not count."""
    return None if tensor.is_inference() else tensor._version
