"""Check the machine, and what a kernel needs of it."""

import argparse
import functools
import importlib
import os
import sys
from pathlib import Path

from pytest_kernopt.backends.device import open_device
from pytest_kernopt.backends.languages import backend_names
from pytest_kernopt.backends.nvcc.toolchain import parse_arch
from pytest_kernopt.cli.optimizer.sessions import formats_for
from pytest_kernopt.core.errors import SetupError
from pytest_kernopt.core.files import record_text
from pytest_kernopt.core.records import Device
from pytest_kernopt.core.settings import BuildOptions, Settings
from pytest_kernopt.profiling.preflight import NAME, Inspection
from pytest_kernopt.runs.history.layout import RUNS, original_of


def declare(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("kernel", nargs="?", type=_path, help="check only what this kernel needs, and its files")
    add("--ref", type=_path, metavar="PATH", help="its problem (default: beside the kernel)")
    add("--backend", choices=("auto", *backend_names()), default="auto")
    add("--arch", type=parse_arch, metavar="sm_NN", help="the architecture to build for")
    add("--gpu", type=int, metavar="N", help="which of the visible GPUs to check")
    add("--ncu", action="store_true", help="fail unless Nsight Compute can profile")
    add("--require-gpu", action="store_true", help="fail unless there is a GPU")
    add("--nvcc-bin", metavar="PATH")
    add("--ncu-bin", metavar="PATH")
    add("--run-dir", type=_path, metavar="DIR", help=f"where to write {NAME}.* (default: {RUNS})")


def run(options: argparse.Namespace) -> bool:
    if options.ref and not options.kernel:
        raise SetupError("--ref names a kernel's problem. Name the kernel too.")
    build = BuildOptions(
        backend=None if options.backend == "auto" else options.backend,
        arch=options.arch,
        nvcc_bin=options.nvcc_bin,
    )
    settings = Settings(
        kernel=options.kernel,
        original=original_of(options.kernel) if options.kernel else None,
        ref=options.ref,
        build=build,
        gpu=options.gpu,
        ncu=options.ncu,
        ncu_bin=options.ncu_bin,
    )
    inspection = Inspection(settings, formats_for(options.kernel), survey=options.kernel is None)
    inspection.insist_on_what_is_named()
    inspection.check_files(as_pair=True)
    inspection.check_syntax()
    inspection.check_tools()
    get_device = functools.cache(lambda: open_device(settings.gpu))
    inspection.check_device(get_device, options.require_gpu)
    if get_device.cache_info().currsize:  # The device opened without an error.
        _verify_checks(inspection, get_device())
    report = inspection.report

    home = settings.home
    folder = options.run_dir or (home.parent if home and home.is_file() else Path()) / RUNS
    verdict = "ready" if report.ready else "NOT READY"
    try:
        report.write(folder)
        verdict += f"; written to {os.path.relpath(folder / NAME)}.md and .json"
    except OSError as error:
        print(f"kernopt: {folder} cannot be written: {error.strerror}", file=sys.stderr)
    print(record_text(report) if options.json else "\n".join([*report.lines(), verdict]))
    return report.ready


def _verify_checks(inspection: Inspection, device: Device) -> None:
    """Install the patches as a worker would, and report those that this torch or Triton breaks."""
    from pytest_kernopt.harness.checks import built_in_checks
    from pytest_kernopt.harness.runtime import Runtime

    runtime = Runtime(device)
    if device.triton_version:
        importlib.import_module("triton")
    gaps = runtime.not_checked(check() for check in built_in_checks())
    for line in (*(f"NOT CHECKED: {gap}" for gap in gaps), *runtime.lost_conveniences()):
        inspection.add("checks", "warning", line)
    if not gaps:
        inspection.add("checks", "ok", "torch and Triton have all that the checks rely on")


def _path(text: str) -> Path:
    return Path(os.path.abspath(os.path.expanduser(text)))
