"""Finding the programs that come with CUDA, and running a program so that it cannot outlive us."""

import contextlib
import math
import os
import shutil
import signal
import subprocess
import time
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, Protocol

from pytest_kernopt.core.errors import SetupError

# Its input closes when we die, even by SIGKILL. A thread in the child could not do this, as a hung
# kernel may hold the GIL.
_REAPER = 'read -r done || { kill -9 "-$1"; [ -z "$2" ] || rm -rf "$2"; }'
_POLL_S = 0.005


class Leader(Protocol):
    """The first process of a group."""

    @property
    def pid(self) -> int: ...

    def poll(self) -> int | None:
        """Return its exit code, or None while it runs."""


class ProcessGroup:
    """A process and all that it starts. They are killed if this process dies.

    `scratch` is a folder to remove in that case, and `popen` goes to `subprocess.Popen`.
    """

    def __init__(self, command: Sequence[str], scratch: Path | None = None, **popen: Any) -> None:
        self._watch(subprocess.Popen(command, start_new_session=True, **popen), scratch)

    @classmethod
    def around(
        cls, leader: Leader, scratch: Path | None = None, reaps: bool = True
    ) -> "ProcessGroup":
        """Return the group that a running process leads. Unless it `reaps`, it outlives us."""
        group = cls.__new__(cls)
        group._watch(leader, scratch, reaps)
        return group

    def _watch(self, leader: Leader, scratch: Path | None, reaps: bool = True) -> None:
        self.leader = leader
        self._reaper: subprocess.Popen[bytes] | None = None
        if reaps:
            self._reaper = subprocess.Popen(
                ["/bin/sh", "-c", _REAPER, "kernopt-reaper", str(leader.pid), str(scratch or "")],
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                start_new_session=True,
            )

    def wait(self, timeout_s: float | None) -> int | None:
        """Return the leader's exit code, or None if it still runs after the timeout."""
        deadline = time.monotonic() + (math.inf if timeout_s is None else timeout_s)
        while (returncode := self.leader.poll()) is None and time.monotonic() < deadline:
            time.sleep(_POLL_S)
        return returncode

    def send_signal(self, number: int) -> None:
        """Signal the leader alone, if it still runs."""
        if self.leader.poll() is None:
            with contextlib.suppress(ProcessLookupError):
                os.kill(self.leader.pid, number)

    def kill(self) -> None:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.leader.pid, signal.SIGKILL)

    def close(self) -> None:
        self.kill()
        if self._reaper is not None:
            self._reaper.communicate(b"done\n")
        # A process stuck in the driver can outlast SIGKILL.
        self.wait(30)


def find_cuda_program(
    name: str, named: str | None, need: str, more_folders: Iterable[Path] = (), option: str = ""
) -> str:
    """Return the program that the user `named`, or else the first `name` in the usual places.

    If there is none, the SetupError says why there is a `need` for it, and which `option` names it.
    """
    if named is not None:
        if found := shutil.which(os.path.expanduser(named)):
            return os.path.abspath(found)
        flag = option or f"--{name}-bin"
        raise SetupError(f"{flag} names {named}, which is not a program. Check the path.")
    folders = [
        os.environ.get("PATH", ""),
        *(f"{os.environ[home]}/bin" for home in ("CUDA_HOME", "CUDA_PATH") if home in os.environ),
        "/usr/local/cuda/bin",
        *map(str, more_folders),
    ]
    if found := shutil.which(name, path=os.pathsep.join(folders)):
        return os.path.abspath(found)
    raise SetupError(
        f"{need}, and no {name} is on PATH, in CUDA_HOME or in the usual folders. "
        f"Install it, or name it with {option or f'--kernopt-{name}-bin'}."
    )
