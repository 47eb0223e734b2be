"""The options, ini keys and markers that the plugin declares."""

import argparse
import functools
import math
import os
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import pytest

from pytest_kernopt.plugin import internals

# The plugin's parts register with pytest under these names.
ROLE = "kernopt-role"
EXECUTION = "kernopt-execution"
# The device stands under this key in pytest-benchmark's machine_info.
MACHINE_INFO_KEY = "kernopt_device"
# The plugin's data has this key on an xdist node's reports, and in its input and output.
XDIST_KEY = "kernopt_node"
# This is the environment as it was before any of the project's code was imported.
ENVIRONMENT = pytest.StashKey[dict[str, str]]()

KERNEL, NCU = "--kernopt-kernel", "--kernopt-ncu"
# These are not declared, so that a conftest.py or another plugin can have options of these names.
_SHORT_NAMES = {"--kernel": KERNEL, "--ncu": NCU}

MARKERS = (
    "kernel(path, ref=None): the `kernel` fixture's candidate and reference, relative to the test.",
    "shapes(list_of_dicts | 'tests' | 'benchmarks' | **dimensions): the shapes to run the test on.",
    "ncu(shapes='all' | 'last'): with --ncu, run the test again under Nsight Compute.",
    "max_regression('10%', memory='0%'): this test's limits under --kernopt-baseline.",
)

# A test depends on this fixture only through ours.
_CASES = "_kernopt_cases"
_SPELLINGS = pytest.StashKey[dict[str, str]]()
_MAX_COUNT = 1_000_000
_DEFAULT_SETTINGS, _MAX_SETTINGS = 300, 10_000


def is_kernel_test(item: pytest.Item) -> bool:
    """Return whether a test uses one of our fixtures. A project's own `kernel` does not count."""
    return _CASES in getattr(item, "fixturenames", ())


def _number(
    kind: type[int | float], least: float, most: float = math.inf
) -> Callable[[str], float]:
    """Return an argparse type for a number in this range, which may be written as 1e3."""

    def convert(text: str) -> float:
        from pytest_kernopt.problems.shapes import parse_number

        value: Any = parse_number(text)
        if isinstance(value, (int, kind)) and least <= value <= most and math.isfinite(value):
            return value
        wanted = "a whole number" if kind is int else "a number"
        span = f"from {least} up" if most == math.inf else f"from {least} to {most:,}"
        raise argparse.ArgumentTypeError(f"{text!r} is not {wanted} {span}")

    return convert


def _backend(text: str) -> str:
    """Check a backend's name. `choices` would load the languages in every pytest run."""
    from pytest_kernopt.backends.languages import backend_names

    if text not in ("auto", *backend_names()):
        raise argparse.ArgumentTypeError(
            f"{text!r} is not one of auto, {', '.join(backend_names())}"
        )
    return text


class Option(NamedTuple):
    """A `--kernopt-` option. With neither a metavar nor choices, it is a flag."""

    metavar: str | None
    help: str
    convert: Callable[[str], Any] = str
    choices: tuple[str, ...] | None = None
    has_ini_key: bool = False


_ini_option = functools.partial(Option, has_ini_key=True)
_SECONDS = _number(float, 0.01)
OPTIONS = {
    "ref": Option("PATH", "the reference, task.yml or definition (default: beside the kernel)"),
    "seed": Option("N", "use this seed for every shape", _number(int, 0, 2**63 - 1)),
    "atol": Option("X", "absolute tolerance, in place of the problem's", _number(float, 0)),
    "rtol": Option("X", "relative tolerance, in place of the problem's", _number(float, 0)),
    "checks-off": _ini_option("A,B", "checks to go without, or `all`; a failure names its check"),
    "checks-on": _ini_option(
        "A,B", "more checks, such as gradients, values, graph, strided or ragged"
    ),
    "hold-values": _ini_option(None, "fail on other values where the run's baseline is right"),
    "strict": _ini_option(None, "make every NOT CHECKED and WEAK CHECK a failure"),
    "sanitize": Option(None, "run each test that passes again under compute-sanitizer"),
    "sanitizer-bin": _ini_option("PATH", "compute-sanitizer (default: found like nvcc)"),
    "dtype": Option("NAME", "run a KernelBench problem in float16, bfloat16 or float32"),
    "backend": Option("NAME", "the kernel's language (default: auto, from its source)", _backend),
    "arch": _ini_option("sm_NN", "what nvcc builds for (default: this GPU, else sm_90a)"),
    "nvcc-bin": _ini_option("PATH", "the nvcc program (default: on PATH or in the usual folders)"),
    "nvcc-flags": _ini_option("FLAGS", "more flags for nvcc, quoted as for a shell"),
    "ptr-size": Option("N", "elements in each undeclared buffer of solve's", _number(int, 1)),
    "require-gpu": Option(None, "fail where there is no GPU, in place of skipping"),
    "gpu": Option("N", "which of the visible GPUs to use (default: the first)", _number(int, 0)),
    "mode": Option(
        None,
        "the passes that benchmark() times (default: forward)",
        choices=("forward", "backward", "both"),
    ),
    "compile": _ini_option(None, "add torch.compile of the reference as a baseline"),
    "csv": Option("FILE", "write each case's implementations, times and speedups to this file"),
    "plot": Option("FILE", "plot them over the dimension that varies, as .svg or .png"),
    "trace": Option("FILE", "write a definition's results as its benchmark's traces, in .jsonl"),
    "timer": _ini_option(
        None, "the GPU timer (default: cupti if it works)", choices=("auto", "cupti", "events")
    ),
    "cache": _ini_option(
        None,
        "L2 is emptied, holds the inputs, or is as other such calls leave it (default: cold)",
        choices=("cold", "warm", "steady"),
    ),
    "warmup": _ini_option(
        "N", "warm-up samples (default: until the times settle)", _number(int, 0, _MAX_COUNT)
    ),
    "repeat": _ini_option(
        "N", "samples (default: until the median is precise)", _number(int, 1, _MAX_COUNT)
    ),
    "timeout": _ini_option(
        "SECONDS", "deadline for one test, building aside (default: the task's, or 180)", _SECONDS
    ),
    "build-timeout": _ini_option("SECONDS", "for one import or compile (default: 900)", _SECONDS),
    "ncu-bin": _ini_option("PATH", "the ncu program (default: on PATH or in the usual folders)"),
    "ncu-set": _ini_option(
        None,
        "what --ncu collects (default: full); targeted is quicker",
        choices=("full", "targeted"),
    ),
    "under-ncu": Option(None, "for an ncu that you start: profile one warmed call of each case"),
    "sweep": Option(None, "find the best of the constants marked `tune:`, or of an autotune list"),
    "max-settings": _ini_option(
        "N",
        f"how many a sweep or the tuner tries (default: {_DEFAULT_SETTINGS}); more are searched",
        _number(int, 2, _MAX_SETTINGS),
    ),
    "run-dir": Option("DIR", "the run to add this iteration to"),
    "new-run": Option(None, "start a run (default: continue this problem's latest)"),
    "max-iterations": Option("N", "refuse to add to a run that has this many", _number(int, 1)),
    "memory": _ini_option("FILE", "the strategy memory (default: in optimize_runs)"),
    "tags": Option("A,B", "this iteration's strategy (default: the last proposal's tags)"),
    "against": _ini_option(
        None, "what an iteration is judged against (default: best)", choices=("best", "previous")
    ),
    "baseline": Option("FILE|git:REF", "fail the tests that have become slower than this"),
    "max-regression": _ini_option("PERCENT", "by how much, as in 2.5%% (default: 5%%)"),
    "max-memory-regression": _ini_option("PERCENT", "the same for peak memory (default: no limit)"),
    "warm": _ini_option(
        None, "take the worker from a server that stays, and start that if need be"
    ),
    "no-record": Option(None, "write no run directory and leave the memory alone"),
    "no-isolation": Option(None, "run kernel tests in the pytest process (implied by --pdb)"),
}


def _ini_key(name: str) -> str:
    return f"kernopt_{name.replace('-', '_')}"


def declare(parser: pytest.Parser, with_short_names: bool) -> None:
    """Add the plugin's options and ini keys to pytest's parser."""
    short = {full: [name] if with_short_names else [] for name, full in _SHORT_NAMES.items()}
    group = parser.getgroup("kernopt", "GPU kernel checks, timing and profiles")
    group.addoption(
        KERNEL,
        *short[KERNEL],
        action="append",
        metavar="FILE",
        help="--kernel for short: check and time this candidate, and record an iteration; "
        "several, or a glob, are ranked. With it, --ref, --seed and others work without their "
        "kernopt- prefix, and --NAME=VALUE sets a dimension",
    )
    group.addoption(
        NCU,
        *short[NCU],
        action="store_true",
        help="--ncu for short: profile the tests marked ncu with Nsight Compute",
    )
    group.addoption(
        "--kernopt-dim",
        action="append",
        metavar="NAME=VALUE",
        help="set a dimension of every shape",
    )
    group.addoption("--kernopt-digest", help=argparse.SUPPRESS)  # `kernopt github` passes it.
    group.addoption("--kernopt-screening", help=argparse.SUPPRESS)  # The tuner passes it.
    for name, option in OPTIONS.items():
        is_flag = option.metavar is None and option.choices is None
        add = functools.partial(group.addoption, f"--kernopt-{name}", help=option.help)
        if is_flag:
            add(action="store_true")
        else:
            add(metavar=option.metavar, type=option.convert, choices=option.choices)
        if option.has_ini_key:
            key, text = _ini_key(name), option.help.replace("%%", "%")
            ini_type: Any = "bool" if is_flag else "string"
            parser.addini(key, text, ini_type)


def spelled_out(args: Sequence[str], config: pytest.Config, parser: pytest.Parser) -> list[str]:
    """Return the arguments with our full names for the short ones that nobody else has declared."""
    names = internals.option_names(config, parser)
    for short, full in _SHORT_NAMES.items():
        names.setdefault(short, names[full])  # So getoption takes the short name too.
    ours = {short: full for short, full in _SHORT_NAMES.items() if names[short] == names[full]}
    config.stash[_SPELLINGS] = {full: short for short, full in ours.items()}
    args = [word for arg in args for word in _words_of(arg)]
    end = args.index("--") if "--" in args else len(args)
    split = (arg.partition("=") for arg in args[:end])
    return [*(ours.get(name, name) + equals + value for name, equals, value in split), *args[end:]]


def _words_of(arg: str, within: tuple[Path, ...] = ()) -> list[str]:
    """Return the arguments in the file that `@FILE` names. argparse would read it too late."""
    if arg[:1] != "@" or not os.path.isfile(arg[1:]):
        return [arg]
    if (path := Path(arg[1:]).resolve()) in within:
        raise pytest.UsageError(f"the argument file {path} names itself. Take {arg} out.")
    lines = path.read_text().splitlines()
    return [word for line in lines for word in _words_of(line, (*within, path))]


def spelling(config: pytest.Config, full: str) -> str:
    """Return the name that users type for an option in this project."""
    return config.stash.get(_SPELLINGS, {}).get(full, full)


def with_ini_keys(config: pytest.Config, message: str) -> str:
    """Return a message with the ini key in place of each flag whose value came from there."""
    for name, option in OPTIONS.items():
        key = _ini_key(name)
        if option.has_ini_key and config.getoption(key) is None and config.getini(key):
            message, count = re.subn(rf"--(kernopt-)?{name}(?![\w-])", key, message)
            message += f" {key} is set in {config.inipath or 'an override'}." if count else ""
    return message


def max_settings(config: pytest.Config) -> int:
    return int(value_of(config, "max-settings") or _DEFAULT_SETTINGS)


def value_of(config: pytest.Config, name: str) -> Any:
    """Return an option's value, else its ini key's, which is held to the same type, else None."""
    option, key = OPTIONS[name], _ini_key(name)
    given = config.getoption(key)
    if not option.has_ini_key or not (given is None or given is False):
        return given
    try:
        if not isinstance(text := config.getini(key), str):
            return text
        if text and option.choices and text not in option.choices:
            raise ValueError(f"{text!r} is not one of {', '.join(option.choices)}")
        return option.convert(text) if text else None
    except (argparse.ArgumentTypeError, pytest.UsageError, ValueError) as error:
        place = config.inipath or "an override"
        raise pytest.UsageError(f"kernopt: {key} in {place}: {error}") from None
