"""Kills the server, a worker or the client at random moments of warm sessions.

Each kill is followed by a session that is left alone. No recorded iteration may change, no right
kernel may be recorded as failed, and no process may outlive the servers. It runs with no GPU too.
"""

import argparse
import collections
import contextlib
import json
import os
import random
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from pytest_kernopt.core import servers

REFERENCE = """
import torch

def generate_input(size, seed):
    return torch.rand(size, device="cuda" if torch.cuda.is_available() else "cpu")

def ref_kernel(data):
    return 2 * data
"""
TASK = "tests: [{size: 100, seed: 1}]\nbenchmarks: [{size: 4096, seed: 2}]\n"
KERNEL = "VERSION = {version}\n\ndef custom_kernel(data):\n    return data + data\n"
SESSION = (
    *(sys.executable, "-m", "pytest", "-p", "pytest_kernopt.plugin", "-p", "benchmark"),
    *("--kernel=kernel.py", "--kernopt-warm", "--benchmark-max-time=0.05"),
)
VICTIMS = ("server", "worker", "client")
WAIT_S = 60


def processes() -> set[int]:
    """Return the other processes that have this script's mark in their environment."""
    mark, found = f"{servers.OWNER_VARIABLE}={os.getpid()}\0".encode(), set()
    for path in Path("/proc").glob("[0-9]*/environ"):
        with contextlib.suppress(OSError):
            if mark in path.read_bytes():
                found.add(int(path.parent.name))
    return found


def is_python(pid: int) -> bool:
    return os.path.realpath(f"/proc/{pid}/exe") == os.path.realpath(sys.executable)


def own_servers() -> dict[servers.Server, servers.Status]:
    found = ((server, server.ask(servers.STATUS)) for server in servers.all_servers())
    return {server: now for server, now in found if now and now.pid in processes()}


def iterations(folder: Path) -> list[dict]:
    paths = sorted(folder.glob("optimize_runs/*/run_manifest.json"))
    return [one for path in paths for one in json.loads(path.read_text())["iterations"]]


def start_session(folder: Path) -> subprocess.Popen[bytes]:
    (folder / "kernel.py").write_text(KERNEL.format(version=time.time_ns()))
    with (folder / "output.txt").open("wb") as output:
        return subprocess.Popen(SESSION, cwd=folder, stdout=output, stderr=output)


def kill_one(victim: str, client: int, running: set[int]) -> None:
    """Kill a process of this kind. A worker may be in use or waiting, or be one's keeper."""
    others = set(filter(is_python, processes() - running - {client}))
    pids = {"server": running, "client": {client}, "worker": others}[victim]
    if pids:
        with contextlib.suppress(ProcessLookupError):
            os.kill(random.choice(sorted(pids)), signal.SIGKILL)


def faults_of(folder: Path, before: list[dict], status: int, may_fail: bool) -> list[str]:
    """Return what is wrong with the run, after a session that ended with this status."""
    after = iterations(folder)
    new = after[len(before) :]
    faults = {
        "an earlier iteration is lost or changed": after[: len(before)] != before,
        "the session passed and recorded no iteration": status == 0 and len(new) != 1,
        "a right kernel is recorded as failed": any(not one["median_us"] for one in new),
        f"the session ended with {status}": status not in (0, *may_fail * (4, -signal.SIGKILL)),
    }
    if found := [fault for fault, holds in faults.items() if holds]:
        print(*found, (folder / "output.txt").read_text(), sep="\n", flush=True)
    return found


def processes_left() -> set[int]:
    for server in own_servers():
        server.ask(servers.STOP)
    deadline = time.monotonic() + WAIT_S
    while (left := processes()) and time.monotonic() < deadline:
        time.sleep(0.1)
    return left


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=30)
    options = parser.parse_args()
    os.environ.update(
        {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", servers.OWNER_VARIABLE: str(os.getpid())}
    )
    endings, faults, quickest_s = collections.Counter(), [], float("inf")
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "reference.py").write_text(REFERENCE)
        (folder / "task.yml").write_text(TASK)
        start_session(folder).wait()
        for number in range(options.kills + 1):
            before, began = iterations(folder), time.monotonic()
            faults += faults_of(folder, before, start_session(folder).wait(WAIT_S), may_fail=False)
            quickest_s = min(quickest_s, time.monotonic() - began)
            if number == options.kills:
                break
            victim, before = VICTIMS[number % len(VICTIMS)], iterations(folder)
            running = {status.pid for status in own_servers().values()}
            client = start_session(folder)
            time.sleep(random.uniform(0, quickest_s))
            kill_one(victim, client.pid, running)
            faults += faults_of(folder, before, client.wait(WAIT_S), may_fail=True)
            endings[victim, client.returncode] += 1
        left = processes_left()
    for (victim, status), count in sorted(endings.items()):
        print(f"{victim} killed, exit status {status}: {count}")
    print(f"{options.kills} kills: {len(faults)} faults, and {len(left)} processes left")
    sys.exit(bool(faults or left))


if __name__ == "__main__":
    main()
