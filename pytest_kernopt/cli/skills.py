"""Install three skills that teach a coding agent these commands."""

import argparse
import json
import os
from pathlib import Path

from pytest_kernopt.core.errors import SetupError
from pytest_kernopt.core.files import holds, write_bytes

_SKILLS = Path(__file__).with_name("skill_files")
_DEFAULT = Path(".claude", "skills")


def declare(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "--dir",
        type=Path,
        default=_DEFAULT,
        help=f"where the agent looks (default: {_DEFAULT}; Codex and Gemini read .agents/skills)",
    )
    add("--force", action="store_true", help="replace skills of these names that differ")


def run(options: argparse.Namespace) -> bool:
    sources = sorted(_SKILLS.glob("*/SKILL.md"))
    skills = {options.dir / file.relative_to(_SKILLS): file.read_bytes() for file in sources}
    differing = [
        str(path)
        for path, content in skills.items()
        if os.path.lexists(path) and not holds(path, content)
    ]
    if differing and not options.force:
        raise SetupError(
            f"{', '.join(differing)} would be overwritten. Pass --force, or another --dir."
        )
    for path, content in skills.items():
        write_bytes(path, content)
    if options.json:
        print(json.dumps({"files": list(map(str, skills))}))
    else:
        print(*(f"wrote {path}" for path in skills), sep="\n")
    return True
