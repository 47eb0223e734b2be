"""A test's result as a trace of SOL-ExecBench's or FlashInfer-Bench's."""

from pathlib import Path
from typing import Any

import msgspec

from pytest_kernopt.core.errors import SetupError
from pytest_kernopt.core.files import timestamp
from pytest_kernopt.core.records import CaseRecord, Device, LargestErrors, TestRecord
from pytest_kernopt.problems.definitions.schema import DefinedProblem, read_problem
from pytest_kernopt.problems.problem import find_problem

_STATUSES = {"build_failed": "COMPILE_ERROR", "hung": "TIMEOUT"}
# A failure of these checks is no numeric fault. SOL-ExecBench has a status of its own for that.
_SHORTCUTS = ("tampering", "threads", "streams", "outputs")


def problem_to_trace(kernel: Path | None, ref: Path | None, output: Path) -> DefinedProblem:
    """Return the kernel's problem. Raise SetupError if it has none to write traces for."""
    reference = find_problem(kernel, ref).reference if kernel else None
    if reference is None or reference.suffix != ".json":
        raise SetupError("--kernopt-trace needs a --kernel whose problem is a definition's JSON.")
    problem = read_problem(reference)
    if problem.workloads_path and output.resolve() == problem.workloads_path.resolve():
        raise SetupError(
            f"--kernopt-trace would overwrite the workloads in {output}. Name another."
        )
    return problem


def trace_of(
    problem: DefinedProblem, solution: str, shape: dict[str, Any], test: TestRecord, device: Device
) -> dict[str, Any] | None:
    """Return a test's trace, or None if it neither failed by the solution's fault nor was timed."""
    case = next(iter(test.forward_cases), CaseRecord())
    if (
        test.status == "skipped"
        or test.fault == "setup"
        or not shape.keys() >= {*problem.variables}
    ):
        return None
    status = "PASSED" if test.status == "passed" else _status_of_failure(problem, test, case)
    errors = case.largest_errors or LargestErrors(0.0, 0.0)
    correctness = {"max_relative_error": errors.relative, "max_absolute_error": errors.absolute}
    performance = None
    if status == "PASSED":
        if case.timing is None:
            return None
        reference_us = case.reference_timing.median_us if case.reference_timing else 0.0
        performance = {
            "latency_ms": case.timing.median_us / 1000,
            "reference_latency_ms": reference_us / 1000,
            "speedup_factor": case.speedup or 0.0,
        }
    libraries = {"torch": device.torch_version, "triton": device.triton_version}
    return {
        "definition": problem.definition.name,
        "workload": _plain(problem.workload_for(shape)),
        "solution": solution,
        "evaluation": {
            "status": status,
            "environment": {
                "hardware": device.name,
                "libs": {name: version for name, version in libraries.items() if version},
            },
            "timestamp": timestamp(),
            "log": "\n".join(filter(None, [test.message, *case.warnings])),
            "correctness": correctness if status in ("PASSED", "INCORRECT_NUMERICAL") else None,
            "performance": performance,
        },
    }


def _status_of_failure(problem: DefinedProblem, test: TestRecord, case: CaseRecord) -> str:
    if test.fault != "wrong_result":
        return _STATUSES.get(test.fault or "", "RUNTIME_ERROR")
    if case.failed_check == "outputs":
        for word in ("shape", "dtype"):
            if f" has {word} " in test.message:
                return f"INCORRECT_{word.upper()}"
    if case.failed_check in _SHORTCUTS:
        return "RUNTIME_ERROR" if problem.is_flashinfers else "REWARD_HACK"
    return "INCORRECT_NUMERICAL"


def _plain(workload: Any) -> dict[str, Any]:
    """Return a workload without the keys that are not set, for which their models take no null."""
    plain: dict[str, Any] = msgspec.to_builtins(workload)
    if tolerance := plain.pop("tolerance"):
        other_spelling = tolerance.pop("required_match_ratio")
        if tolerance["required_matched_ratio"] is None:
            tolerance["required_matched_ratio"] = other_spelling
        plain["tolerance"] = tolerance
    return plain
