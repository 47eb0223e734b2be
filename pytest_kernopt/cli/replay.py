"""Evaluate versions of a kernel in order, as the iterations of a new run."""

from __future__ import annotations

import argparse
import json
import os
from pathlib import Path

from pytest_kernopt.base.errors import CandidateError, SetupError
from pytest_kernopt.contracts.detect import candidate_contracts
from pytest_kernopt.driver import progress
from pytest_kernopt.driver.sessions import Sessions, refuse_unfit
from pytest_kernopt.loop.tags import parse_tags


def declare(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "Other arguments after the versions go to pytest, such as --ncu or --M=4096."
    parser.set_defaults(for_pytest=[])
    parser.add_argument(
        "versions",
        nargs="+",
        metavar="FILE[:TAGS]",
        help="oldest first, each with the tags of its strategy, as in tiled.py:tiles,wide_loads",
    )


def run(options: argparse.Namespace) -> bool:
    refuse_unfit(options.for_pytest, "replay")
    if any(each.startswith("--kernopt-tags") for each in options.for_pytest):
        raise SetupError("each version has tags of its own. Give them as FILE:TAGS.")
    try:
        versions = list(map(_read_version, options.versions))
    except SetupError as error:
        order = " The versions must come before pytest's options." * bool(options.for_pytest)
        raise SetupError(f"{error}{order}") from None

    say, sessions = progress.printer(options.json), Sessions(options.for_pytest)
    place = "--kernopt-new-run"
    for number, (kernel, tags) in enumerate(versions, 1):
        say(f"[{number}/{len(versions)}] {os.path.relpath(kernel)}")
        ended = sessions.run(kernel, place, f"--kernopt-tags={','.join(tags)}")
        if ended.receipt is None:
            raise SetupError(f"pytest recorded no iteration of {kernel}:\n{ended.last_lines}")
        stored = progress.tell_verdict(ended.receipt, say)
        place = f"--kernopt-run-dir={stored.folder}"
    progress.tell_best(stored, say)
    if options.json:
        print(json.dumps(progress.result_of(stored), indent=1))
    if all(each.strategy.outcome == "rejected" for each in stored.iterations):
        raise CandidateError("every version fails. `pytest --kernel=FILE` gives the whole cause.")
    return True


def _read_version(argument: str) -> tuple[Path, tuple[str, ...]]:
    has_tags = ":" in argument and not os.path.exists(argument)
    name, _, tags = argument.rpartition(":") if has_tags else (argument, "", "")
    kernel = Path(os.path.abspath(name))
    candidate_contracts(kernel)  # So that a mistyped last name does not cost the whole replay.
    return kernel, parse_tags(tags)
