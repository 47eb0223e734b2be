"""Say what limits the kernels of an Nsight Compute report, or what changed between two."""

import argparse
import json
from pathlib import Path

from pytest_kernopt.backends.languages import backend_names
from pytest_kernopt.core.records import KernelProfile, to_plain
from pytest_kernopt.profiling.diagnosis import text
from pytest_kernopt.profiling.diagnosis.comparison import compare
from pytest_kernopt.profiling.diagnosis.diagnose import diagnose_all
from pytest_kernopt.profiling.ncu.report import read_report


def declare(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("report", type=Path, help="an .ncu-rep or .ncu-repz, or what ncu --csv prints")
    add("later", nargs="?", type=Path, help="a second report, to compare with the first")
    add("--all", action="store_true", help="every kernel and finding, with ncu's metrics")
    add(
        "--backend",
        choices=backend_names(),
        help="whose advice to give (default: told from the report)",
    )
    add("--ncu-bin", metavar="PATH", help="the ncu to read with, if ncu-report is not installed")


def run(options: argparse.Namespace) -> bool:
    paths = filter(None, (options.report, options.later))
    reports = [diagnose_all(read_report(path, options.ncu_bin), options.backend) for path in paths]
    result = {"kernels": [_as_json(kernel, options.all) for kernel in reports[-1]]}
    if options.later is None:
        lines = text.describe(reports[0], options.all)
    else:
        comparison = compare(*reports)
        lines = text.describe_comparison(comparison)
        result["comparison"] = to_plain(comparison)
    print(json.dumps(result, indent=1) if options.json else "\n".join(lines))
    return True


def _as_json(kernel: KernelProfile, whole: bool) -> object:
    findings = kernel.findings if whole else kernel.findings[: text.FINDINGS_SHOWN]
    return to_plain(kernel.replace(findings=findings))
