"""The rules, on recorded profiles of the kernels in tests/planted."""

import json
import random
from pathlib import Path

import pytest

from pytest_kernopt.backends.nvidia.driver import SmLimits, max_occupancy
from pytest_kernopt.core.records import NcuRule
from pytest_kernopt.profiling.diagnosis import text
from pytest_kernopt.profiling.diagnosis.comparison import compare
from pytest_kernopt.profiling.diagnosis.diagnose import IDS, diagnose_all
from pytest_kernopt.profiling.ncu import details_page
from pytest_kernopt.profiling.ncu import metrics as m
from pytest_kernopt.profiling.ncu.report import read_report

DATA = Path(__file__).parents[1] / "data"
CUDA, TRITON, TARGETED = (
    {launch.name: launch for launch in read_report(DATA / f"planted_{name}.csv")}
    for name in ("cuda", "triton", "targeted")
)
FULL = CUDA | TRITON
PLANTED = [name for name in FULL if name.partition("__")[0] in IDS]
# These need the facts of a timed call; test_advice.py has them.
OF_A_SESSION = {"redundant_traffic", "unfused"}
GEMMS = [name for name in TRITON if "gemm" in name or "nvjet" in name]


def diagnose(launch):
    return diagnose_all([launch])[0]


def ids(kernel):
    return [finding.id for finding in kernel.findings]


def without(launch, names):
    values = {name: value for name, value in launch.values.items() if name not in names}
    return launch.replace(values=values)


@pytest.mark.parametrize("name", PLANTED)
def test_the_planted_cause_is_the_first_finding(name):
    kernel = diagnose(FULL[name])
    assert kernel.bottleneck == ids(kernel)[0] == name.partition("__")[0]
    assert kernel.backend == ("triton" if name in TRITON else "cuda")
    assert not kernel.abstained
    assert all(finding.metrics and finding.changes for finding in kernel.findings)


def test_every_rule_has_a_planted_kernel():
    assert {name.partition("__")[0] for name in CUDA} == set(IDS) - OF_A_SESSION


@pytest.mark.parametrize(
    "name", ["dram_bound__copy", "dram_bound__triton", "vectorized_elementwise_kernel", *GEMMS]
)
def test_a_copy_and_cublas_get_no_false_alarm_and_are_told_to_stop(name):
    kernel = diagnose(FULL[name])
    assert ids(kernel) == ["compute_bound" if name in GEMMS else "dram_bound"]
    assert kernel.at_limit
    assert kernel.findings[0].changes[0].text.startswith("stop here")
    assert 1 < kernel.roofline.max_speedup < 1.35


def test_a_copy_that_could_be_faster_is_not_told_to_stop():
    kernel = diagnose(CUDA["dram_bound__scalar_copy"])
    assert (ids(kernel), kernel.at_limit) == (["dram_bound"], False)
    assert kernel.findings[0].changes[0].tag == "vector_loads"


@pytest.mark.parametrize(
    ("flawed", "mended"),
    [
        ("bank_conflicts__transpose", "dram_bound__padded_transpose"),
        ("bank_conflicts__2_way", "cache_bound__shared"),
        ("uncoalesced_access__transpose", "dram_bound__padded_transpose"),
    ],
)
def test_a_findings_share_is_about_what_mending_it_saves(flawed, mended):
    before, after = diagnose(CUDA[flawed]), diagnose(CUDA[mended])
    saved = 1 - after.duration_us / before.duration_us
    assert before.findings[0].time_share == pytest.approx(saved, abs=0.12)


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("low_occupancy__registers", "registers a thread allow"),
        ("low_occupancy__shared_memory", "97 KiB of shared memory"),
        ("low_occupancy__tiny_blocks", "blocks of only 32 threads"),
        ("atomic_contention__shared", "on shared memory"),
        ("atomic_contention__one_address", "global atomics queue"),
        ("fp64_math__literals", "converting"),
        ("small_grid__copy", "only 8 of the 132 SMs"),
        ("bank_conflicts__2_way", "2.0 times the passes"),
        ("uncoalesced_access__stride_2", "2.0 times the 32-byte sectors"),
    ],
)
def test_the_evidence_names_what_was_planted(name, words):
    assert words in diagnose(CUDA[name]).findings[0].evidence


@pytest.mark.parametrize("name", GEMMS)
def test_the_roofline_counts_a_products_operations(name):
    kernel = diagnose(TRITON[name])
    roofline = kernel.roofline
    assert roofline.flops_per_s * kernel.duration_us / 1e6 == pytest.approx(2 * 4096**3, rel=0.03)
    assert 0.7 < roofline.flops_per_s / roofline.peak_flops_per_s < 1
    assert 100 * roofline.bytes_per_s / roofline.peak_bytes_per_s == pytest.approx(
        kernel.dram_pct, abs=0.5
    )


def test_a_targeted_report_tells_what_it_can_and_never_says_stop():
    for name, launch in TARGETED.items():
        kernel, planted = diagnose(launch), name.partition("__")[0]
        if planted != "instruction_latency":
            assert kernel.bottleneck == planted or planted in kernel.abstained, name
        assert {"bank_conflicts", "uncoalesced_access"} <= set(kernel.abstained)
        assert kernel.roofline.flops_per_s is None
        printed = "\n".join(text.describe([kernel]))
        assert "the report lacks the metrics" in printed
        assert "stop here" not in printed


def as_details_page(launch):
    return without(launch, launch.values.keys() - set(details_page._LABELS.values()))


@pytest.mark.parametrize("name", FULL)
def test_the_details_page_gives_a_bottleneck_or_its_symptom_and_never_says_stop(name):
    whole, partial = diagnose(FULL[name]), diagnose(as_details_page(FULL[name]))
    assert partial.bottleneck == whole.bottleneck or whole.bottleneck in partial.abstained
    assert partial.findings
    assert not partial.at_limit


def test_a_grid_that_leaves_sms_empty_needs_no_metric_of_the_tensor_cores():
    launch = as_details_page(CUDA["small_grid__fma"])
    busy_where_it_runs = {m.COMPUTE[0]: 100 * launch[m.SM_CYCLES] / launch[m.CYCLES]}
    launch = launch.replace(values=launch.values | busy_where_it_runs | {m.OCCUPANCY[0]: 10.0})
    assert diagnose(launch).bottleneck == "small_grid"


def test_with_no_stalls_a_unit_that_is_half_busy_is_no_limit():
    launch = TARGETED["cache_bound__shared"]
    half = {name: value * 0.55 for name, value in launch.values.items() if "pct_of_peak" in name}
    kernel = diagnose(launch.replace(values=launch.values | half | {m.DURATION_NS[0]: 17e3}))
    assert 50 < kernel.memory_pct < 55
    assert ids(kernel)[0] == "latency_bound"


def test_waits_of_unknown_cause_are_not_called_gone_in_a_full_report():
    launch = CUDA[next(n for n in CUDA if "imbalance" in n)]
    partial = diagnose(as_details_page(launch))
    (change,) = compare([partial], [diagnose(launch)]).kernels
    assert (partial.bottleneck, change.bottleneck_before) == ("latency_bound", None)
    assert not change.findings


def test_ncus_own_rules_are_shown_only_where_ours_lack_their_metrics():
    rules = [
        ("Stalls", "A\x1b wait.", None),
        ("Grid", "Too small.", 40.0),
        ("Grid", "Too.", 9.0),
    ]
    launch = CUDA["dram_bound__copy"].replace(rules=tuple(NcuRule(*rule) for rule in rules))
    assert not diagnose(launch).ncu_rules
    printed = text.describe([diagnose(as_details_page(launch))])
    assert [line.strip() for line in printed if "ncu's own" in line] == [
        "ncu's own rule Grid, which estimates 40% to gain: Too small.",
        "ncu's own rule Stalls: A wait.",
    ]


def test_a_rule_abstains_for_want_of_its_main_metric():
    # These only sharpen a rule, or are shown beside its evidence.
    optional = {*m.BUSIEST_SLICE_SECTORS, *m.MEAN_SLICE_SECTORS, *m.OPERATIONS["hfma"]}
    for name in PLANTED:
        finding = diagnose(FULL[name]).findings[0]
        cited = next(each for each in finding.metrics if each not in optional)
        aliases = [each for each in vars(m).values() if type(each) is tuple and cited in each]
        kernel = diagnose(without(FULL[name], {cited, *(n for each in aliases for n in each)}))
        assert finding.id in kernel.abstained, (name, cited)
        assert finding.id not in ids(kernel)


def test_missing_metrics_never_make_a_false_alarm():
    rng = random.Random(0)
    for name in ["dram_bound__copy", "compute_bound__fma", *GEMMS] * 60:
        launch, part = FULL[name], rng.choice([0.03, 0.1, 0.3, 0.9])
        kernel = diagnose(without(launch, {n for n in launch.values if rng.random() < part}))
        assert ids(kernel) in ([], ids(diagnose(launch))), name
        assert ids(kernel) or kernel.abstained


def test_absurd_values_give_shares_and_no_crash():
    rng = random.Random(0)
    for launch in list(FULL.values()) * 5:
        odd = {n: rng.choice([0.0, 0.0, 1e-9, 1e15]) for n in launch.values if rng.random() < 0.2}
        kernel = diagnose(launch.replace(values=launch.values | odd))
        assert all(0 < finding.time_share <= 1 for finding in kernel.findings)
        assert text.describe([kernel], whole=True)


def test_occupancy_with_no_counters_is_ncus():
    hopper = SmLimits(132, 2048, 32, 65536, 228 << 10, 1024, 9)
    for launch in FULL.values():
        figures = (launch[m.THREADS], launch[m.REGISTERS], launch[m.SHARED_BYTES] - 1024)
        percent, _ = max_occupancy(hopper, 10**6, *map(round, figures))
        assert percent == pytest.approx(launch[m.MAX_OCCUPANCY], abs=0.01), launch.name
    assert max_occupancy(hopper, 66, 1024, 32, 0) == (25, "grid")


def test_turing_allocates_shared_memory_in_larger_steps():
    t4 = SmLimits(40, 1024, 16, 65536, 64 << 10, 0, 7)
    assert max_occupancy(t4, 10**6, 128, 32, 9_344)[0] == 75
    assert max_occupancy(t4._replace(major=8), 10**6, 128, 32, 9_344)[0] == 87.5


def test_the_text_leads_with_the_kernel_that_takes_the_time():
    tiny, slow = CUDA["launch_bound__tiny"], CUDA["small_grid__fma"]
    lines = text.describe(diagnose_all([tiny, slow, *[tiny] * 4]))
    assert lines[1].startswith("small_grid__fma")
    assert lines[2].startswith("launch_bound__tiny x5")
    assert sum(int(line.split("%")[0].split()[-1]) for line in lines[1:3]) == 100
    assert lines[4] == "small_grid__fma: small_grid"


def test_a_finding_is_not_called_gone_when_the_later_report_cannot_show_it():
    name = "bank_conflicts__32_way"
    comparison = compare([diagnose(CUDA[name])], [diagnose(TARGETED[name])])
    assert (comparison.kernels[0].findings, comparison.kernels[0].bottleneck_after) == ({}, None)
    assert "only one report has the metrics" in comparison.notes[0]


def test_the_command(project):
    printed = project.kernopt("analyze", DATA / "planted_triton.csv", "--json").stdout.str()
    kernels = json.loads(printed)["kernels"]
    assert [each["name"] for each in kernels] == list(TRITON)
    assert kernels[0]["duration_us"] == TRITON["dram_bound__triton"][m.DURATION_NS] / 1000
    assert kernels[0]["bottleneck"] == kernels[0]["findings"][0]["id"] == "dram_bound"

    names, units, *rows = (DATA / "planted_cuda.csv").read_text().splitlines()
    for file, name in (("a", "bank_conflicts__transpose"), ("b", "dram_bound__padded_transpose")):
        project.write(file, "\n".join([names, units, *(row for row in rows if name in row)]))
    project.kernopt("analyze", "a", "--backend=cutlass", "--all").stdout.fnmatch_lines(
        ["  1. bank_conflicts, about *", "*memory_l1_wavefronts_shared = *", "*Swizzle*"]
    )
    project.kernopt("analyze", "a", "b").stdout.fnmatch_lines(
        [
            "bank_conflicts__transpose -> dram_bound__padded_transpose: * us -> * us (-??%)",
            "  bottleneck: bank_conflicts -> dram_bound",
            "  bank_conflicts: ??% of the time -> not found",
            "  dram_pct: * -> *",
        ]
    )
    result = project.kernopt("analyze", "a", "missing.ncu-rep", "--json")
    assert (result.ret, result.outlines) == (4, [])
    result.stderr.fnmatch_lines(["kernopt: missing.ncu-rep cannot be read*"])


def test_a_librarys_double_precision_product_is_no_mistake():
    on_the_fp64_pipe = CUDA["fp64_math__chains"].replace(name="volta_dgemm_64x64_nn")
    assert ids(diagnose(on_the_fp64_pipe)) == ["compute_bound"]


@pytest.mark.parametrize("report", [CUDA, TARGETED], ids=["full", "targeted"])
@pytest.mark.parametrize("name", ["compute_bound__fma", "compute_bound__hash"])
def test_a_busy_pipe_leaves_no_room_whether_or_not_flops_are_counted(report, name):
    assert diagnose(report[name]).roofline.max_speedup < 1.15


def test_a_stalled_product_is_told_to_overlap_its_loads():
    (mix,) = (each for each in read_report(DATA / "conv2d.csv") if each.name == "mix_channels")
    (finding,) = diagnose(mix).findings
    assert finding.evidence.endswith("the tensor cores are 33% busy, at 255 registers a thread")
    assert finding.changes[0].entry == "triton/num_stages"
