"""Finding the programs that come with CUDA."""

from __future__ import annotations

import os
import shutil
from collections.abc import Iterable
from pathlib import Path

from pytest_kernopt.core.errors import SetupError


def find_cuda_program(
    name: str, named: str | None, need: str, more_folders: Iterable[Path] = (), option: str = ""
) -> str:
    """The program that the user `named`, else the first of this name in the usual places."""
    if named is not None:
        if found := shutil.which(os.path.expanduser(named)):
            return os.path.abspath(found)
        flag = option or f"--{name}-bin"
        raise SetupError(f"{flag} names {named}, which is not a program. Check the path.")
    folders = [
        os.environ.get("PATH", ""),
        *(f"{os.environ[home]}/bin" for home in ("CUDA_HOME", "CUDA_PATH") if home in os.environ),
        "/usr/local/cuda/bin",
        *map(str, more_folders),
    ]
    if found := shutil.which(name, path=os.pathsep.join(folders)):
        return os.path.abspath(found)
    raise SetupError(
        f"{need}, and no {name} is on PATH, in CUDA_HOME or in the usual folders. "
        f"Install it, or name it with {option or f'--kernopt-{name}-bin'}."
    )
