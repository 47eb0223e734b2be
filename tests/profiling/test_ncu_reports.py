"""Reading reports. ncu_*.csv are whole exports of one H200 report by two ncu versions; the others
come from tests/planted/record.py."""

import csv
import io
import itertools
import lzma
import random
import re
from pathlib import Path

import pytest

from pytest_kernopt.core.errors import SetupError
from pytest_kernopt.core.records import NcuRule
from pytest_kernopt.core.text import function_name
from pytest_kernopt.profiling.diagnosis.diagnose import Source, diagnose_all
from pytest_kernopt.profiling.diagnosis.text import describe
from pytest_kernopt.profiling.ncu import exports, extract, metrics, report, tool
from pytest_kernopt.profiling.ncu.report import MAX_LAUNCHES, read_report

DATA = Path(__file__).parents[1] / "data"
EXPORT = (DATA / "planted_triton.csv").read_text()
DETAILS = (DATA / "transpose_details.csv").read_text()
REPORT = lzma.decompress((DATA / "transpose.ncu-rep.xz").read_bytes())


def parse(text):
    return exports.parse(io.StringIO(text, newline=None))


def rewritten(text, change=lambda cell: cell, **dialect):
    rows = list(csv.reader(io.StringIO(text)))
    writer = csv.writer(out := io.StringIO(), **dialect)
    writer.writerows([*rows[:2], *([change(cell) for cell in row] for row in rows[2:])])
    return out.getvalue()


def in_locale(thousands, decimal):
    def change(cell):
        if not re.fullmatch(r"[\d,.]+", cell):
            return cell
        whole, point, part = cell.replace(",", "").partition(".")
        return f"{int(whole):,}".replace(",", thousands) + decimal * bool(point) + part

    return change


@pytest.mark.parametrize("path", sorted(DATA.glob("ncu_*.csv")), ids=lambda path: path.stem)
def test_a_whole_export(path):
    ranges = {tool.range_name(0): Source("first"), tool.range_name(1): Source("second")}
    kernels = diagnose_all(read_report(path), ranges=ranges)
    assert [kernel.case for kernel in kernels] == ["first", "first", "second", "second"]
    first = kernels[0]
    assert (first.name, first.duration_us, first.registers) == ("reduce_kernel", 7.328, 32)
    shares = (first.compute_pct, first.dram_pct, first.occupancy_pct, first.l2_hit_pct)
    assert shares == pytest.approx((8.52, 12.15, 24.75, 17.13), abs=0.01)
    assert first.time_share + kernels[1].time_share == pytest.approx(1)


@pytest.mark.parametrize("nan", ["nan", "-nan", "(!) nan"])
def test_counters_that_ncu_failed_to_read_are_not_blamed_on_its_options(nan):
    names, units, row = itertools.islice(csv.reader(io.StringIO(EXPORT)), 3)
    failed = [nan if name.startswith("sm") else cell for name, cell in zip(names, row, strict=True)]
    csv.writer(out := io.StringIO()).writerows([names, units, row, failed])
    rules = NcuRule("Occupancy", "It is (nan%).", None), NcuRule("Grid", "The dominant cause.", 9.0)
    sound, unread = diagnose_all([one.replace(rules=rules) for one in parse(out.getvalue())])
    assert (sound.has_nan_metrics, unread.has_nan_metrics) == (False, True)
    assert [rule.name for rule in unread.ncu_rules] == ["Grid"]
    printed = "\n".join(describe([unread]))
    assert "gave NaN: profile again" in printed
    assert "--set full" not in printed


@pytest.mark.slow
def test_a_whole_report_has_its_launches_in_order_and_their_lines(tmp_path):
    (path := tmp_path / "no suffix").write_bytes(REPORT)
    padded, on_a_side_stream, unpadded = diagnose_all(read_report(path))
    assert (padded.bottleneck, on_a_side_stream.name) == ("dram_bound", "clear")
    assert not unpadded.has_nan_metrics
    (finding,) = unpadded.findings
    (line,) = finding.lines
    assert (finding.id, Path(line.file).name, line.share) == ("bank_conflicts", "transpose.cu", 1)
    source = (DATA.parent / "planted/transpose.cu").read_text().splitlines()
    assert line.text == source[line.line - 1].strip()
    assert line.text.endswith("tile[threadIdx.x][i];")
    # The padded kernel shows what the conflicts really cost.
    saved = 1 - padded.duration_us / unpadded.duration_us
    assert finding.time_share == pytest.approx(saved, abs=0.1)


@pytest.mark.slow
def test_the_details_page_has_the_reports_values(tmp_path):
    (path := tmp_path / "report.ncu-rep").write_bytes(REPORT)
    for printed, whole in zip(parse(DETAILS), read_report(path), strict=True):
        assert printed.name == whole.name
        assert len(printed.values) > 25
        expected = {name: whole.values[name] for name in printed.values}
        assert printed.values == pytest.approx(expected, rel=0.01, abs=0.01)
        assert printed.shared_bytes == pytest.approx(whole.shared_bytes, rel=0.01)


def test_a_details_page_with_rules_and_with_metrics_by_name():
    (launch,) = parse(
        "ID,Kernel Name,Metric Name,Metric Unit,Metric Value,"
        "Rule Name,Rule Type,Rule Description,Estimated Speedup Type,Estimated Speedup\n"
        '0,k,gpu__time_duration.sum,usecond,"1.234,5"\n'
        "0,k,,,,Roofline,INF,A fact.,,\n"
        "0,k,,,,Grid,OPT,Too small.,global,12.125\n"
        "0,k,,,,Stalls,WRN,They wait.,local,50\n"
    )
    assert launch.values == {"gpu__time_duration.sum": pytest.approx(1_234_500)}
    assert [(rule.name, rule.speedup_pct) for rule in launch.rules] == [
        ("Grid", 12.125),
        ("Stalls", None),
    ]


def test_a_link_in_a_rules_text_leaves_its_words():
    text = "@url:fused:https://a.b/c#d@, @section:Id:Warp State@ and @source:k.cu:9:line 9@"
    assert extract._LINK.sub(r"\1\2", text) == "fused, Warp State and line 9"


@pytest.mark.parametrize(
    "start",
    ["ID,Kernel Name,a__b\n,,%\n", "ID,Kernel Name,Metric Name,Metric Unit,Metric Value\n"],
    ids=["raw", "details"],
)
def test_too_many_launches_are_refused_while_reading(start):
    numbers, rest = itertools.count(), ",1" * (start.partition("\n")[0].count(",") - 1)
    with pytest.raises(exports.TooManyLaunches):
        exports.parse(itertools.chain(start.splitlines(), (f"{n},k{rest}" for n in numbers)))
    assert next(numbers) <= MAX_LAUNCHES + 2


@pytest.mark.parametrize("written", ["full.ncu-rep", "full.ncu-repz", "full.ncu-rep.ncu-repz"])
def test_ncus_report_is_found_compressed_or_not(tmp_path, written):
    assert tool.written_report(tmp_path / "full.ncu-rep") is None
    (tmp_path / written).touch()
    assert tool.written_report(tmp_path / "full.ncu-rep") == tmp_path / written


def test_inlined_code_is_placed_after_the_users_last_line():
    places = {
        48: ("/usr/local/cuda/include/sm_20_atomic_functions.hpp", 84),
        0: ("site-packages/triton/language/standard.py", 263),
        16: ("cuda/kernel.cu", 7),
        32: ("project/include/own.h", 3),
    }
    assert extract.near_own_lines(places) == {48: places[32]}


def test_scaled_units_give_what_base_units_give():
    scaled, base = (read_report(DATA / f"planted_{name}.csv")[0] for name in ("cuda", "targeted"))
    assert "Tbyte/s" in (DATA / "planted_cuda.csv").read_text()
    for metric in (metrics.DURATION_NS, metrics.DRAM_BYTES_PER_S, metrics.DRAM_HZ):
        assert scaled[metric] == pytest.approx(base[metric], rel=0.05)
    assert scaled[metrics.SHARED_BYTES] == base[metrics.SHARED_BYTES]


@pytest.mark.parametrize(
    ("name", "unit", "expected"),
    [
        ("gpu__time_duration.sum", "usecond", 2e3),
        ("gpu__time_duration.sum", "second", 2e9),
        ("dram__cycles_elapsed.avg.per_second", "cycle/nsecond", 2e9),
        ("dram__bytes.sum.per_second", "Gbyte/second", 2e9),
    ],
)
def test_the_units_of_older_versions(name, unit, expected):
    (launch,) = parse(f"ID,Kernel Name,{name}\n,,{unit}\n0,k,2\n")
    assert launch.values == {name: pytest.approx(expected)}


@pytest.mark.parametrize(
    "content",
    [
        f"==PROF== Connected\nthe program's own, output\n{EXPORT}==PROF== Disconnected\n".encode(),
        rewritten(EXPORT).encode("utf-8-sig"),
        rewritten(EXPORT, delimiter="\t").encode("utf-16"),
        rewritten(EXPORT, in_locale(".", ","), delimiter=";").encode(),
        rewritten(EXPORT, in_locale("\u202f", ",")).encode(),
        rewritten(EXPORT, in_locale("'", ".")).encode(),
    ],
    ids=["live", "spreadsheet", "powershell", "german", "french", "swiss"],
)
def test_an_export_as_others_save_it(tmp_path, content):
    (path := tmp_path / "export.csv").write_bytes(content)
    assert read_report(path) == parse(EXPORT)


@pytest.mark.parametrize(
    ("signature", "name"),
    [
        ("void at::native::fill<4, at::F<float>::operator()(int)>(int, T1)", "fill"),
        ("void (anonymous namespace)::add(float *)", "add"),
        ("void <unnamed>::add<(bool)1>(float *)", "add"),
        ("triton_poi_fused_0", "triton_poi_fused_0"),
    ],
)
def test_a_signature_gives_the_functions_name(signature, name):
    assert function_name(signature) == name


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (None, "cannot be read: No such file"),
        (b"", "is empty"),
        (b"\x28\xb5\x2f\xfd....", "have its name end in .ncu-repz"),
        (DETAILS[: DETAILS.index('"Duration"') + 10].encode(), "has only 13 cells"),
        (random.Random(0).randbytes(4000), "no row of column names"),
        (REPORT[: len(REPORT) * 9 // 10], "cut short or damaged"),
        (REPORT[:10], "reads no launch|cannot read|holds no launch"),
        (b"==WARNING== No kernels were profiled.\n", "ncu said: No kernels were profiled"),
        ("".join(EXPORT.splitlines(True)[:2]).encode(), "holds no launch"),
        (EXPORT[:-300].encode(), "cut short|cells"),
        ("".join(EXPORT.splitlines(True)[::2]).encode(), "does not give the units"),
        (b"ID,Kernel Name,gpu__time_duration.sum\n,,ns\n0,k,n/a\n", "no value that can be used"),
        (EXPORT.replace('"1.', '"1,', 40).encode(), "decimal comma"),
        (b'"ID","Kernel Name","Metric Name"\n"0","k","Duration"\n', "details page with no column"),
        (b"ID,Kernel Name,a__b\n,,%\n" + b"0,k,1\n" * (MAX_LAUNCHES + 1), "the limit is 5,000"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
@pytest.mark.slow
def test_a_bad_report_is_an_error(tmp_path, content, words):
    if content is not None:
        (tmp_path / "report").write_bytes(content)
    with pytest.raises(SetupError, match=words):
        read_report(tmp_path / "report")


def test_a_cut_at_any_place_is_noticed():
    rng = random.Random(0)
    assert report._count_launches(io.BytesIO(REPORT)) == 3
    for _ in range(200):
        with pytest.raises(ValueError, match=r"^$"):
            report._count_launches(io.BytesIO(REPORT[: rng.randrange(len(REPORT))]))


@pytest.mark.slow
def test_a_report_with_a_hole_is_refused_or_gives_every_launch(tmp_path):
    rng, outcomes = random.Random(0), set()
    for _ in range(8):
        at = rng.randrange(len(REPORT) - 4096)
        (tmp_path / "report").write_bytes(REPORT[:at] + rng.randbytes(4096) + REPORT[at + 4096 :])
        try:
            outcomes.add(len(read_report(tmp_path / "report")))
        except SetupError:
            outcomes.add("refused")
    assert outcomes - {3} == {"refused"}


@pytest.mark.parametrize("export", [EXPORT, DETAILS], ids=["raw", "details"])
def test_a_damaged_export_is_refused_or_read_and_never_crashes(export):
    rng, outcomes = random.Random(0), set()
    for _ in range(60):
        text = list(export)
        for _ in range(rng.choice([1, 30])):
            text[rng.randrange(len(text))] = rng.choice('09-.,"\n\0e')
        try:
            outcomes.add(len(diagnose_all(parse("".join(text)))))
        except ValueError as error:
            outcomes.add(type(error))
    assert outcomes == {ValueError, len(parse(export))}


@pytest.mark.parametrize("pass_name", tool.PASSES)
def test_no_pass_changes_the_clocks(pass_name):
    assert "--clock-control=none" in tool.profile_command("ncu", pass_name, Path("report"))


@pytest.mark.parametrize(
    ("output", "words"),
    [
        ("==ERROR== ERR_NVGPUCTRPERM - The user does not have permission", "SYS_ADMIN"),
        ("==ERROR== ERR_NVGPUCTRPERM", "Under WSL2"),
        ("==ERROR== Failed to initialize the profiler: LibraryNotLoaded", "suits this driver"),
        ("==ERROR== LaunchFailed\n==ERROR== Failed to profile kernel", None),
        ("==ERROR== The application returned an error code (11).", None),
        ("==WARNING== No kernels were profiled.", None),
    ],
)
def test_the_machines_faults_are_told_from_the_kernels(output, words):
    fault = tool.machine_fault(output)
    assert fault is None if words is None else words in fault
