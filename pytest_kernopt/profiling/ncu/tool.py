"""Finds and calls the ncu program, and explains its errors."""

import os
import re
import subprocess
from pathlib import Path

from pytest_kernopt.backends.nvidia.driver import without_torch
from pytest_kernopt.core.errors import SetupError
from pytest_kernopt.core.programs import find_cuda_program

_INSTALLS = Path("/opt/nvidia/nsight-compute")
_TARGETED = ("LaunchStats", "Occupancy", "SpeedOfLight", "MemoryWorkloadAnalysis", "SchedulerStats")
PASSES = {
    "targeted": tuple(f"--section={section}" for section in _TARGETED),
    "full": ("--set=full", "--import-source=yes"),
}
READ_TIMEOUT_S = 600
_PROBE_TIMEOUT_S = 120
_PROBE_METRIC = "sm__cycles_elapsed.max"

_REMEDIES = {
    "ERR_NVGPUCTRPERM": (
        "This user may not read the GPU's counters. Run as root, give the container "
        "--cap-add=SYS_ADMIN, or load the driver with NVreg_RestrictProfilingToAdminUsers=0. "
        "Under WSL2, allow it in Windows: NVIDIA Control Panel, Developer, Manage GPU Performance "
        "Counters. "
        "Where none is allowed, as on many rented GPUs, leave out --ncu; registers, spills, "
        "occupancy and bandwidth are shown without it."
    ),
    "resource was unavailable": (
        "Another tool holds the GPU's counters. Stop it (for DCGM: dcgmi profile --pause)."
    ),
}
# These follow from a kernel's own fault or exit, not from the machine.
_KERNEL_ERROR = re.compile("LaunchFailed|application returned an error|Failed to profile")


def find_ncu(named: str | None) -> str:
    installs = sorted(_INSTALLS.glob("*"), reverse=True)
    return find_cuda_program("ncu", named, "--ncu needs Nsight Compute", installs)


def python_folders(ncu: str) -> list[Path]:
    """Return the folders in which this ncu may keep ncu_report.

    The toolkit's bin/ncu starts the newest install, so that comes first among the installs.
    """
    beside = Path(ncu).resolve().parent
    installs = [*beside.parent.glob("nsight-compute-*"), *_INSTALLS.glob("*")]
    folders = (root / "extras/python" for root in (beside, *sorted(installs, reverse=True)))
    return [folder for folder in dict.fromkeys(folders) if (folder / "ncu_report.py").is_file()]


def range_name(number: int) -> str:
    """Return the name of the NVTX range around a case's call.

    It holds only a number, since ncu's export does not quote names.
    """
    return f"kernopt_case_{number}"


def profile_command(ncu: str, pass_name: str, report: Path) -> list[str]:
    """Return the words that go before the worker's command line."""
    return [
        ncu,
        "--clock-control=none",
        "--profile-from-start=off",
        "--target-processes=application-only",
        "--nvtx",
        *PASSES[pass_name],
        "--force-overwrite",
        f"--export={str(report).replace('%', '%%')}",
    ]


def written_report(named: Path) -> Path | None:
    """Return the report that ncu wrote for this name. Newer versions may compress it."""
    stem = named.name.removesuffix(".ncu-rep")
    return next(iter(sorted(named.parent.glob(f"{stem}.ncu-rep*"))), None)


def probe_counters(ncu: str, visible_gpus: str | None) -> None:
    """Raise unless ncu reads a counter of an empty kernel. Only trying shows every cause."""
    python = without_torch("driver.launch_nothing()")
    visible = {} if visible_gpus is None else {"CUDA_VISIBLE_DEVICES": visible_gpus}
    try:
        done = subprocess.run(
            [ncu, "--clock-control=none", f"--metrics={_PROBE_METRIC}", *python],
            capture_output=True,
            env={**os.environ, **visible},
            timeout=_PROBE_TIMEOUT_S,
        )
        said = (done.stdout + done.stderr).decode(errors="replace")
    except (OSError, subprocess.TimeoutExpired) as error:
        said = type(error).__name__
    if not re.search(rf"{_PROBE_METRIC}\s+cycle\s+\d", said):
        raise SetupError(
            machine_fault(said)
            or f"ncu read no counter. Check that it suits this driver and GPU.\n{said.strip()}"
        )


def export_page(ncu: str, report: Path, *options: str) -> str:
    """Return what `ncu --import` prints for the report with these options."""
    try:
        done = subprocess.run(
            [ncu, "--import", str(report), *options],
            capture_output=True,
            encoding="utf-8",
            errors="replace",
            env={**os.environ, "LC_ALL": "C"},
            timeout=READ_TIMEOUT_S,
        )
    except subprocess.TimeoutExpired:
        raise SetupError(f"ncu took too long to read {report}. Profile fewer launches.") from None
    if done.returncode != 0:
        raise SetupError(f"ncu cannot read {report}: {(done.stdout + done.stderr).strip()}")
    return done.stdout


def export_details(ncu: str, report: Path, pass_name: str) -> str:
    """Return the report's details page, with only the sections of that pass."""
    sections = PASSES[pass_name] if pass_name == "targeted" else ()
    return export_page(ncu, report, "--page=details", *sections)


def machine_fault(output: str) -> str | None:
    """Return the cause and remedy, if ncu's output shows that this machine cannot profile."""
    errors = [line for line in output.splitlines() if line.startswith("==ERROR==")]
    said = "\n".join(dict.fromkeys(errors))
    for sign, remedy in _REMEDIES.items():
        if sign in said:
            return f"ncu cannot profile on this machine. {remedy}\n{said}"
    if "LaunchFailed" in said or all(map(_KERNEL_ERROR.search, errors)):
        return None
    return f"ncu cannot profile on this machine. Check that it suits this driver and GPU.\n{said}"
