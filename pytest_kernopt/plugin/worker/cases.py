"""The cases of one test, behind the `kernel`, `reference` and `kernopt` fixtures.

A case that takes its samples when the controller says, in turns with another process's.
"""

import contextlib
import dataclasses
import functools
import itertools
import statistics
import sys
from collections.abc import Callable, Mapping
from types import FrameType
from typing import Any

import pytest
import torch

from pytest_kernopt.backends.device import seed_torch, synchronize
from pytest_kernopt.backends.torch import memory
from pytest_kernopt.backends.torch.cuda_on_cpu import CudaOnCpu
from pytest_kernopt.backends.triton.kernels import file_of_launch
from pytest_kernopt.core.errors import SetupError
from pytest_kernopt.core.introspection import file_of_module, is_users, place_of
from pytest_kernopt.core.records import CaseRecord, plain_value
from pytest_kernopt.core.settings import DEFAULT_SEED, OtherVersion, Tolerance
from pytest_kernopt.harness.case import Case, Conditions, record_of
from pytest_kernopt.harness.rerun import PairedCase, PairedVersion, RepeatedCase
from pytest_kernopt.harness.result import Result
from pytest_kernopt.harness.spec import CaseSpec, Inputs
from pytest_kernopt.harness.timing.measure import Call, Workload
from pytest_kernopt.plugin import markers
from pytest_kernopt.plugin.configuration import settings_of
from pytest_kernopt.plugin.extensions import formats_of
from pytest_kernopt.plugin.worker import protocol
from pytest_kernopt.plugin.worker.protocol import Capture
from pytest_kernopt.problems import shapes
from pytest_kernopt.problems.format import detect
from pytest_kernopt.problems.request import Reference, Request
from pytest_kernopt.profiling.cases import ProfiledCase, SanitizedCase
from pytest_kernopt.profiling.ncu.tool import range_name
from pytest_kernopt.runs.gate.checkout import FilesUsed
from pytest_kernopt.runs.history.layout import autotune_choices_of

# Says something to the controller, and returns what that says next.
Exchange = Callable[[object], object]

_RANGES = itertools.count()


class CommitPairedCase(RepeatedCase):
    """Today's has passed its checks, as `earlier` records. The commit's is not checked."""

    def __init__(
        self,
        title: str,
        earlier: CaseRecord,
        load: Callable[[], CaseSpec],
        conditions: Conditions,
        exchange: Exchange,
    ) -> None:
        super().__init__(title, earlier, load, conditions)
        self._exchange = exchange

    def benchmark(self) -> Result:
        if isinstance(asked := self._say(protocol.Arrived(self._earlier.name)), protocol.WarmUp):
            with self._reporting():
                side = PairedVersion(self._reference, self._earlier_checks(), None)
                warm = self._warm_up(side, asked.choices)
                with self._runtime.access.lock.released():
                    self._take_turns(side, warm)
        return Result(self._earlier, self._conditions.skip)

    def _take_turns(self, side: PairedVersion, reply: object) -> None:
        while isinstance(asked := self._exchange(reply), protocol.Take):
            try:
                reply = protocol.Taken(self._median_us(side, asked.count))
            except BaseException as error:
                self._exchange(protocol.Failed(f"{type(error).__name__}: {error}"))
                raise

    def _say(self, message: object) -> object:
        synchronize(self._runtime.device)
        with self._runtime.access.lock.released():
            return self._exchange(message)

    def _warm_up(self, side: PairedVersion, choices: dict[str, str]) -> protocol.Warm:
        with self._runtime.autotuners.sharing(choices) as chosen:
            side.warm_up({})
        functions, kernels = _files_run_by(side)
        timer = self._runtime.timer
        self._median_us(side, 1)  # What the timer sets up must not fall outside this turn.
        tensors = self._reference.first.arguments.tensors.values()
        inputs = ", ".join(f"{each.dtype}{list(each.shape)}" for each in tensors)
        files = filter(None, map(file_of_module, list(sys.modules.values())))
        imported = frozenset(filter(is_users, files))
        return protocol.Warm(
            chosen,
            timer.name,
            inputs.replace("torch.", ""),
            FilesUsed(functions, kernels, imported),
        )

    def _median_us(self, side: PairedVersion, count: int) -> float:
        ready: list[Call] = []
        with contextlib.ExitStack() as turn:

            def prepare() -> None:
                turn.close()
                ready[:] = [turn.enter_context(side.ready())]

            work = Workload(lambda: ready[0](), prepare)
            samples = self._runtime.timer.sample(work, count, side.host_us)
        synchronize(self._runtime.device)
        return statistics.median(each.duration_us for each in samples)


def _files_run_by(side: PairedVersion) -> tuple[frozenset[str], frozenset[str]]:
    functions, kernels = set(), set()

    def note(frame: FrameType, event: str, argument: object) -> None:
        if event == "call":
            functions.add(frame.f_code.co_filename)
            if kernel := file_of_launch(frame):
                kernels.add(kernel)

    with side.ready() as call:
        before = sys.getprofile()
        sys.setprofile(note)
        try:
            call()
        finally:
            sys.setprofile(before)
    return frozenset(functions), frozenset(kernels)


class Cases:
    def __init__(
        self,
        item: pytest.Item,
        conditions: Conditions,
        capture: Capture | None,
        cuda_on_cpu: CudaOnCpu,
        exchange: Exchange,
    ) -> None:
        self.runtime = conditions.runtime
        self.places: list[str] = []
        self._item = item
        self._conditions = conditions
        self._capture = capture
        self._cuda_on_cpu = cuda_on_cpu
        self._exchange = exchange
        self._cases: list[Case] = []
        self._seed = settings_of(item.config).seed
        memory.free_garbage(self.runtime.device.kind)
        self.seed = DEFAULT_SEED if self._seed is None else self._seed
        seed_torch(self.seed)  # So that the command to reproduce it sees the inputs that failed.

    def records(self) -> list[CaseRecord]:
        return [record_of(case) for case in self._cases]

    def kernel(self, shape: Any) -> Case:
        binding = markers.bind(self._item)
        if (candidate := binding.candidate) is None:
            raise SetupError(
                'the `kernel` fixture has no candidate. Add @pytest.mark.kernel("FILE.py") '
                "to the test, or pass --kernel=FILE.py."
            )
        if not isinstance(shape, Mapping):
            raise SetupError(
                f"the `kernel` fixture needs `shape` to be a dict of dimensions, not {shape!r}. "
                "Rename this project's own `shape`, or make it a dict."
            )
        dims = dict(shape) if self._seed is None else {**shape, "seed": self._seed}
        settings = settings_of(self._item.config)
        checks, _ = self._conditions.checks_on(self._conditions.switches)
        request = Request(self.runtime, settings, checks, candidate, binding.problem, dims)
        load = functools.partial(request.spec, binding.detected.format)
        self._cuda_on_cpu.poses_as_gpu = True
        return self.add(f"{candidate.name} on {shapes.labels([dims])[0]}", None, load, request)

    def reference(self) -> Reference:
        binding = markers.bind(self._item)
        if binding.problem.reference is None:
            raise SetupError(
                "the `reference` fixture has no reference. Put a reference.py beside the kernel, "
                'or name one with @pytest.mark.kernel(..., ref="FILE.py") or --ref.'
            )
        shape = dict(markers.shape_param(self._item) or {})
        if self._seed is not None:
            shape["seed"] = self._seed
        return Reference(self.runtime, binding.problem, binding.detected.format, shape)

    def add(
        self,
        title: str,
        name: str | None,
        load: Callable[[], CaseSpec],
        request: Request | None = None,
    ) -> Case:
        index = len(self._cases)
        name = name or (str(index + 1) if index else "")
        if any(record.name == name for record in self.records()):
            raise SetupError(f"this test already has a case named {name!r}. Choose another name.")
        capture, conditions = self._capture, self._conditions
        case: Case
        if capture is None:
            shape = request.shape if request else None
            dims = plain_value(dict(shape or markers.shape_param(self._item) or {}))
            if (settings := settings_of(self._item.config)).under_ncu:
                choices, why = autotune_choices_of(settings.kernel), conditions.why_not_timed
                record = CaseRecord(name, dims, why_not_timed=why, autotune_choices=choices)
                case = ProfiledCase(title, record, load, conditions, range_name(next(_RANGES)))
            else:
                case = Case(title, CaseRecord(name, dims), load, conditions)
        elif capture.tool == "commit":  # A commit's test may have other cases than today's.
            earlier = next((each for each in capture.cases if each.name == name), CaseRecord(name))
            case = CommitPairedCase(title, earlier, load, conditions, self._exchange)
        elif index >= len(capture.cases):
            raise SetupError("the test made more cases when it ran again. Make it repeatable.")
        elif capture.tool == "paired":
            loads = (
                {r: functools.partial(self._load_other, request, r) for r in capture.other_versions}
                if request
                else {}
            )
            case = PairedCase(title, capture.cases[index], load, conditions, loads)
        else:
            kind = ProfiledCase if capture.tool == "ncu" else SanitizedCase
            case = kind(title, capture.cases[index], load, conditions, capture.labels[index])
        self._cases.append(case)
        return case

    def _load_other(self, request: Request, other: OtherVersion) -> CaseSpec:
        formats = formats_of(self._item, request.settings.home)
        settings = dataclasses.replace(request.settings, build=other.build)
        request = dataclasses.replace(request, settings=settings, candidate=other.path)
        return request.spec(detect(formats, other.path, request.problem.reference).format)


class Kernopt:
    """The `kernopt` fixture."""

    def __init__(self, cases: Cases) -> None:
        self._cases = cases

    @property
    def device(self) -> torch.device:
        """Where to make tensors: the GPU, or the CPU if there is none."""
        return torch.device(self._cases.runtime.device.kind)

    def case(
        self,
        candidate: Callable[..., Any],
        reference: Callable[..., Any] | None = None,
        *,
        inputs: Callable[[], Any],
        atol: float | None = None,
        rtol: float | None = None,
        name: str | None = None,
    ) -> Case:
        """A case from two functions. `inputs` returns their arguments: a tuple, or a single one."""
        if not callable(candidate) or not (reference is None or callable(reference)):
            raise SetupError("kernopt.case takes the two functions themselves, not their results.")
        if not callable(inputs):
            raise SetupError("`inputs` must be a function, as in inputs=lambda: (x, y).")

        tolerance = Tolerance.checked(atol, rtol)

        def make_inputs(number: int) -> Inputs:
            if number:
                seed_torch(self._cases.seed + number)
            return Inputs.of(inputs())

        spec = CaseSpec(
            *(candidate, reference, make_inputs, tolerance),
            candidate_model=candidate if isinstance(candidate, torch.nn.Module) else None,
            may_share_inputs=True,
        )
        self._cases.places += filter(None, [place_of(candidate)])
        title = name or getattr(candidate, "__name__", "the candidate")
        return self._cases.add(title, name, lambda: spec)
