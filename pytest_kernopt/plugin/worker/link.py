"""The worker's end of its pipes and files."""

from __future__ import annotations

import contextlib
import ctypes
import faulthandler
import os
import sys
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import NoReturn

from pytest_kernopt.core.records import Stage
from pytest_kernopt.plugin.worker import protocol

__tracebackhide__ = True


class Link:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._requests = os.open(folder / protocol.REQUESTS, os.O_RDONLY)
        self._replies = os.open(folder / protocol.REPLIES, os.O_WRONLY)
        self._stack = os.open(folder / protocol.STACK, os.O_WRONLY | os.O_APPEND)
        self._stage_file = os.open(folder / protocol.STAGE, os.O_WRONLY)
        self._received = bytearray()
        self._sending = threading.RLock()
        self._stages: list[Stage] = ["test"]
        self._libc = ctypes.CDLL(None)
        self._pid = os.getpid()
        self.exit = os._exit
        os._exit = self._exit_with_stack
        self._unbuffer_c_stdout()
        self.catch_stacks()

    def catch_stacks(self) -> None:
        """Write the stack on a crash, and when the controller asks."""
        faulthandler.disable()
        faulthandler.enable(self._stack)
        faulthandler.register(protocol.STACK_SIGNAL, self._stack)

    def send(self, message: object) -> None:
        unsent = memoryview(protocol.encode(message))
        with self._sending:
            while unsent:
                unsent = unsent[os.write(self._replies, unsent) :]

    def receive(self) -> object:
        while (message := protocol.take_message(self._received)) is None:
            if not (data := os.read(self._requests, 1 << 16)):
                return protocol.Stop()
            self._received += data
        return message

    def output_sizes(self) -> tuple[int, int]:
        stdout, stderr = (self._folder / name for name in (protocol.STDOUT, protocol.STDERR))
        return stdout.stat().st_size, stderr.stat().st_size

    @contextlib.contextmanager
    def stage(self, stage: Stage) -> Iterator[None]:
        with self._sending:
            self._stages.append(stage)
            self._announce(self._stages[-2])
        try:
            yield
        finally:
            if stage == "build":
                self.catch_stacks()  # LLVM puts in its own crash handlers.
            with self._sending:
                self._announce(self._stages.pop())

    def _announce(self, left: Stage) -> None:
        stage = self._stages[-1]
        os.pwrite(self._stage_file, f"{stage:16}".encode(), 0)
        if stage in protocol.OFF_THE_CLOCK or left in protocol.OFF_THE_CLOCK:
            self.send(protocol.Entered(stage))

    def _unbuffer_c_stdout(self) -> None:
        """Or what printf wrote just before a crash would be lost."""
        if sys.platform == "linux":
            unbuffered = 2
            self._libc.setvbuf(ctypes.c_void_p.in_dll(self._libc, "stdout"), None, unbuffered, 0)

    def _exit_with_stack(self, status: int) -> NoReturn:
        if os.getpid() == self._pid:
            faulthandler.dump_traceback(self._stack, all_threads=False)
        self.exit(status)
