"""The warm server: it imports torch once, and keeps a few workers ready.

It never starts CUDA, and runs none of a project's code, so what it forks is always clean. Each
worker has a keeper, which takes a session's connection once that worker is ready.
"""

import contextlib
import gc
import os
import select
import socket
import sys
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import msgspec

from pytest_kernopt.core import servers
from pytest_kernopt.core.servers import Purpose, Server, Status

# One serves the next session while the other's successor starts.
_USUAL_WORKERS = 2
_MOST_SPARE = 12
# While sessions wait, one more worker is started this often.
_GROWS_EVERY_S = 1.0
_SHRINKS_AFTER_S = 30.0
_POLL_S = 0.25


@dataclass
class _Keeper:
    """The server's end of one keeper. Closing `line` dismisses a worker that is not in use."""

    pid: int
    line: socket.socket
    state: Literal["starting", "ready", "busy"] = "starting"


def main(base: str, purpose: str) -> None:
    """Serve until stopped or idle."""
    server = _Server(Server(Path(base)), msgspec.json.decode(purpose, type=Purpose))
    try:
        server.run()
    finally:
        server.end()
    os._exit(0)  # Unloading torch is slow.


class _Server:
    def __init__(self, address: Server, purpose: Purpose) -> None:
        self._address, self._purpose = address, purpose
        self._began_ns = time.time_ns()
        self._workers = address.listen(servers.WORKERS)
        self._commands = address.listen(servers.COMMANDS)
        self._keepers: list[_Keeper] = []
        # A tool's worker is slow to start and seldom needed twice in a row.
        self._usual = self._wanted = 1 if purpose.tool else _USUAL_WORKERS
        self._device: str | None = None
        self._served = 0
        self._last_used = self._last_grown = time.monotonic()
        self._has_failed = False
        self._stopper: socket.socket | None = None

    def run(self) -> None:
        gc.disable()  # Importing torch makes many objects and little garbage.
        from pytest_kernopt.plugin.warm import keeper
        from pytest_kernopt.plugin.worker import preparing

        preparing.keep_threads_from_spinning()
        if not self._purpose.tool:
            preparing.import_libraries()
        gc.freeze()
        gc.enable()
        self._last_used = time.monotonic()
        while self._stopper is None and not self._has_failed and self._ends_in_s() > 0:
            while len(self._keepers) < self._wanted:
                ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
                if (pid := os.fork()) == 0:
                    for own in (ours, self._commands, *(other.line for other in self._keepers)):
                        own.close()
                    keeper.main(theirs, self._workers, self._purpose, self._began_ns)
                theirs.close()
                self._keepers.append(_Keeper(pid, ours))
            self._take_news()
            self._resize()

    def end(self) -> None:
        """Dismiss the workers that wait. Those in use finish their sessions."""
        self._workers.close()
        for kind in (servers.WORKERS, servers.COMMANDS):
            self._address.socket_file(kind).unlink(missing_ok=True)
        if not self._has_failed and sys.exc_info()[1] is None:
            self._address.log.unlink(missing_ok=True)
        self._commands.close()
        for keeper in self._keepers:
            keeper.line.shutdown(socket.SHUT_WR)
        for keeper in self._keepers:
            while keeper.state != "busy" and self._hear(keeper):
                pass

    def _take_news(self) -> None:
        lines = {keeper.line: keeper for keeper in self._keepers}
        for source in select.select([self._commands, *lines], [], [], _POLL_S)[0]:
            if source is self._commands:
                self._answer()
            elif not self._hear(keeper := lines[source]):
                self._has_failed |= keeper.state == "starting"
                self._keepers.remove(keeper)
                keeper.line.close()
                os.waitpid(keeper.pid, 0)

    def _hear(self, keeper: _Keeper) -> bool:
        """Take a keeper's next message: its device's name, then that it is in use.

        Return False once it has ended.
        """
        if not (message := keeper.line.recv(1024)):
            return False
        if keeper.state == "starting":
            keeper.state, self._device = "ready", message.decode(errors="replace")
        else:
            keeper.state = "busy"
            self._served += 1
        return True

    def _resize(self) -> None:
        now = time.monotonic()
        is_awaited = bool(select.select([self._workers], [], [], 0)[0])
        if is_awaited or self._count("busy"):
            self._last_used = now
        spare = len(self._keepers) - self._count("busy")
        # Until a first worker is ready, waiting says nothing of the demand.
        may_grow = self._device is not None and now - self._last_grown > _GROWS_EVERY_S
        if not is_awaited or self._count("ready"):
            self._last_grown = now
        elif not spare or (may_grow and spare < _MOST_SPARE and not self._purpose.tool):
            self._wanted, self._last_grown = len(self._keepers) + 1, now
        if now - self._last_used > _SHRINKS_AFTER_S and self._wanted > self._usual:
            self._wanted = self._usual
            for keeper in [one for one in self._keepers if one.state == "ready"][self._usual :]:
                keeper.line.shutdown(socket.SHUT_WR)

    def _answer(self) -> None:
        with contextlib.suppress(OSError):
            connection, _ = self._commands.accept()
            connection.settimeout(1)
            command = connection.recv(64)
            connection.sendall(msgspec.json.encode(self._status()))
            if command == servers.STOP:
                self._stopper = connection  # It closes as we exit, which tells that all is over.

    def _status(self) -> Status:
        tool = self._purpose.tool
        return Status(
            pid=os.getpid(),
            python=sys.executable,
            device=self._device,
            tool=Path(tool[0]).name if tool else None,
            ready=self._count("ready"),
            starting=self._count("starting"),
            busy=self._count("busy"),
            served=self._served,
            ends_in_s=round(self._ends_in_s(), 1),
        )

    def _count(self, state: str) -> int:
        return sum(keeper.state == state for keeper in self._keepers)

    def _ends_in_s(self) -> float:
        if (owner := os.environ.get(servers.OWNER_VARIABLE)) and not Path("/proc", owner).exists():
            return 0.0
        return self._last_used + self._purpose.idle_s - time.monotonic()
