"""The checks, in the order in which a session can make them: files, tools, then the device.

A preflight's findings, and their two files.
"""

from __future__ import annotations

import ast
import contextlib
import importlib.metadata
import importlib.util
import os
import re
import shutil
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Literal

from pytest_kernopt.backends.device import NO_DRIVER, visible_gpus
from pytest_kernopt.backends.languages import backend_of, languages
from pytest_kernopt.backends.lock import Waiting, lock_of
from pytest_kernopt.backends.nvcc import toolchain
from pytest_kernopt.backends.nvidia import driver, nvml
from pytest_kernopt.backends.nvidia.driver import visible_uuids
from pytest_kernopt.core import markdown
from pytest_kernopt.core.errors import SetupError, describe_syntax_error
from pytest_kernopt.core.files import lock, timestamp, write_record, write_text
from pytest_kernopt.core.records import Device, Record
from pytest_kernopt.core.settings import Settings
from pytest_kernopt.core.sources import read_outline, read_source, read_sources
from pytest_kernopt.problems.format import Format, candidate_formats, detect
from pytest_kernopt.problems.problem import find_problem
from pytest_kernopt.profiling.ncu import tool
from pytest_kernopt.profiling.sanitizer import find_sanitizer

NAME = "preflight_check"

COUNTERS = "ncu counters"
_OLDEST = {"torch": (2, 11), "triton": (3, 6)}


class PreflightItem(Record, frozen=True):
    name: str
    status: Literal["ok", "warning", "failed"]
    # What was found, and if that is not well, the remedy.
    detail: str


class Preflight(Record, frozen=True):
    checked_at: str
    ready: bool
    checks: tuple[PreflightItem, ...]

    @classmethod
    def of(cls, checks: Sequence[PreflightItem]) -> Preflight:
        return cls(timestamp(), all(check.status != "failed" for check in checks), tuple(checks))

    def lines(self) -> list[str]:
        width = max(len(check.name) for check in self.checks)
        return [
            f"{check.status:8} {check.name:{width}}  {check.detail}".replace("\n", "\n    ")
            for check in self.checks
        ]

    def write(self, folder: Path) -> None:
        verdict = f"{'Ready' if self.ready else 'Not ready'}, at {self.checked_at}."
        text = markdown.document("# Preflight", verdict, *markdown.section("Checks", self.lines()))
        with lock(folder / f"{NAME}.json"):
            write_record(folder / f"{NAME}.json", self)
            write_text(folder / f"{NAME}.md", text)


class Inspection:
    """Checks what these settings need. A `survey` also looks at the rest, and only warns of it."""

    def __init__(
        self,
        settings: Settings,
        formats: Sequence[Format],
        survey: bool = False,
        waiting: Waiting = contextlib.nullcontext,
    ) -> None:
        self._waiting = waiting
        self.ncu: str | None = None
        self._settings = settings
        self._formats = formats
        self._survey = survey
        self._checks: list[PreflightItem] = []
        self._needs = {"torch", "kernel", "problem", "GPU"}
        self._files: list[Path] = []
        self._nvcc: toolchain.Nvcc | None = None
        if settings.ncu:
            self._needs |= {"ncu", COUNTERS}
        if settings.sanitize:
            self._needs.add("compute-sanitizer")
        asked = {
            "--ncu": settings.ncu,
            "--kernopt-sanitize": settings.sanitize,
            "--kernopt-under-ncu": settings.under_ncu,
        }
        self._gpu_option = next(filter(asked.__getitem__, asked), "")

    @property
    def report(self) -> Preflight:
        return Preflight.of(self._checks)

    def check_files(self, as_pair: bool) -> None:
        """In a test suite a marker may name the problem, so the two are not checked `as_pair`."""
        if self._settings.kernel is not None and self.check("kernel", self._kernel):
            self.check("problem", lambda: self._problem(as_pair))

    def check_syntax(self) -> None:
        """Not for a session, in which a kernel that does not parse is a failed iteration."""
        for path in (each for each in self._files if each.suffix == ".py"):
            try:
                ast.parse(read_source(path), str(path))
            except SyntaxError as error:
                self._checks.append(PreflightItem("syntax", "failed", describe_syntax_error(error)))

    def check_tools(self) -> None:
        self.check("torch", lambda: _version("torch"))
        self.check("Triton", lambda: _version("triton"))
        self.check("nvcc", self._find_nvcc)
        self.check("CUTLASS headers", lambda: str(toolchain.find_cutlass()[0]))
        self.check("ninja", _find_ninja)
        self.check("compute-sanitizer", lambda: find_sanitizer(self._settings.sanitizer_bin))
        found_ncu = self.check("ncu", self._find_ncu)
        if driver.is_installed():
            nvml.start()  # Now, while the caller waits for the device.
            if found_ncu:
                self.check(COUNTERS, self._probe_counters)
        elif self._gpu_option:
            self._checks.append(
                PreflightItem("GPU", "failed", _needs_gpu(self._gpu_option, NO_DRIVER))
            )

    def check_device(self, open_device: Callable[[], Device], is_required: bool) -> None:
        try:
            device = open_device()
        except SetupError as error:
            self._checks.append(PreflightItem("GPU", "failed", str(error)))
            return
        if why_not := device.why_not_on_gpu:
            self._checks.append(self._without_gpu(device, why_not, is_required))
            return
        assert device.memory_bytes is not None
        facts = f"compute capability {device.compute_capability}, {device.memory_bytes >> 30} GiB"
        self._checks.append(PreflightItem("GPU", "ok", f"{device.name}, {facts}"))
        version = f"{nvml.driver_version() or 'present'}, for CUDA {device.driver_cuda_version}"
        self._checks.append(PreflightItem("driver", "ok", version))
        if self._nvcc is not None:
            self.check("build target", lambda: self._build_target(device))
        self._checks.append(_other_processes(device))

    def add(self, name: str, status: Literal["ok", "warning", "failed"], detail: str) -> None:
        self._checks.append(PreflightItem(name, status, detail))

    def check(self, name: str, find: Callable[[], str]) -> bool:
        is_needed = name in self._needs
        if not (is_needed or self._survey):
            return False
        try:
            self._checks.append(PreflightItem(name, "ok", find()))
        except SetupError as error:
            self._checks.append(
                PreflightItem(name, "failed" if is_needed else "warning", str(error))
            )
            return False
        return True

    def _kernel(self) -> str:
        return "\n".join(map(self._one_kernel, self._settings.every_kernel))

    def _one_kernel(self, path: Path) -> str:
        formats = candidate_formats(self._formats, path)
        sources = read_sources(path)
        self._files.append(path)
        backend = backend_of(path, sources, self._settings.build.backend)
        # A file can need the tools of several languages, as CUTLASS in a .cu file does.
        for name, language in languages().items():
            if name == backend or language.recognises(path, sources):
                self._needs |= language.needs(path, sources)
        found = formats[0].description if len(formats) == 1 else "its reference will tell"
        return f"{path.name}; format: {found}; backend: {backend}"

    def _problem(self, as_pair: bool) -> str:
        assert self._settings.home is not None
        problem = find_problem(self._settings.home, self._settings.ref)
        if problem.reference is None:
            return "no reference beside the kernel, and no --ref"
        read_outline(problem.reference)
        self._files.append(problem.reference)
        if as_pair:
            detect(self._formats, self._settings.kernel, problem.reference)
        if problem.task_file is None:
            return problem.reference.name
        counts = f"{len(problem.task.tests)} test and {len(problem.task.benchmarks)} benchmark"
        return f"{problem.reference.name}; {problem.task_file.name} lists {counts} shapes"

    def _find_nvcc(self) -> str:
        self._nvcc = toolchain.find_nvcc(self._settings.build.nvcc_bin)
        return f"{self._nvcc.version}, {self._nvcc.path}"

    def _find_ncu(self) -> str:
        self.ncu = tool.find_ncu(self._settings.ncu_bin)
        return self.ncu

    def _probe_counters(self) -> str:
        assert self.ncu is not None
        uuids = visible_uuids()[self._settings.gpu or 0 :]
        if lock := lock_of(uuids[0]) if uuids else None:
            lock.waiting = self._waiting
        with lock.shared() if lock else contextlib.nullcontext():
            tool.probe_counters(self.ncu, visible_gpus(self._settings.gpu))
        return "ncu read one from an empty kernel"

    def _build_target(self, device: Device) -> str:
        assert self._nvcc is not None
        if _numbers(self._nvcc.version)[:1] > _numbers(device.driver_cuda_version or "")[:1]:
            raise SetupError(
                f"nvcc {self._nvcc.version} builds code that a driver for CUDA "
                f"{device.driver_cuda_version} cannot run. Upgrade the driver, or name an older "
                "toolkit with --nvcc-bin."
            )
        return toolchain.choose_arch(self._settings.build.arch, device)

    def _without_gpu(self, device: Device, why_not: str, is_required: bool) -> PreflightItem:
        if self._gpu_option and device.why_no_gpu:
            return PreflightItem("GPU", "failed", _needs_gpu(self._gpu_option, why_not))
        if self._gpu_option:
            detail = (
                f"{self._gpu_option} cannot see into Triton's interpreter. Unset TRITON_INTERPRET."
            )
            return PreflightItem("GPU", "failed", detail)
        if is_required:
            return PreflightItem(
                "GPU", "failed", f"a GPU is required, and {why_not}. Use a GPU machine."
            )
        lane = "Triton kernels are interpreted" + ", and .cu files only compiled" * (
            device.kind == "cpu"
        )
        return PreflightItem("GPU", "warning", f"{why_not}, so {lane}")


def _needs_gpu(option: str, why_not: str) -> str:
    return f"{option} needs a GPU, and {why_not}. Use a GPU machine, or leave out {option}."


def _version(package: str) -> str:
    oldest = ".".join(map(str, _OLDEST[package]))
    remedy = f"Run `pip install '{package}>={oldest}'`."
    try:
        version = importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        # Nightlies and forks come under other distribution names.
        if importlib.util.find_spec(package):
            return "installed under another name"
        raise SetupError(f"{package} is not installed. {remedy}") from None
    if _numbers(version) < _OLDEST[package]:
        raise SetupError(f"{package} {version} is too old. {remedy}")
    return version


def _numbers(version: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", version)[:2]))


def _find_ninja() -> str:
    if found := shutil.which("ninja"):
        return os.path.abspath(found)
    raise SetupError("load_inline needs ninja, and none is on PATH. Run `pip install ninja`.")


def _other_processes(device: Device) -> PreflightItem:
    name, count = "other processes", nvml.other_processes(device.uuid or "")
    if count is None:
        return PreflightItem(name, "warning", "the driver does not say who else is using the GPU")
    if count == 0:
        return PreflightItem(name, "ok", "none")
    detail = f"{count} more on this GPU, which can distort times. `nvidia-smi` lists them"
    return PreflightItem(name, "warning", detail)
