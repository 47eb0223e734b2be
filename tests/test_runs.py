"""Iterations, their verdicts, and the strategy memory."""

import dataclasses
import random
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

from pytest_kernopt.base import records
from pytest_kernopt.base.errors import SetupError
from pytest_kernopt.base.settings import Settings
from pytest_kernopt.loop.files import read_record
from pytest_kernopt.loop.judge import judge
from pytest_kernopt.loop.memory import read_memory
from pytest_kernopt.loop.records import Evaluation, Manifest, Scope
from pytest_kernopt.loop.run import Run
from pytest_kernopt.loop.tags import parse_tags, proposal_tags
from pytest_kernopt.problems.sources import Sources

MEMORY = "optimize_runs/global_strategy_memory.json"
SCOPE = Scope("problem", "shapes", "GPU")


def evaluation(median_us, noise=0.002, seed=0, timer="cupti", name="t.py::test"):
    rng = random.Random(seed)
    samples = tuple(median_us * rng.lognormvariate(0, noise) for _ in range(100))
    timing = records.Timing(timer, "cold", samples, (1.0,), 1, 1, "precision", ())
    test = records.TestRecord(name, "passed", None, "", (records.CaseRecord(timing=timing),))
    device = records.Device("cuda", "GPU", "2", "3", False)
    return Evaluation(f"{median_us}-{seed}", "triton", True, device, (test,))


def add_iteration(folder, median_us, scope=SCOPE, **settings):
    run = Run(folder / "k.py", scope, Settings(**settings))
    return run.add(evaluation(median_us), Sources({"k.py": b"source"}, frozenset()), {}, None)


def test_a_run_from_the_command_line(project):
    project.doubling()

    def iterate(seconds, *args, factor=2):
        project.write(
            "double.py",
            f"""
            import time
            print("loading")
            def custom_kernel(data):
                time.sleep({seconds})
                return data * {factor}
            """,
        )
        return project.run("--kernel=double.py", "--rows=4", "--repeat=30", "--warmup=0", *args)

    iterate(0.02)
    (run,) = project.runs()
    with (run / "iter_v0/optimization_proposal.md").open("a", encoding="utf-8") as proposal:
        proposal.write("- Less Sleep\n- 分块\n")
    iterate(0.002).stdout.fnmatch_lines(["iteration 1 ?less_sleep, 分块?: positive, faster*"])
    assert iterate(0.002, "--kernopt-tags=triple", factor=3).ret == 1
    assert iterate(0.012, "--kernopt-tags=more_sleep").ret == 0
    iterate(0.002, "--kernopt-no-record").stdout.no_fnmatch_line("iteration *")
    refused = iterate(0.002, "--max-iterations=4")
    assert refused.ret == pytest.ExitCode.USAGE_ERROR
    refused.stderr.fnmatch_lines(["*has reached --max-iterations=4*"])

    manifest = project.manifest()
    assert [each["strategy"]["reason"] for each in manifest["iterations"]] == [
        *("baseline", "faster", "wrong_result", "slower")
    ]
    assert (manifest["best_iteration"], manifest["best_kernel_path"]) == (1, "iter_v1/double_v1.py")
    assert "sleep(0.002)" in (run / manifest["best_kernel_path"]).read_text()
    assert manifest["strategy_memory"]["current_run"] == {
        "positive": [["baseline"], ["less_sleep", "分块"]],
        "negative": [["more_sleep"]],
        "rejected": [["triple"]],
    }
    assert len(project.json(MEMORY)["entries"]) == 4
    blocked = (run / "iter_v3/optimization_proposal.md").read_text().partition("## Blocked")[2]
    assert "triple: wrong result" in blocked
    assert "loading" in (run / "iter_v0/benchmark.stdout.txt").read_text()
    for stored in project.path.glob("optimize_runs/**/*.json"):
        assert project.json(stored)["format_version"] == 1
        assert str(project.path) not in stored.read_text()

    iterate(0.002, "-k", "test_benchmark")
    assert len(project.runs()) == 2, "a partial selection is not ranked against a full one"


def test_a_kernel_edited_in_mid_session_is_not_recorded(project):
    project.doubling()
    with (project.path / "reference.py").open("a") as file:
        file.write("open('double.py', 'a').write('# edited')")
    result = project.run("--kernel=double.py")
    assert result.ret == pytest.ExitCode.USAGE_ERROR
    result.stdout.fnmatch_lines(["NOT RECORDED: the kernel was edited*"])
    assert not project.runs()


def test_iterations_are_judged_against_the_best_not_the_last(tmp_path):
    added = [add_iteration(tmp_path, median) for median in (149, 103, 146, 102.5, 103)]
    reasons = [each.iteration.strategy.reason for each in added]
    assert reasons == ["baseline", "faster", "slower", "no_gain", "same_source"]
    assert added[-1].best.iteration == 1
    (entry,) = read_memory(tmp_path / MEMORY).entries
    assert entry.strategy.tags == ("baseline",), "an unlabelled iteration blocks nothing"


@pytest.mark.parametrize("noise", [0.001, 0.02, 0.3])
def test_noise_is_not_called_a_speedup_or_a_slowdown(noise):
    for seed in range(100):
        pair = (evaluation(100, noise, seed * 2 + side) for side in (0, 1))
        assert judge(*pair, []).reason in ("no_gain", "too_noisy")


@pytest.mark.parametrize("other", [{"timer": "events"}, {"name": "t.py::other"}])
def test_other_timers_and_cases_are_not_compared(other):
    assert judge(evaluation(1, **other), evaluation(100), []).reason == "not_comparable"


def test_which_run_goes_on(tmp_path):
    first = add_iteration(tmp_path, 10).folder.parent
    other_gpu = Scope("problem", "shapes", "Another GPU")
    assert add_iteration(tmp_path, 10, other_gpu).folder.parent != first
    assert add_iteration(tmp_path, 9).folder == first / "iter_v1"
    fresh = add_iteration(tmp_path, 8, new_run=True).folder.parent
    assert add_iteration(tmp_path, 7).folder == fresh / "iter_v1"
    (first / "iter_v2").mkdir()
    moved = first.rename(tmp_path / "moved")
    assert add_iteration(tmp_path, 6, run_dir=moved).folder == moved / "iter_v3"
    with pytest.raises(SetupError, match=r"differs in its device \(GPU; now Another GPU\)"):
        add_iteration(tmp_path, 5, other_gpu, run_dir=moved)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('{"format_version": 1, "entr', "is damaged"),
        ('{"format_version": 1, "entries": [3]}', "is damaged"),
        ('{"format_version": 2}', "from a later pytest-kernopt"),
        ('{"version": 1, "scopes": {}}', "was not written by pytest-kernopt"),
    ],
)
def test_a_memory_that_cannot_be_read_is_kept(tmp_path, content, message):
    (memory := tmp_path / "memory.json").write_text(content)
    with pytest.raises(SetupError, match=message):
        add_iteration(tmp_path, 1, memory=memory)
    assert memory.read_text() == content


def test_processes_that_record_at_once_lose_nothing(tmp_path):
    script = textwrap.dedent("""
        import pathlib, sys, test_runs
        folder, start = pathlib.Path(sys.argv[1]), int(sys.argv[2])
        for median in range(start, start + 5):
            test_runs.add_iteration(folder, median, run_dir=folder / "run", tags=str(median))
    """)
    writers = [
        subprocess.Popen([sys.executable, "-c", script, tmp_path, start], cwd=Path(__file__).parent)
        for start in ("10", "20", "30", "40")
    ]
    assert [writer.wait() for writer in writers] == [0] * 4
    assert len(read_record(tmp_path / "run/run_manifest.json", Manifest).iterations) == 20
    assert len(read_memory(tmp_path / MEMORY).entries) == 20


def test_tags_have_one_spelling():
    assert parse_tags(" Split K,`tile_64`, ,ＦＦＴ，Блок") == ("fft", "split_k", "tile_64", "блок")  # noqa: RUF001


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_tags_are_read_from_their_section_however_it_is_saved(tmp_path, encoding):
    text = "# Plan\n- no\n## strategy Tags\n- a\n### More\n  * B\n1. ü\ntext\n## Notes\n- no\n"
    (proposal := tmp_path / "p.md").write_text(text, encoding=encoding, newline="\r\n")
    assert proposal_tags(proposal) == ("a", "b", "ü")


def test_users_text_stays_in_its_code_block(tmp_path):
    folder = add_iteration(tmp_path, 1, tags="<b>|x").folder
    outside_blocks = (folder / "optimization_proposal.md").read_text().split("```")[::2]
    assert not any("<b>" in text for text in outside_blocks)
    assert proposal_tags(folder / "optimization_proposal.md") == ()


def test_a_source_that_proves_wrong_is_no_longer_the_best(tmp_path):
    def add(evaluated):
        sources = Sources({"k.py": b""}, frozenset())
        return Run(tmp_path / "k.py", SCOPE, Settings()).add(evaluated, sources, {}, None)

    fast = evaluation(10)
    failure = records.TestRecord("t.py::test", "failed", "wrong_result", "", ())
    steps = (evaluation(100), fast, dataclasses.replace(fast, tests=(failure,)), fast)
    assert [add(step).best.iteration for step in steps] == [0, 1, 0, 0]


def test_tags_wait_for_the_changed_source(tmp_path):
    with (add_iteration(tmp_path, 100).folder / "optimization_proposal.md").open("a") as proposal:
        proposal.write("- wide\n")
    strategies = [add_iteration(tmp_path, median).iteration.strategy for median in (100, 50, 25)]
    assert [(each.tags, each.reason) for each in strategies] == [
        *((("wide",), "same_source"), (("wide",), "faster"), ((), "faster"))
    ]


def test_what_cannot_be_ranked_is_kept_out_of_the_run(project):
    project.doubling().write("wrong.py", "def custom_kernel(data): return data")
    project.run("--kernel=double.py", "--setup-plan")
    assert not project.runs()
    project.run("--kernel=double.py", "--repeat=1").stdout.fnmatch_lines(
        ["* us (n=1) *", "iteration 0 *inconclusive, fewer than 5 samples*"]
    )
    loose = project.run("--kernel=wrong.py", "--atol=100")
    loose.stdout.fnmatch_lines(["note: the command line sets the tolerance: atol=100"])
    assert (len(project.runs()), project.manifest()["scope"]["tolerance"]) == (2, "atol=100")
