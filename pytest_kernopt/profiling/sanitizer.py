"""From compute-sanitizer's log to a few lines that name the kernel, the line and the tensor.

The compute-sanitizer program: where it is, and how it is called.
"""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from pytest_kernopt.core.programs import find_cuda_program
from pytest_kernopt.core.records import Record

# It keeps one tensor's overrun out of the next tensor.
PADDING_BYTES = 4096
# With each one's own options.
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
# They synchronise in ways that racecheck and synccheck do not follow. They have no lines.
# Fewer names than the diagnosis knows, since a match here hides an error.
_LIBRARY_KERNEL = re.compile(r"cublas|cudnn|nvjet|xmma|cutlass_\d|^(void )?at::")
_TOOL_FAILED = re.compile(r"not supported|Internal Sanitizer Error|Failed to|Unable to", re.I)
_ERRORS_SHOWN = 3


def find_sanitizer(named: str | None) -> str:
    need = "--kernopt-sanitize needs the CUDA toolkit"
    return find_cuda_program("compute-sanitizer", named, need, option="--kernopt-sanitizer-bin")


def command(sanitizer: str, tool: str, log: Path) -> list[str]:
    """What goes before the worker's command line."""
    return [
        # torch otherwise cuts its tensors out of large blocks, which the tool takes to be valid.
        *("env", "PYTORCH_NO_CUDA_MEMORY_CACHING=1"),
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


class Extent(NamedTuple):
    name: str
    start: int
    nbytes: int


class Error(Record, frozen=True):
    what: str
    kernel: str
    # Each as a file and a line.
    places: tuple[tuple[str, int], ...]
    address: int | None


def errors_in(log: str, tool: str) -> list[Error]:
    """One for each kind of error at each place. Warnings and the host's own are left out."""
    found: dict[object, Error] = {}
    for lines in _blocks(log):
        places = [match for line in lines if (match := _PLACE.search(line))]
        if not places or lines[0].startswith("Warning"):
            continue
        kernel = places[-1][1].replace("(anonymous namespace)::", "").partition("(")[0]
        is_library = _LIBRARY_KERNEL.search(kernel) and not any(each[2] for each in places)
        if is_library and tool in ("racecheck", "synccheck"):
            continue
        what = lines[0].removeprefix("Error: ").partition(" between ")[0].rstrip(".")
        sources = tuple(dict.fromkeys((each[2], int(each[3])) for each in places if each[2]))
        address = _ADDRESS.search("\n".join(lines))
        error = Error(what, kernel, sources, int(address[1], 16) if address else None)
        found.setdefault((what, kernel, sources), error)
    return list(found.values())


def has_reports(log: str) -> bool:
    return any(map(_PLACE.search, log.splitlines()))


def tool_failure(log: str) -> str | None:
    lines = (lines[0] for lines in _blocks(log) if not _PLACE.search("\n".join(lines)))
    return next((e for e in lines if _TOOL_FAILED.search(e) and not e.startswith("Warning")), None)


def describe(
    errors: Sequence[Error], tensors: Sequence[Extent], names: dict[str, str]
) -> list[str]:
    """`names` gives the user's name for a file that was compiled under another."""
    lines = []
    for error in errors[:_ERRORS_SHOWN]:
        files = ((Path(file).name, line) for file, line in error.places)
        places = " and ".join(f"{names.get(file, file)}:{line}" for file, line in files)
        where = _near(error, tensors)
        lines.append(
            f"  {error.what} in {error.kernel:.100}{f' at {places}' * bool(places)}{where}"
        )
    if (hidden := len(errors) - _ERRORS_SHOWN) > 0:
        lines.append(f"  and {hidden} more")
    return lines


def _blocks(log: str) -> list[list[str]]:
    """A report begins with a line that is not indented."""
    blocks: list[list[str]] = []
    for line in log.splitlines():
        if line.startswith(_PREFIX) and (text := line.removeprefix(_PREFIX)).strip():
            if not text.startswith("  ") or not blocks:
                blocks.append([])
            blocks[-1].append(text.strip())
    return blocks


def _near(error: Error, tensors: Sequence[Extent]) -> str:
    if (address := error.address) is None:
        return ""

    def distance(tensor: Extent) -> int:
        return max(0, tensor.start - address, address + 1 - tensor.start - tensor.nbytes)

    # The latest first, as addresses are used again.
    tensor = min(reversed(tensors), key=distance, default=None)
    if tensor is None or distance(tensor) > PADDING_BYTES * error.what.startswith("Invalid"):
        return ""
    return f": byte {address - tensor.start:,} of {tensor.name}, which has {tensor.nbytes:,}"
