"""Write a small problem that runs, to start from."""

import argparse
import json
import os
import shlex
from pathlib import Path

from pytest_kernopt.backends.languages import backend_names, languages
from pytest_kernopt.core.errors import SetupError

_TEMPLATES = Path(__file__).with_name("templates")


def declare(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", nargs="?", type=Path, default=Path(), help="default: this one")
    parser.add_argument(
        "--backend", choices=backend_names(), default="triton", help="default: triton"
    )


def run(options: argparse.Namespace) -> bool:
    folder: Path = options.folder
    kernel, reference = languages()[options.backend].templates
    name = f"kernel{Path(kernel).suffix}"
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
