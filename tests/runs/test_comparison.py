"""The figures of a comparison, as functions of records."""

import csv
import io
import json
import random

import pytest

from pytest_kernopt.core import markdown, records
from pytest_kernopt.core.errors import SetupError
from pytest_kernopt.core.figures import Figures, figures_of, format_speedup
from pytest_kernopt.core.records import CaseRecord, Timing, Work
from pytest_kernopt.harness.checks.floor import too_fast_for_its_arithmetic
from pytest_kernopt.runs import tables
from pytest_kernopt.runs.comparison import plot
from pytest_kernopt.runs.comparison.cases import Compared, ComparedCase, read_benchmark_file
from pytest_kernopt.runs.comparison.charts import charts_of
from pytest_kernopt.runs.comparison.table import as_csv, strongest_lines


def timing(*samples_us, **more):
    return Timing("cupti", "cold", samples_us, (1.0,), 1, 1, "precision", (), **more)


def compared(label, dimensions, *others):
    return ComparedCase(
        label, dimensions, Compared((Figures("candidate", 10, gb_per_s=5), *others))
    )


def test_one_sample_of_the_reference_gives_no_interval():
    case = CaseRecord(timing=timing(*[100.0] * 40), reference_timing=timing(126.0))
    assert format_speedup(figures_of(case)[-1]) == "1.26x (too uncertain)"


def test_a_call_against_itself_holds_one_though_its_two_timings_drift_apart():
    rng = random.Random(0)
    for _ in range(300):
        waits = rng.random() < 0.5
        shift = (1.2 if waits else 1.04) ** rng.uniform(-1, 1)
        ours, theirs = (
            timing(*(level * rng.lognormvariate(0, 0.01) for _ in range(40)), waits=waits)
            for level in (100, 100 * shift)
        )
        low, high = figures_of(CaseRecord(timing=ours, reference_timing=theirs))[
            -1
        ].speedup_interval
        assert low <= 1 <= high


def test_an_intervals_ends_are_rounded_outwards():
    figures = Figures("a", 1, speedup=1.0, speedup_interval=(0.9991, 1.0009))
    assert format_speedup(figures) == "1.00x (0.99 to 1.01)"


def test_the_strongest_baseline_is_right_and_ran_on_every_case():
    def other(name, speedup, **more):
        return Figures(name, 10 * speedup, None, speedup, (0.9 * speedup, 1.1 * speedup), **more)

    cases = [
        compared("t[1]", {}, other("a", 1), other("wrong", 0.1, is_wrong=True), other("once", 0.2)),
        compared("t[2]", {}, other("a", 4), other("wrong", 0.1)),
    ]
    (line,) = strongest_lines(cases)
    assert line.startswith("t: 2.00x (1.")
    assert "baseline, a;" in line


def test_rates_shares_and_what_explains_them():
    work = Work(4e9, 4e7, True, 1e15, 3e12)
    case = CaseRecord(timing=timing(*[10.0] * 5, waits=True, idle_us=6.0), work=work)
    table = tables.timing_table([records.TestRecord("t.py::t", "passed", None, "", (case,))])
    cells = dict(zip(*table.rows, strict=True))
    assert (cells["TFLOP/s"], cells["GB/s"]) == ("400 (40%)", "4,000 (133%)")
    assert "note: t: its kernels take 4.00 us of its 10.00 us" in table.notes
    assert sum("over the peak" in note for note in table.notes) == 1


@pytest.mark.parametrize(
    ("cache", "time_us", "written", "is_flattered"),
    [
        ("cold", 16, 32e6, True),
        ("steady", 16, 32e6, False),
        ("cold", 16, 1e3, False),
        ("cold", 60, 32e6, False),
    ],
)
def test_writes_that_stay_in_l2_are_told(cache, time_us, written, is_flattered):
    work = Work(None, 64e6, False, None, 4.8e12, int(written), 50_000_000)
    case = CaseRecord(timing=timing(time_us).replace(cache=cache), work=work)
    table = tables.timing_table([records.TestRecord("t.py::t", "passed", None, "", (case,))])
    assert any("--kernopt-cache=steady" in note for note in table.notes) == is_flattered
    assert ("cold L2" in table.notes[0]) == (cache == "cold")


def test_a_job_summarys_chart_holds_none_of_the_users_text():
    text = '"]\n```\n<b>'
    cases = [
        compared(f"{text}[{n}]", {text: n}, Figures(text, 20, gb_per_s=n / 4), *more)
        for n, more in ((16, [Figures("once", 20, gb_per_s=1)]), (8, []))
    ]
    (block,) = charts_of(cases)
    heading, _, _, _, *chart = block.splitlines()
    assert chart == [
        "xychart-beta",
        'x-axis ["8", "16"]',
        'y-axis "GB/s" 0 --> 5.250',
        "line [5.000, 5.000]",
        "line [2.000, 4.000]",
        "```",
    ]
    assert heading.endswith(f"🟦 `candidate`, 🟧 {markdown.code(text)}")


def test_only_declared_operations_set_a_floor():
    work = Work(4e9, 0, True, 1e15)
    assert "floor of 4.00 us" in too_fast_for_its_arithmetic(work, 3)
    assert too_fast_for_its_arithmetic(work, 4) is None
    assert too_fast_for_its_arithmetic(work.replace(are_flops_declared=False), 3) is None


@pytest.mark.parametrize(
    "text", ["=1+1", " @SUM(A1)", "\t-2", "+a", 'a,"b"\r\n=c', "$x^$ <b>", "_a"]
)
def test_a_users_text_stays_text(text):
    cases = [
        compared(f"{text}[{n}]", {text: text, "speedup": -n}, Figures(text, 20, gb_per_s=2))
        for n in (1, 2)
    ]
    header, *rows = csv.reader(io.StringIO(as_csv(cases)))
    assert (len(rows), {len(row) for row in rows}, rows[0][2]) == (4, {len({*header})}, "-1")
    words = [header[1], *rows[1][:2], rows[1][3]]
    assert not any(word.lstrip().startswith(tuple("=+-@")) for word in words)
    figure = plot.draw(cases, text)
    assert len(figure.axes[0].get_legend().get_texts()) == 2
    assert b"<b>" not in plot.to_bytes(figure, "svg")


def test_a_panel_for_each_dtype_over_the_size():
    cases = [compared(f"t[{n}-{d}]", {"n": n, "d": d, "k": 1}) for n in (64, 8, 4096) for d in "ab"]
    first, _ = plot.draw(cases, None).axes
    assert (first.get_title("left"), first.get_xlabel(), first.get_xscale()) == (
        "t, d=a",
        "n",
        "log",
    )
    assert list(first.lines[0].get_xdata()) == [8, 64, 4096]


def test_a_file_from_an_older_release_and_files_that_are_none(tmp_path):
    row = {"name": "t[1]", "stats": {"median": 1e-5}, "extra_info": {"reference_median_us": 30}}
    (path := tmp_path / "rows.json").write_text(json.dumps({"benchmarks": [row]}), "utf-8-sig")
    (case,) = read_benchmark_file(path)
    assert format_speedup(case.compared.implementations[1]) == "3.00x (too uncertain)"
    for content in (
        "",
        "[]",
        '{"benchmarks": []}',
        json.dumps({"benchmarks": [row | {"stats": {"median": 0}}]}),
    ):
        path.write_text(content)
        with pytest.raises(SetupError, match=r"rows\.json"):
            read_benchmark_file(path)
