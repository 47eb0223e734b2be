"""Write a small problem that runs, to start from."""

from __future__ import annotations

import argparse
import json
import os
import shlex
from pathlib import Path

from pytest_kernopt.core.errors import SetupError
from pytest_kernopt.core.settings import BACKENDS

_TEMPLATES = Path(__file__).with_name("templates")
# By backend, the kernel's name and template, and the reference's template.
_FILES = {
    "triton": ("kernel.py", "triton_kernel.py", "triton_reference.py"),
    "cuda": ("kernel.cu", "cuda_kernel.cu", "solve_reference.py"),
    "cutlass": ("kernel.cu", "cutlass_kernel.cu", "solve_reference.py"),
}


def declare(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", nargs="?", type=Path, default=Path(), help="default: this one")
    parser.add_argument("--backend", choices=BACKENDS, default="triton", help="default: triton")


def run(options: argparse.Namespace) -> bool:
    folder: Path = options.folder
    name, kernel, reference = _FILES[options.backend]
    files = {
        folder / name: kernel,
        folder / "reference.py": reference,
        folder / "task.yml": "task.yml",
    }
    if taken := [str(path) for path in files if os.path.lexists(path)]:
        raise SetupError(f"{', '.join(taken)} would be overwritten. Name another folder.")
    try:
        folder.mkdir(parents=True, exist_ok=True)
        for path, template in files.items():
            path.write_bytes((_TEMPLATES / template).read_bytes())
    except OSError as error:
        raise SetupError(f"{folder} cannot be written: {error.strerror}. Name another.") from None

    command = shlex.join(["pytest", f"--kernel={folder / name}"])
    if options.json:
        print(json.dumps({"files": list(map(str, files)), "command": command}))
    else:
        print(*(f"wrote {path}" for path in files), f"run it with: {command}", sep="\n")
    return True
