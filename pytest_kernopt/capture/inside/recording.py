"""Counting a target's calls by kind, and saving a few of each as they happen.

All goes to files at once, the counts through a mapped one, so that a crash loses nothing.
"""

import contextlib
import math
import mmap
import os
import sys
import threading
from collections.abc import Hashable
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file

from pytest_kernopt.backends.device import is_capturing
from pytest_kernopt.backends.torch.operators import definer_of
from pytest_kernopt.capture import plan as plans
from pytest_kernopt.capture.inside import signatures
from pytest_kernopt.capture.inside.targets import MAIN, Handler, Intercepted
from pytest_kernopt.capture.plan import MOST_KINDS, Origin, Plan, Recorded
from pytest_kernopt.core import cache, files
from pytest_kernopt.core.introspection import file_of_module, is_users
from pytest_kernopt.harness.tensors.bits import nbytes_without_repeats
from pytest_kernopt.problems.captured import tensors
from pytest_kernopt.problems.captured.calls import CapturedCall, Sample
from pytest_kernopt.problems.captured.values import Encoder, NotStorable

# A first call often has a model's initial values, so a later one is saved too.
_LATER_CALL = 16
# A safetensors file's header takes less than this for each tensor, besides its name.
_HEADER_BYTES = 256


def handler_for(plan: Plan) -> Handler:
    return _Recorder(plan)


class _Recorder:
    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self._counts: memoryview | None = None
        self._lock = threading.Lock()
        os.register_at_fork(after_in_child=self._forget)

    def _forget(self) -> None:
        self._counts, self._lock = None, threading.Lock()

    def _begin(self) -> memoryview:
        with self._lock:
            return self._counts or self._new_counts()

    def _new_counts(self) -> memoryview:
        self._slots: dict[Hashable, int] = {}
        # Each kind is saved next at this count. The last slot is for all further kinds.
        self._due = [*[1.0] * MOST_KINDS, math.inf]
        self._has_sample: set[int] = set()
        self._notes: set[str] = set()
        path = self._plan.own_file(plans.COUNTS)
        path.write_bytes(bytes(8 * len(self._due)))
        with path.open("r+b") as file:
            counts = memoryview(mmap.mmap(file.fileno(), 0)).cast("q")
        self._counts = counts
        return counts

    def __call__(self, call: Intercepted) -> Any:
        counts = self._counts or self._begin()
        kind = signatures.kind_of(call)
        if (slot := self._slots.get(kind)) is None:
            with self._lock:
                slot = min(len(self._slots), MOST_KINDS)
                slot = self._slots.setdefault(kind, slot) if slot < MOST_KINDS else slot
        counts[slot] += 1
        if counts[slot] >= self._due[slot] and not is_capturing():
            with self._lock:
                self._due[slot] = (
                    math.inf if slot in self._has_sample else counts[slot] + _LATER_CALL - 1
                )
                try:
                    self._save(call, slot, kind)
                except Exception as error:  # The program must go on as it would without us.
                    self._due[slot] = math.inf
                    said = error if isinstance(error, NotStorable) else repr(error)
                    self._note(f"some calls were not recorded: {said}")
        return call.original(*call.args, **call.kwargs)

    def _note(self, text: str) -> None:
        if text not in self._notes:
            self._notes.add(text)
            with contextlib.suppress(OSError):
                plans.append(self._plan.own_file(plans.NOTES), text)

    def _save(self, call: Intercepted, slot: int, kind: Hashable) -> None:
        is_first, encoder, given = (
            slot not in self._has_sample,
            Encoder(),
            signatures.parameters(call),
        )
        names = [one.name for one in given if one.kind <= one.POSITIONAL_OR_KEYWORD]
        names += (f"input{place}" for place in range(len(names), len(call.args)))
        args = [encoder.encode(value, name) for name, value in zip(names, call.args, strict=False)]
        kwargs = {name: encoder.encode(value, name) for name, value in call.kwargs.items()}
        module = encoder.encode(call.module, "self") if is_first else None
        file = f"{os.getpid()}-{slot}-{'first' if is_first else 'later'}.safetensors"
        if not self._write_values(encoder, file, is_first):
            return
        for why in encoder.left_out:
            self._note(f"an attribute was left out, as {why}")
        device = "cuda" if any(one.is_cuda for one in encoder.tensors.values()) else "cpu"
        dtype = str(torch.get_autocast_dtype(device)).removeprefix("torch.")
        described = CapturedCall(
            label=next(iter(signatures.shapes_in(call.args, call.kwargs)), "no_tensor"),
            count=0,
            nbytes=sum(one.nbytes for one in encoder.tensors.values()),
            device=device,
            is_grad_enabled=torch.is_grad_enabled(),
            autocast=dtype if torch.is_autocast_enabled(device) else None,
            samples=[Sample(args, kwargs, file if self._path_of(file).exists() else None)],
            module=module,
        )
        if not self._has_sample:
            origin = _origin(call, given, self._module_of(call))
            plans.append(self._plan.own_file(plans.ORIGIN), origin)
        recorded = Recorded(slot, cache.digest(kind), described, sorted(encoder.names))
        plans.append(self._plan.own_file(plans.SAMPLES), recorded)
        self._has_sample.add(slot)

    def _module_of(self, call: Intercepted) -> str | None:
        """Return the module that the reference must import."""
        if call.home is not None:
            return call.home.__name__
        target = self._plan.target
        assert target is not None
        definer = definer_of(str(target.namespace), target.name)
        if definer in (None, MAIN):
            self._note(f"add the code or the import that defines {target} to reference.py")
            return None
        return definer

    def _path_of(self, file: str) -> Path:
        return Path(self._plan.values_folder, file)

    @torch.no_grad()
    def _write_values(self, encoder: Encoder, file: str, is_first: bool) -> bool:
        """Write the tensors that there is room for. Return False if it is not worth a sample."""
        sizes = {
            key: nbytes_without_repeats(one) + len(key) + _HEADER_BYTES
            for key, one in encoder.tensors.items()
        }
        # The limit is for all of the program's processes together.
        with files.lock(Path(self._plan.folder, "values")):
            used = sum(entry.stat().st_size for entry in os.scandir(self._plan.values_folder))
            room = self._plan.max_bytes - used
            if not is_first and used + sum(sizes.values()) > self._plan.max_bytes / 2:
                return False
            if sum(sizes.values()) > room:
                drawn = [
                    key for key, one in encoder.tensors.items() if tensors.can_be_drawn(key, one)
                ]
                while drawn and sum(sizes.values()) > room:
                    drawn.remove(key := max(drawn, key=sizes.__getitem__))
                    del sizes[key]
                    encoder.descriptions[key]["statistics"] = tensors.statistics_of(
                        encoder.tensors[key]
                    )
                if sum(sizes.values()) > room:
                    raise NotStorable("their indices and masks are past --max-size. Raise it")
                self._note("past --max-size, some tensors are drawn from their mean and deviation")
            if sizes:
                stored = {key: tensors.to_store(encoder.tensors[key]) for key in sizes}
                save_file(stored, self._path_of(file))
        return True


def _origin(call: Intercepted, given: list[Any], module: str | None) -> Origin:
    is_class = call.module is not None
    parameters, arguments = signatures.as_source(
        given, "original.forward" if is_class else "original"
    )
    used = [file_of_module(one) or "" for one in list(sys.modules.values())]
    paths = [
        path
        for path in dict.fromkeys(map(os.path.abspath, sys.path))
        if is_users(f"{path}/")
        and any(file.startswith(f"{path}/") and is_users(file) for file in used)
    ]
    script = file_of_module(sys.modules["__main__"])
    return Origin(module, script, is_class, parameters, arguments, paths)
