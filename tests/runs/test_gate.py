"""The regression gate, against a saved baseline."""

import json
import random

import pytest

from pytest_kernopt.core.errors import SetupError
from pytest_kernopt.core.records import Timing
from pytest_kernopt.core.stats import Speedup, relative_error
from pytest_kernopt.runs.gate import verdicts
from pytest_kernopt.runs.gate.verdicts import CaseVerdict, Measured, read_saved

TESTS = """
    import pytest

    @pytest.mark.kernel("double.py")
    @pytest.mark.shapes("benchmarks")
    def test_{name}(kernel): kernel.benchmark()
"""


def row(name, seconds, **extra):
    facts = {"device": "cpu", "timer": "wall", "median_error": 0.001, "notes": [], **extra}
    return {"fullname": name, "stats": {"median": seconds}, "extra_info": facts}


def save(path, *rows):
    path.write_text(json.dumps({"benchmarks": rows}))
    return path


def timing(samples, timer="cupti"):
    return Timing(timer, "cold", tuple(samples), (1.0,), 1, 1, "precision", ())


def test_twice_as_slow_fails_unchanged_passes_and_renaming_does_not_help(project):
    project.doubling().sleeper("double.py", 0.01)
    project.write("pytest.ini", "[pytest]\nkernopt_checks_off = all")
    project.write("test_double.py", TESTS.format(name="speed"))
    project.run_steadily("--benchmark-save=main").assert_outcomes(passed=2)
    (saved,) = project.path.glob(".benchmarks/*/*_main.json")
    gate = (f"--kernopt-baseline={saved}", "--kernopt-max-regression=5%", "--junitxml=out.xml")

    result = project.run_steadily(*gate)
    assert result.ret == 0
    result.stdout.fnmatch_lines(["gate passed: 2 cases compared with *_main.json"])

    project.sleeper("double.py", 0.02)
    for more in (["--kernel=double.py"], ["-n2"]):
        result = project.run_steadily(*gate, "--benchmark-json=now.json", *more)
        assert result.ret == pytest.ExitCode.TESTS_FAILED
        result.assert_outcomes(failed=2)
        result.stdout.fnmatch_lines(["pytest *--kernopt-baseline=*", "GATE FAILED: 2 of 2 cases*"])
        assert all("over the limit of 5%" in each for each in project.failures().values())
        assert len(project.failures()) == len(project.json("now.json")["benchmarks"]) == 2
        (project.path / "now.json").unlink()
    assert project.manifest()["iterations"][0]["strategy"]["reason"] == "baseline"

    project.write("test_double.py", TESTS.format(name="renamed"))
    result = project.run(*gate, "-n1")
    assert result.ret == pytest.ExitCode.TESTS_FAILED
    result.stdout.fnmatch_lines(
        ["NO BASELINE: test_renamed?rows8*", "NOT TIMED NOW: test_double.py::test_speed?*"]
    )
    assert project.failures()["gate"].startswith("GATE FAILED: nothing was compared")
    assert "kernopt::gate" not in (project.path / ".pytest_cache/v/cache/lastfailed").read_text()


@pytest.mark.no_worker
def test_in_strict_mode_a_case_with_no_baseline_fails(project):
    project.write(
        "test_strict.py",
        """
        import pytest, torch

        @pytest.mark.parametrize("name", ["old", "new"])
        def test_negate(kernopt, name):
            kernopt.case(torch.neg, lambda x: 0 - x, inputs=lambda: torch.rand(4)).benchmark()
        """,
    )
    save(project.path / "base.json", row("test_strict.py::test_negate[old]", 1))
    result = project.run_steadily("--kernopt-baseline=base.json", "--kernopt-strict")
    result.assert_outcomes(passed=1, failed=1)
    result.stdout.fnmatch_lines(["--kernopt-strict fails*", "NO BASELINE: test_negate?new?: *"])


def test_a_marker_sets_a_tests_limit_and_another_timer_is_refused(project):
    project.write(
        "test_limits.py",
        """
        import time, pytest, torch

        @pytest.fixture
        def timed(kernopt):
            def slow(x):
                time.sleep(0.01)
                return -x
            return kernopt.case(slow, torch.neg, inputs=lambda: torch.rand(4)).benchmark

        def test_usual(timed): timed()
        @pytest.mark.max_regression("900.5%")
        def test_lenient(timed): timed()
        @pytest.mark.xfail(reason="known")
        def test_known(timed): timed()
        def test_new(timed): timed()
        def test_other_timer(timed): timed()
        def test_other_cache(timed): timed()
        """,
    )
    marked = ["throttled GPU: by heat"]
    rows = [
        row(f"moved/test_limits.py::test_{n}", 0.004, notes=marked)
        for n in ("usual", "lenient", "known")
    ]
    save(
        project.path / "base.json",
        *rows,
        row("test_limits.py::test_other_timer", 1, timer="events"),
        row("test_limits.py::test_other_cache", 1, cache="steady"),
    )
    result = project.run_steadily("--kernopt-baseline=base.json", "--kernopt-no-isolation")
    assert result.ret == pytest.ExitCode.USAGE_ERROR
    result.assert_outcomes(passed=2, failed=4)
    result.stdout.fnmatch_lines(
        [
            "note: in the baseline: throttled GPU: by heat",
            "*measured by the timer events, and this session by the timer wall*",
            "*measured with the cache steady, and this session with the cache warm*",
            "test_usual * +5% * REGRESSED",
            "test_lenient * +900.5% * ok",
            "NO BASELINE: test_new: base.json has no case of this name",
        ]
    )


def test_a_gate_that_could_judge_nothing_never_passes(project):
    project.write("test_plain.py", "def test_plain(): assert True")
    save(project.path / "base.json", row("a.py::test_a", 1, device="NVIDIA H200"))
    result = project.run("--kernopt-baseline=base.json")
    assert result.ret == pytest.ExitCode.TESTS_FAILED
    result.stdout.fnmatch_lines(["GATE FAILED: nothing was compared*no case was timed"])

    project.doubling()
    for args, said in {
        "--kernel=double.py --kernopt-baseline=base.json": "*NVIDIA H200, and this * on cpu*",
        "--kernopt-baseline=": "*--kernopt-baseline is empty*",
        "--kernopt-max-regression=5%": "*gates nothing without --kernopt-baseline*",
        "--kernopt-baseline=base.json --benchmark-json=base.json": "*would overwrite the baseline*",
    }.items():
        result = project.run(*args.split())
        assert result.ret == pytest.ExitCode.USAGE_ERROR
        result.stderr.fnmatch_lines([said])


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("", "it is empty"),
        ("[1]", "not pytest-benchmark's JSON"),
        ("[" * 100_000, "not pytest-benchmark's JSON"),
        ('{"benchmarks": [{"fullname": "a", "extra_info": {}}]}', "no case that kernopt timed"),
        *(
            (json.dumps({"benchmarks": [row("a", seconds)]}), "not pytest-benchmark's JSON")
            for seconds in (0, -1, float("nan"), float("inf"), "1", None, 10**400)
        ),
    ],
    ids=lambda text: text[:30],
)
def test_a_bad_baseline_is_refused_with_its_remedy(tmp_path, text, said):
    (tmp_path / "base.json").write_text(text)
    with pytest.raises(SetupError, match=f"{said}.*Write one with --benchmark-json"):
        read_saved(tmp_path / "base.json", "base.json")


def test_like_named_tests_of_two_folders_are_not_mixed_up(tmp_path):
    rows = row("a/t.py::x", 1, timer="cupti"), row("b/t.py::x", 2, timer="cupti")
    saved = read_saved(save(tmp_path / "base.json", *rows), "base.json")
    assert saved.compare("top/b/t.py::x", timing([1.0]), "cpu").baseline_us == 2e6
    for other in ("c/t.py::x", "t.py::x", "ab/t.py::x"):
        assert saved.compare(other, timing([1.0]), "cpu") is None


def test_noise_is_no_regression_and_hides_no_large_one(tmp_path):
    rng = random.Random(7)
    for _ in range(300):
        noise, count = rng.choice([0.001, 0.02, 0.1]), rng.choice([40, 200])
        before, *now = (
            [us * rng.lognormvariate(0, noise) for _ in range(count)] for us in (50, 50, 100)
        )
        stored = row(
            "t", timing(before).median_us / 1e6, timer="cupti", median_error=relative_error(before)
        )
        saved = read_saved(save(tmp_path / "base.json", stored), "base.json")
        same, slower = (CaseVerdict("t", 0.05, saved.compare("t", timing(n), "cpu")) for n in now)
        assert same.outcome != "regressed"
        assert slower.outcome == "regressed"


@pytest.mark.parametrize(
    ("ratio", "limit", "outcome"),
    [
        ((0.5, 0.49, 0.51), 0.05, "ok"),
        ((1.04, 1.039, 1.041), 0.05, "ok"),
        ((1.06, 1.04, 1.08), 0.05, "regressed"),
        ((1.008, 1.007, 1.009), 0, "within noise"),
        ((1.3, 0.99, 1.7), 0.05, "too noisy"),
        ((1.0, 0.4, 2.5), 0.05, "too noisy"),
    ],
)
def test_a_regression_is_beyond_both_the_limit_and_the_noise(ratio, limit, outcome):
    verdict = CaseVerdict("t", limit, Measured(1, 1, Speedup(*ratio), margin=0.01))
    assert verdict.outcome == outcome
    passes = verdicts.summary([verdict], "b").startswith("gate passed")
    assert passes == (outcome in ("ok", "within noise"))


def test_a_limit_is_a_percentage_and_nothing_else():
    rng = random.Random(3)
    for hundredths in (rng.randrange(100_000) for _ in range(200)):
        assert verdicts.parse_limit(f"{hundredths / 100}%", "") == pytest.approx(hundredths / 1e4)
    for text in ("5", 0.05, "-5%", "nan%", "inf%", "5,5%", "%", "", None, "9" * 400 + "%"):
        with pytest.raises(SetupError, match=r"as in 5% or 2\.5%"):
            verdicts.parse_limit(text, "the limit")


@pytest.mark.parametrize(
    ("then", "now", "limit", "outcome"),
    [
        (1000, 1100, 0.1, "ok"),
        (1000, 1101, 0.1, "regressed"),
        (0, 0, 0.0, "ok"),
        (0, 1, 5.0, "regressed"),
        (1000, 9000, None, "ok"),
        (None, 9000, 0.0, "ok"),
    ],
)
def test_the_limit_on_peak_memory(tmp_path, then, now, limit, outcome):
    facts = {} if then is None else {"peak_bytes": then}
    saved = read_saved(save(tmp_path / "b.json", row("t", 1e-5, timer="cupti", **facts)), "b")
    measured = saved.compare("t", timing([10.0] * 9), "cpu", now)
    verdict = CaseVerdict("t", 0.05, measured, memory_limit=limit)
    assert verdict.outcome == outcome
    notes = verdicts.table([verdict], "b", ()).notes
    assert any(note.startswith("NO BASELINE") for note in notes) == (then is None)


@pytest.mark.parametrize("peak", [-1, "3 MiB", 1.5, 2**70])
def test_a_peak_that_cannot_be_right_is_refused(tmp_path, peak):
    with pytest.raises(SetupError, match="peak_bytes"):
        read_saved(save(tmp_path / "b.json", row("t", 1e-5, peak_bytes=peak)), "b")
