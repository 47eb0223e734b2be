"""Finds and calls compute-sanitizer, and reads its log.

The log is reduced to a few lines that name the kernel, the source line and the tensor.
"""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from pytest_kernopt.core.programs import find_cuda_program
from pytest_kernopt.core.records import Record
from pytest_kernopt.core.text import function_name, plural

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
_FILE_AND_LINE = r"(?P<file>[^ ].*?):(?P<line>\d+)"
_PLACES = (
    # Newer versions print `at kernel()+0x460 in f.cu:9`.
    re.compile(
        r"(?:\bat |Device Frame: ?)(?!0x[0-9a-f]+\b)(?P<kernel>.+?)\+0x[0-9a-f]+"
        rf"(?: in {_FILE_AND_LINE})?(?: \[.*\])?$"
    ),
    # Older ones, such as CUDA 12.2's, print `at 0x460 in f.cu:9:kernel()`.
    re.compile(
        rf"(?:\bat 0x[0-9a-f]+ in |Device Frame:(?! ))(?!block\b)(?:{_FILE_AND_LINE}:)?"
        r"(?P<kernel>.+?)(?: \[[^][]*\])?$"
    ),
)
_WARNING = re.compile("warn", re.IGNORECASE)
# torch copies whole buffers, with the parts that nothing has written.
_ON_THE_HOST = re.compile("Host API memory access error|Program hit ")
_SUMMARY = re.compile(r"(?:ERROR SUMMARY: |RACECHECK SUMMARY: .*\()(\d+) error")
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
    """Return one error of each kind for each place, without warnings and the host's errors.

    A report in a form that is not known here is an error too, and so is a summary that counts more
    errors than were found.
    """
    found: dict[object, Error] = {}
    reports = [lines for lines in _blocks(log) if _is_report(lines)]
    for lines in reports:
        if _WARNING.match(lines[0]) or _ON_THE_HOST.match(lines[0]):
            continue
        places = _places_in(lines)
        signature = places[-1]["kernel"].replace("(anonymous namespace)::", "") if places else ""
        kernel = function_name(signature) or "a kernel"
        lined = (place for place in places if place["file"])
        sources = tuple(dict.fromkeys((place["file"], int(place["line"])) for place in lined))
        is_librarys = _LIBRARY_KERNEL.search(signature.partition("(")[0]) and not sources
        if is_librarys and tool in ("racecheck", "synccheck"):
            continue
        what = re.sub("(?i)^error: ", "", lines[0]).partition(" between ")[0].rstrip(".")
        address = _ADDRESS.search("\n".join(lines))
        error = Error(what, kernel, sources, int(address[1], 16) if address else None)
        found.setdefault((what, kernel, sources), error)
    counted = max((int(count) for count in _SUMMARY.findall(log)), default=0)
    if not found and counted > len(reports) and not tool_failure(log):
        return [Error(f"{plural(counted, 'error')}, by its summary,", "a kernel", (), None)]
    return list(found.values())


def has_reports(log: str) -> bool:
    """Return whether the log reports anything, even a warning."""
    return any(map(_is_report, _blocks(log)))


def tool_failure(log: str) -> str | None:
    """Return the line which says that the sanitizer itself failed, if there is one."""
    for lines in _blocks(log):
        if _says_tool_failed(lines) and not _WARNING.match(lines[0]):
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


def _places_in(lines: Sequence[str]) -> list[re.Match[str]]:
    on_device = (line for line in lines if not line.startswith("Host Frame"))
    found = (next(filter(None, (one.search(line) for one in _PLACES)), None) for line in on_device)
    return list(filter(None, found))


def _says_tool_failed(lines: Sequence[str]) -> bool:
    return bool(_TOOL_FAILED.search(lines[0])) and not _places_in(lines)


def _is_report(lines: Sequence[str]) -> bool:
    """Return whether a block is about the program. The tool's own messages have one line."""
    return bool(len(lines) > 1 or _places_in(lines)) and not _says_tool_failed(lines)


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
