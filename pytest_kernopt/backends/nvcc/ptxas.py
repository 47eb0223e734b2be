"""What nvcc printed: each kernel's resources, and the lines that the author should see."""

from __future__ import annotations

import re
import shutil
import subprocess

from pytest_kernopt.core.records import KernelResources

_ENTRY = re.compile(r"Compiling entry function '([^']+)'")
_STATISTICS = re.compile(r"ptxas info\s*:(?!.*Performance Loss)|\s+\d+ bytes stack frame")


def kernel_resources(log: str) -> tuple[KernelResources, ...]:
    _, *parts = _ENTRY.split(log)
    names, reports = parts[::2], parts[1::2]
    return tuple(map(_resources, _readable(names), reports))


def diagnostics(log: str) -> list[str]:
    """The log without ptxas's statistics."""
    return [line for line in log.splitlines() if line.strip() and not _STATISTICS.match(line)]


def warnings(log: str) -> tuple[str, ...]:
    lines = (line for line in diagnostics(log) if re.search(r"\bwarning\b.*:|ptxas info", line))
    return tuple(dict.fromkeys(line for line in lines if not line.startswith(" ")))


def _resources(name: str, report: str) -> KernelResources:
    # The functions that a kernel calls are listed after its own figures.
    own = re.match(r".*?Used \d+ registers[^\n]*", report, re.DOTALL)

    def figure(unit: str) -> int:
        found = re.search(rf"(\d+) {unit}", own[0] if own else report)
        return int(found[1]) if found else 0

    return KernelResources(
        name=name,
        registers=figure("registers"),
        spill_store_bytes=figure("bytes spill stores"),
        spill_load_bytes=figure("bytes spill loads"),
        stack_bytes=figure("bytes stack frame"),
        static_shared_bytes=figure("bytes smem"),
    )


def _readable(mangled: list[str]) -> list[str]:
    if not mangled or (program := shutil.which("c++filt")) is None:
        return mangled
    done = subprocess.run(
        [program, "--no-params", "--no-recurse-limit"],
        input="\n".join(mangled),
        capture_output=True,
        text=True,
    )
    names = done.stdout.replace("(anonymous namespace)::", "").splitlines()
    return names if len(names) == len(mangled) else mangled
