"""What a command that runs several sessions says of them."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable
from pathlib import Path

from pytest_kernopt.core.plain import to_plain
from pytest_kernopt.core.text import printable
from pytest_kernopt.runs.history import layout, wording
from pytest_kernopt.runs.history.receipt import Receipt
from pytest_kernopt.runs.history.stored import StoredRun

Say = Callable[[str], None]


def printer(leaves_stdout_free: bool) -> Say:
    def say(text: str) -> None:
        lines = map(printable, text.splitlines())
        print(*lines, sep="\n", file=sys.stderr if leaves_stdout_free else sys.stdout, flush=True)

    return say


def tell_verdict(receipt: Receipt, say: Say) -> StoredRun:
    run = StoredRun.read(Path(receipt.run))
    iteration = run.iterations[receipt.iteration]
    failure = run.evaluation(iteration).failure
    cause = failure.message.splitlines()[:1] if failure else []
    for line in (*receipt.warnings, *wording.verdict_lines(iteration), *cause):
        say(f"  {line}")
    return run


def tell_best(run: StoredRun, say: Say) -> None:
    if why := run.evaluation(run.iterations[-1]).device.why_no_gpu:
        say(f"NOT RUN ON A GPU: {why}")
    for line in wording.best_lines(run):
        say(line)
    say(f"summary: {os.path.relpath(run.folder / layout.FINAL_SUMMARY)}")


def result_of(run: StoredRun) -> dict[str, object]:
    gain, best = wording.gain_of_best(run), run.manifest.best
    return {
        "run_dir": str(run.folder),
        "best_iteration": run.manifest.best_iteration,
        "best_kernel_path": str(run.folder / best.kernel_path) if best else None,
        "speedup": to_plain(gain.speedup) if gain else None,
        "iterations": [
            {"iteration": each.iteration, "median_us": each.median_us, **to_plain(each.strategy)}
            for each in run.iterations
        ],
    }
