"""The worker as the controller sees it: a process group with two pipes and four files.

It also words the exit status and the stack of a worker that died or hung.
"""

import contextlib
import linecache
import os
import re
import select
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping, Sequence
from pathlib import Path

from pytest_kernopt.core.introspection import OUR_FOLDER
from pytest_kernopt.core.programs import ProcessGroup
from pytest_kernopt.plugin.worker import protocol

MAX_OUTPUT_BYTES = 1 << 20
_POLL_S = 0.05
_STACK_WAIT_S = 2.0

# -c would put the current folder on sys.path, where a user's file could hide a real module.
_BOOTSTRAP = (
    "import sys; sys.path[:] = sys.argv[2:]; "
    "from pytest_kernopt.plugin.worker.main import main; main(sys.argv[1])"
)

_FRAME = re.compile(r'  File "(.*)", line (\d+) in (.*)')
_PYTEST_FRAME = re.compile(r"/(_pytest|pluggy)/|^<string>$|^<frozen |/(contextlib|functools)\.py$")


class WorkerExited(Exception):
    """The worker's process ended while the controller waited for a message."""

    def __init__(self, returncode: int) -> None:
        self.returncode = returncode


def new_folder() -> Path:
    """Make the private folder that holds one worker's pipes and files."""
    folder = Path(tempfile.mkdtemp(prefix="kernopt-worker-"))
    for name in (protocol.REQUESTS, protocol.REPLIES):
        os.mkfifo(folder / name)
    for name in (protocol.STACK, protocol.STDOUT, protocol.STDERR):
        (folder / name).touch()
    (folder / protocol.STAGE).write_text("test")
    return folder


def launch(
    folder: Path,
    sys_path: Sequence[str],
    cwd: Path,
    tool: Sequence[str] = (),
    environment: Mapping[str, str] | None = None,
) -> ProcessGroup:
    """Start a worker in a fresh interpreter, under `tool` if there is one.

    In the tool's words, `protocol.FOLDER` stands for the folder.
    """
    escaped = str(folder).replace("%", "%%")  # ncu expands macros in a path.
    launcher = (word.replace(protocol.FOLDER, escaped) for word in tool)
    with (
        (folder / protocol.STDOUT).open("ab") as stdout,
        (folder / protocol.STDERR).open("ab") as stderr,
    ):
        return ProcessGroup(
            [*launcher, sys.executable, "-u", "-c", _BOOTSTRAP, str(folder), *sys_path],
            scratch=folder,
            cwd=cwd,
            env=environment,
            stdin=subprocess.DEVNULL,
            stdout=stdout,
            stderr=stderr,
        )


def has_stopped(folder: Path) -> bool:
    """Return whether a warm worker has ended its session, and only waits to be killed."""
    return (folder / protocol.STOPPED).exists()


class WorkerProcess:
    """A running worker, with its folder."""

    def __init__(self, folder: Path, group: ProcessGroup) -> None:
        self.folder, self.group = folder, group
        # They are opened read-write, so that opening does not wait for the other side.
        self._requests, self._replies = (
            os.open(folder / name, os.O_RDWR | os.O_NONBLOCK)
            for name in (protocol.REQUESTS, protocol.REPLIES)
        )
        # They are opened now, since the folder goes if a warm worker's keeper is killed.
        names = (protocol.STDOUT, protocol.STDERR, protocol.STACK, protocol.STAGE)
        self._files = {name: (folder / name).open("rb", buffering=0) for name in names}
        self._unsent, self._received = bytearray(), bytearray()
        self._read_up_to = {protocol.STDOUT: 0, protocol.STDERR: 0}

    @staticmethod
    def start(
        sys_path: Sequence[str],
        cwd: Path,
        tool: Sequence[str] = (),
        environment: Mapping[str, str] | None = None,
    ) -> "WorkerProcess":
        folder = new_folder()
        return WorkerProcess(folder, launch(folder, sys_path, cwd, tool, environment))

    def send(self, message: object) -> None:
        """Send a message without blocking. What the pipe cannot take now is sent in `receive`."""
        self._unsent += protocol.encode(message)
        self._write()

    def receive(self, deadline: float) -> object:
        """Return the next message.

        It raises WorkerExited if the worker has ended, and TimeoutError at the monotonic
        `deadline`.
        """
        while (message := protocol.take_message(self._received)) is None:
            returncode = self.group.leader.poll()
            wait_s = 0 if returncode is not None else _POLL_S
            # select() would fail on a descriptor above 1023.
            poller = select.poll()
            poller.register(self._replies, select.POLLIN)
            if self._unsent:
                poller.register(self._requests, select.POLLOUT)
            ready = dict(poller.poll(1000 * wait_s))
            if self._requests in ready:
                self._write()
            if self._replies in ready:
                self._received += os.read(self._replies, 1 << 16)
            elif returncode is not None:
                raise WorkerExited(returncode)
            elif time.monotonic() >= deadline:
                raise TimeoutError
        return message

    def take_output(self, sizes: tuple[int, int] | None = None) -> tuple[str, str]:
        """Return what was printed to stdout and stderr since the last call, up to these sizes."""
        stdout_size, stderr_size = sizes or (None, None)
        return self._take(protocol.STDOUT, stdout_size), self._take(protocol.STDERR, stderr_size)

    def whole_stdout(self) -> str:
        self._read_up_to[protocol.STDOUT] = 0
        return self._take(protocol.STDOUT, None)

    def request_stack(self) -> None:
        """Have a worker that is stuck write where it is."""
        self.group.send_signal(protocol.STACK_SIGNAL)
        deadline, written = time.monotonic() + _STACK_WAIT_S, ""
        while time.monotonic() < deadline and (not written or written != self.stack()):
            written = self.stack()
            time.sleep(_POLL_S)

    def stack(self) -> str:
        """Return the stack that the worker wrote when it crashed or was asked for it."""
        return self._whole(protocol.STACK)

    def stage(self) -> str:
        return self._whole(protocol.STAGE).strip()

    def wait_for_end(self, timeout_s: float) -> None:
        """Wait until a worker that was told to stop has nothing more to do."""
        self.group.wait(timeout_s)

    def close(self) -> None:
        """Kill the worker and all that it started, and remove its files."""
        self.group.close()
        self._close_files()
        shutil.rmtree(self.folder, ignore_errors=True)

    def _close_files(self) -> None:
        os.close(self._requests)
        os.close(self._replies)
        for file in self._files.values():
            file.close()

    def _whole(self, name: str) -> str:
        descriptor = self._files[name].fileno()  # Two threads may read, so no position is shared.
        return os.pread(descriptor, os.fstat(descriptor).st_size, 0).decode("utf-8", "replace")

    def _write(self) -> None:
        with contextlib.suppress(BlockingIOError):
            del self._unsent[: os.write(self._requests, self._unsent)]

    def _take(self, name: str, end: int | None) -> str:
        """Return a file's unread text up to `end`, without its middle if it is too long."""
        if end == self._read_up_to[name]:
            return ""
        file = self._files[name]
        start = self._read_up_to[name]
        end = max(start, os.fstat(file.fileno()).st_size if end is None else end)
        self._read_up_to[name] = end
        file.seek(start)
        if (excess := end - start - MAX_OUTPUT_BYTES) <= 0:
            return file.read(end - start).decode("utf-8", "replace")
        head = file.read(MAX_OUTPUT_BYTES // 2)
        file.seek(excess, os.SEEK_CUR)
        tail = file.read(MAX_OUTPUT_BYTES // 2)
        shortened = head + f"\n[{excess:,} bytes left out]\n".encode() + tail
        return shortened.decode("utf-8", "replace")


def describe_exit(returncode: int) -> str:
    """Return how a worker ended, as words that follow "the worker process"."""
    if returncode >= 0:
        return f"exited with status {returncode} before the test was over"
    number = -returncode
    name = next((known.name for known in signal.Signals if known == number), f"signal {number}")
    hint = ", as when the machine runs out of memory" if number == signal.SIGKILL else ""
    return f"was killed by {name} ({signal.strsignal(number)}){hint}"


def describe_stack(dump: str) -> str:
    """Return faulthandler's dump as a traceback, without the frames of pytest and this plugin."""
    threads = [block for block in dump.split("\n\n") if _FRAME.search(block)]
    current = [block for block in threads if "Current thread" in block]
    stacks: list[str] = []
    for block in current + [block for block in threads if block not in current]:
        lines = []
        for escaped, line, function in reversed(_FRAME.findall(block)):
            file = escaped.encode("ascii", "replace").decode("unicode_escape", "replace")
            if not _PYTEST_FRAME.search(file) and not file.startswith(OUR_FOLDER):
                lines.append(f'  File "{file}", line {line}, in {function}')
                if source := linecache.getline(file, int(line)).strip():
                    lines.append(f"    {source}")
        if lines:
            title = "Another thread:" if stacks else "Stack (most recent call last):"
            stacks.append("\n".join([title, *lines]))
    return "\n".join(stacks)
