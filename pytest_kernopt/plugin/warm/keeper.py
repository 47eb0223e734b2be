"""The keeper of one warm worker: it starts it, lends it to a session, and clears up after it.

It is the worker's parent, and so can tell the session how that ended even if the server is gone.
"""

import contextlib
import os
import select
import socket
import sys
import time
import traceback
from pathlib import Path
from typing import NoReturn

from pytest_kernopt.backends.lock import lock_of
from pytest_kernopt.core.errors import SetupError
from pytest_kernopt.core.programs import ProcessGroup
from pytest_kernopt.core.records import Device
from pytest_kernopt.core.servers import Purpose
from pytest_kernopt.plugin.worker import main as worker
from pytest_kernopt.plugin.worker import process, protocol

_POLL_S = 0.02


def main(line: socket.socket, listener: socket.socket, purpose: Purpose, began_ns: int) -> NoReturn:
    """Keep one worker. `line` leads to the server, and sessions come to `listener`."""
    try:
        os.setsid()  # What kills the server's group must not end a session.
        _keep(line, listener, purpose, began_ns)
    except BaseException:
        traceback.print_exc()
    os._exit(0)


def _keep(line: socket.socket, listener: socket.socket, purpose: Purpose, began_ns: int) -> None:
    folder = process.new_folder()
    if purpose.tool:
        group = process.launch(folder, sys.path, Path.cwd(), purpose.tool)
    else:
        group = ProcessGroup.around(_Forked(folder, line, listener), folder)
    started, device = process.WorkerProcess(folder, group), None
    try:
        started.send(protocol.Prepare(purpose.gpu, bool(purpose.tool), began_ns))
        if (device := _await_device(started, line)) is None:
            return
        line.send(device.name.encode())
        connection = _await_session(group, line, listener)
        listener.close()
        if connection is not None:
            with contextlib.suppress(OSError):  # The server may be gone.
                line.send(b"busy")
            _lend(folder, group, connection)
    finally:
        with contextlib.ExitStack() as turn:
            # Freeing a context is work for the GPU. One that holds the lock must die first, though.
            if device is not None and device.uuid and process.has_stopped(folder):
                with contextlib.suppress(SetupError):
                    turn.enter_context(lock_of(device.uuid).shared())
            started.close()


def _await_device(started: process.WorkerProcess, line: socket.socket) -> Device | None:
    while not _is_readable(line, 0):
        try:
            message = started.receive(time.monotonic() + _POLL_S)
        except TimeoutError:
            continue
        except process.WorkerExited as exited:
            print(f"a worker ended with status {exited.returncode}:", *started.take_output())
            return None
        if isinstance(message, protocol.Ready):
            return message.device
        if isinstance(message, protocol.Refused):
            print(message.reason)
            return None
    return None


def _await_session(
    group: ProcessGroup, line: socket.socket, listener: socket.socket
) -> socket.socket | None:
    """Return a session's connection, or None if the worker has died or is dismissed."""
    while group.leader.poll() is None:
        ready = select.select([line, listener], [], [], 0.5)[0]
        if line in ready:
            return None
        if ready and group.leader.poll() is None:
            with contextlib.suppress(BlockingIOError):  # Another keeper was quicker.
                return listener.accept()[0]
    return None


def _lend(folder: Path, group: ProcessGroup, connection: socket.socket) -> None:
    """Tell the session of its worker, and later of that one's end. Return when it has left."""
    with connection, contextlib.suppress(ConnectionError):
        connection.sendall(protocol.encode(protocol.Lent(group.leader.pid, folder)))
        while (returncode := group.leader.poll()) is None:
            if _is_readable(connection, _POLL_S):
                return
        connection.sendall(protocol.encode(protocol.Ended(returncode)))
        connection.recv(1)  # It still reads the worker's files.


def _is_readable(source: socket.socket, timeout_s: float) -> bool:
    return bool(select.select([source], [], [], timeout_s)[0])


class _Forked:
    """A worker that is forked from this process, and so has torch imported."""

    def __init__(self, folder: Path, *not_its_own: socket.socket) -> None:
        self._returncode: int | None = None
        has_group, tell = os.pipe()
        self.pid = os.fork()
        if self.pid == 0:
            try:
                os.setsid()
                for descriptor in (has_group, tell, *(one.detach() for one in not_its_own)):
                    os.close(descriptor)
                for descriptor, name in enumerate((protocol.STDOUT, protocol.STDERR), 1):
                    with (folder / name).open("ab") as file:
                        os.dup2(file.fileno(), descriptor)
                worker.main(str(folder))
            except BaseException:
                traceback.print_exc()
            os._exit(1)
        os.close(tell)
        os.read(has_group, 1)  # Until it leads a group, it could not be killed as one.
        os.close(has_group)

    def poll(self) -> int | None:
        if self._returncode is None:
            pid, status = os.waitpid(self.pid, os.WNOHANG)
            self._returncode = os.waitstatus_to_exitcode(status) if pid else None
        return self._returncode
