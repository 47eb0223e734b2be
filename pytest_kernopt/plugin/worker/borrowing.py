"""A session's side of the warm server: taking a worker from it."""

import contextlib
import os
import re
import signal
import socket
import time
from collections.abc import Sequence
from pathlib import Path

from pytest_kernopt.backends.nvidia import nvml
from pytest_kernopt.core import servers
from pytest_kernopt.core.errors import SetupError
from pytest_kernopt.core.programs import ProcessGroup
from pytest_kernopt.core.servers import Purpose, Server
from pytest_kernopt.core.settings import Settings
from pytest_kernopt.core.sources import read_sources
from pytest_kernopt.plugin.worker import process, protocol

# A worker that starts may have to wait for the device, as a cold one would.
_WAIT_S = 180.0
# Triton reads these as it is imported, which a warm worker has done already.
_EARLY_SWITCH = re.compile(rb"TRITON_(INTERPRET|DEBUG|INSTRUMENTATION_MODE)\b")


class NoWarmWorker(Exception):
    """The session must start a worker of its own, for the reason in the message."""


def borrow(purpose: Purpose, sys_path: Sequence[str], cwd: Path) -> process.WorkerProcess:
    """Return a warm worker that has taken on this session's folder and environment.

    If there is no server, one is started and waited for.
    """
    try:
        server = Server.suited_to(purpose)
        if (connection := server.connect(servers.WORKERS)) is None:
            if nvml.has_exclusive_gpu():
                raise NoWarmWorker("a GPU in exclusive-process mode has no room for spare workers")
            was_killed = server.socket_file(servers.COMMANDS).exists() and not server.is_running()
            server.start(purpose, sys_path)
            if was_killed:
                raise NoWarmWorker("the server was killed. A new one is starting")
            connection = server.connect(servers.WORKERS)
        worker = _take(server, connection)
        if why_stale := _resume(worker, sys_path, cwd):
            server.ask(servers.STOP)
            server.start(purpose, sys_path)
            raise NoWarmWorker(f"the server was stale, as {why_stale}. A new one is starting")
    except (SetupError, OSError) as error:
        raise NoWarmWorker(str(error).rstrip(".")) from None
    return worker


def refuse_early_switches(settings: Settings) -> None:
    """Raise NoWarmWorker if a kernel may set a variable too late for a warm worker."""
    for kernel in settings.every_kernel:
        with contextlib.suppress(SetupError):  # The preflight tells of an unreadable file.
            for name, source in read_sources(kernel).files.items():
                if found := _EARLY_SWITCH.search(source):
                    raise NoWarmWorker(f"{name} names {found[0].decode()}, which Triton reads once")


def is_running(purpose: Purpose) -> bool:
    with contextlib.suppress(SetupError, OSError):
        return Server.suited_to(purpose).is_running()
    return False


def start_ahead(purpose: Purpose, sys_path: Sequence[str]) -> None:
    """Start a server that the session will need later. `borrow` tells of any failure."""
    with contextlib.suppress(SetupError, OSError):
        Server.suited_to(purpose).start(purpose, sys_path)


def _take(server: Server, connection: socket.socket | None) -> process.WorkerProcess:
    if connection is not None:
        keeper = _Keeper(connection)
        with contextlib.suppress(ConnectionError, TimeoutError):
            if isinstance(lent := keeper.receive(_WAIT_S), protocol.Lent):
                keeper.pid = lent.pid
                return _Borrowed(lent.folder, keeper)
        connection.close()
    raise NoWarmWorker(
        f"the server gave no worker{f'; see {server.log}' if server.log.exists() else ''}"
    )


def _resume(worker: process.WorkerProcess, sys_path: Sequence[str], cwd: Path) -> str | None:
    """Return why the worker is stale, if it is. It is closed then."""
    passing = {name: value for name, value in os.environ.items() if servers.is_passing(name)}
    worker.send(protocol.Resume(cwd, tuple(sys_path), passing))
    try:
        reply = worker.receive(time.monotonic() + _WAIT_S)
    except (process.WorkerExited, TimeoutError):
        worker.close()
        raise NoWarmWorker("the server's worker did not answer") from None
    assert isinstance(reply, protocol.Resumed)
    if reply.why_stale:
        worker.close()
    return reply.why_stale


class _Keeper:
    """The connection to a worker's keeper, which stands for that worker as a child process."""

    pid: int

    def __init__(self, connection: socket.socket) -> None:
        self.connection = connection
        self._received = bytearray()
        self._returncode: int | None = None

    def receive(self, timeout_s: float) -> object:
        self.connection.settimeout(timeout_s)
        while (message := protocol.take_message(self._received)) is None:
            if not (data := self.connection.recv(1 << 16)):
                raise ConnectionResetError
            self._received += data
        return message

    def poll(self) -> int | None:
        if self._returncode is None:
            try:
                ended = self.receive(0)
                assert isinstance(ended, protocol.Ended)
                self._returncode = ended.returncode
            except BlockingIOError:
                pass
            except ConnectionError:  # The keeper was killed, and the worker with it.
                self._returncode = -signal.SIGKILL
        return self._returncode


class _Borrowed(process.WorkerProcess):
    """A worker whose keeper clears up after it, so that the session need not wait for that."""

    def __init__(self, folder: Path, keeper: _Keeper) -> None:
        super().__init__(folder, ProcessGroup.around(keeper, reaps=False))
        self._keeper = keeper

    def wait_for_end(self, timeout_s: float) -> None:
        deadline = time.monotonic() + timeout_s
        with contextlib.suppress(process.WorkerExited, TimeoutError):
            while not isinstance(self.receive(deadline), protocol.Stopped):
                pass

    def close(self) -> None:
        if not process.has_stopped(self.folder):
            self.group.close()
        self._close_files()
        self._keeper.connection.close()
