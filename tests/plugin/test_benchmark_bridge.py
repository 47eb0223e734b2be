"""Samples in pytest-benchmark's table, files and comparisons."""

import statistics

import pytest

pytestmark = pytest.mark.no_worker


def test_true_samples_are_saved_compared_and_drawn(project):
    project.doubling()
    saving = ("--benchmark-json=out.json", "--benchmark-save=first", "--benchmark-histogram=plot")
    has_pygal = project.pytester.runpython_c("import pygal, pygaljs").ret == 0
    result = project.run("--kernel=double.py", *saving[: 2 + has_pygal])
    result.stdout.fnmatch_lines(["*benchmark: 2 tests*", "test_benchmark?rows8-columns16? *"])
    assert (project.path / "plot.svg").exists() == has_pygal

    saved = project.json("out.json")
    stored = project.json(project.runs()[0] / "iter_v0/benchmark_result.json")
    case, row = stored["tests"][1]["cases"][0], saved["benchmarks"][0]
    assert row["stats"]["data"] == [sample / 1e6 for sample in case["timing"]["samples_us"]]
    reference_us = statistics.median(case["reference_timing"]["samples_us"])
    assert row["extra_info"]["speedup"] == pytest.approx(
        reference_us / 1e6 / row["stats"]["median"]
    )
    assert (row["extra_info"]["device"], row["options"]["timer"]) == ("cpu", "wall")
    assert saved["machine_info"]["kernopt_device"]["name"] == "cpu"

    (file,) = project.path.glob(".benchmarks/*/*_first.json")
    file.write_text(file.read_text().replace('"device": "cpu"', '"device": "Another GPU"'))
    project.sleeper("slower.py", 0.01)
    gate = ("--benchmark-compare", "--benchmark-compare-fail=median:90%")
    result = project.run("--kernel=slower.py", *gate)
    assert result.ret != 0
    result.stderr.fnmatch_lines(["*Performance has regressed*"])
    result.stdout.fnmatch_lines(
        ["*(0001_first)*", "NOT COMPARABLE: the saved run's device is Another GPU*"]
    )


@pytest.mark.needs_worker
def test_rows_come_only_from_tests_that_passed(project):
    project.write(
        "test_rows.py",
        """
        import pytest, torch

        @pytest.fixture
        def case(kernopt):
            def ones(): return torch.ones(4)
            return lambda **named: kernopt.case(torch.neg, torch.neg, inputs=ones, **named)

        def test_fails_later(case):
            assert case().benchmark().speedup > 1000

        @pytest.mark.benchmark(group="mine", min_rounds=150, max_time=0.001)
        def test_two(case):
            assert case().benchmark().timed and case(name="other").benchmark().timed

        def test_plain(kernopt, benchmark):
            benchmark.extra_info["mine"] = 1
            assert benchmark.pedantic(abs, (-1,), rounds=3, iterations=2) == 1

        def test_no_benchmark(): assert True
        """,
    )
    result = project.run("--benchmark-json=out.json", "--benchmark-only")
    result.assert_outcomes(passed=2, failed=1, skipped=1)
    rows = {row["name"]: row for row in project.json("out.json")["benchmarks"]}
    assert list(rows) == ["test_two", "test_two/other", "test_plain"]
    assert rows["test_two"]["group"] == "mine"
    assert rows["test_two"]["stats"]["rounds"] >= 150
    plain = rows["test_plain"]
    assert (plain["stats"]["rounds"], plain["stats"]["iterations"]) == (3, 2)
    assert plain["extra_info"] == {"mine": 1}


@pytest.mark.parametrize("option", ["--benchmark-disable", "--benchmark-skip"])
def test_with_benchmarks_off_correctness_is_still_checked(project, option):
    project.write(
        "test_off.py",
        """
        import torch
        def case(kernopt, candidate):
            return kernopt.case(candidate, torch.neg, inputs=lambda: torch.ones(4))
        def test_right(kernopt): assert not case(kernopt, torch.neg).benchmark().timed
        def test_wrong(kernopt): case(kernopt, torch.abs).benchmark()
        def test_needs_time(kernopt): assert case(kernopt, torch.neg).benchmark().speedup > 9
        """,
    )
    result = project.run(option)
    result.assert_outcomes(passed=1, failed=1, skipped=1)
    result.stdout.fnmatch_lines(
        ["NOT TIMED: benchmarks are switched off", "SKIPPED*test_off.py:6: the test needs a time*"]
    )
