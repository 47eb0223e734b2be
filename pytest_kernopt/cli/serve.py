"""Start the server for --kernopt-warm ahead of time, or show or stop this user's servers."""

import argparse
import json
import sys
import time

from pytest_kernopt.cli.optimize import seconds
from pytest_kernopt.core import servers
from pytest_kernopt.core.errors import SetupError
from pytest_kernopt.core.records import to_plain
from pytest_kernopt.core.servers import Purpose, Server, Status
from pytest_kernopt.core.text import align, plural

_POLL_S = 0.1


def declare(parser: argparse.ArgumentParser) -> None:
    action = parser.add_mutually_exclusive_group().add_argument
    action("--status", action="store_true", help="list the servers")
    action("--stop", action="store_true", help="end them; sessions that are running go on")
    add = parser.add_argument
    add("--gpu", type=int, metavar="N", help="as pytest's --kernopt-gpu")
    add(
        "--idle",
        type=seconds,
        metavar="SECONDS",
        help=f"end after this long with no session (default: {servers.DEFAULT_IDLE_S:g})",
    )


def run(options: argparse.Namespace) -> bool:
    if options.status or options.stop:
        command = servers.STOP if options.stop else servers.STATUS
        found = [status for server in servers.all_servers() if (status := server.ask(command))]
    else:
        found = [_start(options.gpu, options.idle)]
    if options.json:
        print(json.dumps({"servers": to_plain(found)}, indent=1))
    elif not found:
        print("no server is running")
    elif options.stop:
        print(f"stopped {plural(len(found), 'server')}")
    else:
        print(*_table(found), sep="\n")
    return True


def _start(gpu: int | None, idle_s: float | None) -> Status:
    """Start the server, and wait until its workers are ready."""
    purpose = Purpose(gpu) if idle_s is None else Purpose(gpu, idle_s=idle_s)
    server = Server.suited_to(purpose)
    if idle_s is not None and server.is_running():
        said = "the server is running already, and keeps its limit; `kernopt serve --stop` ends it"
        print(f"--idle is not applied: {said}", file=sys.stderr)
    server.start(purpose, sys.path)
    while status := server.ask(servers.STATUS):
        if (status.ready or status.busy) and not status.starting:
            return status
        time.sleep(_POLL_S)
    said = server.log.read_text(errors="replace").strip() if server.log.exists() else ""
    raise SetupError(f"the server has ended. {said or 'It was stopped, or idle.'}")


def _table(found: list[Status]) -> list[str]:
    rows = [["process", "device", "ready", "starting", "busy", "served", "ends in", "python"]]
    for status in found:
        device = (status.device or "-") + (f", under {status.tool}" if status.tool else "")
        counts = map(str, (status.ready, status.starting, status.busy, status.served))
        rows.append([str(status.pid), device, *counts, f"{status.ends_in_s:.0f} s", status.python])
    return align(rows)
