"""A process, and all that it starts, which cannot outlive this one."""

from __future__ import annotations

import contextlib
import os
import signal
import subprocess
from collections.abc import Sequence
from pathlib import Path
from typing import Any

# Its input closes when we die, even by SIGKILL. A thread in the child could not do this, as a hung
# kernel may hold the GIL.
_REAPER = 'read -r done || { kill -9 "-$1"; [ -z "$2" ] || rm -rf "$2"; }'


class ProcessGroup:
    def __init__(self, command: Sequence[str], scratch: Path | None = None, **popen: Any) -> None:
        """`scratch` is a folder to remove if this process dies first."""
        self.leader = subprocess.Popen(command, start_new_session=True, **popen)
        self._reaper = subprocess.Popen(
            ["/bin/sh", "-c", _REAPER, "kernopt-reaper", str(self.leader.pid), str(scratch or "")],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )

    def wait(self, timeout_s: float | None) -> int | None:
        """The leader's exit code, or None if it still runs."""
        with contextlib.suppress(subprocess.TimeoutExpired):
            return self.leader.wait(timeout_s)
        return None

    def kill(self) -> None:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.leader.pid, signal.SIGKILL)

    def close(self) -> None:
        self.kill()
        self._reaper.communicate(b"done\n")
        # A process stuck in the driver can outlast SIGKILL.
        self.wait(30)
