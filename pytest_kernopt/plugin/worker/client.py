"""The controller's conversation with one worker. The controller owns every deadline."""

from __future__ import annotations

import contextlib
import math
import signal
import time
from collections.abc import Iterator, Sequence
from typing import TypeVar

from pytest_kernopt.backends.lock import Waiting, lock_of
from pytest_kernopt.core.errors import SetupError
from pytest_kernopt.core.records import Device, Fault
from pytest_kernopt.plugin.worker import protocol
from pytest_kernopt.plugin.worker.crash import describe_exit, describe_stack
from pytest_kernopt.plugin.worker.process import WorkerExited, WorkerProcess

Reply = TypeVar("Reply")

_STOP_WAIT_S = 20.0
_MIN_START_WAIT_S = 120.0
# By the out-of-memory killer, a scheduler or a person: no verdict on the kernel.
_SENT_FROM_OUTSIDE = (-signal.SIGKILL, -signal.SIGTERM)


class WorkerLost(Exception):
    """The worker died or was stuck during a test."""

    def __init__(self, fault: Fault, message: str) -> None:
        super().__init__(message)
        self.fault = fault


class Worker:
    """`waiting` is entered while another process keeps the worker from its device."""

    def __init__(
        self,
        process: WorkerProcess,
        start: protocol.Start,
        build_timeout_s: float,
        waiting: Waiting,
    ) -> None:
        self._waiting = waiting
        self.usable = True
        self.process = process
        self._build_timeout_s = build_timeout_s
        self._device: Device | None = None
        self._collected: protocol.Collected | None = None
        self._idle = False
        process.send(start)

    def device(self) -> Device:
        if self._device is None:
            self._device = self._await(protocol.Ready, "starting").device
        return self._device

    def collect(self, files: Sequence[str]) -> protocol.Collected:
        if self._collected is None:
            self.device()
            self.process.send(protocol.Collect(tuple(files)))
            self._collected = self._await(protocol.Collected, "collecting the tests")
            self._idle = True
            self.process.take_output()  # The controller's own collection printed the same.
        return self._collected

    def run(self, request: protocol.RunTest | protocol.Build) -> Iterator[object]:
        """A test's reports and warnings, as they come. Building and waiting stop its clock."""
        self._idle = False
        self.process.send(request)
        left_s, stage = request.timeout_s, "test"
        while True:
            began = time.monotonic()
            try:
                limit_s = self._build_timeout_s if stage == "build" else left_s
                message = self._receive(stage, began + limit_s)
            except WorkerExited as exited:
                what = f"crashed: the worker process {describe_exit(exited.returncode)}"
                is_ours = (
                    self.process.stage() == "problem" or exited.returncode in _SENT_FROM_OUTSIDE
                )
                raise self._lost("setup" if is_ours else "crashed", what) from None
            except TimeoutError:
                stage = self.process.stage()
                self.process.request_stack()
                raise self._hung(stage, request.timeout_s) from None
            if stage not in protocol.OFF_THE_CLOCK:
                left_s -= time.monotonic() - began
            if isinstance(message, protocol.Entered):
                stage = message.stage
            elif isinstance(message, protocol.Refused):
                self.usable, self._idle = False, True
                raise WorkerLost("setup", message.reason)
            elif isinstance(message, protocol.Finished):
                self.usable, self._idle = message.device_works, True
                return
            else:
                yield message

    def finish(self, timeout_s: float = _STOP_WAIT_S) -> None:
        """Let an idle worker tear down its fixtures and exit."""
        if self._idle:
            self._idle = False
            with contextlib.ExitStack() as turn:
                if self._device and self._device.uuid:  # Freeing a context is work for the GPU.
                    lock = lock_of(self._device.uuid)
                    lock.waiting = self._waiting
                    with contextlib.suppress(SetupError):
                        turn.enter_context(lock.shared())
                self.process.send(protocol.Stop())
                self.process.wait(timeout_s)

    def close(self) -> None:
        try:
            self.finish()
        finally:
            self.process.close()

    def _receive(self, stage: str, deadline: float) -> object:
        if stage != "waiting":
            return self.process.receive(deadline)
        with self._waiting():
            return self.process.receive(math.inf)  # The lock has a limit of its own.

    def _lost(self, fault: Fault, what: str) -> WorkerLost:
        self.usable = False
        self.process.kill()  # At once, since it may hold its device's lock.
        return WorkerLost(fault, f"{what}\n{describe_stack(self.process.stack())}".rstrip())

    def _hung(self, stage: str, timeout_s: float) -> WorkerLost:
        doing, limit_s, option = "running", timeout_s, "--kernopt-timeout"
        if stage == "build":
            doing, limit_s, option = "building", self._build_timeout_s, "--kernopt-build-timeout"
        elif stage == "problem":
            doing = "in the reference or its input generator"
        return self._lost(
            "setup" if stage == "problem" else "hung",
            f"hung: still {doing} after {limit_s:g} s, so the worker was killed. "
            f"If it is only slow, raise {option}.",
        )

    def _await(self, kind: type[Reply], doing: str) -> Reply:
        limit_s, stage = max(self._build_timeout_s, _MIN_START_WAIT_S), "test"
        try:
            while not isinstance(message := self._receive(stage, time.monotonic() + limit_s), kind):
                if isinstance(message, protocol.Entered):
                    stage = message.stage
                elif isinstance(message, protocol.Refused):
                    self.usable = False
                    raise SetupError(message.reason)
            return message
        except WorkerExited as exited:
            what = f"ended with status {exited.returncode}"
        except TimeoutError:
            what = "hung"
        self.usable = False
        said = "".join([*self.process.take_output(), describe_stack(self.process.stack())])
        raise SetupError(
            f"the worker process {what} while {doing}. "
            f"--kernopt-no-isolation runs without one. It printed:\n{said}"
        )
