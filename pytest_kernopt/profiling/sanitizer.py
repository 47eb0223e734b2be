"""Finds and calls compute-sanitizer, and reads its log.

The log is reduced to a few lines that name the kernel, the source line and the tensor.
"""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from pytest_kernopt.core.programs import find_cuda_program
from pytest_kernopt.core.records import Record

# The padding keeps one tensor's overrun out of the next tensor.
PADDING_BYTES = 4096
# Each tool is listed with its own options.
TOOLS = {
    "memcheck": (f"--padding={PADDING_BYTES}",),
    "racecheck": (),
    "initcheck": (),
    "synccheck": (),
}

_PREFIX = "========="
_PLACE = re.compile(
    r"(?:\bat|Device Frame:) (?!0x[0-9a-f]+\b)(.+?)\+0x[0-9a-f]+(?: in (.+?):(\d+))?(?: \[.*\])?$"
)
_ADDRESS = re.compile(r"(?:Address|Access (?:to|at)) (0x[0-9a-f]+)")
# These kernels have no source lines, and synchronise in ways that racecheck and synccheck do not
# follow. The list is kept short, since the errors of a kernel that matches it are ignored.
_LIBRARY_KERNEL = re.compile(r"cublas|cudnn|nvjet|xmma|cutlass_\d|^(void )?at::")
_TOOL_FAILED = re.compile(r"not supported|Internal Sanitizer Error|Failed to|Unable to", re.I)
_ERRORS_SHOWN = 3


class Extent(NamedTuple):
    """The place of a tensor's storage in memory."""

    name: str
    start: int
    nbytes: int


class Error(Record, frozen=True):
    """An error that the sanitizer found in a kernel."""

    what: str
    kernel: str
    # Each place is a file and a line.
    places: tuple[tuple[str, int], ...]
    address: int | None


def find_sanitizer(named: str | None) -> str:
    need = "--kernopt-sanitize needs the CUDA toolkit"
    return find_cuda_program("compute-sanitizer", named, need, option="--kernopt-sanitizer-bin")


def command(sanitizer: str, tool: str, log: Path) -> list[str]:
    """Return the words that go before the worker's command line."""
    return [
        # torch otherwise cuts its tensors out of large blocks, which the tool takes to be valid.
        "env",
        "PYTORCH_NO_CUDA_MEMORY_CACHING=1",
        sanitizer,
        f"--tool={tool}",
        *TOOLS[tool],
        "--target-processes=application-only",
        "--launch-timeout=0",
        "--report-api-errors=no",
        "--show-backtrace=device",
        "--print-limit=1000",
        f"--log-file={str(log).replace('%', '%%')}",
    ]


def errors_in(log: str, tool: str) -> list[Error]:
    """Return one error of each kind for each place, without warnings and the host's errors."""
    found: dict[object, Error] = {}
    for lines in _blocks(log):
        places = [match for line in lines if (match := _PLACE.search(line))]
        if not places or lines[0].startswith("Warning"):
            continue
        kernel = places[-1][1].replace("(anonymous namespace)::", "").partition("(")[0]
        sources = tuple(dict.fromkeys((place[2], int(place[3])) for place in places if place[2]))
        if _LIBRARY_KERNEL.search(kernel) and not sources and tool in ("racecheck", "synccheck"):
            continue
        what = lines[0].removeprefix("Error: ").partition(" between ")[0].rstrip(".")
        address = _ADDRESS.search("\n".join(lines))
        error = Error(what, kernel, sources, int(address[1], 16) if address else None)
        found.setdefault((what, kernel, sources), error)
    return list(found.values())


def has_reports(log: str) -> bool:
    """Return whether the log reports anything in a kernel, even a warning."""
    return any(map(_PLACE.search, log.splitlines()))


def tool_failure(log: str) -> str | None:
    """Return the line which says that the sanitizer itself failed, if there is one."""
    for lines in _blocks(log):
        is_failure = _TOOL_FAILED.search(lines[0]) and not lines[0].startswith("Warning")
        if is_failure and not _PLACE.search("\n".join(lines)):
            return lines[0]
    return None


def describe(
    errors: Sequence[Error], tensors: Sequence[Extent], names: dict[str, str]
) -> list[str]:
    """Return a line for each of the first few errors.

    `names` gives the user's name for a file that was compiled under another.
    """
    lines = []
    for error in errors[:_ERRORS_SHOWN]:
        files = ((Path(file).name, line) for file, line in error.places)
        places = " and ".join(f"{names.get(file, file)}:{line}" for file, line in files)
        at = f" at {places}" if places else ""
        lines.append(f"  {error.what} in {error.kernel:.100}{at}{_byte_of_tensor(error, tensors)}")
    if (hidden := len(errors) - _ERRORS_SHOWN) > 0:
        lines.append(f"  and {hidden} more")
    return lines


def _blocks(log: str) -> list[list[str]]:
    """Split the log into reports. A report begins with a line that is not indented."""
    blocks: list[list[str]] = []
    for line in log.splitlines():
        if line.startswith(_PREFIX) and (text := line.removeprefix(_PREFIX)).strip():
            if not text.startswith("  ") or not blocks:
                blocks.append([])
            blocks[-1].append(text.strip())
    return blocks


def _byte_of_tensor(error: Error, tensors: Sequence[Extent]) -> str:
    if (address := error.address) is None:
        return ""

    def distance(tensor: Extent) -> int:
        return max(0, tensor.start - address, address + 1 - tensor.start - tensor.nbytes)

    # The latest tensor comes first, as addresses are used again.
    tensor = min(reversed(tensors), key=distance, default=None)
    max_distance = PADDING_BYTES if error.what.startswith("Invalid") else 0
    if tensor is None or distance(tensor) > max_distance:
        return ""
    return f": byte {address - tensor.start:,} of {tensor.name}, which has {tensor.nbytes:,}"
