"""The command line that runs some of this session's tests again."""

from __future__ import annotations

import shlex
from collections.abc import Sequence
from pathlib import Path

import pytest

from pytest_kernopt.plugin import markers
from pytest_kernopt.plugin.collection import LoneKernel
from pytest_kernopt.plugin.configuration import display_path, settings_of
from pytest_kernopt.plugin.reports import NCU_PHASE

_KEPT_OPTIONS = (
    *("seed", "atol", "rtol", "gpu", "timer", "timeout", "checks-on", "checks-off"),
    *("backend", "arch", "nvcc-bin", "nvcc-flags", "ptr-size"),
    *("ncu-bin", "sanitizer-bin", "build-timeout"),
)


def arguments(
    config: pytest.Config, items: Sequence[pytest.Item]
) -> list[tuple[str, Path | None, str]]:
    """Each as the text before a path, the path if there is one, and the text after it."""
    ref = settings_of(config).ref
    options = [f"--kernopt-dim={dim}" for dim in config.option.kernopt_dim or ()]
    for name in _KEPT_OPTIONS:
        if (value := config.getoption(f"--kernopt-{name}")) is not None:
            options.append(f"--kernopt-{name}={value}")
    return [
        *([("--kernopt-ref=", ref, "")] if ref else []),
        *((option, None, "") for option in options),
        *(
            ("", item.path, f"::{markers.name_without_kernel(item)}")
            for item in items
            if not item.getparent(LoneKernel)
        ),
    ]


def add_command(report: pytest.TestReport, item: pytest.Item) -> None:
    config, settings = item.config, settings_of(item.config)
    words = ["pytest"]
    if kernel := settings.kernel and (markers.candidate_of(item) or settings.kernel):
        words += [f"--kernel={display_path(config, kernel)}", "--kernopt-no-record"]
    for name in ("baseline", "max-regression"):
        if (value := config.getoption(f"--kernopt-{name}")) is not None:
            words.append(f"--kernopt-{name}={value}")
    if settings.sanitize:
        words.append("--kernopt-sanitize")
    if settings.require_gpu:
        words.append("--kernopt-require-gpu")
    if report.when == NCU_PHASE:
        words.append("--ncu")
    words += [
        f"{prefix}{display_path(config, path) if path else ''}{suffix}"
        for prefix, path, suffix in arguments(config, [item])
    ]
    if add_section := getattr(report.longrepr, "addsection", None):
        add_section("reproduce", shlex.join(words))
    else:
        report.longrepr = f"{report.longreprtext}\nreplay: {shlex.join(words)}"
