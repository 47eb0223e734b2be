"""The hooks of the process that runs kernel tests: the worker, or pytest with no isolation.

They hold the device's lock, skip a test that needs a GPU and has none, and attach each test's cases
and fault to its reports.
"""

import contextlib
import math
import sys
import time
from collections.abc import Callable, Generator, Iterator
from typing import Any, NoReturn

import pytest

from pytest_kernopt.backends.device import still_works, synchronize
from pytest_kernopt.backends.torch.cuda_on_cpu import CudaOnCpu, why_it_needs_a_gpu
from pytest_kernopt.core import errors
from pytest_kernopt.core.records import CaseRecord
from pytest_kernopt.core.settings import VariationPlan
from pytest_kernopt.harness.case import Conditions
from pytest_kernopt.harness.checks import built_in_checks
from pytest_kernopt.harness.runtime import Runtime
from pytest_kernopt.plugin import benchmarks, markers, reports
from pytest_kernopt.plugin.configuration import settings_of
from pytest_kernopt.plugin.extensions import checks_of
from pytest_kernopt.plugin.options import is_kernel_test
from pytest_kernopt.plugin.worker.cases import Cases
from pytest_kernopt.plugin.worker.protocol import Rerun
from pytest_kernopt.runs.tables import STRICT, strict_gaps

# Triton's interpreter may plan on this much of a deadline, since its estimate may be off.
_SHARE_OF_DEADLINE = 0.8


class WithoutGpu:
    """What one test does in place of using a GPU. On a GPU that Triton compiles for, it is idle."""

    def __init__(self, item: pytest.Item, runtime: Runtime, timeout_s: float | None) -> None:
        self.why_not_run: str | None = None
        self.cuda_on_cpu = CudaOnCpu()
        self._item = item
        self._device = runtime.device
        allowed_s = math.inf if timeout_s is None else _SHARE_OF_DEADLINE * timeout_s
        runtime.interpreter.deadline = time.monotonic() + allowed_s

    def emulating_cuda(self) -> contextlib.AbstractContextManager[None]:
        return self.cuda_on_cpu.active() if self._device.kind == "cpu" else contextlib.nullcontext()

    @contextlib.contextmanager
    def skipping(self) -> Iterator[None]:
        """Turn an exception that shows the need for a GPU into a skip."""
        try:
            yield
        except (errors.NeedsGpu, Exception) as error:
            if isinstance(error, errors.NeedsGpu):
                self.why_not_run = str(error)
            elif self._device.kind == "cpu":
                self.why_not_run = why_it_needs_a_gpu(
                    error, self._item.path, self.cuda_on_cpu.poses_as_gpu
                )
            if self.why_not_run is None:
                raise
            # The traceback gives the skip its place in the user's code.
            raise self._outcome(self.why_not_run).with_traceback(error.__traceback__) from None

    def skip(self, reason: str) -> NoReturn:
        raise self._outcome(reason)

    def _outcome(self, reason: str) -> BaseException:
        """Return the exception that skips the test, or fails it under --kernopt-require-gpu."""
        if (why := self._device.why_not_on_gpu) and settings_of(self._item.config).require_gpu:
            return errors.SetupError(f"--kernopt-require-gpu is given, and {why}: {reason}")
        return pytest.skip.Exception(reason)


class Execution:
    """The plugin that runs kernel tests on a device. The worker sets its attributes for a test."""

    def __init__(self, runtime: Runtime, why_not_timed: str | None, is_worker: bool) -> None:
        built_in_checks()  # Some note how things stand before any of the project's code runs.
        self.rerun: Rerun | None = None
        self.timeout_s: float | None = None
        self.exchange: Callable[[object], object] = lambda message: None
        self.plan_variations: Callable[[pytest.Item], VariationPlan] = lambda item: VariationPlan()
        self._runtime = runtime
        self._why_not_timed = why_not_timed
        self._is_worker = is_worker
        self._cases: Cases | None = None

    def records(self) -> tuple[CaseRecord, ...]:
        return tuple(self._cases.records()) if self._cases else ()

    def cases(self, item: pytest.Item) -> Cases:
        """Make the `Cases` of the test that is being set up."""
        settings, shape = settings_of(item.config), markers.shape_param(item)
        conditions = Conditions(
            runtime=self._runtime,
            tolerance=settings.tolerance,
            checks=checks_of(item, settings),
            switches=settings.checks,
            sampling=benchmarks.sampling_for(item, settings),
            why_not_timed=self._why_not_timed,
            skip=self._without_gpu.skip,
            on_benchmark_shape=shape is not None and shape.is_benchmark,
            wants_profile=markers.wants_profile(item),
            variations=self.plan_variations(item),
            mode=settings.mode,
            compiles=settings.compile,
        )
        cuda_on_cpu = self._without_gpu.cuda_on_cpu
        self._cases = Cases(item, conditions, self.rerun, cuda_on_cpu, self.exchange)
        return self._cases

    # It comes first, so that pytest-timeout does not count the wait.
    @pytest.hookimpl(wrapper=True, tryfirst=True, specname="pytest_runtest_protocol")
    def pytest_runtest_protocol_in_turn(self, item: pytest.Item) -> Generator[None, object, object]:
        if not is_kernel_test(item):
            return (yield)
        try:
            with self._runtime.access.testing():
                if "benchmark" in getattr(item, "fixturenames", ()):
                    self._runtime.access.keep_alone()  # It times by the host's clock.
                return (yield)
        except errors.SetupError as error:
            pytest.exit(f"kernopt: {error}", pytest.ExitCode.USAGE_ERROR)

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_runtest_protocol(self, item: pytest.Item) -> Generator[None, object, object]:
        if not is_kernel_test(item):
            return (yield)
        self._without_gpu = WithoutGpu(item, self._runtime, self.timeout_s)
        with self._without_gpu.emulating_cuda():
            return (yield)

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_runtest_setup(self, item: pytest.Item) -> Generator[None]:
        if not is_kernel_test(item):
            return (yield)
        with self._without_gpu.skipping():
            yield

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_runtest_call(self, item: pytest.Item) -> Generator[None]:
        if not is_kernel_test(item):
            return (yield)
        with self._without_gpu.skipping():
            yield
        self._wait_for_device()

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_runtest_teardown(self, item: pytest.Item) -> Generator[None]:
        if not is_kernel_test(item):
            return (yield)
        worked = still_works(self._runtime.device)
        yield
        if worked:
            self._wait_for_device()
        elif not self._is_worker:
            item.session.shouldfail = "a kernel ruined the CUDA context, and there is no isolation"

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(
        self, item: pytest.Item, call: pytest.CallInfo[Any]
    ) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        if call.excinfo is not None and is_kernel_test(item):
            _hide_our_frames()
        report = yield
        if not is_kernel_test(item):
            return report
        cases, fault = self.records(), None
        is_strict = settings_of(item.config).strict and self.rerun is None
        if is_strict and call.when == "call" and report.passed and (gaps := strict_gaps(cases)):
            report = reports.failed_instead(item, report, "\n".join([STRICT, *gaps]), None)
            reports.attach(report, reports.Attachment(is_kernel_right=True))
            return report
        if report.failed and call.excinfo is not None:
            fault = reports.fault_of(call.excinfo.value)
            ran_candidate = any(case.called for case in cases)
            if call.when == "setup" and not ran_candidate and settings_of(item.config).kernel:
                fault = "setup"  # A broken fixture is no verdict on the kernel.
            full_trace = item.config.getoption("fulltrace", False)
            if isinstance(call.excinfo.value, errors.KernoptError) and not full_trace:
                reports.show_message_only(report, call.excinfo)
        if call.when == "teardown":
            places = tuple(self._cases.places) if self._cases else ()
            self._cases = None
            rows = tuple(benchmarks.take_rows(item.config)) if self._is_worker else ()
            why_not_run = self._without_gpu.why_not_run
            attachment = reports.Attachment(fault, cases, rows, why_not_run, places=places)
        else:
            is_stray = call.excinfo is not None and call.excinfo.errisinstance(errors.StrayAccess)
            attachment = reports.Attachment(fault, is_stray_access=is_stray)
        reports.attach(report, attachment)
        return report

    def _wait_for_device(self) -> None:
        """Wait, so that a launch that nobody waited for fails its own test and not the next."""
        try:
            synchronize(self._runtime.device)
        except errors.DeviceFault as fault:
            raise errors.CandidateError(
                f"a launch that the test did not wait for faulted: {fault}"
            ) from fault


def _hide_our_frames() -> None:
    """Have tracebacks, skip locations and --pdb show the user's code. --full-trace shows ours."""
    for name, module in list(sys.modules.items()):
        if name.startswith("pytest_kernopt.") and not name.endswith(".builtin_tests"):
            vars(module)["__tracebackhide__"] = True
