"""The strategy memory, and `kernopt memory`."""

import json

import pytest
from simulated import MEMORY, SCOPE, add

from pytest_kernopt.cli.main import main
from pytest_kernopt.runs.history.run import announce


@pytest.fixture
def kernopt(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)

    def run(*arguments, status=0):
        assert main(["memory", *arguments]) == status
        return "".join(capsys.readouterr())

    return run


def standings(kernopt, *arguments):
    entries = json.loads(kernopt("--json", *arguments))["entries"]
    return {",".join(each["tags"]): each["outcome"] for each in entries}


def test_a_blocked_strategy_is_still_measured_and_a_gain_lifts_the_block(tmp_path, kernopt):
    add(tmp_path, 100)
    add(tmp_path, 120, tags="分块")
    add(tmp_path, 1, tags="unsure", names="z")
    assert standings(kernopt) == {"baseline": "positive", "分块": "negative"}
    add(tmp_path, 120, tags="分块", new_run=True)
    assert standings(kernopt)["分块"] == "negative", "being a baseline is no gain"
    lines = announce(add(tmp_path, 80, tags="分块"), str)
    assert "repeats a blocked strategy; this result lifts the block. 分块: slower" in lines[0]
    assert standings(kernopt)["分块"] == "positive"
    evidence = kernopt("explain", "分块")
    assert "tried 3 times" in evidence
    assert evidence.index(": negative, slower: 0.83") < evidence.index(": positive, faster: 1.")


def test_other_shapes_and_gpus_give_hints_and_block_nothing(tmp_path):
    for time_us, tags in ((100, ""), (50, "helped"), (70, "hurt")):
        add(tmp_path, time_us, tags=tags)
    for change in ({"device": "Another"}, {"shapes": "larger"}, {"problem": "another"}):
        recorded = add(tmp_path, 100, scope=SCOPE.replace(**change))
        lessons = recorded.run.next_proposal.read_text().partition("## Blocked strategies")[2]
        assert "hurt" not in lessons
        assert ("helped: faster" in lessons.partition("## Hints")[2]) == ("problem" not in change)


def test_forgetting(tmp_path, kernopt):
    assert "name the file with --memory" in kernopt("list", status=4)
    for time_us, tags in ((100, ""), (110, "a"), (120, "a,b"), (50, "c")):
        add(tmp_path, time_us, tags=tags)
    assert list(standings(kernopt, "list", "a")) == ["a", "a,b"]
    assert "say what to forget" in kernopt("forget", status=4)
    assert "no entry" in kernopt("forget", "a", "--scope=another gpu", status=4)
    assert "forgot 1 entry" in kernopt("forget", "--scope", "gpu", "A")
    assert list(standings(kernopt, "forget", "--all", "--outcome=negative")) == ["a,b"]
    assert list(standings(kernopt, f"--memory={MEMORY}")) == ["baseline", "c"]


def older_memory(reference, **reasons):
    scope = {"positive": {}, "negative": {}, "rejected": {}}
    for number, (tag, (outcome, reason, median_ms)) in enumerate(reasons.items()):
        times = {"baseline_iteration": 0, "baseline_median_ms": 2, "current_median_ms": median_ms}
        scope[outcome][f"{number:016x}"] = {
            **{"tags": [tag], "first_iteration": number, "last_iteration": number, "count": 1},
            **{"last_outcome": outcome, "last_reason": reason, "evidence": times},
        }
    scope["meta"] = {
        **{"backend": "triton", "source_file": "/gone/k.py", "reference_file": reference},
        **{"dims_args": ["--size=100"], "arch": "sm_90"},
    }
    return json.dumps({"version": 1, "updated_at": "2026-01-01T00:00:00", "scopes": {"k": scope}})


def test_an_imported_block_holds_in_a_real_session(project):
    project.write("ref.py", "def reference(x, y, **others): y.copy_(2 * x)")
    project.write(
        "k.py",
        """
        import torch, triton
        def setup(size, seed):
            return {"inputs": {"x": torch.rand(size), "y": torch.zeros(size)}, "outputs": ["y"]}
        def run_kernel(x, y): y.copy_(x + x)
        """,
    )
    older = older_memory(
        "/gone/ref.py",
        tiles=("positive", "faster_than_previous", 1),
        luck=("positive", "faster_than_previous", 1.99),
        unroll=("negative", "slower_or_equal_to_previous", 3),
        wrong=("rejected", "correctness_failed", None),
        after_a_broken_one=("rejected", "no_previous_median", 1),
        no_counters=("rejected", "full_ncu_failed", 1),
        fill_me_tag=("negative", "slower_or_equal_to_previous", 3),
        baseline=("rejected", "benchmark_failed", None),
    )
    project.write("older.json", older)
    lost = project.kernopt("memory", "import", "older.json")
    lost.stdout.fnmatch_lines(["left out 8: their reference /gone/ref.py is not there*--ref"])
    command = ("memory", "import", "older.json", "--ref=ref.py", "--device=cpu", "--json")
    for count in (3, 0):
        result = json.loads(project.kernopt(*command).stdout.str())
        assert (result["imported"], sum(result["left_out"].values())) == (count, 8 - count)

    result = project.run("--kernel=k.py", "--ref=ref.py", "--size=100", "--kernopt-tags=unroll")
    result.stdout.fnmatch_lines(["note: it repeats a blocked strategy. unroll: no gain: 0.667x*"])
    assert "tiles: faster: 2.000x" in (project.runs()[0] / "final_summary.md").read_text()
    assert (project.path / "older.json").read_text() == older


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("{", "is damaged"),
        ("[]", "is not cuda-optimized-skill's"),
        ('{"version": 2, "scopes": {}}', "is not cuda-optimized-skill's"),
        ('{"version": 1, "scopes": {"a": {}}}', "lacks 'meta'"),
        (older_memory(None, a=("positive", "faster_than_previous", "fast")), "is damaged"),
    ],
)
def test_what_cannot_be_imported_writes_nothing(tmp_path, kernopt, content, message):
    (tmp_path / "older.json").write_text(content)
    assert message in kernopt("import", "older.json", status=4)
    assert not (tmp_path / MEMORY).exists()
