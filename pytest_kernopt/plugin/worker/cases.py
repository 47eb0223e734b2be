"""Makes the cases of one test, for the `kernel`, `reference` and `kernopt` fixtures.

When a test runs again under a tool or for paired timing, its cases are of another class. The one
that is timed in turns with an earlier commit's process is defined here.
"""

import contextlib
import dataclasses
import functools
import itertools
import statistics
import sys
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from types import FrameType
from typing import Any, get_args

import pytest
import torch

from pytest_kernopt.backends.device import seed_torch, synchronize
from pytest_kernopt.backends.torch import memory
from pytest_kernopt.backends.torch.cuda_on_cpu import CudaOnCpu
from pytest_kernopt.backends.triton.kernels import file_of_launch
from pytest_kernopt.core.errors import SetupError
from pytest_kernopt.core.introspection import file_of_module, is_users, place_of
from pytest_kernopt.core.records import CaseRecord, Mode, plain_value
from pytest_kernopt.core.settings import DEFAULT_SEED, Allowance, OtherVersion, Tolerance
from pytest_kernopt.harness.case import Case, Comparison, Conditions, records_of
from pytest_kernopt.harness.performance.baselines import checked_baselines
from pytest_kernopt.harness.performance.work import checked_count
from pytest_kernopt.harness.rerun import PairedCase, PairedVersion, RepeatedCase
from pytest_kernopt.harness.result import Result
from pytest_kernopt.harness.spec import CaseSpec, Inputs
from pytest_kernopt.harness.timing.measure import Action, Workload
from pytest_kernopt.plugin import markers
from pytest_kernopt.plugin.configuration import settings_of
from pytest_kernopt.plugin.extensions import formats_of
from pytest_kernopt.plugin.worker import protocol
from pytest_kernopt.problems import shapes
from pytest_kernopt.problems.format import detect
from pytest_kernopt.problems.request import Reference, Request
from pytest_kernopt.profiling.cases import ProfiledCase, SanitizedCase
from pytest_kernopt.profiling.ncu.tool import range_name
from pytest_kernopt.runs.gate.checkout import FilesUsed
from pytest_kernopt.runs.gate.extensions import loaded_libraries
from pytest_kernopt.runs.history.layout import autotune_choices_of
from pytest_kernopt.runs.tuning.space import narrowing_of

# Such a function sends a message to the controller, and returns the controller's next one.
Exchange = Callable[[object], object]

_RANGES = itertools.count()


class CommitPairedCase(RepeatedCase):
    """A case that takes samples when the controller asks, in turns with another process's.

    The current version has passed its checks, as `earlier` records. The commit's is not checked.
    """

    def __init__(
        self,
        title: str,
        earlier: Sequence[CaseRecord],
        load: Callable[[], CaseSpec],
        conditions: Conditions,
        exchange: Exchange,
    ) -> None:
        super().__init__(title, earlier, load, conditions)
        self._exchange = exchange

    def benchmark(self, mode: Mode | None = None) -> Result:
        mode = self._mode(mode)
        request = self._exchange_unlocked(
            protocol.AtBenchmark(self._earlier.replace(mode=mode).key)
        )
        if isinstance(request, protocol.WarmUp):
            with self._reporting():
                version = self._version(self._reference, mode)
                warm = self._warm_up(version, request.choices)
                with self._runtime.access.lock.released():
                    self._take_turns(version, warm)
        return self._result_in(mode)

    def _take_turns(self, version: PairedVersion, reply: object) -> None:
        """Send `reply`, then take samples for as long as the controller asks for them."""
        while isinstance(request := self._exchange(reply), protocol.TakeSamples):
            try:
                reply = protocol.SamplesTaken(self._median_us(version, request.count))
            except BaseException as error:
                self._exchange(protocol.SamplingFailed(f"{type(error).__name__}: {error}"))
                raise

    def _exchange_unlocked(self, message: object) -> object:
        synchronize(self._runtime.device)
        with self._runtime.access.lock.released():
            return self._exchange(message)

    def _warm_up(self, version: PairedVersion, choices: dict[str, str]) -> protocol.WarmedUp:
        with self._runtime.autotuners.sharing(choices) as chosen:
            version.warm_up({})
        functions, kernels = _files_run_by(version)
        timer, self._plan = self._runtime.timer, version.planned()
        self._median_us(version, 1)  # What the timer sets up must not fall outside this turn.
        tensors = self._reference.first.arguments.tensors.values()
        inputs = ", ".join(f"{tensor.dtype}{list(tensor.shape)}" for tensor in tensors)
        files = filter(None, map(file_of_module, list(sys.modules.values())))
        imported = frozenset(filter(is_users, files))
        used = FilesUsed(functions, kernels, imported, loaded_libraries())
        return protocol.WarmedUp(
            chosen, timer.name, inputs.replace("torch.", ""), used, version.peak_bytes()
        )

    def _median_us(self, version: PairedVersion, count: int) -> float:
        ready: list[Action] = []
        with contextlib.ExitStack() as turn:

            def prepare() -> None:
                turn.close()
                ready[:] = [turn.enter_context(version.ready())]

            work = Workload(lambda: ready[0](), prepare, plan=self._plan)
            samples = self._runtime.timer.sample(work, count, version.host_us)
        synchronize(self._runtime.device)
        return statistics.median(sample.duration_us for sample in samples)


def _files_run_by(version: PairedVersion) -> tuple[frozenset[str], frozenset[str]]:
    """Call the candidate, and return the files of the functions and Triton kernels that ran."""
    functions, kernels = set(), set()

    def note(frame: FrameType, event: str, argument: object) -> None:
        if event == "call":
            functions.add(frame.f_code.co_filename)
            if kernel := file_of_launch(frame):
                kernels.add(kernel)

    before = sys.getprofile()
    with version.ready() as call:
        sys.setprofile(note)
        try:
            call()
        finally:
            sys.setprofile(before)
    return frozenset(functions), frozenset(kernels)


@dataclasses.dataclass
class Cases:
    """The cases of one test. Making this seeds torch for the test."""

    item: pytest.Item
    conditions: Conditions
    rerun: protocol.Rerun | None
    cuda_on_cpu: CudaOnCpu
    exchange: Exchange

    def __post_init__(self) -> None:
        self.runtime = self.conditions.runtime
        self.settings = settings_of(self.item.config)
        self.seed = DEFAULT_SEED if self.settings.seed is None else self.settings.seed
        self.places: list[str] = []
        self._cases: list[Case] = []
        memory.free_garbage(self.runtime.device.kind)
        seed_torch(self.seed)  # The command that reproduces a failure must see the same inputs.

    def records(self) -> list[CaseRecord]:
        return [record for case in self._cases for record in records_of(case)]

    def kernel(self, shape: Any) -> Case:
        """Return the `kernel` fixture's case on this shape."""
        binding = markers.bind(self.item)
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
        dims = self._with_seed(shape)
        self._narrow_autotuners(candidate)
        checks, _ = self.conditions.checks_on(self.conditions.switches)
        request = Request(self.runtime, self.settings, checks, candidate, binding.problem, dims)
        load = functools.partial(request.spec, binding.detected.format)
        self.cuda_on_cpu.poses_as_gpu = True
        return self.add(f"{candidate.name} on {shapes.labels([dims])[0]}", None, load, request)

    def reference(self) -> Reference:
        binding = markers.bind(self.item)
        if binding.problem.reference is None:
            raise SetupError(
                "the `reference` fixture has no reference. Put a reference.py beside the kernel, "
                'or name one with @pytest.mark.kernel(..., ref="FILE.py") or --ref.'
            )
        shape = self._with_seed(markers.shape_param(self.item) or {})
        return Reference(self.runtime, binding.problem, binding.detected.format, shape)

    def add(
        self,
        title: str,
        name: str | None,
        load: Callable[[], CaseSpec],
        request: Request | None = None,
    ) -> Case:
        """Make the test's next case, of the class that this run of the test calls for."""
        index = len(self._cases)
        name = name or (str(index + 1) if index else "")
        if any(record.name == name for record in self.records()):
            raise SetupError(f"this test already has a case named {name!r}. Choose another name.")
        rerun, conditions = self.rerun, self.conditions
        case: Case
        if rerun is None:
            shape = request.shape if request else None
            dims = plain_value(dict(shape or markers.shape_param(self.item) or {}))
            if self.settings.under_ncu:
                choices, why = autotune_choices_of(self.settings.kernel), conditions.why_not_timed
                record = CaseRecord(name, dims, why_not_timed=why, autotune_choices=choices)
                ranges = {mode: range_name(next(_RANGES)) for mode in get_args(Mode)}
                case = ProfiledCase(title, [record], load, conditions, ranges)
            else:
                case = Case(title, CaseRecord(name, dims), load, conditions)
        elif rerun.purpose == "commit":  # A commit's test may have other cases than it has now.
            named = [old for old in rerun.cases if old.name == name] or [CaseRecord(name)]
            case = CommitPairedCase(title, named, load, conditions, self.exchange)
        elif not (earlier := rerun.records_of(index)):
            raise SetupError("the test made more cases when it ran again. Make it repeatable.")
        elif rerun.purpose == "paired":
            loads: dict[OtherVersion, Callable[[], CaseSpec]] = {}
            if request:
                for other in rerun.other_versions:
                    loads[other] = functools.partial(self._load_other, request, other)
            case = PairedCase(title, earlier, load, conditions, loads)
        else:
            kind = ProfiledCase if rerun.purpose == "ncu" else SanitizedCase
            labels = {old.mode: rerun.labels[old.key] for old in earlier}
            case = kind(title, earlier, load, conditions, labels)
        self._cases.append(case)
        return case

    def _narrow_autotuners(self, candidate: Path) -> None:
        if narrowing := narrowing_of(candidate):
            self.runtime.autotuners.narrow(*narrowing)

    def _with_seed(self, shape: Mapping[str, Any]) -> dict[str, Any]:
        return dict(shape) if self.settings.seed is None else {**shape, "seed": self.seed}

    def _load_other(self, request: Request, other: OtherVersion) -> CaseSpec:
        self._narrow_autotuners(other.path)
        formats = formats_of(self.item, request.settings)
        settings = dataclasses.replace(request.settings, build=other.build)
        request = dataclasses.replace(request, settings=settings, candidate=other.path)
        return request.spec(detect(formats, other.path, request.problem.reference).format)


class Kernopt:
    """The `kernopt` fixture, which makes cases of functions that a project already has."""

    def __init__(self, cases: Cases) -> None:
        self._cases = cases

    @property
    def device(self) -> torch.device:
        """The device to make tensors on: the GPU, or the CPU if there is none."""
        return torch.device(self._cases.runtime.device.kind)

    def case(
        self,
        candidate: Callable[..., Any],
        reference: Callable[..., Any] | None = None,
        *,
        inputs: Callable[[], Any],
        atol: Allowance = None,
        rtol: Allowance = None,
        compare: Comparison | Mapping[str, Comparison] | None = None,
        name: str | None = None,
        baselines: Mapping[str, Callable[..., Any]] | None = None,
        flops: float | None = None,
        bytes: float | None = None,
    ) -> Case:
        """Make a case from two functions.

        Args:
            candidate: The function under test.
            reference: The trusted function that the candidate must match, if there is one.
            inputs: A function that returns the arguments, as a tuple, a list or a single one. It
                is called again after other seeds, so it should draw new values each time.
            atol: The absolute tolerance, in place of the default, or a dict of them by output.
            rtol: The relative tolerance, in the same forms.
            compare: A function of `(actual, expected, *inputs)` that asserts or returns False if
                a result is wrong. It takes the place of the tolerance. A dict can have one for
                "output" and for each gradient.
            name: The name that tells this case from the test's others in tables.
            baselines: Other implementations by name, which `benchmark()` checks and times in
                turns with the candidate.
            flops: The floating-point operations of one call, in place of those that are counted
                on the reference.
            bytes: The bytes that one call must move, in place of those of its tensors.

        Returns:
            The case, which can be called, checked and timed.

        Raises:
            SetupError: An argument is not valid, or the test already has a case of this name.
        """
        if not callable(candidate) or not (reference is None or callable(reference)):
            raise SetupError("kernopt.case takes the two functions themselves, not their results.")
        if not callable(inputs):
            raise SetupError("`inputs` must be a function, as in inputs=lambda: (x, y).")

        tolerance = Tolerance.checked(atol, rtol)

        def make_inputs(number: int) -> Inputs:
            if number:
                seed_torch(self._cases.seed + number)
            return Inputs.of(inputs())

        spec = CaseSpec.of_functions(candidate, reference, make_inputs, tolerance, compare)
        spec = dataclasses.replace(
            spec,
            baselines={} if baselines is None else checked_baselines(baselines),
            flops=None if flops is None else checked_count("flops", flops),
            bytes=None if bytes is None else checked_count("bytes", bytes),
        )
        if place := place_of(candidate):
            self._cases.places.append(place)
        name = None if name is None else str(name)
        title = name or getattr(candidate, "__name__", "the candidate")
        return self._cases.add(title, name, lambda: spec)
