"""The rules on other chips: the H100's recorded profiles, with the metrics that each chip has."""

import json
import runpy
import subprocess
from pathlib import Path

import pytest

from pytest_kernopt.profiling.diagnosis import text
from pytest_kernopt.profiling.diagnosis.diagnose import diagnose_all
from pytest_kernopt.profiling.ncu import metrics as m
from pytest_kernopt.profiling.ncu.report import read_report

TESTS = Path(__file__).parents[1]
SCRIPT = runpy.run_path(TESTS / "planted/chips.py")
RECORD = json.loads(SCRIPT["RECORD"].read_text())
LAUNCHES = {
    launch.name: launch
    for name in ("cuda", "triton")
    for launch in read_report(TESTS / f"data/planted_{name}.csv")
}
METRICS = [
    metric
    for value in vars(m).values()
    for metric in (value.values() if type(value) is dict else [value])
    if type(metric) is tuple and metric and metric[0] in m.NAMES
]
INTEGRATED = ("ga10b", "gb10b", "gb20b")


def as_on(chip, launch):
    """Give each value the name that it has on the chip, and drop those that have none."""
    values = dict(launch.values)
    for metric in METRICS:
        own = [name for name in metric if name.partition(".")[0] not in RECORD["lacking"][chip]]
        for name in {*metric} - {*own}:
            values.pop(name, None)
        if own and launch.get(metric) is not None and not values.keys() & own:
            values[own[0]] = launch[metric]
    if chip in INTEGRATED:
        values[m.IS_INTEGRATED[0]] = 1
        values[m.HOST_READ_SECTORS[0]] = launch[m.DRAM_READ_SECTORS]
        # There, the memory's total is that of the caches alone.
        l1 = launch[m.L1_WHILE_ACTIVE] * launch[m.SM_CYCLES] / launch[m.CYCLES]
        values[m.MEMORY[0]] = max(launch[m.L2], l1)
    return launch.replace(values=values)


def diagnose(launch):
    return diagnose_all([launch])[0]


def test_the_record_has_every_counter_that_the_rules_read():
    assert RECORD["counters"] == sorted(SCRIPT["counters"]()), "run tests/planted/chips.py"


@pytest.mark.needs_ncu
def test_the_record_is_what_ncu_says():
    known = subprocess.check_output(["ncu", "--list-chips"], text=True)
    chips = [chip for chip in SCRIPT["CHIPS"] if chip in known]
    assert chips
    for chip in chips:
        lacking, recorded = set(SCRIPT["lacking"](chip)), set(RECORD["lacking"][chip])
        # Versions differ in a metric's other names, which does no harm while one is left.
        for metric in METRICS:
            counters = {name.partition(".")[0] for name in metric}
            assert not counters <= lacking or counters <= recorded, (chip, metric)


@pytest.mark.parametrize("chip", sorted(RECORD["lacking"].keys() - {*INTEGRATED}))
def test_every_bottleneck_is_the_same_under_a_chips_own_names(chip):
    for name, launch in LAUNCHES.items():
        here, there = diagnose(launch), diagnose(as_on(chip, launch))
        assert (there.bottleneck, there.abstained) == (here.bottleneck, ()), name


@pytest.mark.parametrize("chip", INTEGRATED)
def test_with_no_dram_metrics_the_other_causes_are_still_named(chip):
    for name, launch in LAUNCHES.items():
        here, there = diagnose(launch), diagnose(as_on(chip, launch))
        printed = "\n".join(text.describe([there]))
        assert "as on GB10 and Jetson" in printed, name
        assert there.roofline.peak_bytes_per_s is None
        if here.bottleneck != "dram_bound":
            assert there.bottleneck == here.bottleneck, name
        elif there.findings:
            assert "bandwidth may be the limit" in there.findings[0].evidence, name


def test_instructions_on_two_floats_count_twice():
    launch = LAUNCHES["tensor_cores_idle__tiled"]
    halved = {m.PAIRED_OPERATIONS[op][0]: launch.per_cycle(op) / 2 for op in m.PAIRED_OPERATIONS}
    none = {m.OPERATIONS[op][0]: 0.0 for op in m.PAIRED_OPERATIONS}
    here, there = diagnose(launch), diagnose(launch.replace(values=launch.values | halved | none))
    assert there.roofline.flops_per_s == pytest.approx(here.roofline.flops_per_s)
    assert there.bottleneck == here.bottleneck == "tensor_cores_idle"


def test_the_tcgen05_pipe_counts_as_tensor_cores_but_shows_no_limit_by_itself():
    launch = next(one for name, one in LAUNCHES.items() if "nvjet" in name)
    moved = {name: 0.0 for name in m.TENSOR_PRODUCTS if name in launch.values}
    kernel = diagnose(launch.replace(values=launch.values | moved | {m.TCGEN05[0]: 90.0}))
    assert kernel.findings[0].evidence == "the tensor cores are 90% busy"
    assert not kernel.at_limit


def test_the_heavy_integer_pipe_can_be_the_busiest():
    launch, heavy = LAUNCHES["compute_bound__hash"], m.PIPES["the heavy integer pipe"][0]
    kernel = diagnose(launch.replace(values=launch.values | {heavy: 99.5}))
    assert "the heavy integer pipe is" in kernel.findings[0].evidence
