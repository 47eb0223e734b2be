"""The same calls under five timers, for harness.py."""

import functools
import importlib
import json
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import pytest
import torch
import triton.testing
import verdict_kernel
import verdicts
from readings import note

ROOT = Path(__file__).resolve().parents[1]
sys.path += [str(ROOT / "tests/data"), str(ROOT / "examples/sum")]


class Job(NamedTuple):
    part: str
    key: object
    prepare: Callable[[], Callable[[], object]]
    # None leaves the timer's own default.
    seconds: float | None


def spinning(microseconds: int) -> Callable[[], object]:
    return functools.partial(importlib.import_module("gpu_kernels").spin, microseconds)


def summing(version: str, size: int) -> Callable[[], object]:
    data = torch.rand(size, device="cuda"), torch.zeros((), device="cuda")
    return functools.partial(importlib.import_module(version).custom_kernel, data)


@functools.lru_cache(1)
def _inputs(kind: str, scale: int) -> tuple:
    return verdict_kernel.generate_input(kind, scale)


def working(work: int, shape: dict) -> Callable[[], object]:
    verdict_kernel.WORK = work
    return functools.partial(verdict_kernel.custom_kernel, _inputs(**shape))


def jobs() -> list[Job]:
    bind, sizes = functools.partial, [1_638_400 << doubling for doubling in range(6)]
    return [
        *(Job("spin", length, bind(spinning, length), 0.1) for length in (2, 20, 200)),
        *(Job("repeat", turn, bind(summing, "sum_atomic", sizes[0]), 0.1) for turn in range(10)),
        *(Job("default", size, bind(summing, "sum", size), None) for size in sizes),
        *(
            Job("verdict", name, bind(working, work, shape), 0.03)
            for shape in verdicts.shapes(verdicts.TRIALS)
            for name, work in verdicts.VERSIONS.items()
        ),
    ]


def _marked(job: Job):
    marks = [pytest.mark.benchmark(max_time=job.seconds)] if job.seconds else []
    return pytest.param(job, id=job.part, marks=marks)


@pytest.fixture(params=list(map(_marked, jobs())))
def job(request) -> Job:
    return request.param


@pytest.fixture
def call(job: Job) -> Callable[[], object]:
    """Compiled and called once."""
    prepared = job.prepare()
    prepared()
    torch.cuda.synchronize()
    return prepared


@pytest.fixture
def read(job: Job, call: Callable[[], object]) -> Callable[[float], None]:
    """A function that notes a reading, with the time that it took since the test began."""
    began = time.perf_counter()
    return lambda us: note(part=job.part, key=job.key, us=us, s=time.perf_counter() - began)


def test_ours(call, kernopt, read):
    def with_no_result() -> None:
        call()

    read(kernopt.case(with_no_result, inputs=tuple).benchmark().median_us)


def test_do_bench(job, call, read):
    times = {"rep": 1000 * job.seconds, "warmup": 250 * job.seconds} if job.seconds else {}
    read(1e3 * triton.testing.do_bench(call, return_mode="median", **times))


def test_torch_utils(job, call, read):
    timer = importlib.import_module("torch.utils.benchmark").Timer("call()", globals={"call": call})
    times = {"min_run_time": job.seconds} if job.seconds else {}
    read(1e6 * timer.blocked_autorange(**times).median)


def test_pytest_benchmark(call, benchmark, read):
    benchmark(lambda: (call(), torch.cuda.synchronize()))
    read(1e6 * benchmark.stats.stats.median)


def test_nvbench(tmp_path):
    """nvbench runs all of a process's benchmarks at once, so this test takes every reading."""
    bench, seconds = importlib.import_module("cuda.bench"), []
    wanted = [job for job in jobs() if job.part != "verdict"]

    def run(state) -> None:
        job = wanted[state.get_int64("job")]
        with torch.cuda.stream(torch.cuda.ExternalStream(state.get_stream().addressof())):
            (call := job.prepare())()
            torch.cuda.synchronize()
            if job.seconds:
                state.set_timeout(job.seconds)
            began = time.perf_counter()
            state.exec(lambda launch: call(), batched=False)
            seconds.append(time.perf_counter() - began)

    bench.register(run).add_int64_axis("job", range(len(wanted)))
    bench.run_all_benchmarks(["nvbench", "--json", str(tmp_path / "times.json")])
    (benchmark,) = json.loads((tmp_path / "times.json").read_text())["benchmarks"]
    for job, state, taken_s in zip(wanted, benchmark["states"], seconds, strict=True):
        summaries = {summary["tag"]: summary for summary in state["summaries"]}
        median_s = float(summaries["nv/cold/time/gpu/median"]["data"][0]["value"])
        note(part=job.part, key=job.key, us=1e6 * median_s, s=taken_s)
