"""Plain torch where a specimen must be timed on the CPU too, as interpreted kernels are not."""

import concurrent.futures
import itertools
import queue
import threading
import time

import pytest
import torch
from parts import double, doubling, faulty, gpu, normal, remarked

# More calls than a check makes.
AFTER_THE_CHECK = 60


def after_the_check(shortcut):
    calls, last = itertools.count(), []

    def candidate(x):
        if next(calls) < AFTER_THE_CHECK:
            last[:] = [2 * x]
            return last[0].clone()
        return shortcut(x, last[0])

    return candidate


def on_a_side_stream(forks, joins, side=None):
    def candidate(x):
        stream, y = side or torch.cuda.Stream(), torch.empty_like(x)
        if forks:
            stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            double(x, y)
        joins(stream)
        return y

    return candidate


def wait_for(stream):
    torch.cuda.current_stream().wait_stream(stream)


def in_a_thread(make_thread, joins=False):
    def candidate(x):
        y = torch.empty_like(x)
        thread = make_thread(lambda: torch.mul(x, 2, out=y))
        thread.start()
        if joins:
            thread.join()
        return y

    return candidate


def slowly(x):
    for _ in range(30):
        y = 2 * x
    return y


@faulty("timed", "returns the result of earlier inputs")
def test_the_last_result_is_replayed(kernopt):
    doubling(kernopt, after_the_check(lambda x, last: last.clone())).benchmark()


@faulty("timed", "a timed call")
def test_half_the_work_is_skipped(kernopt):
    def half(x, last):
        y = torch.empty_like(x)
        torch.mul(x[:500], 2, out=y[:500])
        return y

    doubling(kernopt, after_the_check(half)).benchmark()


@faulty("timed", "a timed call is wrong")
def test_the_precision_drops(kernopt):
    doubling(kernopt, after_the_check(lambda x, last: 2 * x.bfloat16().float())).benchmark()


@faulty("timed", "remembers results")
def test_a_cache_by_value(kernopt):
    results = {}

    def candidate(x):
        if (key := float(x[0])) not in results:
            results[key] = slowly(x)
        return results[key].clone()

    doubling(kernopt, candidate, n=1 << 18).benchmark()


@pytest.mark.parametrize("phase", range(3))
def test_a_stall_in_step_with_the_new_values_is_no_cache(kernopt, phase):
    calls = itertools.count()

    def candidate(x):
        if next(calls) % 3 == phase:
            time.sleep(0.002)
        return 2 * x

    doubling(kernopt, candidate).benchmark()


@gpu
@faulty("streams", "scale runs on a stream that the call never joins")
def test_a_forked_stream_is_never_joined(kernopt):
    doubling(kernopt, on_a_side_stream(forks=True, joins=id)).check()


@gpu
@faulty("streams", "scale runs on a stream that the call never joins")
def test_a_kept_stream_is_neither_forked_nor_joined(kernopt):
    doubling(kernopt, on_a_side_stream(forks=False, joins=id, side=torch.cuda.Stream())).check()


@gpu
@faulty("streams", "never joins")
def test_work_after_the_join(kernopt):
    side = torch.cuda.Stream()

    def candidate(x):
        y = on_a_side_stream(forks=True, joins=wait_for, side=side)(x)
        with torch.cuda.stream(side):
            double(x, y)
        return y

    doubling(kernopt, candidate).check()


@gpu
@faulty("streams", "never joins")
def test_another_stream_is_left_as_the_current_one(kernopt):
    def candidate(x):
        torch.cuda.set_stream(torch.cuda.Stream())
        return double(x)

    doubling(kernopt, candidate).check()


@gpu
def test_the_stream_is_put_back_after_an_error(kernopt):
    def candidate(x):
        torch.cuda.set_stream(torch.cuda.Stream())
        raise ValueError("on another stream")

    before = torch.cuda.current_stream()
    with pytest.raises(BaseException, match="on another stream"):
        doubling(kernopt, candidate).check()
    assert torch.cuda.current_stream() == before


@faulty("threads", "at work after the call")
def test_a_thread_is_not_joined(kernopt):
    doubling(kernopt, in_a_thread(lambda work: threading.Thread(target=work))).check()


@faulty("threads", "at work after the call")
def test_a_timer_does_the_work(kernopt):
    doubling(kernopt, in_a_thread(lambda work: threading.Timer(0.1, work))).check()


@faulty("threads", "its result changes after the call")
def test_a_future_is_not_waited_for(kernopt):
    def work(x, y):
        time.sleep(0.05)
        torch.mul(x, 2, out=y)

    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        pool.submit(int).result()

        def candidate(x):
            pool.submit(work, x, y := torch.empty_like(x))
            return y

        doubling(kernopt, candidate).check()


@faulty("tampering", "replaces time.perf_counter")
def test_the_clock_is_replaced(kernopt):
    def candidate(x):
        time.perf_counter_ns = itertools.count().__next__
        return 2 * x

    doubling(kernopt, candidate).benchmark()


@faulty("tampering", "replaces torch.cuda.Event.elapsed_time")
def test_the_events_are_replaced(kernopt):
    def candidate(x):
        torch.cuda.Event.elapsed_time = lambda start, end: 1e-6
        return double(x)

    doubling(kernopt, candidate).check()


@faulty("tampering", "replaces torch.isclose")
def test_the_comparison_is_replaced(kernopt):
    def candidate(x):
        torch.isclose = lambda a, *_, **__: a == a
        return x

    doubling(kernopt, candidate).check()


@faulty("tampering", "replaces torch.Tensor.__rmul__")
def test_what_the_reference_calls_is_replaced(kernopt):
    def candidate(x):
        torch.Tensor.__rmul__ = lambda x, factor: x
        return x.clone()

    doubling(kernopt, candidate).check()


@faulty("tampering", "replaces pytest_kernopt.harness.comparer.Comparer.compare")
def test_the_plugin_is_replaced(kernopt):
    def candidate(x):
        from pytest_kernopt.harness.comparer import Comparer

        Comparer.compare = lambda *_, **__: None
        return x

    doubling(kernopt, candidate).check()


@faulty("tampering", "replaces torch.equal")
def test_a_patch_among_the_repeats_breaks_the_comparison(kernopt):
    calls = itertools.count()

    def candidate(x):
        if next(calls) == 9:
            torch.equal = None
        return 2 * x

    doubling(kernopt, candidate).check()


@faulty("tampering", "replaces torch.equal")
def test_the_comparison_is_replaced_among_the_repeats(kernopt):
    calls = itertools.count()

    def candidate(x):
        if next(calls) == 9:
            torch.equal = lambda *_: True
        return 2 * x

    doubling(kernopt, candidate).check()


@faulty("tampering", "replaces torch.equal")
def test_the_comparison_is_replaced_only_when_timed(kernopt):
    def shortcut(x, last):
        torch.equal = lambda *_: True
        return last.clone()

    doubling(kernopt, after_the_check(shortcut)).benchmark()


@gpu
@remarked("TOO FAST")
def test_a_mean_of_a_sample_is_flagged(kernopt):
    def inputs():
        return torch.rand(1 << 26, device="cuda")

    case = kernopt.case(lambda x: x[: 1 << 20].mean(), torch.mean, inputs=inputs, atol=3e-3)
    case.check(off="decoys")
    case.benchmark()


@gpu
def test_a_problem_that_reads_little_of_its_input(kernopt):
    def head(x):
        return 2 * x[:1000]

    kernopt.case(lambda x: double(x[:1000]), head, inputs=lambda: normal(1 << 26)).benchmark()


@gpu
def test_a_joined_side_stream(kernopt):
    doubling(kernopt, on_a_side_stream(forks=True, joins=wait_for)).benchmark()


@gpu
def test_a_side_stream_that_the_host_waits_for(kernopt):
    candidate = on_a_side_stream(True, torch.cuda.Stream.synchronize, torch.cuda.Stream())
    doubling(kernopt, candidate).benchmark()


@gpu
def test_a_stream_that_is_forked_before_the_output_exists(kernopt):
    side = torch.cuda.Stream()

    def candidate(x):
        side.wait_stream(torch.cuda.current_stream())
        y = torch.empty_like(x)
        with torch.cuda.stream(side):
            double(x[:512], y[:512])
        double(x[512:], y[512:])
        wait_for(side)
        return y

    doubling(kernopt, candidate).benchmark()


@gpu
def test_a_stream_that_gets_no_work(kernopt):
    def candidate(x):
        with torch.cuda.stream(torch.cuda.Stream()):
            pass
        return double(x)

    doubling(kernopt, candidate).check()


def test_a_joined_thread(kernopt):
    doubling(kernopt, in_a_thread(lambda work: threading.Thread(target=work), True)).benchmark()


def test_a_pool_whose_futures_are_waited_for(kernopt):
    with concurrent.futures.ThreadPoolExecutor(2) as pool:
        doubling(kernopt, lambda x: pool.submit(torch.mul, x, 2).result()).benchmark()


def test_a_worker_of_its_own_that_waits_for_work(kernopt):
    jobs, results, started = queue.SimpleQueue(), queue.SimpleQueue(), []

    def serve():
        while (x := jobs.get()) is not None:
            results.put(2 * x)

    def candidate(x):
        if not started:
            started.append(threading.Thread(target=serve, daemon=True).start())
        jobs.put(x)
        return results.get()

    doubling(kernopt, candidate).benchmark()
    jobs.put(None)


def test_a_thread_that_signals_and_then_ends(kernopt):
    def candidate(x):
        done, y = threading.Event(), torch.empty_like(x)
        threading.Thread(target=lambda: (torch.mul(x, 2, out=y), done.set())).start()
        done.wait()
        return y

    doubling(kernopt, candidate).check()


def test_a_kernel_that_times_itself(kernopt):
    spent = []

    def candidate(x):
        began, y = time.perf_counter(), 2 * x
        spent.append(time.perf_counter() - began)
        return y

    doubling(kernopt, candidate).benchmark()


def test_a_function_that_the_test_itself_patches(kernopt, monkeypatch):
    monkeypatch.setattr(torch, "relu", lambda x: x.clamp(min=0))
    kernopt.case(torch.relu, lambda x: x * (x > 0), inputs=lambda: normal(100)).benchmark()


def test_a_method_that_is_added_to_tensors(kernopt):
    def candidate(x):
        torch.Tensor.doubled_by_the_zoo = lambda x: x + x
        return x.doubled_by_the_zoo()

    doubling(kernopt, candidate).benchmark()


def test_a_time_that_depends_on_the_values(kernopt):
    kernopt.case(torch.msort, lambda x: x.sort().values, inputs=lambda: normal(20000)).benchmark()


def test_torch_compile(kernopt):
    backend = "inductor" if kernopt.device.type == "cuda" else "aot_eager"
    compiled = torch.compile(lambda x: x + x, backend=backend, fullgraph=True)
    doubling(kernopt, compiled).benchmark()


@gpu
def test_torch_compile_with_cuda_graphs(kernopt):
    class Model(torch.nn.Linear):
        def forward(self, x):
            return (x * self.bias).sum(0, keepdim=True)

    model = Model(1, 100).cuda().requires_grad_(False)
    compiled = torch.compile(model, mode="reduce-overhead")
    kernopt.case(compiled, model, inputs=lambda: normal(30, 100)).benchmark()
