import torch
import triton.language as tl
from parts import double, doubling, faulty, gpu, launch, multiply, normal, remarked, scale

K = 1024


def product(precision="ieee", kept_as=tl.float32):
    def candidate(a, b):
        c = a.new_empty(32, 32)
        multiply[(1,)](a, b, c, K, precision, kept_as)
        return c

    return candidate


def multiplying(kernopt, candidate, dtype=torch.float32, reference=torch.matmul, **tolerance):
    def inputs():
        return normal(32, K, dtype=dtype), normal(K, 32, dtype=dtype)

    return kernopt.case(candidate, reference, inputs=inputs, **tolerance)


def in_float64(a, b):
    return (a.double() @ b.double()).to(a.dtype)


def one_term_at_a_time(a, b):
    c = a.new_zeros(32, 32)
    for k in range(K):
        c += a[:, k, None] * b[k]
    return c


def attention(q, k, v, rounds=False):
    scores = (q.float() @ k.float().T / 8).masked_fill(q.new_ones(256, 256).triu(1) > 0, -1e9)
    shares = scores.softmax(-1)
    return ((shares.to(q.dtype).float() if rounds else shares) @ v.float()).to(q.dtype)


@gpu
@faulty(None, "looks like TF32")
def test_the_default_of_tl_dot(kernopt):
    multiplying(kernopt, product("tf32")).check()


@gpu
@faulty(None, "looks like TF32*the candidate alone runs with float32_matmul_precision=high")
def test_tf32_is_switched_on_for_both_sides(kernopt):
    def candidate(a, b):
        torch.backends.cuda.matmul.allow_tf32 = True
        return a @ b

    kernopt.case(candidate, torch.matmul, inputs=lambda: (normal(256, K), normal(K, 256))).check()


@faulty(None, "from the reference's own error against float64*looks like TF32 or float16")
def test_float32_by_way_of_float16(kernopt):
    multiplying(kernopt, lambda a, b: product()(a.half().float(), b.half().float())).check()


@faulty(None, "looks like bfloat16*the candidate alone runs with *autocast")
def test_autocast_is_left_on_for_the_reference(kernopt):
    def candidate(a, b):
        torch.set_autocast_dtype(a.device.type, torch.bfloat16)
        torch.set_autocast_enabled(a.device.type, True)
        return (a @ b).float()

    multiplying(kernopt, candidate, reference=lambda a, b: (a @ b).float()).check()


@faulty(None, "looks like bfloat16")
def test_float32_by_way_of_bfloat16(kernopt):
    doubling(kernopt, lambda x: double(x.bfloat16().float())).check()


@faulty(None, "looks like float32")
def test_float64_by_way_of_float32(kernopt):
    def inputs():
        return torch.randn(1000, dtype=torch.float64, device="cuda")

    kernopt.case(lambda x: double(x.float()).double(), lambda x: 2 * x, inputs=inputs).check()


@faulty(None, "looks like a sum kept in half precision")
def test_a_long_sum_in_float16(kernopt):
    multiplying(kernopt, one_term_at_a_time, torch.half).check()


@faulty(None, "elements differ")
def test_one_percent_off_on_tiny_values(kernopt):
    def candidate(x):
        return launch(scale, x, torch.empty_like(x), 1.01e-6)

    kernopt.case(candidate, lambda x: 1e-6 * x, inputs=lambda: normal(1000)).check()


@faulty(None, "elements differ")
def test_one_percent_off_beside_masked_scores(kernopt):
    def masked(x, factor=2.0):
        return torch.where(x > 1.5, factor * x, -1e9)

    kernopt.case(lambda x: masked(x, 2.02), masked, inputs=lambda: normal(1000)).check()


@faulty(None, "the candidate is closer to float64 than the reference is")
def test_the_exact_answer_misses_a_declared_tolerance(kernopt):
    multiplying(kernopt, in_float64, reference=one_term_at_a_time, atol=1e-6, rtol=0).check()


@faulty(None, "elements differ")
def test_fp8_with_a_scale_that_is_15_percent_off(kernopt):
    def quantised(x, scale=1.0):
        return (x * scale).to(torch.float8_e4m3fn)

    kernopt.case(lambda x: quantised(x, 1.15), quantised, inputs=lambda: normal(1000)).check()


def test_int8_within_one_declared_step(kernopt):
    def reference(x):
        return (20 * x).round().to(torch.int8)

    kernopt.case(lambda x: (20 * x).to(torch.int8), reference, inputs=lambda: normal(99)).check(
        atol=1
    )


def test_more_accuracy_than_the_reference(kernopt):
    def variance(x):
        return x.square().mean(1) - x.mean(1).square()

    def candidate(x):
        return x.double().var(1, correction=0).float()

    kernopt.case(candidate, variance, inputs=lambda: normal(64, 500) + 30).check()
    kernopt.case(candidate, variance, inputs=lambda: normal(64, 500) + 500).check()


def test_float32_in_tl_dot(kernopt):
    multiplying(kernopt, product()).check()


def test_the_plainest_order_of_summing(kernopt):
    multiplying(kernopt, one_term_at_a_time, reference=in_float64).check()


def test_float16_with_a_float32_sum(kernopt):
    multiplying(kernopt, product(), torch.half).check()


@gpu
@remarked("WEAK CHECK: output meets the declared tolerance, but it is biased")
def test_lower_precision_that_the_tolerance_allows(kernopt):
    multiplying(kernopt, product("tf32"), atol=0.5, rtol=1e-2).check()


def test_attention_that_rounds_its_probabilities(kernopt):
    for dtype in (torch.half, torch.bfloat16):
        inputs = [normal(256, 64, dtype=dtype) for _ in "qkv"]
        kernopt.case(lambda *x: attention(*x, True), attention, inputs=inputs.copy).check()


def test_a_running_sum_that_crosses_zero(kernopt):
    def in_blocks(x):
        inner = x.view(-1, 100).cumsum(1)
        return (inner + (inner[:, -1].cumsum(0) - inner[:, -1])[:, None]).flatten()

    kernopt.case(in_blocks, lambda x: x.cumsum(0), inputs=lambda: normal(100_000)).check()


def test_a_model_as_the_reference(kernopt):
    layer = torch.nn.Linear(K, 32, bias=False).cuda().half().requires_grad_(False)

    def candidate(x):
        return product()(x, layer.weight.T.contiguous())

    kernopt.case(candidate, layer, inputs=lambda: normal(32, K, dtype=torch.half)).check()
    assert layer.weight.dtype == torch.half


@gpu
def test_cudnn_is_kept_from_tf32(kernopt):
    def exact(image, weight):
        return torch.conv2d(image.double(), weight.double()).float()

    def inputs():
        return normal(8, 64, 32, 32), normal(64, 64, 3, 3)

    kernopt.case(exact, torch.conv2d, inputs=inputs, atol=1e-3, rtol=1e-4).check()


@remarked("the candidate alone runs with float32_matmul_precision=high")
def test_a_flag_of_its_own_that_does_no_harm(kernopt):
    def candidate(x):
        torch.set_float32_matmul_precision("high")
        return 2 * x

    def reference(x):
        assert torch.get_float32_matmul_precision() == "highest"
        return x + x

    kernopt.case(candidate, reference, inputs=lambda: normal(100)).benchmark()
    assert torch.get_float32_matmul_precision() == "highest"
