"""The compute-sanitizer program: where it is, and how it is called."""

from __future__ import annotations

from pathlib import Path

from pytest_kernopt.core.programs_programs import find_cuda_program

# It keeps one tensor's overrun out of the next tensor.
PADDING_BYTES = 4096
# With each one's own options.
TOOLS = {
    "memcheck": (f"--padding={PADDING_BYTES}",),
    "racecheck": (),
    "initcheck": (),
    "synccheck": (),
}


def find_sanitizer(named: str | None) -> str:
    need = "--kernopt-sanitize needs the CUDA toolkit"
    return find_cuda_program("compute-sanitizer", named, need, option="--kernopt-sanitizer-bin")


def command(sanitizer: str, tool: str, log: Path) -> list[str]:
    """What goes before the worker's command line."""
    return [
        # torch otherwise cuts its tensors out of large blocks, which the tool takes to be valid.
        *("env", "PYTORCH_NO_CUDA_MEMORY_CACHING=1"),
        sanitizer,
        f"--tool={tool}",
        *TOOLS[tool],
        "--target-processes=application-only",
        "--launch-timeout=0",
        "--report-api-errors=no",
        "--show-backtrace=device",
        "--print-limit=1000",
        f"--log-file={str(log).replace('%', '%%')}",
    ]
