"""The parts of the checks that decide from plain data."""

import random
import re
from pathlib import Path

import pytest
import torch

from pytest_kernopt.backends.torch.trace import FENCE, HOLD, Activity, after_fence
from pytest_kernopt.harness.checks import floor
from pytest_kernopt.harness.tensors import bits, poison, tolerances
from pytest_kernopt.harness.tensors.arena import Arena
from pytest_kernopt.harness.tensors.compare import agree
from pytest_kernopt.profiling import sanitizer

DATA = Path(__file__).parents[1] / "data"
FLOATS = [torch.float64, torch.float32, torch.float16, torch.bfloat16]


def test_chunks_cover_any_layout_in_order_and_stay_small(monkeypatch):
    monkeypatch.setattr(bits, "CHUNK", 7)
    rng = random.Random(0)
    for _ in range(200):
        shape = [rng.randint(0, 9) for _ in range(rng.randint(0, 3))]
        tensor = torch.rand(shape).permute(rng.sample(range(len(shape)), len(shape)))
        parts = [part for (part,) in bits.chunks(tensor)]
        assert torch.equal(torch.cat([torch.zeros(0), *parts]), tensor.flatten())
        assert all(len(part) <= 7 for part in parts)


def test_a_byte_changed_anywhere_in_a_margin_is_found_and_placed():
    rng, arena = random.Random(0), Arena()
    for _ in range(100):
        nbytes, outside = rng.randint(1, 99), rng.choice([1, 2, 3, rng.randint(4, 1 << 16)])
        storage = arena.allocate("x", nbytes, torch.device("cpu"))
        bits.bytes_of(storage).fill_(7)
        assert arena.take_damage() == []
        side = rng.choice(["past the end", "before the start"])
        memory, start = arena._held[-1], storage.data_ptr() - arena._held[-1].data_ptr()
        memory[start + nbytes - 1 + outside if side == "past the end" else start - outside] = 7
        (damage,) = arena.take_damage()
        assert re.search(f"{side} of x, .* from {outside:,} to {outside:,} ", damage)


def test_only_the_damaged_among_many_blocks_are_named_and_only_once():
    arena = Arena()
    for number in range(40):
        arena.allocate(f"x{number}", number + 1, torch.device("cpu"))
    for damaged in ([], [0, 15, 16, 39], [17], []):
        for number in damaged:
            arena._held[number][-1] = 7
        assert [int(re.search(r"of x(\d+)", line)[1]) for line in arena.take_damage()] == damaged


@pytest.mark.parametrize("dtype", [*FLOATS, torch.complex64, torch.float8_e5m2])
def test_poison_is_nan_or_huge_in_every_float_type(dtype):
    tensor = torch.zeros(4, 6, dtype=dtype)
    for each in poison.POISONS:
        poison.fill(tensor[:, ::2], each)
        values = bits.widen(tensor[:, ::2])
        assert values.isnan().all() if each == poison.NAN else (values.abs() > 1e4).all()
        assert poison.count(tensor, each) == 12


@pytest.mark.parametrize("dtype", FLOATS[1:])
def test_a_derived_tolerance_allows_another_order_of_summing_and_no_lost_term(dtype):
    for seed in range(20):
        torch.manual_seed(seed)
        terms = (torch.randn(200, 64) * 10.0 ** (seed % 5 - 3)).to(dtype).float()
        expected, exact = terms.sum(1).to(dtype), terms.double().sum(1)
        tolerance = tolerances.widened(tolerances.at_scale(expected, dtype), expected, exact, dtype)
        assert agree(sum(terms.flip(1).T).to(dtype), expected, tolerance)
        assert not agree(terms[:, 1:].sum(1).to(dtype), expected, tolerance)


def test_a_float64_run_that_differs_wholly_widens_nothing():
    expected, other = torch.rand(2, 100)
    scaled = tolerances.at_scale(expected, torch.float32)
    assert tolerances.widened(scaled, expected, other.double(), torch.float32) is None


@pytest.mark.parametrize(
    ("median_us", "reference_us", "is_flagged"),
    [(10, 200, True), (10, None, True), (95, 200, False), (10, 20, False)],
)
def test_the_floor(median_us, reference_us, is_flagged):
    warning = floor.too_fast_warning(300_000_000, 3e12, median_us, reference_us)
    assert ("below the floor of 100.00 us" in (warning or "")) == is_flagged


def test_writes_that_l2_cannot_hold_raise_the_floor():
    assert floor.too_fast_warning(300_000_000, 3e12, 120, None) is None
    warning = floor.too_fast_warning(300_000_000, 3e12, 120, None, written=150_000_000)
    assert "floor of 150.00 us for reading 300.0 MB of inputs and writing the 150.0 MB" in warning


def test_only_work_that_outlasts_the_fence_is_late():
    early, late = Activity("early", 0, 9), Activity("late", 5, 30)
    assert after_fence([late, Activity(HOLD, 0, 99), Activity(FENCE, 10, 12), early]) == [late]


@pytest.mark.parametrize(
    ("name", "line"),
    [
        (
            "memcheck",
            "Invalid __global__ read of size 4 bytes in twice at k.cu:51: "
            "byte 4,000 of x, which has 4,000",
        ),
        ("memcheck_triton", "Invalid __global__ read of size 8 bytes in unmasked_load at zoo_me"),
        ("racecheck", "Race reported in twice at k.cu:6 and k.cu:8"),
        ("initcheck", "Uninitialized __global__ memory read of size 4 bytes in twice at k.cu:11"),
    ],
)
def test_recorded_sanitizer_logs(name, line):
    said = (DATA / f"sanitizer_13.0_{name}.log").read_text()
    tool, tensors = name.partition("_")[0], [sanitizer.Extent("x", 0x7F8A6A804000, 4000)]
    (found,) = sanitizer.describe(
        sanitizer.errors_in(said, tool), tensors, {"kernopt_candidate.cu": "k.cu"}
    )
    assert found.startswith(f"  {line}")
    assert sanitizer.has_reports(said)
    assert sanitizer.tool_failure(said) is None
    rng = random.Random(0)
    for _ in range(200):  # A log is read up to a limit, which can cut it anywhere.
        start, end = sorted(rng.sample(range(len(said)), 2))
        assert len(sanitizer.describe(sanitizer.errors_in(said[start:end], tool), tensors, {})) <= 3


def sanitizer_log(*lines):
    return "".join(f"========= {line}\n" for line in ("COMPUTE-SANITIZER", *lines))


@pytest.mark.parametrize(
    ("tool", "lines", "said"),
    [
        (
            "memcheck",
            [
                "Invalid __global__ write of size 4 bytes",
                "    at 0x460 in /my src/f.cu:9:ns::fill<(int)4>(float *)",
                "    by thread (5,0,0) in block (1,0,0)",
                "    Address 0x1010 is out of bounds",
            ],
            "Invalid __global__ write of size 4 bytes in fill at f.cu:9: byte 16 of x",
        ),
        (
            "initcheck",
            [
                "Uninitialized __global__ memory read of size 4 bytes",
                "    at 0x70 in /a/load.h:3:load(float *)",
                "    Device Frame:/a/f.cu:20:outer(float *) [0x50]",
                "    Host Frame:launch [0x222d] at 0x10 in /lib/libcuda.so.1",
            ],
            "memory read of size 4 bytes in outer at load.h:3 and f.cu:20",
        ),
        (
            "racecheck",
            [
                "Error: Race reported between Write access at 0x1a0 in /f.cu:20:mix()",
                "    and Read access at 0x1c0 in /f.cu:22:mix() [128 hazards]",
            ],
            "Race reported in mix at f.cu:20 and f.cu:22",
        ),
        ("synccheck", ["Barrier error detected", "    at 0xf0 in wait(int*)"], "detected in wait"),
        ("memcheck", ["A new kind of error", "    in a new form"], "A new kind of error in a"),
        ("memcheck", ["ERROR SUMMARY: 2 errors"], "2 errors, by its summary"),
        ("racecheck", ["RACECHECK SUMMARY: 3 hazards displayed (1 error, 2 warnings)"], "1 error,"),
    ],
)
def test_no_version_of_the_sanitizer_has_its_errors_pass(tool, lines, said):
    errors = sanitizer.errors_in(sanitizer_log(*lines), tool)
    (found,) = sanitizer.describe(errors, [sanitizer.Extent("x", 0x1000, 16)], {})
    assert said in found


@pytest.mark.parametrize(
    "lines",
    [
        ["WARN: Race reported between Write access at 0x10 in f.cu:3:k()", "    and more"],
        ["Host API memory access error", "    Uninitialized access", "ERROR SUMMARY: 1 error"],
        ["Error: Race reported between Write access at 0x68 in cublas_k", "    and Read"],
    ],
)
def test_what_is_ignored_on_purpose_is_ignored_in_any_version(lines):
    assert sanitizer.errors_in(sanitizer_log(*lines), "racecheck") == []
    assert sanitizer.has_reports(sanitizer_log(*lines))


def test_only_a_race_with_no_source_line_can_be_a_librarys():
    said = (DATA / "sanitizer_13.0_racecheck.log").read_text().replace("twice", "beats_cublas")
    assert len(sanitizer.errors_in(said, "racecheck")) == 1
    assert sanitizer.errors_in(re.sub(r" in \S+:\d+", "", said), "racecheck") == []


def test_a_clean_log_and_a_tool_that_cannot_work():
    clean = "========= COMPUTE-SANITIZER\n========= ERROR SUMMARY: 0 errors\n"
    assert (sanitizer.errors_in(clean, "memcheck"), sanitizer.tool_failure(clean)) == ([], None)
    assert sanitizer.tool_failure(f"{clean}========= Error: Device not supported.\n")
