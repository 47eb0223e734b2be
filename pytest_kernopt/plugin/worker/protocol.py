"""What the controller and the worker say to each other, and the files that they share.

What the controller says to the two workers that it times in turns, and what they answer.
"""

import pickle
import signal
import struct
from pathlib import Path
from typing import Any, Literal

from pytest_kernopt.core.records import CaseRecord, Device, Record, Stage
from pytest_kernopt.core.settings import OtherVersion
from pytest_kernopt.runs.gate.checkout import FilesUsed

# In the worker's private folder. Named pipes, since ncu stands between the two processes.
REQUESTS, REPLIES = "requests", "replies"
STDOUT, STDERR, STACK, STAGE = "stdout", "stderr", "stack", "stage"
# The controller is told of these. It reads any other stage from its file, and only after a loss.
OFF_THE_CLOCK = ("build", "waiting")

# Asks the worker for its stack. Not SIGUSR1, which LLVM takes over when Triton compiles.
STACK_SIGNAL = signal.SIGPWR if hasattr(signal, "SIGPWR") else signal.SIGUSR1

_LENGTH = struct.Struct("<Q")

# A test's file, and the rest of its id. Whole ids depend on the paths that pytest was given.
TestKey = tuple[str, str]


class Start(Record, frozen=True):
    args: tuple[str, ...]
    extra_args: tuple[str, ...]
    options: dict[str, Any]
    gpu: int | None
    timer: str
    why_not_timed: str | None
    under_tool: bool
    coverage: dict[str, Any] | None
    # A sweep's copies by their settings, from before any edit to the kernel.
    swept: dict[str, Path]
    # For the tests, if it is not the one that the plugin itself is found by.
    sys_path: tuple[str, ...] | None = None


class Collect(Record, frozen=True):
    files: tuple[str, ...]


class Capture(Record, frozen=True):
    """Run again a test whose cases went as `cases` records: for a tool, or for duels."""

    cases: tuple[CaseRecord, ...]
    # What each case is called to the tool.
    labels: tuple[str, ...] = ()
    tool: Literal["ncu", "sanitizer", "paired", "commit"] = "ncu"
    other_versions: tuple[OtherVersion, ...] = ()


class RunTest(Record, frozen=True):
    test: TestKey
    next_test: TestKey | None
    timeout_s: float
    capture: Capture | None = None


class Build(Record, frozen=True):
    """Fill the build cache for these .cu files, but for those that another process is building."""

    files: tuple[Path, ...]
    timeout_s: float


class Stop(Record, frozen=True):
    pass


class Ready(Record, frozen=True):
    device: Device


class Collected(Record, frozen=True):
    tests: frozenset[TestKey]
    # Each a file, and why it was not collected.
    errors: tuple[tuple[str, str], ...]
    # Whether each of the tests' checks is on by default.
    check_defaults: dict[str, bool]


class Refused(Record, frozen=True):
    """The worker cannot do what was asked, through no fault of a kernel."""

    reason: str


class Entered(Record, frozen=True):
    stage: Stage


class Report(Record, frozen=True):
    """A serialised test report, and how far each output file had grown by then."""

    data: dict[str, Any]
    output_sizes: tuple[int, int]


class Warned(Record, frozen=True):
    text: str
    category: str
    filename: str
    lineno: int


class ExitRequested(Record, frozen=True):
    reason: str
    returncode: int | None


class Finished(Record, frozen=True):
    device_works: bool


def encode(message: object) -> bytes:
    body = pickle.dumps(message)
    return _LENGTH.pack(len(body)) + body


def take_message(received: bytearray) -> object | None:
    """Remove and return the first message, if all of it has arrived."""
    if len(received) < _LENGTH.size:
        return None
    end = _LENGTH.size + _LENGTH.unpack_from(received)[0]
    if len(received) < end:
        return None
    message: object = pickle.loads(received[_LENGTH.size : end])
    del received[:end]
    return message


class Arrived(Record, frozen=True):
    """A test has come to `benchmark()`, and waits."""

    case: str


class WarmUp(Record, frozen=True):
    # Today's autotune choices, for the kernels that have not changed.
    choices: dict[str, str]


class Warm(Record, frozen=True):
    choices: dict[str, str]
    timer: str
    # The shapes and dtypes of its tensors.
    inputs: str
    files: FilesUsed


class Take(Record, frozen=True):
    """Answered with the samples' median. The controller holds the device's lock meanwhile."""

    count: int


class Taken(Record, frozen=True):
    median_us: float


class Failed(Record, frozen=True):
    """In place of `Taken`. The test cannot go on to fail until the controller lets the lock go."""

    why: str


class Leave(Record, frozen=True):
    pass
