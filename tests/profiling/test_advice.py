"""Advice that fits the kernel, and the judgement of a whole call."""

import json
import random
import re
import sys
from pathlib import Path

import pytest

from pytest_kernopt.backends.torch.trace import Activity, idle_us
from pytest_kernopt.core.records import Tile, TritonCode, from_plain
from pytest_kernopt.profiling.advice.changes import changes_for
from pytest_kernopt.profiling.advice.code import Code
from pytest_kernopt.profiling.advice.triton_settings import next_settings
from pytest_kernopt.profiling.diagnosis import text
from pytest_kernopt.profiling.diagnosis.call import Call
from pytest_kernopt.profiling.diagnosis.diagnose import IDS, diagnose_all
from pytest_kernopt.profiling.diagnosis.origin import Source
from pytest_kernopt.profiling.ncu import metrics as m
from pytest_kernopt.profiling.ncu.report import read_report

DATA = Path(__file__).parents[1] / "data"
PLANTED = {
    launch.name: launch
    for name in ("cuda", "triton")
    for launch in read_report(DATA / f"planted_{name}.csv")
}
COPY = PLANTED["dram_bound__triton"]
COPY_US, COPY_BYTES, PEAK = COPY[m.DURATION_NS] / 1000, 2 * 4 << 25, 3.35e12
H100 = {m.SMS[0]: 132, m.ARCHITECTURE[0]: 9, m.MOST_SHARED_BYTES[0]: 227 << 10}
READ_THE_CODE = """
    import json, triton, triton.language as tl
    from triton.backends.compiler import GPUTarget
    from pytest_kernopt.backends.triton.code import code_of
    from pytest_kernopt.core.records import to_plain

    @triton.jit
    def product(x, n, SIDE: tl.constexpr):
        at, sums = tl.arange(0, 16), tl.zeros((SIDE, 16), tl.float32)
        tall = x + tl.arange(0, SIDE)[:, None] * 16 + at
        for step in range(n):
            sums = tl.dot(tl.load(tall + step), tl.load(x + at[:, None] * 16 + at), sums)
        sums = tl.dot(tl.load(tall), tl.load(x + at[:, None] * 16 + at), sums)  # It is peeled.
        tl.store(x, tl.sum(sums))

    @triton.jit
    def total(x, n, SIDE: tl.constexpr):
        at, own = tl.arange(0, SIDE), 0.0
        for start in tl.range(0, n, SIDE, num_stages=4):
            own += tl.sum(tl.load(x + start + at % n, at < n).to(tl.float32))
        tl.store(x, own)

    for kernel in (product, total):
        kinds = {"x": "*fp16", "n": "i32", "SIDE": "constexpr"}
        source = triton.compiler.ASTSource(kernel, kinds, {"SIDE": 32})
        target = GPUTarget("cuda", 90, 32)
        compiled = triton.compile(source, target, {"num_stages": 1, "num_warps": 2})
        print(json.dumps(to_plain(code_of(compiled))))
"""


def in_session(launches, time_us, needed_bytes, idle=0.0, **rivals_us):
    call = Call(time_us, idle, needed_bytes, PEAK, (), rivals_us)
    ranged = [launch.replace(ranges="a") for launch in launches]
    return diagnose_all(ranged, ranges={"a": Source("a case", call=call)})


def test_a_copy_of_the_bytes_that_are_needed_is_told_to_stop():
    (kernel,) = in_session([COPY], COPY_US, COPY_BYTES, torch=1.01 * COPY_US)
    assert kernel.at_limit
    assert COPY_US / 1.2 < kernel.call.least_us < COPY_US


def test_a_busy_dram_is_no_limit_if_half_of_the_bytes_are_not_needed():
    (kernel,) = in_session([COPY], COPY_US, COPY_BYTES // 2)
    assert (kernel.bottleneck, kernel.at_limit) == ("redundant_traffic", False)
    assert kernel.findings[0].time_share == pytest.approx(0.45, abs=0.07)
    assert "stop" not in "".join(text.describe([kernel]))


@pytest.mark.parametrize(("second", "is_again"), [("x + at", True), ("x + half + at", False)])
def test_in_a_longer_call_only_a_load_that_is_spelled_alike_reads_again(second, is_again):
    counts = {"ideal_loaded_sectors": COPY[m.IDEAL_GLOBAL_SECTORS] / 3}
    loads = enumerate(["a = tl.load(x + at, at < n)", f"b = tl.load({second}, at < n)"], 1)
    lines = tuple(m.SourceLine("k.py", number, code, None, counts) for number, code in loads)
    launches = [COPY.replace(lines=lines), PLANTED["compute_bound__triton"]]
    findings = in_session(launches, 500, 100 * COPY_BYTES)[0].findings
    found = [line.line for one in findings if one.id == "redundant_traffic" for line in one.lines]
    assert found == [2] * is_again


def test_a_call_that_is_faster_than_its_least_time_gets_no_verdict():
    (kernel,) = in_session([COPY], COPY_US / 2, COPY_BYTES)
    assert (kernel.at_limit, kernel.call.least_us) == (False, None)


def test_a_gather_from_a_large_table_is_judged_by_the_bytes_that_it_moves():
    (kernel,) = in_session([COPY], COPY_US, 100 * COPY_BYTES)
    assert kernel.at_limit
    assert kernel.call.least_us < COPY_US


def test_no_limit_or_bound_that_a_rival_has_beaten_is_ever_given():
    rng = random.Random(0)
    for launch in list(PLANTED.values()) * 4:
        time_us = launch[m.DURATION_NS] / 1000
        rival_us = time_us / rng.choice([1.03, 1.2, 3, 50])
        needed = round(m.SECTOR_BYTES * launch.dram_sectors * rng.choice([0.5, 1, 2]))
        (kernel,) = in_session([launch], time_us, needed, fastest=rival_us, slow=2 * time_us)
        assert not kernel.at_limit
        assert (kernel.call.least_us or 0) <= rival_us
        assert time_us / (kernel.roofline.max_speedup or float("inf")) <= rival_us
        printed = "\n".join(text.describe([kernel], whole=True))
        assert "; fastest takes" in printed
        assert "stop here" not in printed


def test_kernels_that_are_each_at_the_limit_are_told_to_fuse():
    kernels = in_session([COPY] * 3, 3 * COPY_US, COPY_BYTES)
    assert {(kernel.bottleneck, kernel.at_limit) for kernel in kernels} == {("unfused", False)}
    assert kernels[0].findings[0].time_share == pytest.approx(2 / 3, abs=0.07)


def test_gaps_count_and_a_short_second_kernel_does_not():
    tiny = PLANTED["launch_bound__triton"]
    finding = in_session([tiny] * 10, 40, 8192, idle=15)[0].findings
    assert "idles for 15" in next(one.evidence for one in finding if one.id == "unfused")
    assert in_session([COPY, tiny], COPY_US + 3, COPY_BYTES, idle=1)[0].at_limit


def test_a_calls_gaps_leave_out_what_overlaps():
    spans = [(9000, 10000), (0, 5000), (1000, 2000), (6000, 7000)]
    assert idle_us([Activity("", *span) for span in spans]) == 3


def test_advice_is_printed_once_for_all_cases():
    kernel = diagnose_all([PLANTED["bank_conflicts__2_way"]])[0]
    printed = "\n".join(text.describe([kernel.replace(case=name) for name in "ab"]))
    assert (printed.count("1. bank_conflicts"), printed.count("pad each row")) == (2, 1)
    assert "try [shared_memory_padding]: as above" in printed


def test_a_compiled_kernels_settings_and_constructs(project):
    result = project.pytester.run(sys.executable, project.write("read.py", READ_THE_CODE))
    product, total = (from_plain(TritonCode, json.loads(line)) for line in result.outlines)
    assert (product.num_warps, product.num_stages, product.constants) == (2, 1, {"SIDE": 32})
    assert product.products == (Tile((32, 16, 16), 2),)
    assert {*product.constructs} == {"loop", "load", "load_in_loop", "reduction"}
    assert (total.num_stages, total.products, total.largest_load) == (4, (), Tile((32,), 2))
    assert {*total.constructs} >= {"reduction_in_loop", "mask_in_loop", "division"}


def product(rows, columns, depth, warps, stages, size=2, gpu=H100, other_registers=50):
    tiles = (Tile((rows, columns, depth), size),)
    triton = TritonCode(warps, stages, {}, tiles, None, ("loop", "load", "load_in_loop"))
    registers = rows * columns // (32 * warps) + other_registers
    values = gpu | {m.BLOCKS[0]: 4096**2 // (rows * columns), m.REGISTERS[0]: min(255, registers)}
    return Code(m.Launch("k", values, opcodes={"STL": 1.0} if registers > 255 else {}), triton)


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ((32, 32, 32, 4, 1), "try 128 by 128, 64 deep, with num_warps=8"),
        ((64, 64, 64, 4, 1), "num_stages is 1: try 3"),
        ((128, 128, 64, 4, 1), "num_stages is 1: try 3"),
        ((128, 128, 64, 4, 3), "try 128 by 256, 64 deep, with num_warps=8"),
        ((128, 256, 64, 4, 1), "num_warps is 4, so each thread holds 256 sums: try 8"),
        ((256, 256, 64, 8, 3), "try 256 by 128"),
        ((128, 128, 64, 8, 3, 2, H100, 160), "tensor descriptors"),
        ((128, 128, 32, 8, 3, 4), "tensor descriptors"),
        ((128, 256, 64, 8, 3), "tensor descriptors"),
    ],
)
def test_a_products_next_setting(settings, words):
    assert words in changes_for("compute_bound", "tensor", "triton", product(*settings))[0].text


def test_no_advised_product_spills_or_overflows_shared_memory():
    rng, tried = random.Random(0), 0
    for _ in range(2000):
        rows, columns, depth = (rng.choice([16, 32, 64, 128, 256]) for _ in range(3))
        warps, stages, size = rng.choice([2, 4, 8]), rng.randint(1, 4), rng.choice([1, 2, 4])
        shared = rng.choice([99 << 10, 227 << 10])
        code = product(
            rows, columns, depth, warps, stages, size, H100 | {m.MOST_SHARED_BYTES[0]: shared}
        )
        if rows * columns > 128 * 32 * warps or stages * (rows + columns) * depth * size > shared:
            continue
        for _, advice in next_settings(rng.choice(IDS), code)[:1]:
            if tile := re.search(r"try (\d+) by (\d+), (\d+) deep", advice):
                rows, columns, depth = map(int, tile.groups())
            if more := re.search(r"num_stages is \d: try (\d)", advice):
                stages = int(more[1])
            warps = 8 if re.search("num_warps(=8| is)", advice) else warps
            assert rows * columns <= 128 * 32 * warps, advice
            assert stages * (rows + columns) * depth * size <= shared, advice
            tried += 1
    assert tried > 300


def test_advice_names_no_construct_that_the_kernel_lacks():
    triton = TritonCode(4, 3, {"BLOCK": 4096}, (), Tile((4096,), 4), ("load",))
    plain = Code(m.Launch("k", H100 | {m.BLOCKS[0]: 10_000}, opcodes={"LDG.E.128": 1e6}), triton)
    for finding in {*IDS} - {"tensor_cores_idle", "local_memory", "atomic_contention"}:
        for kind in ("l1", "l2") if finding == "cache_bound" else ("any",):
            advice = " ".join(one.text for one in changes_for(finding, kind, "triton", plain))
            assert not re.search(r"tl\.dot|the loop|mask|transpose|%|stages|16 bytes", advice), (
                finding
            )


@pytest.mark.parametrize(
    ("opcode", "words"),
    [("LDG.E.U8", "1-byte loads"), ("LDG.E.CONSTANT", "4-byte loads"), ("LDG.E.128", "give it 4")],
)
def test_the_width_of_the_loads_is_read_from_the_instructions(opcode, words):
    launch = m.Launch("k", {m.BLOCKS[0]: 100, m.THREADS[0]: 64}, opcodes={opcode: 200.0})
    assert words in changes_for("memory_latency", "any", "cuda", Code(launch))[0].text


@pytest.mark.parametrize(
    ("barriers", "shared_loads", "tag"),
    [(1, 1, "vector_loads"), (8, 1, "fewer_barriers"), (1, 30, "fewer_barriers")],
)
def test_a_tile_that_is_only_turned_is_not_told_to_use_shuffles(barriers, shared_loads, tag):
    each_warp = {"LDG.E": 1, "STS": 1, "BAR.SYNC": barriers, "LDS": shared_loads}
    opcodes = {name: 200.0 * count for name, count in each_warp.items()}
    code = Code(m.Launch("k", {m.BLOCKS[0]: 100, m.THREADS[0]: 64}, opcodes=opcodes))
    assert changes_for("barrier_stalls", "any", "cuda", code)[0].tag == tag


@pytest.mark.parametrize(
    ("blocks", "threads", "words"),
    [(16384, 256, "many times the input"), (1024, 256, "1,024 threads"), (256, 1024, "copies")],
)
def test_fewer_atomics_are_not_bought_with_idle_sms(blocks, threads, words):
    values = H100 | {m.BLOCKS[0]: blocks, m.THREADS[0]: threads}
    code = Code(m.Launch("k", values, opcodes={"LDG.E.U8": 3200.0, "STS": 200.0}))
    assert words in changes_for("atomic_contention", "any", "cuda", code)[0].text


@pytest.mark.parametrize(
    ("other", "each_load", "is_told"),
    [("IMAD", 20, True), ("IMAD", 200, False), ("FFMA", 20, False)],
)
def test_wider_loads_relieve_a_scheduler_that_is_busy_with_their_addresses(
    other, each_load, is_told
):
    opcodes = {"LDG.E": 6400.0, other: 6400.0 * each_load}
    code = Code(m.Launch("k", {m.BLOCKS[0]: 100, m.THREADS[0]: 64}, opcodes=opcodes))
    assert (changes_for("compute_bound", "any", "cuda", code)[0].tag == "vector_loads") == is_told


@pytest.mark.parametrize(("constructs", "is_told"), [(("loop", "load_in_loop"), True), ((), False)])
def test_only_a_loop_needs_more_than_32_bytes_a_thread(constructs, is_told):
    triton = TritonCode(4, 1, {"BLOCK": 1024}, (), Tile((1024,), 4), constructs)
    steps = next_settings("dram_bound", Code(m.Launch("k", H100 | {m.BLOCKS[0]: 10_000}), triton))
    assert ["try 4096" in advice for _, advice in steps] == [True] * is_told
