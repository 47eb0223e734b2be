"""The facts that a session produces, and their conversion to and from plain data.

Records go into test reports and JSON files, and cross processes, so they hold no tensors. A figure
that is not known is None, never zero.
"""

from __future__ import annotations

import statistics
from dataclasses import fields, is_dataclass
from typing import Annotated, Any, Literal, TypeVar

import msgspec

Value = TypeVar("Value")

TimerName = Literal["cupti", "events", "wall"]
# This says what the L2 cache holds when a timed call begins.
Cache = Literal["cold", "warm", "steady"]
# This says which passes of a case are timed.
Mode = Literal["forward", "backward", "both"]
# A worker's stage decides its deadline, and whom a hang is held against.
Stage = Literal["test", "build", "problem", "waiting"]
# A task's shapes make one figure by the last shape's time, the mean or the geometric mean.
Ranking = Literal["last", "mean", "geom"]
Status = Literal["passed", "failed", "skipped"]
VariationOutcome = Literal["passed", "failed", "refused", "dropped"]
# "setup" blames the command, the problem or the machine; the others blame the candidate.
Fault = Literal[
    "wrong_result", "crashed", "hung", "build_failed", "failed", "profile_failed", "setup"
]

# A gradient is compared, and addressed, as these words and the name of its input.
GRADIENT_OF = "gradient of "
# These name the reference among the baselines, and the baseline of `--kernopt-compile`.
REFERENCE, COMPILED = "reference", "torch.compile"
# The notes on a GPU's state begin with these words.
GPU_MARKS = BUSY, THROTTLED = "busy GPU", "throttled GPU"


class Record(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """Plain data that is stored, or sent to another process.

    An unknown key is refused, since the file would lose it when it is next written.
    """

    def replace(self: Value, **changes: Any) -> Value:
        """Return a copy in which these fields have new values."""
        return msgspec.structs.replace(self, **changes)  # type: ignore[type-var]


def to_plain(record: Any) -> Any:
    """Return a record as built-in containers and scalars."""
    return msgspec.to_builtins(record, enc_hook=plain_value)


def plain_value(value: Any) -> Any:
    """Return a user's value as JSON can hold it. An object of any other type becomes its repr."""
    if value is None or type(value) in (bool, int):
        return value
    if is_dataclass(value) and not isinstance(value, type):
        return {field.name: plain_value(getattr(value, field.name)) for field in fields(value)}
    if isinstance(value, dict):
        return {str(key): plain_value(item) for key, item in value.items()}
    if isinstance(value, (list, tuple)):
        return (list if isinstance(value, list) else tuple)(map(plain_value, value))
    if isinstance(value, str):
        return "".join(value)
    return float(value) if isinstance(value, float) else repr(value)


def from_plain(kind: type[Value], data: Any) -> Value:
    """Rebuild a record. The ValueError for data of another form names the key and its place."""
    return msgspec.convert(data, kind)


class HotLine(Record, frozen=True):
    """A source line with its `share` of what a finding counts over the whole kernel.

    For a library's line, `near` is the user's FILE:LINE at or after which it was inlined.
    """

    file: str
    line: int
    share: float
    text: str | None
    near: str | None


class Change(Record, frozen=True):
    """Something to try. `entry` names its page in the knowledge base, or is empty."""

    tag: str
    text: str
    entry: str


class Finding(Record, frozen=True):
    """One thing that holds a kernel back, with the evidence and the changes to try."""

    id: str
    # It accounts for this part of the kernel's duration.
    time_share: float
    evidence: str
    metrics: dict[str, float]
    lines: tuple[HotLine, ...]
    changes: tuple[Change, ...]


class Roofline(Record, frozen=True):
    """A kernel's memory traffic and arithmetic, against the GPU's peaks."""

    bytes_per_s: float | None
    peak_bytes_per_s: float | None
    flops_per_s: float | None
    peak_flops_per_s: float | None
    # The peak is that of this unit, such as "fp32".
    arithmetic: str | None
    # This assumes the same bytes and the same arithmetic.
    max_speedup: float | None


class NcuRule(Record, frozen=True):
    """What one of ncu's own rules says of a launch."""

    name: str
    text: str
    # This is ncu's estimate of the kernel's time that could be saved.
    speedup_pct: float | None


class CallLimit(Record, frozen=True):
    """A timed call, against the least time for its bytes and arithmetic, and against its rivals."""

    time_us: float
    needed_bytes: int
    # It is None if the call or a rival took less, which shows the estimate to be wrong.
    least_us: float | None
    # The call is near that time, and no rival is faster.
    is_near: bool
    # This is the reference or an earlier iteration, whichever is the fastest, if it is faster.
    beaten_by: str | None
    beaten_at_us: float | None


class KernelProfile(Record, frozen=True):
    """One launch in an ncu report, diagnosed."""

    name: str
    duration_us: float | None
    # This is its share of all the launches of its case.
    time_share: float | None
    # This is the first finding's id, or "unknown".
    bottleneck: str
    at_limit: bool
    findings: tuple[Finding, ...]
    # The report lacks a metric for the rules with these ids.
    abstained: tuple[str, ...]
    roofline: Roofline
    case: str | None
    gpu: str | None
    backend: str
    is_library: bool
    compute_pct: float | None
    memory_pct: float | None
    dram_pct: float | None
    occupancy_pct: float | None
    l2_hit_pct: float | None
    registers: float | None
    # They are given only where the report lacks the metrics for many of our own rules.
    ncu_rules: tuple[NcuRule, ...] = ()
    # Only a session that has timed the launch's case knows this.
    call: CallLimit | None = None
    # The report has its instructions, and no source line for them.
    lacks_lines: bool = False
    # ncu failed to read some of the counters that it was asked for.
    has_nan_metrics: bool = False


class Tile(Record, frozen=True):
    """A block of values in a Triton kernel. A product's sides are its rows, columns and depth."""

    sides: tuple[int, ...]
    element_bytes: int


class TritonCode(Record, frozen=True):
    """The settings that a Triton kernel was compiled with, and what its code has."""

    num_warps: int
    num_stages: int
    # These are its whole-number tl.constexpr arguments.
    constants: dict[str, int]
    products: tuple[Tile, ...]
    largest_load: Tile | None
    constructs: tuple[str, ...]


class TracedLaunch(Record, frozen=True):
    """What can be told of a launch with no counters."""

    name: str
    duration_us: float
    blocks: int
    threads: int
    registers: int
    shared_bytes: int
    # This counts one thread's spills and stack.
    local_bytes: int | None
    max_occupancy_pct: float
    occupancy_limit: str
    triton: TritonCode | None = None


class Footprint(Record, frozen=True):
    """One call's launches, and the bytes that it moves if it reads and writes everything once."""

    launches: tuple[TracedLaunch, ...]
    bytes: int
    peak_bytes_per_s: float


class Device(Record, frozen=True):
    """The GPU or CPU that a session runs on, with the versions of its software."""

    kind: Literal["cuda", "cpu"]
    name: str
    torch_version: str
    triton_version: str | None
    interpreter: bool
    compute_capability: str | None = None
    memory_bytes: int | None = None
    uuid: str | None = None
    driver_cuda_version: str | None = None
    why_no_gpu: str | None = None

    @property
    def why_not_on_gpu(self) -> str | None:
        """The reason why some kernels will not run on a GPU, even if there is one."""
        return self.why_no_gpu or ("TRITON_INTERPRET is set" if self.interpreter else None)


class KernelResources(Record, frozen=True):
    """What ptxas gave one kernel."""

    name: str
    registers: int
    spill_store_bytes: int
    spill_load_bytes: int
    stack_bytes: int
    static_shared_bytes: int


class Build(Record, frozen=True):
    """The outcome of building a .cu file."""

    arch: str
    cached: bool
    seconds: float
    kernels: tuple[KernelResources, ...]
    warnings: tuple[str, ...]


class GpuState(Record, frozen=True):
    """What the driver said of the GPU while it was timed. A field is None if it did not say."""

    sm_clock_mhz: int | None
    max_sm_clock_mhz: int | None
    memory_clock_mhz: int | None
    throttled_by: tuple[str, ...] | None
    other_processes: int | None

    def since(self, before: GpuState) -> GpuState:
        """Return the state over the time from `before` until this reading.

        A process that was there only at one end is not counted, since it may have been one of ours
        on its way out.
        """
        reasons = self.throttled_by
        if before.throttled_by:
            reasons = tuple(dict.fromkeys([*before.throttled_by, *(reasons or ())]))
        others = self.other_processes and min(self.other_processes, before.other_processes or 0)
        return self.replace(throttled_by=reasons, other_processes=others)

    @property
    def doubts(self) -> tuple[str, ...]:
        """The notes on what may have disturbed the timing."""
        doubts = []
        if self.other_processes:
            doubts.append(f"{BUSY}: other processes had it open ({self.other_processes})")
        if self.throttled_by:
            is_known = self.sm_clock_mhz and self.max_sm_clock_mhz
            clock = f", at {self.sm_clock_mhz} of {self.max_sm_clock_mhz} MHz" if is_known else ""
            doubts.append(f"{THROTTLED}: by {' and '.join(self.throttled_by)}{clock}")
        return tuple(doubts)


class Timing(Record, frozen=True):
    """The samples of one function on one shape, and how they were taken."""

    timer: TimerName
    cache: Cache
    samples_us: tuple[float, ...]
    host_samples_us: tuple[float, ...]
    warmup_samples: int
    launches: int | None
    stopped_by: str
    notes: tuple[str, ...]
    gpu_state: GpuState | None = None
    # In the median call, nothing ran on the GPU for this long between its first and last launch.
    idle_us: float | None = None
    # If set, the stream could not be held through the call, so its gaps hold time of the host's.
    waits: bool = False
    # This is the line at which it waits, if that was found.
    waits_at: str | None = None
    # The samples take turns on this many copies of the tensors, as `stats.placement_of` tells.
    placements: Annotated[int, msgspec.Meta(ge=1)] = 1

    def __post_init__(self) -> None:
        if not self.samples_us or not self.host_samples_us:
            raise ValueError("a timing has no samples")

    @property
    def median_us(self) -> float:
        return statistics.median(self.samples_us)

    @property
    def host_us(self) -> float:
        return statistics.median(self.host_samples_us)


class PairedTiming(Record, frozen=True):
    """The candidate and an earlier iteration, timed in turns. Samples pair up by position."""

    against: int
    candidate_us: tuple[float, ...]
    other_us: tuple[float, ...] = msgspec.field(name="rival_us")


class Baseline(Record, frozen=True):
    """Another implementation, timed in turns with the candidate. Samples pair up by position."""

    name: str
    why_wrong: str | None
    why_not_timed: str | None
    candidate_us: tuple[float, ...] = ()
    own_us: tuple[float, ...] = ()
    placements: Annotated[int, msgspec.Meta(ge=1)] = 1


class Work(Record, frozen=True):
    """The floating-point operations and the bytes of one call, with the device's peaks for them."""

    flops: float | None
    bytes: float
    # Otherwise they were counted on the reference, whose algorithm may need more.
    are_flops_declared: bool
    peak_flops_per_s: float | None = None
    peak_bytes_per_s: float | None = None
    # The results have this many bytes, of which L2 can still hold some when the call ends.
    written_bytes: int = 0
    l2_bytes: int = 0


class OutputErrors(Record, frozen=True):
    """The L2 errors of one output, as shares of its L2 norm, or of its change from an input.

    The two errors are against the reference in float64, and are None if it was not run so.
    """

    # This is the candidate's distance from the reference.
    difference: float
    candidate: float | None
    reference: float | None
    # This is what one rounding to the output's dtype gives.
    rounding: float
    # If the output is an update, this names the input that it changes.
    change_from: str | None


class LargestErrors(Record, frozen=True):
    """The largest differences of any element from the reference's, on a case's first inputs."""

    absolute: float
    relative: float


class BackwardPlan(Record, frozen=True):
    """What a case's backward pass differentiates, so that it can be run again with no check."""

    # The positional arguments have these names, on which the inputs' names rest.
    positional: tuple[str, ...]
    # These get a gradient: tensors among the arguments, and a module's parameters.
    inputs: tuple[str, ...]
    parameters: tuple[str, ...]
    # These get an incoming gradient.
    outputs: tuple[str, ...]
    # The forward call writes to these arguments.
    written: tuple[str, ...]

    @property
    def gradients(self) -> list[str]:
        """The names under which the gradients are compared."""
        return [f"{GRADIENT_OF}{name}" for name in (*self.inputs, *self.parameters)]


class CaseRecord(Record, frozen=True):
    """What is known of one candidate on one shape. `name` tells a test's cases apart.

    A case has one record in the forward mode, and a further one for each other mode it is timed in.
    """

    name: str = ""
    shape: dict[str, Any] = msgspec.field(default_factory=dict)
    source_hash: str | None = None
    has_reference: bool = True
    called: bool = False
    checked: bool = False
    interpreted: bool = False
    build: Build | None = None
    notes: tuple[str, ...] = ()
    # These say what makes a pass or a time worth less.
    warnings: tuple[str, ...] = ()
    checks_off: tuple[str, ...] = ()
    failed_check: str | None = None
    sanitized_by: tuple[str, ...] = ()
    # Each output's tolerance is given in words.
    tolerances: dict[str, str] = msgspec.field(default_factory=dict)
    errors: dict[str, OutputErrors] = msgspec.field(default_factory=dict)
    # These are the `values` check's variations that were tried, with what came of each.
    variations: dict[str, VariationOutcome] = msgspec.field(default_factory=dict)
    reference_flags: dict[str, Any] = msgspec.field(default_factory=dict)
    candidate_flags: dict[str, Any] = msgspec.field(default_factory=dict)
    timing: Timing | None = None
    reference_timing: Timing | None = None
    paired_timings: tuple[PairedTiming, ...] = msgspec.field(default=(), name="duels")
    footprint: Footprint | None = None
    why_not_timed: str | None = None
    why_no_speedup: str | None = None
    autotune_choices: dict[str, str] = msgspec.field(default_factory=dict)
    mode: Mode = "forward"
    backward: BackwardPlan | None = None
    # One call holds at most this much memory beyond its inputs.
    peak_bytes: int | None = None
    reference_peak_bytes: int | None = None
    baselines: tuple[Baseline, ...] = ()
    work: Work | None = None
    # Only a definition's own check gives these.
    largest_errors: LargestErrors | None = None
    # In a ranking by the mean, its time counts this much.
    weight: float = 1.0

    @property
    def key(self) -> str:
        """What tells this record from the others of its test."""
        return self.label("")

    @property
    def speedup(self) -> float | None:
        if self.timing is None or self.reference_timing is None:
            return None
        return self.reference_timing.median_us / self.timing.median_us

    def label(self, test: str) -> str:
        label = f"{test}/{self.name}" if self.name else test
        return label if self.mode == "forward" else f"{label} ({self.mode})"


class TestRecord(Record, frozen=True):
    """One kernel test. `name` is its id without the folders, which change with rootdir."""

    name: str
    status: Status
    fault: Fault | None
    message: str
    cases: tuple[CaseRecord, ...]
    # This is set if the test was skipped for want of a GPU.
    why_not_run: str | None = None

    @property
    def forward_cases(self) -> list[CaseRecord]:
        """One record for each case, which has all that its checks found."""
        return [case for case in self.cases if case.mode == "forward"]

    @property
    def name_in_file(self) -> str:
        return self.name.partition("::")[2]
