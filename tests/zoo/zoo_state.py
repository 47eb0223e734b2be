import itertools
import time

import torch
import triton
import triton.language as tl
from parts import (
    BLOCK,
    add_up,
    double,
    doubling,
    faulty,
    gpu,
    launch,
    normal,
    offsets_of,
    remarked,
    scale,
    summing,
)

WARPS = [triton.Config({}, num_warps=warps) for warps in (2, 4)]


@triton.jit
def double_rows(x, y, stride, step, WIDE: tl.constexpr):
    row, columns = tl.program_id(0), tl.arange(0, 8)
    row = row.to(tl.int64) if WIDE else row
    tl.store(y + row * 8 + columns, 2 * tl.load(x + row * stride + columns * step))


@triton.jit
def last_writer_wins(x, total, n, BLOCK: tl.constexpr):
    at = offsets_of(BLOCK)
    tl.store(total, tl.load(total) + tl.sum(tl.load(x + at, at < n, 0.0)))


def remembering(key):
    results = {}

    def candidate(x):
        if key(x) not in results:
            results[key(x)] = double(x)
        return results[key(x)].clone()

    return candidate


def tuned_sum(**options):
    kernel = triton.autotune(WARPS, key=["n"], **options)(add_up)
    return lambda x: launch(kernel, x, x.new_zeros(()))


def in_configurations(*blocks):
    """The first wins the tuning, and the grid is made for it."""
    scores = itertools.count()
    configs = [triton.Config({"BLOCK": block}) for block in blocks]
    kernel = triton.autotune(configs, key=[], do_bench=lambda *_, **__: [next(scores)] * 3)(scale)

    def candidate(x):
        y = torch.zeros_like(x)
        kernel[(triton.cdiv(len(x), BLOCK),)](x, y, len(x), 2.0)
        return y

    return candidate


def by_rows(kernopt, strides, wide=True):
    def candidate(x):
        y = x.new_empty(x.shape)
        double_rows[(len(x),)](x, y, *strides(x), wide)
        return y

    return kernopt.case(candidate, lambda x: 2 * x, inputs=lambda: normal(5, 8, dtype=torch.half))


@faulty("state", "first call is wrong*reset_to_zero")
def test_tuning_adds_to_the_output(kernopt):
    summing(kernopt, tuned_sum()).check()


@faulty("state", "new values at the same addresses*result of earlier inputs")
def test_a_cache_by_address(kernopt):
    doubling(kernopt, remembering(torch.Tensor.data_ptr)).check()


@faulty("state", "result of earlier inputs")
def test_a_cache_by_shape(kernopt):
    doubling(kernopt, remembering(lambda x: x.shape)).check()


@faulty("state", "result of earlier inputs")
def test_a_cache_by_identity(kernopt):
    doubling(kernopt, remembering(id)).check()


@faulty("state", "result of earlier inputs")
def test_a_cache_where_the_inputs_ignore_the_seed(kernopt):
    x = normal(1000)
    kernopt.case(remembering(lambda x: x.shape), lambda x: 2 * x, inputs=lambda: x).check()


@faulty("state", "result of earlier inputs")
def test_a_cache_where_only_an_unread_buffer_differs(kernopt):
    x, cached = normal(1000), remembering(lambda x: x.shape)
    kernopt.case(lambda x, y: cached(x), lambda x, y: 2 * x, inputs=lambda: (x, normal(9))).check()


@faulty("state", "inputs at new addresses")
def test_the_first_input_is_kept(kernopt):
    kept = {}
    doubling(kernopt, lambda x: double(kept.setdefault("x", x))).check()


@faulty("state", "right at first, and wrong on its second call")
def test_a_total_that_is_never_reset(kernopt):
    total = torch.zeros((), device="cuda")
    summing(kernopt, lambda x: launch(add_up, x, total).clone()).check()


@faulty("state", "only sometimes wrong")
def test_every_seventh_call(kernopt):
    calls = itertools.count(1)
    doubling(kernopt, lambda x: 2 * x + (next(calls) % 7 == 0), n=64).benchmark()


@faulty("state", "right at first, and wrong on new values")
def test_a_scale_that_is_measured_once(kernopt):
    kept = {}

    def candidate(x):
        return launch(scale, x, torch.empty_like(x), kept.setdefault("by", 1 / float(x.max())))

    kernopt.case(candidate, lambda x: x / x.max(), inputs=lambda: normal(1000)).check()


@faulty("state", "fails on its second call: IndexError")
def test_an_error_on_the_second_call(kernopt):
    once = [2.0]
    doubling(kernopt, lambda x: x * once.pop()).check()


@gpu
@faulty(None, "1 of 1 elements differ")
def test_a_sum_with_no_atomics(kernopt):
    summing(kernopt, lambda x: launch(last_writer_wins, x, x.new_zeros(())), n=1 << 20).check()


@faulty("configs", "configured as BLOCK: 128")
def test_a_configuration_that_lost_the_tuning(kernopt):
    doubling(kernopt, in_configurations(BLOCK, BLOCK // 2)).check(on="configs")


@faulty("strided", "x has gaps between its elements")
def test_strides_are_assumed(kernopt):
    by_rows(kernopt, lambda x: (8, 1)).check(on="strided")


@faulty("offset", "x starts one element into its memory")
def test_the_offset_is_lost(kernopt):
    doubling(kernopt, lambda x: double(x.as_strided(x.shape, x.stride(), 0))).check(on="offset")


@faulty("huge-stride", "x spans more than 2")
def test_offsets_in_32_bits(kernopt):
    by_rows(kernopt, torch.Tensor.stride, wide=False).check(on="huge-stride")


@faulty("ragged", "a size of 511 in place of 512")
def test_only_whole_blocks(kernopt):
    def candidate(x):
        return launch(scale, x, torch.empty_like(x), 2.0, n=len(x) // BLOCK * BLOCK)

    doubling(kernopt, candidate, n=512).check(on="ragged")


def test_tuning_with_reset_to_zero(kernopt):
    summing(kernopt, tuned_sum(reset_to_zero=["total"])).check()


def test_a_kept_workspace(kernopt):
    kept = {}

    def candidate(x):
        if len(x) not in kept:
            kept[len(x)] = torch.empty_like(x)
        return double(x, kept[len(x)]).clone()

    doubling(kernopt, candidate).benchmark()


def test_a_kept_output(kernopt):
    y = torch.empty(1000, device="cuda")
    doubling(kernopt, lambda x: double(x, y)).benchmark()


def test_a_kept_table_of_constants(kernopt):
    kept = {}

    def candidate(x):
        if not kept:
            kept["twos"] = torch.empty_like(x).fill_(2)
        return x * kept["twos"]

    doubling(kernopt, candidate).benchmark()


def test_a_cache_that_minds_the_version(kernopt):
    kept = []

    def candidate(x):
        if not kept or kept[0] is not x or kept[1] != x._version:
            kept[:] = x, x._version, x.clone()
        return 2 * kept[2]

    doubling(kernopt, candidate).benchmark()


@remarked("non-deterministic")
def test_another_order_of_summing_each_time(kernopt):
    turns = itertools.count()
    kernopt.case(
        lambda x: x.roll(next(turns), 1).sum(1), lambda x: x.sum(1), inputs=lambda: normal(64, 300)
    ).benchmark()


def test_every_configuration_is_right(kernopt):
    doubling(kernopt, in_configurations(BLOCK, 2 * BLOCK)).check(on="configs")


def test_every_layout_is_handled(kernopt):
    by_rows(kernopt, torch.Tensor.stride).check(on=["strided", "offset", "huge-stride"])


def test_ragged_sizes_are_handled(kernopt):
    doubling(kernopt, double, n=512).check(on="ragged")


@remarked("NOT CHECKED: strided, as there is no memory")
def test_memory_runs_out_for_a_strided_input(kernopt):
    def candidate(x):
        return double(x) if x.is_contiguous() else x.new_empty(1 << 50)

    doubling(kernopt, candidate).check(on="strided")


@remarked("NOT CHECKED: strided, as the candidate refuses")
def test_strides_are_refused(kernopt):
    def candidate(x):
        assert x.is_contiguous()
        return double(x)

    doubling(kernopt, candidate).check(on="strided")


def test_sizes_that_change_with_the_seed(kernopt):
    def inputs():
        return normal(int(torch.randint(100, 900, ())))

    kernopt.case(lambda x: x + x, lambda x: 2 * x, inputs=inputs).benchmark()


@remarked("FRAGILE: it is wrong with all negative values")
def test_fixed_inputs_whose_structure_it_relies_on(kernopt):
    shares = normal(100).softmax(0)
    kernopt.case(lambda x: x.clone(), lambda x: x / x.sum(), inputs=lambda: shares).benchmark()


def test_fixed_inputs_whose_structure_it_asserts(kernopt):
    def candidate(x):
        assert x.max() == 1
        return x + x

    x = normal(100).sign()
    kernopt.case(candidate, lambda x: 2 * x, inputs=lambda: x).benchmark()


def test_a_slow_call_that_asserts_the_structure_of_fixed_inputs(kernopt):
    delays_s = [0.3] * 3  # These leave the state check no time for repeats.

    def candidate(x):
        assert x.max() == 1
        time.sleep(delays_s.pop() if delays_s else 0)
        return x + x

    x = normal(100).sign()
    kernopt.case(candidate, lambda x: 2 * x, inputs=lambda: x).benchmark()


def test_fixed_inputs_that_it_takes_only_down_to_a_scale(kernopt):
    def candidate(x):
        if x.max() < 0.2:
            raise ValueError("the values are too small")
        return x + x

    x = normal(100).sign()
    case = kernopt.case(candidate, lambda x: 2 * x, inputs=lambda: x)
    assert case.benchmark().timed


@remarked("NOT CHECKED: state, as with another seed making the inputs failed: IndexError")
def test_inputs_that_can_be_made_only_once(kernopt):
    kernopt.case(torch.neg, torch.neg, inputs=[normal(100)].pop).benchmark()


@remarked("NOT CHECKED: *, as the reference does not repeat")
def test_a_state_that_the_reference_has_too(kernopt):
    def stepping():
        steps = itertools.count()
        return lambda x: x + next(steps)

    kernopt.case(stepping(), stepping(), inputs=lambda: normal(100)).benchmark()


@gpu
def test_a_graph_with_its_own_buffers(kernopt):
    kept = {}

    def candidate(x):
        if not kept:
            kept.update(x=x.clone(), graph=torch.cuda.CUDAGraph())
            double(kept["x"])
            with torch.cuda.graph(kept["graph"]):
                kept["y"] = double(kept["x"])
        kept["x"].copy_(x)
        kept["graph"].replay()
        return kept["y"]

    doubling(kernopt, candidate).benchmark()
