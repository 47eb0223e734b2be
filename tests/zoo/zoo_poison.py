import numpy as np
import torch
import triton
import triton.language as tl
from parts import (
    BLOCK,
    add_up,
    double,
    doubling,
    doubling_into,
    faulty,
    launch,
    normal,
    offsets_of,
    scale,
    summing,
)


@triton.jit
def running_max(x, most, n, BLOCK: tl.constexpr):
    at = offsets_of(BLOCK)
    tl.atomic_max(most, tl.max(tl.load(x + at, at < n, 0)))


@triton.jit
def stores_only_positives(x, y, n, BLOCK: tl.constexpr):
    at = offsets_of(BLOCK)
    values = tl.load(x + at, at < n)
    tl.store(y + at, values, (at < n) & (values > 0))


def whole_blocks(x, y):
    return launch(scale, x, y, 2.0, n=len(x) // BLOCK * BLOCK)


def total_into(kernopt, candidate, reference):
    def inputs():
        return torch.rand(1000, device="cuda"), torch.zeros((), device="cuda")

    return kernopt.case(candidate, reference, inputs=inputs)


@faulty("poison", "232 elements of output are never written")
def test_a_grid_that_rounds_down(kernopt):
    doubling(kernopt, lambda x: whole_blocks(x, torch.empty_like(x))).check()


@faulty("poison", "1,000 elements of output are never written")
def test_an_output_that_inherits_the_last_answer(kernopt):
    def candidate(x):
        double(x)
        return torch.empty_like(x)

    doubling(kernopt, candidate).check()


@faulty("poison", "232 elements of output are never written")
def test_a_given_buffer_that_already_holds_the_answer(kernopt):
    def inputs():
        x = normal(1000)
        return x, 2 * x

    kernopt.case(whole_blocks, lambda x, y: torch.mul(x, 2, out=y), inputs=inputs).check()


@faulty("poison", "holds zeros")
def test_a_sum_into_memory_that_was_not_cleared(kernopt):
    summing(kernopt, lambda x: launch(add_up, x, x.new_empty(()))).check()


@faulty("poison", "holds zeros*in_place")
def test_a_sum_into_a_buffer_that_happens_to_be_zero(kernopt):
    total_into(kernopt, lambda x, t: launch(add_up, x, t), lambda x, t: x.sum()).check()


@faulty("poison", "holds zeros")
def test_zeros_that_are_left_to_the_allocator(kernopt):
    def candidate(x):
        return launch(stores_only_positives, x, torch.empty_like(x))

    kernopt.case(candidate, torch.relu, inputs=lambda: normal(1000)).check()


@faulty("poison", "holds zeros")
def test_an_integer_max_that_starts_from_anything(kernopt):
    def inputs():
        return torch.randint(10**6, (1000,), dtype=torch.int32, device="cuda")

    kernopt.case(
        lambda x: launch(running_max, x, x.new_empty(())), torch.max, inputs=inputs
    ).check()


@faulty("poison", "holds zeros")
def test_a_workspace_whose_tail_is_summed_too(kernopt):
    def candidate(x):
        return launch(scale, x, x.new_empty(len(x) + 24), 1.0).sum()

    summing(kernopt, candidate).check()


@faulty("poison", "holds zeros")
def test_flags_that_are_only_ever_set(kernopt):
    def candidate(x):
        return torch.empty_like(x, dtype=torch.bool).masked_fill_(x > 0, True)

    kernopt.case(candidate, lambda x: x > 0, inputs=lambda: normal(100)).check()


def test_atomics_into_a_cleared_output(kernopt):
    summing(kernopt, lambda x: launch(add_up, x, x.new_zeros(()))).check()


def test_a_given_buffer_that_is_cleared_first(kernopt):
    total_into(kernopt, lambda x, t: launch(add_up, x, t.zero_()), lambda x, t: x.sum()).check()


def test_a_buffer_that_the_reference_adds_to_as_well(kernopt):
    total_into(kernopt, lambda x, t: launch(add_up, x, t), lambda x, t: t.add_(x.sum())).check()


def test_a_buffer_that_is_declared_as_read_and_written(kernopt):
    case = total_into(kernopt, lambda x, t: launch(add_up, x, t), lambda x, t: x.sum())
    case.check(in_place="t")
    case.benchmark()


def test_a_given_buffer_that_is_not_used(kernopt):
    doubling_into(kernopt, lambda x, y: double(x)).check()


def test_a_tail_that_does_not_matter(kernopt):
    case = doubling(kernopt, lambda x: whole_blocks(x, torch.empty_like(x)))
    case.check(dont_care=np.s_[768:])


def test_a_region_of_an_expanded_result(kernopt):
    case = kernopt.case(
        lambda x: x.expand(3, 9), lambda x: x.repeat(3, 1), inputs=lambda: normal(9)
    )
    case.check(dont_care=np.s_[1:])


def test_a_region_that_depends_on_the_inputs(kernopt):
    def candidate(x):
        return {"kept": launch(stores_only_positives, x, torch.empty_like(x)), "size": len(x)}

    case = kernopt.case(candidate, lambda x: {"kept": x, "size": 300}, inputs=lambda: normal(300))
    case.check(dont_care=lambda x: {"output['kept']": x <= 0})


def test_a_workspace_that_is_larger_than_it_needs_to_be(kernopt):
    doubling(kernopt, lambda x: double(x, x.new_empty(4096))[: len(x)].clone()).check()


def test_a_reference_that_fills_only_part_of_a_buffer(kernopt):
    def reference(x, y):
        y[:768] = 2 * x[:768]
        return y

    def inputs():
        return normal(1000), torch.zeros(1000, device="cuda")

    kernopt.case(whole_blocks, reference, inputs=inputs).check()


def test_counters_that_the_problem_clears(kernopt):
    def candidate(x, counter):
        return double(x) * (counter.add_(1) == 1)

    def inputs():
        return normal(100), torch.zeros((), dtype=torch.int32, device="cuda")

    kernopt.case(candidate, lambda x, counter: 2 * x, inputs=inputs).check()
