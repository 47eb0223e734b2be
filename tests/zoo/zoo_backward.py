"""Backward passes. Nearly all are judged with no argument to check()."""

import pytest
import torch
import torch.nn.functional as F
import torch.utils.checkpoint
import triton
import triton.language as tl
from parts import BLOCK, double, faulty, gpu, launch, normal, offsets_of, remarked
from torch.nn.attention import SDPBackend, sdpa_kernel

BF16 = torch.bfloat16


def trained(*shape, dtype=torch.float32):
    return normal(*shape, dtype=dtype).requires_grad_()


def function(forward, backward):
    """An autograd.Function that saves its arguments, and hands them to `backward`."""

    class Function(torch.autograd.Function):
        @staticmethod
        def forward(ctx, *args):
            ctx.save_for_backward(*args)
            return forward(*args)

        @staticmethod
        def backward(ctx, *incoming):
            return backward(ctx, *incoming, *ctx.saved_tensors)

    return Function.apply


def doubling(kernopt, backward, shape=(6, 50)):
    candidate = function(double, lambda ctx, dy, x: backward(dy))
    return kernopt.case(candidate, lambda x: 2 * x, inputs=lambda: trained(*shape))


def norm(x, weight):
    wide = x.float()
    return (wide * torch.rsqrt(wide.square().mean(1, keepdim=True) + 1e-6) * weight).to(x.dtype)


def norming(kernopt, change, dtype=torch.float32, shape=(24, 96), **more):
    """RMSNorm, whose gradients `change` makes from their parts."""

    def backward(ctx, dy, x, weight):
        scale = torch.rsqrt(x.float().square().mean(1, keepdim=True) + 1e-6)
        unit, weighted = x.float() * scale, dy.float() * weight
        along = unit * (unit * weighted).mean(1, keepdim=True)
        return change(ctx, weighted * scale, along * scale, dy.float() * unit)

    def inputs():
        return trained(*shape, dtype=dtype), trained(shape[1], dtype=dtype)

    return kernopt.case(function(norm, backward), norm, inputs=inputs, **more)


def rightly(ctx, direct, along, terms):
    return direct - along, terms.sum(0)


def per_token(kernopt, pick):
    def loss(logits, labels):
        return F.cross_entropy(logits, labels, reduction="none")

    def backward(ctx, dy, logits, labels):
        return (logits.softmax(1) - F.one_hot(labels, 50)) * pick(dy), None

    def inputs():
        return trained(16, 50), torch.randint(50, (16,), device="cuda")

    return kernopt.case(function(loss, backward), loss, inputs=inputs)


@faulty("gradients", "in gradient of x*all of them are zero")
def test_zeros(kernopt):
    doubling(kernopt, torch.zeros_like).check()


@faulty("gradients", "gradient of logits")
def test_the_first_tokens_gradient_for_all(kernopt):
    per_token(kernopt, lambda dy: dy[0]).check()


@faulty("gradients", "gradient of x")
def test_a_loss_that_ignores_its_incoming_gradient(kernopt):
    def loss(x):
        return x.square().sum()

    candidate = function(loss, lambda ctx, dy, x: 2 * x)
    kernopt.case(candidate, loss, inputs=lambda: trained(99)).check()


@faulty("gradients", "gradient of x")
@pytest.mark.parametrize("columns", [512, 65536])
def test_a_missing_term_in_bfloat16(kernopt, columns):
    def change(ctx, direct, along, terms):
        return direct, terms.sum(0)

    norming(kernopt, change, BF16, (2, columns)).check()


@faulty("gradients", "gradient of weight")
def test_a_weights_gradient_without_the_last_row(kernopt):
    def change(ctx, direct, along, terms):
        return direct - along, terms[:-1].sum(0)

    norming(kernopt, change, BF16, (512, 64)).check()


@faulty("gradients", "gradient of weight")
def test_a_weights_gradient_that_is_summed_in_bfloat16(kernopt):
    def change(ctx, direct, along, terms):
        return direct - along, sum(terms.to(BF16))

    norming(kernopt, change, BF16, (512, 64)).check()


@faulty("gradients", "gradient of weight is None")
def test_none_even_with_a_loose_tolerance(kernopt):
    norming(kernopt, lambda ctx, direct, along, terms: (direct - along, None), atol=1e4).check()


@faulty("gradients", "gradient of x")
def test_a_second_output_whose_gradient_is_ignored(kernopt):
    def both(x):
        return 2 * x, x.logsumexp(1)

    candidate = function(both, lambda ctx, dy, dlse, x: 2 * dy)
    kernopt.case(candidate, both, inputs=lambda: trained(6, 50)).check()


@faulty("gradients", "a transposed incoming gradient*contiguous()")
def test_an_incoming_gradient_that_is_taken_to_be_dense(kernopt):
    doubling(kernopt, lambda dy: double(dy, dy.new_empty(dy.shape))).check()


@faulty("gradients", "a sliced incoming gradient")
def test_a_row_stride_that_is_taken_to_be_the_width(kernopt):
    def backward(dy):
        return double(dy if dy.stride(1) == 1 else dy.contiguous(), dy.new_empty(dy.shape))

    doubling(kernopt, backward).check()


@faulty("gradients", "expanded incoming gradient of .sum()")
def test_scaling_an_expanded_gradient_in_place(kernopt):
    doubling(kernopt, lambda dy: dy.mul_(2)).check()


@faulty("gradients", "two forward calls before their backward calls")
def test_a_saved_value_in_a_shared_buffer(kernopt):
    shared = torch.empty(99, device="cuda")

    def forward(x):
        return shared.copy_(x.exp()).clone()

    candidate = function(forward, lambda ctx, dy, x: dy * shared)
    kernopt.case(candidate, torch.exp, inputs=lambda: trained(99)).check()


@faulty("gradients", "only weight requiring grad*gradient of weight is None")
def test_asking_about_the_wrong_input(kernopt):
    def change(ctx, *parts):
        return rightly(ctx, *parts) if ctx.needs_input_grad[0] else (None, None)

    norming(kernopt, change).check()


@faulty("gradients", "gradient of bias")
def test_a_modules_parameter(kernopt):
    class Fused(torch.nn.Linear):
        def forward(self, x):
            def backward(ctx, dy, x, weight, bias):
                return dy @ weight, dy.T @ x, dy.mean(0)

            return function(F.linear, backward)(x, self.weight, self.bias)

    candidate, reference = Fused(16, 32).cuda(), torch.nn.Linear(16, 32).cuda()
    candidate.load_state_dict(reference.state_dict())
    kernopt.case(candidate, reference, inputs=lambda: trained(8, 16)).check()


def library_op(name, factor=None):
    op = torch.library.custom_op(
        f"zoo::{name}",
        lambda x: double(x.contiguous()),
        mutates_args=(),
        schema="(Tensor x) -> Tensor",
    )
    if factor is not None:
        op.register_autograd(lambda ctx, dy: factor * dy)
    return op


@faulty("gradients", "gradient of x")
def test_a_library_op_with_a_wrong_formula(kernopt):
    kernopt.case(library_op("wrong", 1), lambda x: 2 * x, inputs=lambda: trained(99)).check()


@faulty("gradients", "unequal values in weight")
def test_a_weight_of_ones_that_hides_its_absence(kernopt):
    class Scale(torch.nn.RMSNorm):
        def forward(self, x):
            return self.scale(x, self.weight)

    candidate, reference = Scale(50).cuda(), Scale(50).cuda()
    candidate.scale = function(torch.mul, lambda ctx, dy, x, weight: (dy, (dy * x).sum(0)))
    reference.scale = torch.mul
    try:
        kernopt.case(
            candidate.forward, lambda x: reference(x), inputs=lambda: trained(6, 50)
        ).check()
    finally:
        assert (reference.weight == 1).all()


@faulty("gradients", "an incoming gradient of 1")
def test_a_wrong_shortcut_for_a_gradient_of_one(kernopt):
    def loss(x):
        return x.float().square().sum()

    candidate = function(loss, lambda ctx, dy, x: 2.1 * x if dy == 1 else 2 * dy * x.float())
    kernopt.case(candidate, loss, inputs=lambda: trained(99, dtype=BF16)).check()


@faulty("gradients", "expanded incoming gradient")
def test_an_expanded_gradient_where_the_right_result_is_zero(kernopt):
    def backward(ctx, dy, x):
        dy, y = x if 0 in dy.stride() else dy, x.softmax(1)
        return y * (dy - (y * dy).sum(1, keepdim=True))

    def softmax(x):
        return x.softmax(1)

    kernopt.case(function(softmax, backward), softmax, inputs=lambda: trained(6, 50)).check()


@faulty("gradients", "two forward calls")
def test_a_workspace_that_the_forward_call_clears(kernopt):
    total = torch.zeros(99, device="cuda")
    candidate = function(lambda x: 2 * x + total.zero_(), lambda ctx, dy, x: 2 * total.add_(dy))
    kernopt.case(candidate, lambda x: 2 * x, inputs=lambda: trained(99)).check()


@faulty("gradients", "a gradient for output?0? alone")
def test_an_unused_output(kernopt):
    class Both(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: ctx.set_materialize_grads(False) or (2 * x, 3 * x))
        backward = staticmethod(lambda ctx, one, two: 2 * one + 3 * two)

    kernopt.case(Both.apply, lambda x: (2 * x, 3 * x), inputs=lambda: trained(99)).check()


@faulty("timed", "in output")
def test_an_output_that_goes_wrong_when_both_passes_are_timed(kernopt):
    factor = [2]
    candidate = function(lambda x: factor[0] * x, lambda ctx, dy, x: 2 * dy)
    case = kernopt.case(candidate, lambda x: 2 * x, inputs=lambda: trained(99))
    case.check()
    factor[0] = 0
    case.benchmark(mode="both")


@remarked("NOT CHECKED: gradients, as 50 elements of the reference's")
def test_a_reference_whose_gradient_is_nan(kernopt):
    def inputs():
        return normal(6, 50).index_fill_(0, torch.tensor(5, device="cuda"), 0).requires_grad_()

    kernopt.case(lambda x: x.norm(dim=1), lambda x: x.square().sum(1).sqrt(), inputs=inputs).check()


@remarked("NOT CHECKED: gradients, as *derived")
def test_a_backward_that_refuses_odd_sizes(kernopt):
    def backward(dy):
        assert len(dy) % 2 == 0
        return 2 * dy.contiguous()

    candidate = function(lambda x: x + x, lambda ctx, dy, x: backward(dy))
    kernopt.case(candidate, lambda x: 2 * x, inputs=lambda: trained(50)).check(
        on="ragged,gradients"
    )


def test_either_side_of_a_kink_at_zero(kernopt):
    kernopt.case(lambda x: x.clamp(min=0), F.relu, inputs=lambda: trained(64, 64)).check()


def test_a_dense_gradient_for_a_sparse_one(kernopt):
    def inputs():
        return torch.randint(9, (32,), device="cuda"), trained(9, 16)

    kernopt.case(
        F.embedding, lambda at, table: F.embedding(at, table, sparse=True), inputs=inputs
    ).check()


def test_a_check_under_autocast(kernopt):
    with torch.autocast(kernopt.device.type, BF16):
        kernopt.case(F.linear, F.linear, inputs=lambda: (trained(16, 32), trained(32, 32))).check()


@triton.jit
def double_unmasked(x, y, n, BLOCK: tl.constexpr):
    at = offsets_of(BLOCK)
    tl.store(y + at, 2 * tl.load(x + at, at < n))


@faulty("bounds", "in the backward pass*past the end")
def test_a_store_past_the_gradient(kernopt):
    doubling(kernopt, lambda dy: launch(double_unmasked, dy, torch.empty_like(dy))).check()


@faulty("poison", "gradient of weight")
def test_adding_to_a_gradient_that_was_not_cleared(kernopt):
    def change(ctx, direct, along, terms):
        return direct - along, torch.empty_like(terms[0]).add_(terms.sum(0))

    norming(kernopt, change).check()


@faulty("state", "gradient of weight")
def test_a_sum_that_is_kept_between_calls(kernopt):
    total = torch.zeros(96, device="cuda")

    def change(ctx, direct, along, terms):
        return direct - along, total.add_(terms.sum(0)).clone()

    norming(kernopt, change).check()


@faulty("timed", "gradient of x")
@pytest.mark.parametrize("mode", ["backward", "both"])
def test_a_backward_pass_that_goes_wrong_when_timed(kernopt, mode):
    factor = [2]
    candidate = function(lambda x: x + x, lambda ctx, dy, x: factor[0] * dy)
    case = kernopt.case(candidate, lambda x: 2 * x, inputs=lambda: trained(99))
    case.check()
    factor[0] = 3
    case.benchmark(mode=mode)


@gpu
@faulty("streams", "in the backward pass")
def test_a_side_stream_that_the_backward_never_joins(kernopt):
    side = torch.cuda.Stream()

    def backward(dy):
        dy = dy.contiguous()
        dx = torch.empty_like(dy)
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            return double(dy, dx)

    doubling(kernopt, backward).check()


@remarked("FRAGILE: it is wrong with*in the backward pass")
def test_a_backward_pass_that_overflows(kernopt):
    candidate = function(F.softplus, lambda ctx, dy, x: dy * x.exp() / (1 + x.exp()))
    kernopt.case(candidate, lambda x: F.softplus(x), inputs=lambda: trained(99)).check()


@remarked("NOT CHECKED: gradients, as the candidate")
@pytest.mark.parametrize("kind", ["kernel", "function", "op"])
def test_a_forward_call_alone(kernopt, kind):
    class Forward(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: double(x))

    candidate = (
        library_op("bare") if kind == "op" else {"kernel": double, "function": Forward.apply}[kind]
    )
    kernopt.case(candidate, lambda x: 2 * x, inputs=lambda: trained(99)).check(off="state,values")


@remarked("NOT CHECKED: gradients, as the candidate refuses a transposed")
def test_a_backward_that_asserts_a_dense_gradient(kernopt):
    def backward(dy):
        assert dy.is_contiguous()
        return 2 * dy

    doubling(kernopt, backward).check()


def test_a_triton_function(kernopt):
    doubling(kernopt, lambda dy: double(dy.contiguous()), (3, BLOCK + 1)).check()


def test_each_tokens_own_gradient(kernopt):
    per_token(kernopt, lambda dy: dy[:, None]).check()


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, BF16])
def test_a_norm(kernopt, dtype):
    norming(kernopt, rightly, dtype, (512, 64)).check()


def test_only_the_gradients_that_are_needed(kernopt):
    def change(ctx, *parts):
        gradients = zip(rightly(ctx, *parts), ctx.needs_input_grad, strict=True)
        return tuple(gradient if is_needed else None for gradient, is_needed in gradients)

    case = norming(kernopt, change)
    for mode in ("forward", "backward", "both"):
        assert case.benchmark(mode=mode).mode == mode


def test_a_tolerance_that_only_the_output_can_meet(kernopt):
    norming(kernopt, rightly, shape=(512, 64), atol=1e-9, rtol=0).check()


def test_a_library_op(kernopt):
    kernopt.case(library_op("right", 2), lambda x: 2 * x, inputs=lambda: trained(99)).check()


def test_none_for_an_input_that_changes_nothing(kernopt):
    def shifted(x, shift):
        return (x + shift).softmax(1)

    def backward(ctx, dy, x, shift):
        y = x.softmax(1)
        return y * (dy - (y * dy).sum(1, keepdim=True)), None

    candidate = function(lambda x, shift: x.softmax(1), backward)
    kernopt.case(candidate, shifted, inputs=lambda: (trained(40, 50), trained(40, 1))).check()


def test_a_bias_before_a_norm(kernopt):
    class Reordered(torch.nn.Sequential):
        def forward(self, x):
            return super().forward(x.flip(0)).flip(0)

    reference = torch.nn.Sequential(torch.nn.Linear(8, 32), torch.nn.BatchNorm1d(32)).cuda()
    kernopt.case(Reordered(*reference), reference, inputs=lambda: trained(4096, 8)).check()


@remarked("*gradient of x*jumps")
def test_a_kink_that_rounding_tips(kernopt):
    def inputs():
        x, threshold = normal(300), normal(300)
        threshold[7] = x[7]
        return x.requires_grad_(), threshold

    candidate = function(torch.maximum, lambda ctx, dy, x, threshold: (dy * (x > threshold), None))
    kernopt.case(candidate, lambda x, threshold: x.maximum(threshold), inputs=inputs).check()


@pytest.mark.parametrize("dtype", [torch.float32, BF16])
def test_fused_attention(kernopt, dtype):
    def attention(q, k, v):
        return ((q.float() @ k.float().mT / 8).softmax(-1) @ v.float()).to(dtype)

    def inputs():
        return [trained(1, 2, 64, 64, dtype=dtype) for _ in range(3)]

    # cuDNN's backward pass, in torch 2.11, takes the strides of the first gradient that it gets.
    with sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION]):
        kernopt.case(F.scaled_dot_product_attention, attention, inputs=inputs).check()


@faulty("gradients", "last 40 elements of the gradient of x")
def test_a_small_tail_that_is_dropped(kernopt):
    fading = torch.logspace(1, -1, 4000, device="cuda").to(BF16)
    fading[:40] *= 10

    def backward(ctx, dy, x):
        return F.pad((dy * fading)[:-40], (0, 40))

    candidate = function(lambda x: x * fading, backward)
    kernopt.case(candidate, lambda x: x * fading, inputs=lambda: trained(4000, dtype=BF16)).check()


def test_dropout_with_the_same_numbers(kernopt):
    kernopt.case(
        lambda x: 2 * F.dropout(x), lambda x: F.dropout(2 * x), inputs=lambda: trained(999)
    ).check()


def test_padding_that_does_not_matter(kernopt):
    def padded(x):
        return torch.cat([2 * x[:, :40], x[:, 40:]], 1)

    case = kernopt.case(padded, lambda x: 2 * x, inputs=lambda: trained(6, 50))
    case.check(dont_care=(slice(None), slice(40, None)))


def test_weights_that_the_backward_accumulates_itself(kernopt):
    layer = torch.nn.Linear(16, 32).cuda()

    def backward(ctx, dy, x):
        with torch.enable_grad():
            layer(x := x.detach().requires_grad_()).backward(dy)
        return x.grad

    class Tiled(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.weight, self.bias = layer.weight, layer.bias

        def forward(self, x):
            passes_on = function(
                lambda x, *_: layer(x), lambda ctx, dy, x, *_: (backward(ctx, dy, x), None, None)
            )
            return passes_on(x, self.weight, self.bias)

    kernopt.case(Tiled(), layer, inputs=lambda: trained(8, 16)).check()
    assert layer.weight.grad is None


def test_a_checkpoint(kernopt):
    def recomputed(x):
        candidate = function(torch.sin, lambda ctx, dy, x: dy * x.cos())
        return torch.utils.checkpoint.checkpoint(candidate, x, use_reentrant=False)

    kernopt.case(recomputed, torch.sin, inputs=lambda: trained(99)).check()


@remarked("its backward overwrites the incoming gradient")
def test_a_gradient_in_the_incoming_ones_memory(kernopt):
    case = doubling(kernopt, lambda dy: dy.contiguous().mul_(2))
    case.benchmark(mode="backward")


@remarked("its backward overwrites tensors that it saved")
def test_a_gradient_in_a_saved_inputs_memory(kernopt):
    candidate = function(torch.sin, lambda ctx, dy, x: x.data.cos_().mul_(dy))
    kernopt.case(candidate, torch.sin, inputs=lambda: trained(99)).benchmark(mode="both")


@faulty("gradients", "not differentiable*autograd.Function")
def test_a_demand_that_a_forward_call_cannot_meet(kernopt):
    kernopt.case(double, lambda x: 2 * x, inputs=lambda: normal(99)).check(
        on="gradients", off="state,values"
    )


@faulty("gradients", "forward call fails when gradients are wanted")
def test_a_path_for_training_that_is_wrong(kernopt):
    def candidate(x):
        return 2 * x + x.requires_grad

    kernopt.case(candidate, lambda x: 2 * x, inputs=lambda: normal(99)).check(on="gradients")


def test_a_demand_on_results_in_place(kernopt):
    def inputs():
        return normal(99), torch.empty(99, device="cuda")

    def candidate(x, out):
        out.copy_(x + x)

    def reference(x, out):
        out.copy_(2 * x)

    kernopt.case(candidate, reference, inputs=inputs).check(on="gradients")
    kernopt.case(torch.relu_, lambda x: x.clamp_min_(0), inputs=lambda: normal(99)).check(
        on="gradients"
    )


@gpu
def test_a_backward_pass_in_a_graph(kernopt):
    norming(kernopt, rightly).check(on="graph,strided")
