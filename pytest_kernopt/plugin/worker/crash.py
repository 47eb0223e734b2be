"""Words for a worker that died or hung."""

from __future__ import annotations

import linecache
import re
import signal

from pytest_kernopt.core.introspection import OUR_FOLDER

_FRAME = re.compile(r'  File "(.*)", line (\d+) in (.*)')
_HARNESS = re.compile(r"/(_pytest|pluggy)/|^<string>$|^<frozen |/(contextlib|functools)\.py$")


def describe_exit(returncode: int) -> str:
    if returncode >= 0:
        return f"exited with status {returncode} before the test was over"
    number = -returncode
    name = next((each.name for each in signal.Signals if each == number), f"signal {number}")
    hint = ", as when the machine runs out of memory" if number == signal.SIGKILL else ""
    return f"was killed by {name} ({signal.strsignal(number)}){hint}"


def describe_stack(dump: str) -> str:
    """faulthandler's dump as a traceback, without the frames of pytest and of this plugin."""
    threads = [block for block in dump.split("\n\n") if _FRAME.search(block)]
    current = [block for block in threads if "Current thread" in block]
    stacks: list[str] = []
    for block in current + [block for block in threads if block not in current]:
        lines = []
        for escaped, line, function in reversed(_FRAME.findall(block)):
            file = escaped.encode("ascii", "replace").decode("unicode_escape", "replace")
            if not _HARNESS.search(file) and not file.startswith(OUR_FOLDER):
                lines.append(f'  File "{file}", line {line}, in {function}')
                if source := linecache.getline(file, int(line)).strip():
                    lines.append(f"    {source}")
        if lines:
            title = "Another thread:" if stacks else "Stack (most recent call last):"
            stacks.append("\n".join([title, *lines]))
    return "\n".join(stacks)
