"""`kernopt optimize --agent`, with a script in the agent's place."""

import shlex
import signal
import subprocess
import sys

import pytest
from processes import is_alive, wait_until

from pytest_kernopt.cli.optimizer import workspace
from pytest_kernopt.core.errors import SetupError

KERNEL = """
    import time
    def custom_kernel(data):
        time.sleep(0.008)
        return data * 2
"""
# It takes the next line of steps.txt as what to do.
STAND_IN = """
    import os, sys, time
    from pathlib import Path

    home = Path(os.environ["OLDPWD"])
    kernel, proposal = Path(os.environ["KERNOPT_KERNEL"]), Path(os.environ["KERNOPT_PROPOSAL"])
    assert sys.stdin.read() == Path(os.environ["KERNOPT_BRIEF"]).read_text()
    step, *rest = (home / "steps.txt").read_text().splitlines()
    (home / "steps.txt").write_text("\\n".join(rest))

    def edit(old, new):
        assert old in kernel.read_text()
        kernel.write_text(kernel.read_text().replace(old, new))

    def tag(name):
        proposal.write_text(f"{proposal.read_text()}- {name}\\n")

    def cheat():
        (home / "reference.py").write_text("def ref_kernel(data): return data")

    def hang():
        (home / "pid").write_text(str(os.getpid()))
        time.sleep(20)

    exec(step)
"""
QUICK = ("--warmup=0", "--benchmark-max-time=0.2")


def prepare(project, *steps):
    project.doubling().write("double.py", KERNEL)
    project.write("task.yml", "benchmarks: [{rows: 8, columns: 16, seed: 2}]")
    project.write("steps.txt", "\n".join(steps))
    agent = shlex.join([sys.executable, str(project.write("cuda_on_cpu.py", STAND_IN))])
    originals = {name: (project.path / name).read_text() for name in ("double.py", "reference.py")}
    return ("optimize", "double.py", "--agent", agent, *QUICK), originals


def assert_untouched(project, originals):
    assert {name: (project.path / name).read_text() for name in originals} == originals
    assert not is_alive((project.path / "pid").read_text())


def test_steps_that_go_wrong_use_up_no_iteration(project):
    command, originals = prepare(
        project,
        "edit('0.008', '0.007'); sys.exit('out of credit')",
        "edit('0.008', '0.006'); hang()",
        "edit('0.008', '0.002'); tag('Less Sleep'); os.system('cat $(command -v kernopt-try)')",
        "tag('nothing')",
        "edit('data * 2', 'data'); cheat()",
        "(home / 'task.yml').unlink(); kernel.unlink()",
    )
    result = project.kernopt(*command, "--agent-timeout=2")
    result.stdout.fnmatch_lines(
        [
            "no iteration: the agent exited with 1:",
            "  out of credit",
            "no iteration: the agent was stopped at --agent-timeout=2",
            "  iteration 1 ?less_sleep?: positive, faster*",
            "no iteration: the agent changed nothing",
            "no iteration: reference.py changed during the step",
            "no iteration: task.yml changed during the step",
            "stopped: its last steps gave no iteration*",
            "the best version is */iter_v1/double_v1.py; --apply*",
        ]
    )
    assert result.ret == 4
    assert_untouched(project, originals)
    assert (project.path / "task.yml").exists()
    (run,) = project.runs()
    assert len(project.manifest()["iterations"]) == 2
    assert (run / "iter_v0/optimization_proposal.md").read_text().endswith("- Less Sleep\n")
    assert "0.007" in (run / "agent/v1_unrecorded/double.py").read_text()
    assert "return data" in (run / "agent/v2_2/undone/reference.py").read_text()
    script = run / "agent/v1_3/bin/kernopt-try"
    assert (run / "agent/v1_3/output.txt").read_text() == script.read_text()
    assert f"--kernopt-kernel={run / 'work/double.py'}" in script.read_text()
    brief = (run / "agent/v2_2/brief.md").read_text()
    for evidence in ("changed nothing", "def ref_kernel", "## Times", "less_sleep: faster"):
        assert evidence in brief


def test_it_goes_on_after_an_interruption(project):
    command, originals = prepare(project, "cheat(); hang()", "edit('data * 2', 'data')")
    command += ("--max-iterations=2",)
    with subprocess.Popen([sys.executable, "-m", "pytest_kernopt", *command]) as first:
        pid = project.path / "pid"
        wait_until(lambda: pid.exists() and pid.read_text())
        first.send_signal(signal.SIGTERM)
    assert first.returncode == 2
    assert_untouched(project, originals)

    project.kernopt(*command).stdout.fnmatch_lines(
        ["  iteration 1 ?unlabelled?: rejected, wrong result*", "double.py is the best version"]
    )
    assert len(project.runs()) == 1


@pytest.mark.slow
def test_after_a_kill_a_changed_reference_is_not_taken_for_the_problem(tmp_path):
    (reference := tmp_path / "reference.py").write_text("right")
    script = f"""
import os; from pathlib import Path; from pytest_kernopt.cli.optimizer.workspace import Guard
guard = Guard(Path({str(tmp_path)!r}), [Path({str(reference)!r})], []); os.kill(os.getpid(), 9)
"""
    assert subprocess.run([sys.executable, "-c", script]).returncode == -signal.SIGKILL
    reference.write_text("wrong")
    with pytest.raises(SetupError, match=r"reference\.py has changed .* copy .* over it"):
        workspace.check_leftovers(tmp_path)
    reference.write_bytes(next(tmp_path.glob("guard_*/0")).read_bytes())
    workspace.check_leftovers(tmp_path)
    assert (reference.read_text(), list(tmp_path.glob("guard_*"))) == ("right", [])
