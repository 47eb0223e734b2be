"""The messages between the controller and a worker, and the files that the two share.

The controller sends `Start`, `Collect`, any number of `RunTest` and `Build`, and `Stop`. The
messages from `AtBenchmark` on are for timing two workers in turns. A warm worker first gets
`Prepare` from its keeper, and `Resume` from the controller. A screening also sends `UseKernel` and
`AskSurvey` between tests.
"""

import pickle
import signal
import struct
from pathlib import Path
from typing import Any, Literal

import msgspec

from pytest_kernopt.core.records import Cache, CaseRecord, Device, Ranking, Record, Stage
from pytest_kernopt.core.settings import OtherVersion, Trial, VariationPlan
from pytest_kernopt.runs.gate.checkout import FilesUsed

# These lie in the worker's folder. The pipes are named, since ncu stands between the processes.
REQUESTS, REPLIES = "requests", "replies"
STDOUT, STDERR, STACK, STAGE = "stdout", "stderr", "stack", "stage"
# A warm worker makes this file once its session is over.
STOPPED = "stopped"
# In a tool's command, this stands for the worker's folder.
FOLDER = "{worker}"
# The controller is told of these. It reads any other stage from its file, and only after a loss.
OFF_THE_CLOCK = ("build", "waiting")

# This asks the worker for its stack. It avoids SIGUSR1, which LLVM takes when Triton compiles.
STACK_SIGNAL = signal.SIGPWR if hasattr(signal, "SIGPWR") else signal.SIGUSR1

_LENGTH = struct.Struct("<Q")

# This is a test's file and the rest of its id. Whole ids depend on the paths given to pytest.
TestKey = tuple[str, str]


class Prepare(Record, frozen=True):
    """A request to open the device and warm up, ahead of any session. The reply is `Ready`."""

    gpu: int | None
    under_tool: bool
    # A file that has changed since this time makes the worker stale.
    began_ns: int


class Lent(Record, frozen=True):
    """A keeper's first message to a controller."""

    pid: int
    folder: Path


class Ended(Record, frozen=True):
    """A keeper's second message, once its worker has ended."""

    returncode: int


class Resume(Record, frozen=True):
    """What a warm worker must take on, that a cold one is started with."""

    cwd: Path
    sys_path: tuple[str, ...]
    environment: dict[str, str]


class Resumed(Record, frozen=True):
    why_stale: str | None


class Stopped(Record, frozen=True):
    """A warm worker's last message. Its fixtures are torn down."""


class Start(Record, frozen=True):
    """The message that says how to open the device and how to start pytest."""

    args: tuple[str, ...]
    extra_args: tuple[str, ...]
    options: dict[str, Any]
    gpu: int | None
    timer: str
    cache: Cache
    why_not_timed: str | None
    under_tool: bool
    coverage: dict[str, Any] | None
    # These are a sweep's copies by their settings, from before any edit to the kernel.
    swept: dict[str, Path]
    # It is set if the tests need another sys.path than the one that the plugin is found by.
    sys_path: tuple[str, ...] | None = None
    screens: bool = False


class Collect(Record, frozen=True):
    # With none, the worker selects tests as a controller does.
    files: tuple[str, ...]


class Rerun(Record, frozen=True):
    """A request to run a test again, under a tool or for paired timing."""

    cases: tuple[CaseRecord, ...]  # These record how the test's first run went.
    # Each record's key has one: an NVTX range under ncu, or a file of tensors under the sanitizer.
    labels: dict[str, str] = msgspec.field(default_factory=dict)
    purpose: Literal["ncu", "sanitizer", "paired", "commit"] = "ncu"
    other_versions: tuple[OtherVersion, ...] = ()

    def records_of(self, index: int) -> list[CaseRecord]:
        """Return the records of the test's case at this index, or none if it had fewer cases."""
        names = list(dict.fromkeys(case.name for case in self.cases))[index : index + 1]
        return [case for case in self.cases if case.name in names]


class RunTest(Record, frozen=True):
    test: TestKey
    next_test: TestKey | None
    timeout_s: float
    rerun: Rerun | None = None
    variations: VariationPlan | None = None


class Build(Record, frozen=True):
    """A request to build .cu files into the cache, but for those that another process builds."""

    files: tuple[Path, ...]
    timeout_s: float


class UseKernel(Record, frozen=True):
    """A request to run the next tests on this copy, with few samples. It has no reply."""

    path: Path
    with_all_checks: bool


class AskSurvey(Record, frozen=True):
    """A request for a `Survey`."""


class Survey(Record, frozen=True):
    """What a screening needs to know of its tests, and of what they have done so far."""

    # It has each test of the kernel, in the task's order.
    timeouts_s: dict[TestKey, float]
    ranking_by: Ranking
    # This many more workers like this one fit in memory.
    room_for_workers: int
    autotune_lists: dict[str, dict[str, dict[str, str]]]


class Stop(Record, frozen=True):
    """A request to tear down the fixtures and exit."""


class Ready(Record, frozen=True):
    """The reply to `Start`, which is sent once the device is open."""

    device: Device


class Collected(Record, frozen=True):
    tests: frozenset[TestKey]
    # Each is a file and the reason why it was not collected.
    errors: tuple[tuple[str, str], ...]
    # It says whether each of the tests' checks is on by default.
    check_defaults: dict[str, bool]


class Refused(Record, frozen=True):
    """The worker cannot do what was asked, through no fault of a kernel."""

    reason: str


class StageEntered(Record, frozen=True):
    """The worker has entered or left a stage that does not count towards the test's deadline."""

    stage: Stage


class Trying(Record, frozen=True):
    """The worker has begun a trial, or with None has ended one and is still sound."""

    trial: Trial | None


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
    """The last reply to `RunTest` or `Build`."""

    device_works: bool


class AtBenchmark(Record, frozen=True):
    """A test has come to `benchmark()`, and waits for `WarmUp` or `Continue`."""

    case: str


class WarmUp(Record, frozen=True):
    # These are the current version's autotune choices, for the kernels that have not changed.
    choices: dict[str, str]


class WarmedUp(Record, frozen=True):
    """The reply to `WarmUp`, with what decides whether the two versions can be compared."""

    choices: dict[str, str]
    timer: str
    # It lists the shapes and dtypes of the tensors.
    inputs: str
    files: FilesUsed
    peak_bytes: int | None


class TakeSamples(Record, frozen=True):
    """A request for the median of some samples. The controller holds the device's lock for it."""

    count: int


class SamplesTaken(Record, frozen=True):
    median_us: float


class SamplingFailed(Record, frozen=True):
    """The reply in place of `SamplesTaken` after an exception.

    The test cannot go on to fail until the controller releases the device's lock.
    """

    why: str


class Continue(Record, frozen=True):
    """A request to return from `benchmark()` and go on with the test."""


def encode(message: object) -> bytes:
    """Return a message's pickle, after its length."""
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
