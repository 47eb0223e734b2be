"""Run the whole loop unattended, with the built-in tuner or a coding agent."""

import argparse
import json
import math
import os
import signal
from pathlib import Path

from pytest_kernopt.cli.optimizer import sessions, workspace
from pytest_kernopt.cli.optimizer.agent import Agent
from pytest_kernopt.cli.optimizer.loop import DEFAULT_ITERATIONS, Author, Ending, Optimizer
from pytest_kernopt.cli.optimizer.tuner import Tuner
from pytest_kernopt.core.errors import SetupError
from pytest_kernopt.core.sources import Sources, read_sources
from pytest_kernopt.runs.history import layout, verdicts
from pytest_kernopt.runs.tuning.knobs import EXAMPLE

_AGENT_TIMEOUT_S = 1800.0


def declare(parser: argparse.ArgumentParser) -> None:
    parser.epilog = (
        f"The tuner varies what the source marks, as in {EXAMPLE}. "
        "Other arguments after the kernel go to pytest, such as --ref=ref.py --M=4096."
    )
    parser.set_defaults(for_pytest=[])
    add = parser.add_argument
    add("kernel", type=Path)
    add(
        "--max-iterations",
        "--kernopt-max-iterations",
        type=count,
        metavar="N",
        help=f"the run's length, with the baseline (default: {DEFAULT_ITERATIONS})",
    )
    add(
        "--agent",
        type=command,
        metavar="COMMAND",
        help="a shell command that gets a brief on stdin and edits $KERNOPT_KERNEL. It runs in the "
        "working copy; $OLDPWD is this folder",
    )
    add(
        "--agent-timeout",
        type=seconds,
        default=_AGENT_TIMEOUT_S,
        metavar="SECONDS",
        help=f"for one step (default: {_AGENT_TIMEOUT_S:g})",
    )
    add("--ncu", action=argparse.BooleanOptionalAction, help="default: if the machine can profile")
    add("--apply", action="store_true", help="at the end, write the best version over the kernel")


# argparse names these functions in its messages, as in "invalid count value".
def count(text: str) -> int:
    if (number := int(text)) < 1:
        raise argparse.ArgumentTypeError(f"it is {number}; it must be 1 or more.")
    return number


def seconds(text: str) -> float:
    if not 0 < (number := float(text)) < math.inf:
        raise argparse.ArgumentTypeError(f"it is {number:g}; it must be above 0.")
    return number


def command(text: str) -> str:
    if not text.strip():
        raise SetupError("--agent is empty. Give a command, or leave it out to use the tuner.")
    return text


def run(options: argparse.Namespace) -> bool:
    say = sessions.printer(options.json)
    sessions.refuse_options(options.for_pytest, "optimize")
    kernel = Path(os.path.abspath(options.kernel))
    sessions.refuse_non_candidate(kernel, options.for_pytest)
    if original := layout.original_of(kernel):
        raise SetupError(f"{kernel} belongs to a run. Name {original}, and that run goes on.")
    sources = read_sources(kernel)
    pytest = sessions.Sessions(["--kernopt-hold-values", *options.for_pytest], is_warm=True)
    author: Author = (
        Tuner(kernel, sources, pytest, say)
        if options.agent is None
        else Agent(options.agent, options.agent_timeout, kernel, pytest, say)
    )
    for stop in (signal.SIGTERM, signal.SIGHUP):  # An agent's stray edits must be put back.
        if signal.getsignal(stop) == signal.SIG_DFL:
            signal.signal(stop, signal.default_int_handler)
    optimizer = Optimizer(pytest, author, options.max_iterations, options.ncu, say)
    try:
        ending = optimizer.optimize(kernel)
    except KeyboardInterrupt:
        say("interrupted. The finished iterations are stored, and the same command goes on")
        raise
    say(f"stopped: {ending.reason}")
    sessions.tell_best(ending.run, say)
    is_applied, what_to_do = _apply_best(kernel, sources, ending, options.apply)
    say(what_to_do)
    if options.json:
        own = {"stopped_because": ending.reason, "applied": is_applied}
        print(json.dumps(sessions.result_of(ending.run) | own, indent=1))
    return not ending.gave_up


def _apply_best(kernel: Path, began_as: Sources, ending: Ending, asked: bool) -> tuple[bool, str]:
    """Write the best version over the kernel, if that was asked for and is a gain.

    Return whether it was written, and what to tell the user.
    """
    run, name = ending.run, os.path.relpath(kernel)
    if (best := run.manifest.best) is None:
        return False, "no version is eligible"
    current = run.iterations[ending.report.iteration]
    if current == best:
        return False, f"{name} is the best version"
    if verdicts.fastest((current, best), run.iterations) == current:
        return False, f"{name} is as fast as the best version"
    path = os.path.relpath(run.folder / best.kernel_path)
    if not asked:
        return False, f"the best version is {path}; --apply writes it over {name}"
    problem = set(map(Path, ending.report.problem_files))
    written = workspace.apply(kernel, began_as, run.sources(best), problem)
    return True, (
        f"applied {path} to {', '.join(map(os.path.relpath, written))}; the run's {current.folder} "
        "keeps what was there. Only the kernel's tests have run on it"
    )
