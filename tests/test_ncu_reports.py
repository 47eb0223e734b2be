"""Reading ncu's output. The CSV files are exports of one H200 report by two ncu versions."""

import csv
import io
import random
from pathlib import Path

import pytest

from pytest_kernopt import tables
from pytest_kernopt.ncu import tool
from pytest_kernopt.ncu.report import parse_raw_page, range_name

RECORDED = sorted((Path(__file__).parent / "data").glob("ncu_*.csv"))
CASES = {range_name(0): "first", range_name(1): "second"}


@pytest.mark.parametrize("path", RECORDED, ids=lambda path: path.stem)
def test_a_recorded_report(path):
    kernels = parse_raw_page("==WARNING== harmless\n" + path.read_text(), CASES)
    assert [kernel.case for kernel in kernels] == ["first", "first", "second", "second"]
    first = kernels[0]
    assert "reduce_kernel" in first.name
    assert (first.duration_us, first.registers) == (7.328, 32)
    shares = (first.compute_pct, first.dram_pct, first.occupancy_pct, first.l2_hit_pct)
    assert shares == pytest.approx((8.52, 12.15, 24.75, 17.13), abs=0.01)
    lines = tables.profile_table(kernels, max_rows=1)
    assert "7.33 us" in lines[2]
    assert lines[3] == "  and 1 shorter"


def test_a_missing_metric_is_never_read_as_zero():
    rows = list(csv.reader(io.StringIO(RECORDED[0].read_text())))
    whole = vars(parse_raw_page(RECORDED[0].read_text(), CASES)[0])
    rng, lacking = random.Random(0), set()
    for _ in range(20):
        kept = [i for i, name in enumerate(rows[0]) if "__" not in name or rng.random() < 0.5]
        rng.shuffle(kept)
        csv.writer(text := io.StringIO()).writerows([row[i] for i in kept] for row in rows)
        partial = vars(parse_raw_page(text.getvalue(), CASES)[0])
        assert all(partial[name] in (None, whole[name]) for name in whole)
        lacking |= {name for name in whole if partial[name] is None}
    assert lacking == set(whole) - {"case", "name"}


@pytest.mark.parametrize("pass_name", tool.PASSES)
def test_no_pass_changes_the_clocks(pass_name):
    assert "--clock-control=none" in tool.profile_command("ncu", pass_name, Path("report"))


@pytest.mark.parametrize(
    ("output", "words"),
    [
        ("==ERROR== ERR_NVGPUCTRPERM - The user does not have permission", "SYS_ADMIN"),
        ("==ERROR== Failed to initialize the profiler: LibraryNotLoaded", "suits this driver"),
        ("==ERROR== LaunchFailed\n==ERROR== Failed to profile kernel", None),
        ("==ERROR== The application returned an error code (11).", None),
        ("==WARNING== No kernels were profiled.", None),
    ],
)
def test_the_machines_faults_are_told_from_the_kernels(output, words):
    fault = tool.machine_fault(output)
    assert fault is None if words is None else words in fault
