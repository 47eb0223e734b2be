"""The preflight, which checks that the files, the tools and the device are fit for a session.

The checks come in that order, which is the one in which a session can make them. What they find is
written as a JSON file and a Markdown file.
"""

from __future__ import annotations

import ast
import contextlib
import importlib.metadata
import importlib.util
import os
import shutil
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Literal

from pytest_kernopt.backends.device import NO_DRIVER, visible_gpus
from pytest_kernopt.backends.languages import backend_of, languages
from pytest_kernopt.backends.lock import Waiting, lock_of
from pytest_kernopt.backends.nvcc import toolchain
from pytest_kernopt.backends.nvidia import driver, nvml
from pytest_kernopt.backends.patching import release_of
from pytest_kernopt.core import markdown
from pytest_kernopt.core.errors import SetupError, describe_syntax_error
from pytest_kernopt.core.files import lock, timestamp, write_record, write_text
from pytest_kernopt.core.records import Device, Record
from pytest_kernopt.core.settings import Settings
from pytest_kernopt.core.sources import read_outline, read_source, read_sources
from pytest_kernopt.problems.format import Format, detect, formats_with_problem
from pytest_kernopt.problems.problem import find_problem
from pytest_kernopt.profiling.ncu import tool
from pytest_kernopt.profiling.sanitizer import find_sanitizer

Status = Literal["ok", "warning", "failed"]

NAME = "preflight_check"
COUNTERS = "ncu counters"
_OLDEST = {"torch": (2, 8), "triton": (3, 4)}


class PreflightItem(Record, frozen=True):
    """The result of one check of the preflight."""

    name: str
    status: Status
    # This says what was found, and gives the remedy if something is wrong.
    detail: str


class Preflight(Record, frozen=True):
    """The results of a preflight. It is `ready` if no check failed."""

    checked_at: str
    ready: bool
    checks: tuple[PreflightItem, ...]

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
    """A preflight in progress, which checks what these settings need.

    A `survey` also looks at what they do not need, and only warns of it.
    """

    def __init__(
        self,
        settings: Settings,
        formats: Sequence[Format],
        survey: bool = False,
        waiting: Waiting = contextlib.nullcontext,
    ) -> None:
        self.ncu: str | None = None
        self._settings = settings
        self._formats = formats
        self._survey = survey
        self._waiting = waiting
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
        self._gpu_option = next((option for option, is_given in asked.items() if is_given), "")

    def insist_on_what_is_named(self) -> None:
        """Fail for a program or an architecture that the settings name, even if none is needed."""
        build = self._settings.build
        if build.nvcc_bin is not None or build.arch is not None:
            self._needs |= {"nvcc", "build target"}
        if self._settings.ncu_bin is not None:
            self._needs.add("ncu")

    @property
    def report(self) -> Preflight:
        ready = all(check.status != "failed" for check in self._checks)
        return Preflight(timestamp(), ready, tuple(self._checks))

    def check_files(self, as_pair: bool) -> None:
        """Check the kernel and its problem, and with `as_pair` that one format fits both.

        In a test suite a marker may name the problem, so the two are not checked as a pair there.
        """
        if self._settings.kernel is not None and self.check("kernel", self._check_kernels):
            self.check("problem", lambda: self._check_problem(as_pair))

    def check_syntax(self) -> None:
        """Check that the Python files parse.

        A session skips this, since there a kernel that does not parse is a failed iteration.
        """
        for path in (file for file in self._files if file.suffix == ".py"):
            try:
                ast.parse(read_source(path), str(path))
            except SyntaxError as error:
                self.add("syntax", "failed", describe_syntax_error(error))

    def check_tools(self, is_known_to_profile: Callable[[str], bool] = lambda ncu: False) -> None:
        """Check the programs. `is_known_to_profile` takes ncu's path, and can spare its trial."""
        self.check("torch", lambda: _check_version("torch"))
        self.check("Triton", lambda: _check_version("triton"))
        self.check("nvcc", self._find_nvcc)
        self.check("CUTLASS headers", lambda: str(toolchain.find_cutlass()[0]))
        self.check("ninja", _find_ninja)
        self.check("compute-sanitizer", lambda: find_sanitizer(self._settings.sanitizer_bin))
        found_ncu = self.check("ncu", self._find_ncu)
        if driver.is_installed():
            nvml.start()  # It starts now, while the caller waits for the device.
            if found_ncu and self.ncu and is_known_to_profile(self.ncu):
                self.add(COUNTERS, "ok", "ncu read one before its warm server was started")
            elif found_ncu:
                self.check(COUNTERS, self._probe_counters)
        elif self._gpu_option:
            self.add("GPU", "failed", _needs_gpu(self._gpu_option, NO_DRIVER))

    def check_device(self, open_device: Callable[[], Device], is_required: bool) -> None:
        try:
            device = open_device()
        except SetupError as error:
            self.add("GPU", "failed", str(error))
            return
        if why_not := device.why_not_on_gpu:
            self.add("GPU", *self._without_gpu(device, why_not, is_required))
            if self._nvcc is not None and self._settings.build.arch:
                self.check("build target", lambda: self._build_target(device))
            return
        assert device.memory_bytes is not None
        facts = f"compute capability {device.compute_capability}, {device.memory_bytes >> 30} GiB"
        self.add("GPU", "ok", f"{device.name}, {facts}")
        version = f"{nvml.driver_version() or 'present'}, for CUDA {device.driver_cuda_version}"
        self.add("driver", "ok", version)
        if self._nvcc is not None:
            self.check("build target", lambda: self._build_target(device))
        self.add("other processes", *_other_processes(device))

    def add(self, name: str, status: Status, detail: str) -> None:
        self._checks.append(PreflightItem(name, status, detail))

    def check(self, name: str, find: Callable[[], str]) -> bool:
        """Record what `find` returns or raises, and return whether it succeeded.

        Outside a survey, a check that is not needed is skipped, and this returns False.
        """
        is_needed = name in self._needs
        if not (is_needed or self._survey):
            return False
        try:
            self.add(name, "ok", find())
        except SetupError as error:
            self.add(name, "failed" if is_needed else "warning", str(error))
            return False
        return True

    def _check_kernels(self) -> str:
        return "\n".join(map(self._check_kernel, self._settings.every_kernel))

    def _check_kernel(self, path: Path) -> str:
        formats = formats_with_problem(
            self._formats, path, self._settings.ref, self._settings.original
        )
        sources = read_sources(path)
        self._files.append(path)
        backend = backend_of(path, sources, self._settings.build.backend)
        # A file can need the tools of several languages, as CUTLASS in a .cu file does.
        for name, language in languages().items():
            if name == backend or language.recognises(path, sources):
                self._needs |= language.needs(path, sources)
        found = formats[0].description if len(formats) == 1 else "its reference will tell"
        return f"{path.name}; format: {found}; backend: {backend}"

    def _check_problem(self, as_pair: bool) -> str:
        assert self._settings.home is not None
        problem = find_problem(self._settings.home, self._settings.ref)
        if problem.reference is None:
            return "no reference beside the kernel, and no --ref"
        read_outline(problem.reference_code())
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
        uuids = driver.visible_uuids()[self._settings.gpu or 0 :]
        with contextlib.ExitStack() as stack:
            if uuids:
                gpu_lock = lock_of(uuids[0])
                gpu_lock.waiting = self._waiting
                stack.enter_context(gpu_lock.shared())
            tool.probe_counters(self.ncu, visible_gpus(self._settings.gpu))
        return "ncu read one from an empty kernel"

    def _build_target(self, device: Device) -> str:
        assert self._nvcc is not None
        driver_release = release_of(device.driver_cuda_version or "")
        if driver_release and release_of(self._nvcc.version)[:1] > driver_release[:1]:
            raise SetupError(
                f"nvcc {self._nvcc.version} builds code that a driver for CUDA "
                f"{device.driver_cuda_version} cannot run. Upgrade the driver, or name an older "
                "toolkit with --nvcc-bin."
            )
        arch = toolchain.choose_arch(self._settings.build.arch, device)
        toolchain.refuse_unknown_arch(self._nvcc, arch)
        return arch

    def _without_gpu(self, device: Device, why_not: str, is_required: bool) -> tuple[Status, str]:
        option = self._gpu_option
        if option and device.why_no_gpu:
            return "failed", _needs_gpu(option, why_not)
        if option:
            remedy = "Unset TRITON_INTERPRET."
            return "failed", f"{option} cannot see into Triton's interpreter. {remedy}"
        if is_required:
            return "failed", f"a GPU is required, and {why_not}. Use a GPU machine."
        detail = f"{why_not}, so Triton kernels are interpreted"
        if device.kind == "cpu":
            detail += ", and .cu files only compiled"
        return "warning", detail


def _needs_gpu(option: str, why_not: str) -> str:
    return f"{option} needs a GPU, and {why_not}. Use a GPU machine, or leave out {option}."


def _check_version(package: str) -> str:
    oldest = ".".join(map(str, _OLDEST[package]))
    remedy = f"Run `pip install '{package}>={oldest}'`."
    try:
        version = importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        # Nightlies and forks come under other distribution names.
        if importlib.util.find_spec(package):
            return "installed under another name"
        raise SetupError(f"{package} is not installed. {remedy}") from None
    if release_of(version) < _OLDEST[package]:
        raise SetupError(f"{package} {version} is too old. {remedy}")
    return version


def _find_ninja() -> str:
    if found := shutil.which("ninja"):
        return os.path.abspath(found)
    raise SetupError("load_inline needs ninja, and none is on PATH. Run `pip install ninja`.")


def _other_processes(device: Device) -> tuple[Status, str]:
    count = nvml.other_processes(device.uuid or "")
    if count is None:
        return "warning", "the driver does not say who else is using the GPU"
    if count == 0:
        return "ok", "none"
    return "warning", f"{count} more on this GPU, which can distort times. `nvidia-smi` lists them"
