"""Where nvcc and the CUTLASS headers are, and which architecture to build for."""

import hashlib
import importlib.util
import os
import re
import subprocess
from collections.abc import Sequence
from pathlib import Path

from pytest_kernopt.core import cache
from pytest_kernopt.core.errors import SetupError
from pytest_kernopt.core.programs import find_cuda_program
from pytest_kernopt.core.records import Device, Record
from pytest_kernopt.core.settings import BuildOptions
from pytest_kernopt.core.sources import Sources

_ARCH_WITH_NO_GPU = "sm_90a"
_ARCH = re.compile(r"(?:sm_?|compute_)?(\d{1,2})\.?(\d)([af]?)")
_VERSION_TIMEOUT_S = 60


class Nvcc(Record, frozen=True):
    path: str
    version: str


def find_nvcc(named: str | None) -> Nvcc:
    """Return the nvcc that the user named, or else the usual one, with its version."""
    path = find_cuda_program("nvcc", named, "building CUDA code needs the CUDA toolkit")
    try:
        done = subprocess.run([path, "--version"], capture_output=True, timeout=_VERSION_TIMEOUT_S)
        output = (done.stdout + done.stderr).decode(errors="replace")
    except (OSError, subprocess.TimeoutExpired) as error:
        output = str(error)
    if version := re.search(r"release .*V(\d+\.\d+\.\d+)", output):
        return Nvcc(path, version[1])
    raise SetupError(
        f"{path} --version did not answer as nvcc does ({output.strip()[:200]!r}). "
        "Name a working nvcc with --kernopt-nvcc-bin."
    )


def refuse_unknown_arch(nvcc: Nvcc, arch: str) -> None:
    """Raise SetupError if this nvcc is too old or too new for the architecture."""
    command = [nvcc.path, "--list-gpu-code"]
    listed = subprocess.run(command, capture_output=True, timeout=_VERSION_TIMEOUT_S).stdout
    known = sorted(map(int, re.findall(rb"sm_(\d+)\b", listed)))
    number = int(arch.removeprefix("sm_").rstrip("af"))
    if known and number not in known:
        raise SetupError(
            f"nvcc {nvcc.version} cannot build for {arch}; it knows sm_{known[0]} to "
            f"sm_{known[-1]}. Name {'an older' if number < known[0] else 'a newer'} toolkit's "
            "with --kernopt-nvcc-bin."
        )


def find_cutlass() -> list[Path]:
    """Return CUTLASS's include folder, followed by that of its utilities if they are there."""
    for variable in ("CUTLASS_PATH", "CUTLASS_INCLUDE_DIR"):
        if named := os.environ.get(variable, "").strip():
            if found := _cutlass_in(Path(named).expanduser().absolute()):
                return found
            raise SetupError(
                f"{variable} is {named}, which has no cutlass/cutlass.h, itself or in include/. "
                "Correct it, or unset it."
            )
    roots = [*sorted(Path("/usr/local").glob("cutlass*"), reverse=True), Path("/opt/cutlass")]
    roots += [Path("/usr/local"), Path("/usr")]
    if package := importlib.util.find_spec("cutlass_library"):
        roots += [Path(folder, "source") for folder in package.submodule_search_locations or ()]
    if found := next(filter(None, map(_cutlass_in, roots)), []):
        return found
    raise SetupError(
        "the CUTLASS headers are not in CUTLASS_PATH, CUTLASS_INCLUDE_DIR, /usr/local/cutlass* or "
        "/opt/cutlass. Set one of the two, or run `pip install nvidia-cutlass`."
    )


def hash_named_files(flags: Sequence[str]) -> list[str]:
    """Return the hashes of the sources, objects and libraries that these flags link in."""
    words = [word for flag in flags for word in re.split("[=,]", flag)]
    # This joins `-L folder` and `-l name` into single words.
    joined = re.sub(r"(?<![^\0])(-[Ll])\0", r"\1", "\0".join(words)).split("\0")
    folders = [word[2:] for word in joined if word.startswith("-L")]
    libraries = [word[2:] for word in joined if word.startswith("-l")]
    archives = (f"{folder}/lib{name}.a" for folder in folders for name in libraries)
    files = filter(os.path.isfile, [*words, *archives])
    return [hashlib.sha256(Path(file).read_bytes()).hexdigest() for file in files]


def parse_arch(text: str | None) -> str | None:
    """Return the value of `--arch` in the form `sm_90a`, or None if it is to be detected."""
    if not text or text in ("auto", "native"):
        return None
    if (match := _ARCH.fullmatch(text.lower())) is None:
        raise SetupError(f"--arch is {text!r}; it must name one, as sm_80 or sm_90a do.")
    return "sm_" + "".join(match.groups())


def choose_arch(asked: str | None, device: Device) -> str:
    """Return the architecture to build for. Raise SetupError if the asked one cannot run here.

    From Hopper on, tensor-core instructions exist only in the architecture with an `a`.
    """
    if device.compute_capability is None:
        return asked or _ARCH_WITH_NO_GPU
    capability = int(device.compute_capability.replace(".", ""))
    own = f"sm_{capability}a" if capability >= 90 else f"sm_{capability}"
    if asked is None:
        return own
    number = int(asked[3:].rstrip("af"))
    runs_up_to = {"a": number, "f": number // 10 * 10 + 9}.get(asked[-1], capability)
    if not number <= capability <= runs_up_to:
        raise SetupError(
            f"code for --arch={asked} cannot run on the {device.name}, which is {own}. "
            "Leave out --arch."
        )
    return asked


def _cutlass_in(root: Path) -> list[Path]:
    for include in (root / "include", root):
        if (include / "cutlass/cutlass.h").is_file():
            return list(filter(Path.is_dir, (include, include.parent / "tools/util/include")))
    return []


def version_hash(path: Path, sources: Sources, options: BuildOptions) -> str:
    """Return the hash of a candidate's version. A .cu file under other flags is another one."""
    if path.suffix == ".cu" and (options.nvcc_flags or options.arch):
        linked = hash_named_files(options.nvcc_flags)
        return cache.digest(sources.hash, options.nvcc_flags, options.arch, *linked)
    return sources.hash
