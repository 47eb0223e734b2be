"""The loop by hand, through real sessions on the CPU."""

import pytest

MEMORY = "optimize_runs/global_strategy_memory.json"
QUICK = ("--rows=4", "--repeat=10", "--warmup=0", "--benchmark-max-time=0.2")


def test_a_run_from_the_command_line(project):
    project.doubling().write("task.yml", "benchmarks: [{rows: 8, columns: 16, seed: 2}]")

    def iterate(seconds, *args, factor=2):
        # In a helper, so that a other_version that used the candidate's would show as a tie.
        project.write("helper.py", f"SECONDS = {seconds}")
        project.write(
            "double.py",
            f"""
            import time, helper
            print("loading")
            def custom_kernel(data):
                time.sleep(helper.SECONDS)
                return data * {factor}
            """,
        )
        return project.run("--kernel=double.py", *QUICK, *args)

    iterate(0.009, "--max-iterations=4")
    (run,) = project.runs()
    with (run / "iter_v0/optimization_proposal.md").open("a", encoding="utf-8") as proposal:
        proposal.write("- Less Sleep\n- 分块\n")
    iterate(0.002).stdout.fnmatch_lines(["iteration 1 ?less_sleep, 分块?: positive, faster*"])
    assert iterate(0.002, "--kernopt-tags=triple", factor=3).ret == 1
    assert iterate(0.005, "--kernopt-tags=more_sleep").ret == 0
    refused = iterate(0.001)
    assert refused.ret == pytest.ExitCode.USAGE_ERROR
    refused.stderr.fnmatch_lines(["*has reached --max-iterations=4*"])
    (project.path / "helper.py").unlink()
    again = project.run(f"--kernel={run}/iter_v1/double_v1.py", *QUICK)
    again.stdout.fnmatch_lines(["the source is iteration 1's*", "iteration 1 *positive, faster*"])

    manifest = project.manifest()
    reasons = [each["strategy"]["reason"] for each in manifest["iterations"]]
    assert reasons == ["baseline", "faster", "wrong_result", "slower"]
    compared = [c for each in manifest["iterations"] for c in each["comparisons"]]
    assert [(each["against"], each["why_stored"]) for each in compared] == [(0, None), (1, None)]
    assert (manifest["best_iteration"], manifest["best_kernel_path"]) == (1, "iter_v1/double_v1.py")
    assert manifest["strategy_memory"]["current_run"] == {
        "positive": [["baseline"], ["less_sleep", "分块"]],
        "negative": [["more_sleep"]],
        "rejected": [["triple"]],
    }
    assert len(project.json(MEMORY)["scopes"][0]["entries"]) == 4
    assert "loading" in (run / "iter_v0/benchmark.stdout.txt").read_text()
    for stored in project.path.glob("optimize_runs/**/*.json"):
        assert project.json(stored)["format_version"] == 1
        assert str(project.path) not in stored.read_text()


def test_an_earlier_iteration_that_crashes_is_not_held_against_the_candidate(project):
    project.doubling().write(
        "old.py",
        """
        import os
        def custom_kernel(data):
            if os.path.exists("broken"):
                os.abort()
            return data * 2
        """,
    )
    project.run("--kernel=old.py", *QUICK)
    project.write("broken", "")
    result = project.run("--kernel=double.py", *QUICK)
    assert result.ret == 0
    result.stdout.fnmatch_lines(["note: judged by stored times, with a 25% margin*"])


@pytest.mark.parametrize(
    ("draw", "owner"),
    [
        ("random.random() + numpy.random.rand()", "kernel.py"),
        ("numpy.random.default_rng().random()", "reference.py"),
    ],
)
def test_versions_are_timed_in_turns_on_the_same_random_inputs(project, draw, owner):
    generator = f"def generate_input(rows): return torch.ones(rows + int(9999 * ({draw})))"
    problem = f"import numpy, random, torch\n{generator}\ndef ref_kernel(data): return -data\n"
    kernel = (
        "def custom_kernel(data):\n    print(len(data), file=open('{}', 'a'))\n    return -data"
    )
    project.write(owner, problem)
    for name in ("old", "new"):
        project.write("kernel.py", (problem if owner == "kernel.py" else "") + kernel.format(name))
        project.write("old", "")
        assert project.run("--kernel=kernel.py", "--kernopt-checks-off=all", *QUICK).ret == 0
    old, new = ((project.path / name).read_text().split() for name in ("old", "new"))
    assert set(old) == {new[-1]}


@pytest.mark.parametrize(
    ("module", "note"), [("task", ""), ("kinds.modes", "judged by stored times*of kinds.modes*")]
)
def test_an_earlier_version_knows_the_classes_in_its_inputs(project, module, note):
    project.write("kinds/__init__.py", "")
    project.write(f"{module.replace('.', '/')}.py", "import enum\nMode = enum.Enum('Mode', 'A B')")
    project.write(
        "reference.py",
        f"""
        import torch
        from {module} import Mode
        def generate_input(rows): return torch.rand(rows), Mode.A
        def ref_kernel(data): return -data[0]
        """,
    )
    for seconds in (0.001, 0.01):
        project.write(
            "kernel.py",
            f"""
            import time
            from {module} import Mode
            def custom_kernel(data):
                time.sleep({seconds} if data[1] is Mode.A else 0.03)
                return -data[0]
            """,
        )
        result = project.run("--kernel=kernel.py", "--kernopt-checks-off=all", *QUICK)
    assert project.manifest()["iterations"][1]["strategy"]["reason"] == "slower"
    if note:
        result.stdout.fnmatch_lines([f"note: {note}"])
    else:
        result.stdout.no_fnmatch_line("*stored times*")


def test_a_version_that_another_session_overtakes_is_told_so(project):
    project.doubling().sleeper("first.py", 0.004)
    project.sleeper("other.py", 0.001)
    options = (*QUICK, "--kernopt-checks-off=all")
    command = ["-m", "pytest", "--kernel=other.py", "--kernopt-no-isolation", *options]
    project.write(
        "conftest.py",
        f"""
        import os, subprocess, sys
        def pytest_runtestloop():
            if os.path.exists("overtake"):
                os.remove("overtake")
                subprocess.run([sys.executable, *{command}], check=True)
        """,
    )
    project.run("--kernel=first.py", *options)
    project.write("overtake", "")
    result = project.run("--kernel=double.py", *options)
    result.stdout.fnmatch_lines(["note: judged by stored times*another session changed the run*"])


def test_a_kernel_edited_in_mid_session_is_not_recorded(project):
    project.doubling()
    with (project.path / "reference.py").open("a") as file:
        file.write("open('double.py', 'a').write('# edited')")
    result = project.run("--kernel=double.py")
    assert result.ret == pytest.ExitCode.USAGE_ERROR
    result.stdout.fnmatch_lines(["NOT RECORDED: the kernel was edited*"])
    assert not project.runs()


def test_what_cannot_be_ranked_is_kept_out_of_the_run(project):
    project.doubling().write("wrong.py", "def custom_kernel(data): return data")
    project.run("--kernel=double.py", "--repeat=1").stdout.fnmatch_lines(["* us (n=1) *"])
    project.run("--kernel=double.py", "--setup-plan")
    project.run("--kernel=double.py", "-k", "rows8")
    loose = project.run("--kernel=wrong.py", "--atol=100")
    loose.stdout.fnmatch_lines(["note: the command line sets the tolerance: atol=100"])
    assert (len(project.runs()), project.manifest()["scope"]["tolerance"]) == (3, "atol=100")
