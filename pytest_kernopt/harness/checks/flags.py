"""The `flags` check: both sides start from torch's exact settings, whatever the test left set."""

from pytest_kernopt.backends.torch import flags
from pytest_kernopt.harness.candidate import CandidateRunner
from pytest_kernopt.harness.check import Check


class Flags(Check):
    name = "flags"
    order = 130

    def prepare_runner(self, runner: CandidateRunner) -> None:
        runner.reference.base_flags = flags.pinned(runner.reference.flags_as_found)
