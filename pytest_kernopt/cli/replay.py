"""Evaluate versions of a kernel in order, as the iterations of a new run."""

import argparse
import json
import os
from pathlib import Path

from pytest_kernopt.cli.optimizer import sessions
from pytest_kernopt.core.errors import USAGE_ERROR, CandidateError, SetupError
from pytest_kernopt.problems.format import fits_a_format
from pytest_kernopt.runs.history import layout
from pytest_kernopt.runs.history.records import parse_tags


def declare(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "Other arguments after the versions go to pytest, such as --ncu or --M=4096."
    parser.set_defaults(for_pytest=[])
    parser.add_argument(
        "versions",
        nargs="+",
        metavar="FILE[:TAGS]",
        help="oldest first, each with the tags of its strategy, as in tiled.py:tiles,wide_loads",
    )
    parser.add_argument(
        "--run-dir", "--kernopt-run-dir", type=Path, metavar="DIR", help="for the new run"
    )


def run(options: argparse.Namespace) -> bool:
    _check(options)
    versions = [_read_version(version, options.for_pytest) for version in options.versions]
    say, pytest = sessions.printer(options.json), sessions.Sessions(options.for_pytest)
    folder, count, is_machine_sound = options.run_dir, 0, True
    for number, (kernel, tags) in enumerate(versions, 1):
        say(f"[{number}/{len(versions)}] {os.path.relpath(kernel)}")
        place = f"--kernopt-run-dir={folder}" if folder else "--kernopt-new-run"
        session = pytest.run(kernel, place, f"--kernopt-tags={','.join(tags)}")
        stored = sessions.tell_verdict(session.report_for(kernel), say)
        if len(stored.iterations) == count:
            say("  it has the same source as that iteration, so it makes no new one")
        if session.status == USAGE_ERROR:  # For example, --ncu is denied its counters.
            say(session.last_lines)
            is_machine_sound = False
        folder, count = stored.folder, len(stored.iterations)
    sessions.tell_best(stored, say)
    if options.json:
        print(json.dumps(sessions.result_of(stored), indent=1))
    if all(iteration.strategy.outcome == "rejected" for iteration in stored.iterations):
        raise CandidateError("every version fails. `pytest --kernel=FILE` gives the whole cause.")
    return is_machine_sound


def _check(options: argparse.Namespace) -> None:
    limits = ("--max-iterations", "--kernopt-max-iterations")
    sessions.refuse_options(options.for_pytest, "replay", *limits)
    if any(argument.startswith("--kernopt-tags") for argument in options.for_pytest):
        raise SetupError("each version has tags of its own. Give them as FILE:TAGS.")
    for argument in options.for_pytest:
        if fits_a_format(sessions.formats_for(None), _split_tags(argument)[0]):
            raise SetupError(f"{argument} comes after an option. Name all the versions first.")
    if options.run_dir and (options.run_dir / layout.MANIFEST).exists():
        raise SetupError(f"{options.run_dir} already holds a run. Name another folder.")


def _read_version(argument: str, for_pytest: list[str]) -> tuple[Path, tuple[str, ...]]:
    """Return a version's file and tags.

    All are read before any runs, so that a mistyped last name does not cost the whole replay.
    """
    kernel, tags = _split_tags(argument)
    sessions.refuse_non_candidate(kernel, for_pytest)
    return kernel, parse_tags(tags)


def _split_tags(argument: str) -> tuple[Path, str]:
    has_tags = ":" in argument and not os.path.exists(argument)
    name, _, tags = argument.rpartition(":") if has_tags else (argument, "", "")
    return Path(os.path.abspath(name)), tags
