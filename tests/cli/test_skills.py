"""The agent skills: installing them, and running the commands that they show."""

import lzma
import re
import shlex
from pathlib import Path

import pytest
import yaml

from pytest_kernopt.cli.main import main

NAMES = ["kernel-benchmark", "ncu-rep-analyze", "operator-optimize-loop"]


def installed(project):
    assert main(["skills"]) == 0
    return {
        each.parent.name: each.read_text()
        for each in sorted(project.path.glob(".claude/skills/*/SKILL.md"))
    }


def test_they_are_installed_and_an_edited_one_is_kept(project, capsys):
    skills = installed(project)
    assert list(skills) == NAMES
    for name, text in skills.items():
        head = yaml.safe_load(text.split("---\n")[1])
        assert (head["name"], 0 < len(head["description"]) <= 1024) == (name, True)
    edited = project.write(f".claude/skills/{NAMES[1]}/SKILL.md", "mine")
    assert (main(["skills"]), edited.read_text()) == (4, "mine")
    assert "Pass --force" in capsys.readouterr().err
    assert (main(["skills", "--force"]), edited.read_text()) == (0, skills[NAMES[1]])


@pytest.mark.no_worker
def test_the_commands_that_they_show(project):
    project.write("task.yml", "benchmarks: [{size: 8}]")
    project.write(
        "reference.py",
        """
        import torch
        def generate_input(size): return torch.rand(size)
        def ref_kernel(data): return data * 2
        """,
    )
    project.write(
        "kernel.py",
        """
        import time
        PAUSE = 0.004  # tune: 0.001
        def custom_kernel(data): return time.sleep(PAUSE) or data * 2
        """,
    )
    quick = "--warmup=0 --benchmark-max-time=0.05 --kernopt-checks-off=state,timed,decoys"
    project.write("pytest.ini", f"[pytest]\naddopts = {quick}")
    report = lzma.decompress((Path(__file__).parents[1] / "data/transpose.ncu-rep.xz").read_bytes())
    for name in ("full", "before"):
        (project.path / f"{name}.ncu-rep").write_bytes(report)

    blocks = re.findall(r"```sh\n(.*?)```", "".join(installed(project).values()), re.DOTALL)
    # As the skills say to, where the machine cannot profile.
    lines = (line.strip().replace(" --ncu", "") for line in "".join(blocks).splitlines())
    commands = list(map(shlex.split, dict.fromkeys(filter(None, lines))))
    assert len(commands) > 10
    for program, *arguments in commands:
        if program == "pytest":
            assert project.run(*arguments).ret == 0, arguments
        else:
            assert (program, project.kernopt(*arguments).ret) == ("kernopt", 0), arguments
    assert len(project.manifest()["iterations"]) == 2
    assert (project.runs()[0] / "report.html").exists()
