"""What a session tells the `kernopt` command that started it."""

from __future__ import annotations

from dataclasses import dataclass

from pytest_kernopt.runs.history.memory import Topic

# Names the file to write it to.
VARIABLE = "_KERNOPT_RECEIPT"


@dataclass(frozen=True)
class Receipt:
    run: str
    iteration: int
    memory: str
    topic: Topic
    # The reference, task.yml, and the modules that they use.
    problem_files: tuple[str, ...]
    test_files: tuple[str, ...]
    warnings: tuple[str, ...]
