"""Run a program with a candidate in a function's place, and report its error and its gain."""

import argparse
import contextlib
import json
import math
import statistics
import subprocess
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from pytest_kernopt.backends.lock import lock_of
from pytest_kernopt.backends.nvidia.driver import visible_uuids
from pytest_kernopt.capture import launch, ranking
from pytest_kernopt.capture import plan as plans
from pytest_kernopt.capture.plan import TARGET_RANGE, CallError, Plan, Profile, Target
from pytest_kernopt.cli.optimizer.sessions import last_lines
from pytest_kernopt.core import stats
from pytest_kernopt.core.errors import KERNEL_FAILED, CandidateError, SetupError
from pytest_kernopt.core.files import typed_path
from pytest_kernopt.core.records import to_plain
from pytest_kernopt.core.sources import read_outline
from pytest_kernopt.core.text import align, format_us, plural, printable

# With fewer pairs of runs, the interval's formula does not hold.
_LEAST_RUNS, _MOST_RUNS = 5, 100
# No rounding explains an error of this share of a result's L2 norm.
_WRONG = 0.05
_BY_CTRL_C = 130


class _Gain(NamedTuple):
    """The mean times of several runs without the candidate and with it."""

    original_us: float
    candidate_us: float
    speedup: stats.Speedup


def declare(parser: argparse.ArgumentParser) -> None:
    parser.usage = "kernopt swap TARGET=FILE [--runs=N] [--json] -- COMMAND"
    parser.add_argument(
        "swap", metavar="TARGET=FILE", help="as package.module:name=mine.py; the file defines name"
    )
    parser.add_argument(
        "--runs",
        type=int,
        default=_LEAST_RUNS,
        metavar="N",
        help=f"the timed runs of each side (default: {_LEAST_RUNS}); 0 only compares results",
    )


def run(options: argparse.Namespace) -> int:
    target, candidate = _read(options)
    lock = lock_of(next(iter(visible_uuids()), None))
    lock.waiting = _announcing_wait
    _progress("comparing the two on the program's calls")
    with launch.planned("compare", target=target, candidate=candidate) as plan:
        with lock.shared(), lock.covering_children():
            _run_once(options.program, plan)
        if not (errors := launch.gathered(plan, plans.ERRORS, CallError)):
            raise launch.why_nothing(plan, options.program, launch.never_called(plan))
    worst = {error.name: error for error in sorted(errors, key=lambda error: error.relative)}
    compared, shown = (
        len({error.call for error in errors}),
        [worst[name] for name in dict.fromkeys(one.name for one in errors)],
    )
    is_wrong = any(error.relative > _WRONG for error in shown)
    if not options.json:
        print(*map(printable, _error_lines(shown, compared)), sep="\n", flush=True)
    profiles: dict[str | None, list[Profile]] = {None: [], candidate: []}
    for number in range(0 if is_wrong else options.runs):
        _progress(f"timing both, run {number + 1} of {options.runs}")
        # Each side goes first in turn, so that a drift falls on both.
        with lock.alone(), lock.covering_children():
            for side in list(profiles)[:: -1 if number % 2 else 1]:
                profiles[side].append(_profile(options.program, target, side))
    gains = _gains(profiles[None], profiles[candidate]) if profiles[None] else {}
    if options.json:
        print(json.dumps(_as_plain(shown, compared, is_wrong, gains), indent=1))
    elif gains:
        print("", *_gain_lines(gains, profiles[candidate][0], options.runs), sep="\n")
    return KERNEL_FAILED if is_wrong else 0


def _read(options: argparse.Namespace) -> tuple[Target, str]:
    name, _, file = options.swap.partition("=")
    target, path = Target.parse(name), typed_path(file, Path.cwd())
    if path.suffix != ".py" or not path.is_file():
        raise SetupError(f"{options.swap} names no Python file. Give {target}=mine.py.")
    if not (outline := read_outline(path)).defines(target.name) and not outline.is_open:
        raise SetupError(f"{path} must define {target.name}, as the original is called.")
    if options.runs and not _LEAST_RUNS <= options.runs <= _MOST_RUNS:
        raise SetupError(f"--runs is {options.runs}. Give 0, or {_LEAST_RUNS} to {_MOST_RUNS}.")
    return target, str(path)


def _progress(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


@contextlib.contextmanager
def _announcing_wait() -> Iterator[None]:
    _progress("waiting for another session that is using the device")
    yield


def _run_once(program: Sequence[str], plan: Plan) -> None:
    """Run the program, whose output is shown only if it fails."""
    with (log := Path(plan.folder, "output")).open("wb") as file:
        status = launch.run_program(
            program, plan, stdin=subprocess.DEVNULL, stdout=file, stderr=file
        )
    if status == _BY_CTRL_C:
        raise KeyboardInterrupt
    if status and plan.candidate and plan.files(plans.SWAPPED):
        raise CandidateError(
            f"with the candidate, the program exits with {status}:\n{last_lines(log)}"
        )
    if status:
        raise SetupError(
            f"the program exits with {status} by itself. Correct it:\n{last_lines(log)}"
        )


def _profile(program: Sequence[str], target: Target, candidate: str | None) -> Profile:
    with launch.planned("time", target=target, candidate=candidate) as plan:
        _run_once(program, plan)
        if not (profiles := launch.gathered(plan, plans.PROFILE, Profile)):
            why = "the program left no trace. It must end by returning, or by sys.exit."
            raise launch.why_nothing(plan, program, why)
    return ranking.merged(profiles)


def _gains(*sides: list[Profile]) -> dict[str, _Gain]:
    def in_calls(profile: Profile) -> float:
        return sum(row.time_us for row in profile.rows if row.name == TARGET_RANGE)

    gains = {}
    for part, time_of in (("calls", in_calls), ("program", lambda profile: profile.total_us)):
        before, after = (list(map(time_of, profiles)) for profiles in sides)
        if all(before) and all(after):
            means = statistics.fmean(before), statistics.fmean(after)
            gains[part] = _Gain(*means, stats.of_means(before, after))
    return gains


def _error_lines(errors: list[CallError], compared: int) -> Iterator[str]:
    rows = [[f"worst of {plural(compared, 'real call')}", "L2 error", "largest", "in call"]]
    rows += [
        [one.name, f"{one.relative:.2g}", f"{one.largest:.2g}", f"{one.call:,}"] for one in errors
    ]
    yield from align(rows)
    for error in errors:
        if error.relative > _WRONG:
            yield f"WRONG: {error.misfit or f'{error.name} is off by {error.relative:.0%}'}"
    if any(error.relative > _WRONG for error in errors):
        yield "NOT TIMED: correct it first. `pytest --kernel=FILE` names the likely cause"


def _gain_lines(gains: dict[str, _Gain], profile: Profile, runs: int) -> Iterator[str]:
    rows = [
        [
            "time on the CPU" if profile.device == "cpu" else "device time",
            "original",
            "candidate",
            "speedup",
        ]
    ]
    for part, gain in gains.items():
        title = "its calls" if part == "calls" else "the program"
        rows.append([title, *map(format_us, gain[:2]), str(gain.speedup)])
    yield from align(rows)
    window = ranking.describe_window(profile)
    yield f"means of {runs} runs each, in turns, over {window}; 99% intervals"
    if "calls" not in gains:
        yield "note: in those steps, a side was never called or launched nothing"


def _as_plain(
    errors: list[CallError], compared: int, is_wrong: bool, gains: dict[str, _Gain]
) -> dict[str, Any]:
    def finite(value: object) -> object:
        return None if value == math.inf else value

    return {
        "is_wrong": is_wrong,
        "calls_compared": compared,
        "errors": [{key: finite(value) for key, value in to_plain(one).items()} for one in errors],
        "times": {part: to_plain(gain._asdict()) for part, gain in gains.items()},
    }
