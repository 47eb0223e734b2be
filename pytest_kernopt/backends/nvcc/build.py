"""Building a .cu file into a shared library, once for each content, and reading nvcc's log."""

import contextlib
import hashlib
import json
import os
import re
import shlex
import shutil
import subprocess
import tempfile
import time
from collections.abc import Iterable
from pathlib import Path

from filelock import FileLock, Timeout

from pytest_kernopt.backends.nvcc import toolchain
from pytest_kernopt.backends.nvcc.library import HOOKS_SOURCE, LINKER_FLAGS
from pytest_kernopt.core import cache, cpp_text
from pytest_kernopt.core.errors import BuildFailed, KernoptError, SetupError
from pytest_kernopt.core.records import Build, Device, KernelResources, Record, from_plain, to_plain
from pytest_kernopt.core.settings import BuildOptions
from pytest_kernopt.core.sources import Sources, read_sources

# nvcc compiles a copy of this name, since a candidate may well include a kernel.cu of its own.
COPY_NAME = "kernopt_candidate.cu"
# This is added to the candidate, whose library has its own CUDA runtime and so its own errors.
_EPILOGUE = (
    b"""

#line 1 "<added by kernopt>"
template <class Kernopt> const char* kernopt_type_of(Kernopt*) { return __PRETTY_FUNCTION__; }
extern "C" const char* kernopt_signature() { return kernopt_type_of(&solve); }
extern "C" int kernopt_take_error() { return cudaGetLastError(); }
extern "C" const char* kernopt_error_text(int kernopt_code) {
  return cudaGetErrorString(cudaError_t(kernopt_code));
}
"""
    + HOOKS_SOURCE
)
_SOLVE_TYPE = re.compile(rb"kernopt_type_of\(Kernopt ?\*\) \[(?:with )?Kernopt = ([^\0]*)\]\0")
# Editors that use clangd put these in, and nvcc does not have them.
_CLANG_INCLUDE = re.compile(rb"^[ \t]*#[ \t]*include[ \t]*<__clang_cuda[^>\n]*>", re.MULTILINE)
_ENVIRONMENT = ("NVCC_PREPEND_FLAGS", "NVCC_APPEND_FLAGS", "NVCC_CCBIN", "CPATH")
_SOURCE = re.compile(r"[^-].*\.(cu|c|cc|cpp|cxx)")

_ENTRY = re.compile(r"Compiling entry function '([^']+)'")
_STATISTICS = re.compile(r"ptxas info\s*:(?!.*Performance Loss)|\s+\d+ bytes stack frame")
_NVCC_CANNOT_WORK = re.compile("^nvcc fatal|unsupported GNU|No space left", re.MULTILINE)
_MAX_ERROR_LINES = 60


def _kernel_resources(log: str) -> tuple[KernelResources, ...]:
    _, *parts = _ENTRY.split(log)
    names, reports = parts[::2], parts[1::2]
    return tuple(map(_resources, _demangled(names), reports))


def _diagnostics(log: str) -> list[str]:
    """Return the lines of the log without ptxas's statistics."""
    return [line for line in log.splitlines() if line.strip() and not _STATISTICS.match(line)]


def _compiler_warnings(log: str) -> tuple[str, ...]:
    lines = (line for line in _diagnostics(log) if re.search(r"\bwarning\b.*:|ptxas info", line))
    return tuple(dict.fromkeys(line for line in lines if not line.startswith(" ")))


def _resources(name: str, report: str) -> KernelResources:
    # The functions that a kernel calls are listed after its own figures.
    own = re.match(r".*?Used \d+ registers[^\n]*", report, re.DOTALL)

    def figure(unit: str) -> int:
        found = re.search(rf"(\d+) {unit}", own[0] if own else report)
        return int(found[1]) if found else 0

    return KernelResources(
        name=name,
        registers=figure("registers"),
        spill_store_bytes=figure("bytes spill stores"),
        spill_load_bytes=figure("bytes spill loads"),
        stack_bytes=figure("bytes stack frame"),
        static_shared_bytes=figure("bytes smem"),
    )


def _demangled(mangled: list[str]) -> list[str]:
    if not mangled or (program := shutil.which("c++filt")) is None:
        return mangled
    done = subprocess.run(
        [program, "--no-params", "--no-recurse-limit"],
        input="\n".join(mangled),
        capture_output=True,
        text=True,
    )
    names = done.stdout.replace("(anonymous namespace)::", "").splitlines()
    return names if len(names) == len(mangled) else mangled


class Built(Record, frozen=True):
    """A built library, as the cache stores it."""

    library: str
    solve_type: str
    build: Build
    # These are the hashes of the library and of each header that went into it, by path.
    files: dict[str, str]


def build_ahead(path: Path, options: BuildOptions, device: Device) -> None:
    """Build a file before its tests need it, unless another process is building it.

    What goes wrong is left for the file's tests to report.
    """
    with contextlib.suppress(KernoptError):
        arch = toolchain.choose_arch(options.arch, device)
        build(path, read_sources(path), options, arch, waits=False)


def build(
    path: Path, sources: Sources, options: BuildOptions, arch: str, waits: bool = True
) -> Built:
    """Build a .cu file, or take its library from the cache.

    If another process is building it, wait for that, or raise SetupError if `waits` is false.
    """
    nvcc = toolchain.find_nvcc(options.nvcc_bin)
    with_cutlass = options.backend == "cutlass" or sources.uses_cutlass
    flags = [*_own_flags(arch, with_cutlass), *options.nvcc_flags]
    environment = [os.environ.get(name) for name in _ENVIRONMENT]
    linked = toolchain.hash_named_files(options.nvcc_flags)
    key = cache.digest(sources.hash, nvcc, flags, environment, _EPILOGUE, linked)
    _refuse_misread_headers(path, sources)
    folder = cache.entry(cache.CUDA_BUILDS, key)
    if re.search(r'["$`\\,]', str(folder)):
        raise SetupError(f"nvcc cannot build in {folder}. Set {cache.VARIABLE} to a plainer path.")
    try:
        folder.mkdir(parents=True, exist_ok=True)
        # The system releases it if this process is killed.
        with FileLock(folder / "lock", timeout=-1 if waits else 0):
            entry = _CacheEntry(folder, path)
            return entry.cached() or entry.compile(sources, [nvcc.path, *flags], arch)
    except Timeout:
        raise SetupError(f"another process is building {path.name}.") from None
    except OSError as error:
        raise SetupError(
            f"the build cache {folder.parent} cannot be written: {error.strerror}. "
            f"Set {cache.VARIABLE} to a folder that can."
        ) from None


def _refuse_misread_headers(path: Path, sources: Sources) -> None:
    """Raise SetupError for a header that nvcc would misread. Only the candidate gets mended."""
    for name, content in list(sources.files.items())[1:]:
        if cpp_text.would_be_misread(content):
            raise SetupError(f"nvcc would misread {path.parent / name}. Save it as UTF-8.")


def _own_flags(arch: str, with_cutlass: bool) -> list[str]:
    virtual = arch.replace("sm_", "compute_")
    flags = ["-shared", "-Xcompiler=-fPIC", "-std=c++17", "-O3", "-lineinfo", "-Xptxas=-v"]
    # Two versions in one process would otherwise share the statics of their templates.
    flags.append("-Xcompiler=-fno-gnu-unique")
    flags += [*LINKER_FLAGS, f"-gencode=arch={virtual},code={arch}"]
    if arch[-1].isdigit():  # With its PTX it also runs on later GPUs.
        flags.append(f"-gencode=arch={virtual},code={virtual}")
    if with_cutlass:
        flags += ["--expt-relaxed-constexpr", "-DNDEBUG"]
        flags += [f"-I{folder}" for folder in toolchain.find_cutlass()]
    return flags


class _CacheEntry:
    """One folder of the cache, whose lock is held.

    nvcc compiles a copy, and reaches the headers through a link. It hands its arguments to a
    shell, so the user's own path may not survive; and ncu then finds the source as it was built.
    """

    def __init__(self, folder: Path, original: Path) -> None:
        self._folder = folder
        self._original = original
        self._copy = folder / COPY_NAME
        self._link = folder / cache.SOURCE_LINK
        self._record = folder / "build.json"
        if not self._link.is_symlink() or self._link.readlink() != original.parent:
            self._link.unlink(missing_ok=True)
            self._link.symlink_to(original.parent)

    def cached(self) -> Built | None:
        with contextlib.suppress(OSError, ValueError, TypeError):
            built = from_plain(Built, json.loads(self._record.read_bytes()))
            if _hashes(built.files) == built.files:
                return self._for_user(built, cached=True)
        return None

    def compile(self, sources: Sources, command: list[str], arch: str) -> Built:
        for left_by_a_kill in self._folder.glob("building-*"):
            shutil.rmtree(left_by_a_kill, ignore_errors=True)
        code = _CLANG_INCLUDE.sub(b"", cpp_text.as_utf8(next(iter(sources.files.values()))))
        self._copy.write_bytes(code + _EPILOGUE)
        with tempfile.TemporaryDirectory(prefix="building-", dir=self._folder) as scratch:
            output, listing = Path(scratch, "kernel.so"), Path(scratch, "headers")
            began = time.time()
            command = [*command, "-MD", "-MF", str(listing), "-o", str(output)]
            try:
                log = self._run_nvcc(command, scratch)
            except BuildFailed as error:
                if "<added by kernopt>" in str(error):  # An unclosed brace causes this.
                    self._copy.write_bytes(code)
                    self._run_nvcc(command, scratch)  # This raises the file's own errors.
                raise
            headers = _listed_files(os.fsdecode(listing.read_bytes()))
            binary = output.read_bytes()
            # It is named for its content, since a process never loads one path twice.
            library = output.replace(self._folder / f"{hashlib.sha256(binary).hexdigest()[:16]}.so")
        if (solve_type := _SOLVE_TYPE.search(binary)) is None:
            raise SetupError("the host compiler does not print types as gcc and clang do. Use one.")
        seconds = time.time() - began
        warnings = _compiler_warnings(log)
        if arch == "sm_90" and sources.uses_cutlass:
            warnings = ("CUTLASS's Hopper kernels are empty unless built for sm_90a", *warnings)
        record = Build(arch, False, seconds, _kernel_resources(log), warnings)
        files = _hashes([str(library), *headers])
        built = Built(str(library), solve_type[1].decode(), record, files)
        # A header that was saved during the build may not be the one that went in.
        was_edited = any(began < os.path.getmtime(header) <= time.time() for header in headers)
        # nvcc lists the headers of only one source.
        if not was_edited and not any(map(_SOURCE.fullmatch, command[1:])):
            self._record.write_text(json.dumps(to_plain(built)))
        return self._for_user(built, cached=False)

    def _run_nvcc(self, command: list[str], scratch: str) -> str:
        quoted_includes = f"-Xcompiler=-iquote{shlex.quote(str(self._link))}"
        done = subprocess.run(
            [command[0], str(self._copy), quoted_includes, *command[1:]],
            env={**os.environ, "TMPDIR": scratch},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            encoding="utf-8",
            errors="replace",
        )
        if done.returncode == 0:
            return done.stdout
        lines = _diagnostics(self._with_users_paths(done.stdout))
        if len(lines) > _MAX_ERROR_LINES:
            # Warnings can fill pages before the first error.
            errors = (index for index, line in enumerate(lines) if re.search(r"\berror\b", line))
            first = next(errors, 0)
            shown = lines[first : first + _MAX_ERROR_LINES]
            lines = [*shown, f"[{len(lines) - len(shown):,} more lines]"]
        log = "\n".join(lines)
        if done.returncode < 0 or _NVCC_CANNOT_WORK.search(log):
            raise SetupError(
                f"nvcc could not work, so {self._original.name} was not judged. Check --arch, "
                f"--kernopt-nvcc-flags, the host compiler, and free memory and disk.\n{log}"
            )
        raise BuildFailed(f"{self._original.name} did not build:\n{log}")

    def _for_user(self, built: Built, cached: bool) -> Built:
        warnings = tuple(map(self._with_users_paths, built.build.warnings))
        return built.replace(build=built.build.replace(cached=cached, warnings=warnings))

    def _with_users_paths(self, log: str) -> str:
        original = Path(min(os.path.relpath(self._original), str(self._original), key=len))
        folder = "" if original.parent == Path() else f"{original.parent}/"
        return log.replace(str(self._copy), str(original)).replace(f"{self._link}/", folder)


def _listed_files(make_rule: str) -> list[str]:
    """Return the headers in nvcc's make rule, which has one on each line after the source's."""
    lines = (line.removesuffix("\\").strip() for line in make_rule.splitlines()[1:])
    return [line.replace("\\ ", " ") for line in lines if line]


def _hashes(files: Iterable[str]) -> dict[str, str]:
    return {name: hashlib.sha256(Path(name).read_bytes()).hexdigest()[:16] for name in files}
