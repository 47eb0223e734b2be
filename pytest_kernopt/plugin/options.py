"""The options, ini keys and markers that the plugin declares."""

from __future__ import annotations

import argparse

import pytest

# The names under which the plugin's parts register with pytest.
ROLE = "kernopt-role"
EXECUTION = "kernopt-execution"
# Where the device stands in pytest-benchmark's machine_info.
MACHINE_INFO_KEY = "kernopt_device"
# Where the plugin's data stands on a report from an xdist node, and in its input and output.
XDIST_KEY = "kernopt_node"
# As it is before any of the project's code is imported.
ENVIRONMENT = pytest.StashKey[dict[str, str]]()

MARKERS = (
    "kernel(path, ref=None): the `kernel` fixture's candidate and reference, relative to the test.",
    "shapes(list_of_dicts | 'tests' | 'benchmarks' | **dimensions): the shapes to run the test on.",
    "ncu(shapes='all' | 'last'): with --ncu, run the test again under Nsight Compute.",
    "max_regression('10%'): this test's limit under --kernopt-baseline.",
)

# name, placeholder (None for a flag), whether there is an ini key, help
_OPTIONS = (
    ("ref", "PATH", False, "the reference's file, or its task.yml (default: beside the kernel)"),
    ("seed", "N", False, "use this seed for every shape"),
    ("atol", "X", False, "absolute tolerance, in place of the problem's"),
    ("rtol", "X", False, "relative tolerance, in place of the problem's"),
    ("checks-off", "A,B", True, "checks to go without, or `all`; a failure names its check"),
    ("checks-on", "A,B", True, "more checks: configs, strided, offset, huge-stride, ragged"),
    ("sanitize", None, False, "run each test that passes again under compute-sanitizer"),
    ("sanitizer-bin", "PATH", True, "the compute-sanitizer program (default: found like nvcc)"),
    ("backend", "auto|cuda|cutlass|triton", False, "the kernel's kind (default: from its source)"),
    ("arch", "sm_NN", True, "what nvcc builds for (default: this GPU, else sm_90a)"),
    ("nvcc-bin", "PATH", True, "the nvcc program (default: on PATH or in the usual folders)"),
    ("nvcc-flags", "FLAGS", True, "more flags for nvcc, quoted as for a shell"),
    ("ptr-size", "N", False, "elements in each of solve's buffers that the reference leaves open"),
    ("require-gpu", None, False, "fail where there is no GPU, in place of skipping"),
    ("gpu", "N", False, "which of the visible GPUs to use (default: the first)"),
    ("timer", "auto|cupti|events", True, "the GPU timer (default: cupti if it works)"),
    ("warmup", "N", True, "warm-up samples (default: until the times settle)"),
    ("repeat", "N", True, "samples (default: until the median is precise)"),
    (
        "timeout",
        "SECONDS",
        True,
        "deadline for one test, building aside (default: the task's, or 180)",
    ),
    ("build-timeout", "SECONDS", True, "deadline for one import or compile (default: 900)"),
    ("ncu-bin", "PATH", True, "the ncu program (default: on PATH or in the usual folders)"),
    ("under-ncu", None, False, "for an ncu that you start: profile one warmed call of each case"),
    ("sweep", None, False, "rank every setting of the kernel's constants that are marked `tune:`"),
    ("run-dir", "DIR", False, "the run to add this iteration to"),
    ("new-run", None, False, "start a run (default: the latest one of this problem goes on)"),
    ("max-iterations", "N", False, "refuse to add to a run that has this many iterations"),
    ("memory", "FILE", True, "the strategy memory (default: in optimize_runs)"),
    ("tags", "A,B", False, "this iteration's strategy (default: the last proposal's tags)"),
    ("against", "best|previous", True, "what an iteration is judged against (default: best)"),
    ("baseline", "FILE|git:REF", False, "fail the tests that have become slower than this"),
    ("max-regression", "PERCENT", True, "by how much, as in 2.5%% (default: 5%%)"),
    ("no-record", None, False, "write no run directory and leave the memory alone"),
    ("no-isolation", None, False, "run kernel tests in the pytest process (implied by --pdb)"),
)


def declare(parser: pytest.Parser) -> None:
    group = parser.getgroup("kernopt", "GPU kernel checks, timing and profiles")
    group.addoption(
        "--kernel",
        dest="kernopt_kernel",
        action="append",
        metavar="FILE",
        help="check and time this candidate, and record an iteration; several, or a glob, are "
        "ranked. With it, --ref, --seed and others work without their kernopt- prefix, and "
        "--NAME=VALUE sets a dimension",
    )
    group.addoption(
        "--ncu",
        dest="kernopt_ncu",
        action="store_true",
        help="profile the tests marked ncu with Nsight Compute",
    )
    group.addoption(
        "--kernopt-dim",
        action="append",
        metavar="NAME=VALUE",
        help="set a dimension of every shape",
    )
    group.addoption("--kernopt-digest", help=argparse.SUPPRESS)  # For `kernopt github`.
    for name, placeholder, has_ini_key, text in _OPTIONS:
        if placeholder is None:
            group.addoption(f"--kernopt-{name}", action="store_true", help=text)
        else:
            group.addoption(f"--kernopt-{name}", metavar=placeholder, help=text)
        if has_ini_key:
            parser.addini(f"kernopt_{name.replace('-', '_')}", text.replace("%%", "%"))
