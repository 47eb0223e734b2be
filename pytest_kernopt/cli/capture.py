"""Rank where a program's device time goes, or record one function's calls as a problem."""

import argparse
import contextlib
import json
import os
import shlex
import shutil
import sys
from pathlib import Path

from pytest_kernopt.capture import launch, problem_files, ranking
from pytest_kernopt.capture import plan as plans
from pytest_kernopt.capture.plan import MOST_KINDS, Profile, Target
from pytest_kernopt.capture.problem_files import CANDIDATE, MOST_BENCHMARKS, VALUES, Recordings
from pytest_kernopt.core.cache import parse_size
from pytest_kernopt.core.errors import USAGE_ERROR, SetupError
from pytest_kernopt.core.files import typed_path
from pytest_kernopt.core.text import format_bytes, plural, printable

_DEFAULT_SIZE = "1G"


def declare(parser: argparse.ArgumentParser) -> None:
    parser.usage = "kernopt capture [TARGET --output=DIR [--max-size=SIZE]] [--json] -- COMMAND"
    parser.add_argument(
        "target",
        nargs="?",
        metavar="TARGET",
        help="a function or a module's class as package.module:name, or an op as aten::silu",
    )
    parser.add_argument("--output", metavar="DIR", help="a new folder for the problem")
    parser.add_argument(
        "--max-size", metavar="SIZE", help=f"the most to store of values (default: {_DEFAULT_SIZE})"
    )


def run(options: argparse.Namespace) -> int:
    """Return the program's exit code, unless that is 0 and there is nothing to show."""
    if options.target is None and (options.output or options.max_size):
        raise SetupError(
            "--output and --max-size go with a target. Name one, as package.module:name."
        )
    return (
        _rank(options) if options.target is None else _record(options, Target.parse(options.target))
    )


def _run_program(options: argparse.Namespace, plan: plans.Plan) -> int:
    return launch.run_program(options.program, plan, stdout=sys.stderr if options.json else None)


def _rank(options: argparse.Namespace) -> int:
    with launch.planned("rank") as plan:
        status = _run_program(options, plan)
        profiles = [one for one in launch.gathered(plan, plans.PROFILE, Profile) if one.rows]
        if not profiles:
            why = "the program ran no op of torch's, or was killed before its trace was read."
            return _failed(launch.why_nothing(plan, options.program, why), status)
        _say(*(f"note: {note}" for note in launch.notes_of(plan)))
    profile = ranking.merged(profiles)
    if options.json:
        print(json.dumps(ranking.as_plain(profile, options.program), indent=1))
    else:
        print(*map(printable, ranking.lines(profile, options.program)), sep="\n")
    return status


def _record(options: argparse.Namespace, target: Target) -> int:
    if not options.output:
        raise SetupError(f"recording {target} needs --output=DIR, a new folder for the problem.")
    max_bytes = parse_size(options.max_size or _DEFAULT_SIZE, "--max-size")
    folder = typed_path(options.output, Path.cwd())
    if (existed := folder.exists()) and (not folder.is_dir() or any(folder.iterdir())):
        raise SetupError(f"{folder} is in use, and would be overwritten. Name a new --output.")
    (values := folder / VALUES).mkdir(parents=True)
    status, recordings = 0, Recordings([], 0, set())
    with launch.planned(
        "record", target=target, values_folder=str(values), max_bytes=max_bytes
    ) as plan:
        try:
            status = _run_program(options, plan)
            recordings = problem_files.read_recordings(plan)
        finally:
            if not recordings.calls:
                shutil.rmtree(values)
                if not existed:
                    with contextlib.suppress(OSError):  # The program may have written there.
                        folder.rmdir()
        if not recordings.calls:
            return _failed(
                launch.why_nothing(plan, options.program, launch.never_called(plan)), status
            )
        problem_files.write_problem(folder, plan, target, recordings)
        notes = launch.notes_of(plan)
    _tell_of_problem(options, target, folder, recordings, notes)
    return status


def _tell_of_problem(
    options: argparse.Namespace, target: Target, folder: Path, found: Recordings, notes: list[str]
) -> None:
    candidate = os.path.relpath(folder / CANDIDATE)
    nbytes = sum(path.stat().st_size for path in (folder / VALUES).iterdir())
    if len(found.calls) >= MOST_KINDS:
        notes.append(f"only the first {MOST_KINDS} kinds of call were recorded")
    if (timed := sum(call.count for call in found.calls[:MOST_BENCHMARKS])) < found.total:
        notes.append(f"task.yml's benchmarks stand for {timed / found.total:.0%} of the calls")
    if options.json:
        calls = [{"call": call.label, "count": call.count} for call in found.calls]
        facts = {"candidate": candidate, "count": found.total, "calls": calls, "bytes": nbytes}
        print(json.dumps(facts | {"notes": notes}, indent=1))
        return
    kinds = plural(len(found.calls), "kind")
    _say(
        f"recorded {plural(found.total, 'call')} of {target}",
        f"they are of {kinds}, and their values take {format_bytes(nbytes)}",
        *(f"note: {note}" for note in notes),
        f"edit {candidate}, and then:",
        f"    {shlex.join(['pytest', f'--kernel={candidate}'])}",
        f"    {shlex.join(['kernopt', 'swap', f'{target}={candidate}', '--', *options.program])}",
    )


def _failed(error: SetupError, status: int) -> int:
    _say(*f"kernopt: {error}".splitlines())
    return status or USAGE_ERROR


def _say(*lines: str) -> None:
    """Write to stderr, so that the program's own output stays as it is."""
    for line in lines:
        print(printable(line), file=sys.stderr)
