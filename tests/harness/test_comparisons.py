"""The comparisons that ship for `compare=`, called as functions on seeded results."""

import pytest
import torch
import torch.nn.functional as F

from pytest_kernopt import SetupError, compare

FP8 = torch.float8_e4m3fn


@pytest.fixture(autouse=True)
def seeded():
    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        yield


def with_other_ties(scores, k, dim):
    values, indices = scores.flip(dim).sort(dim=dim, descending=True, stable=True)
    return values.narrow(dim, 0, k), scores.shape[dim] - 1 - indices.narrow(dim, 0, k)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int32], ids=str)
@pytest.mark.parametrize(("dim", "k"), [(-1, 3), (0, 1), (1, 9)])
def test_any_ties_pass_and_any_other_score_fails(dtype, dim, k):
    for _ in range(5):
        scores = torch.randint(5, (7, 9, 11)).to(dtype)
        actual, expected = with_other_ties(scores, k, dim), tuple(scores.topk(k, dim))
        assert not torch.equal(actual[1], expected[1])
        compare.ties(dim)(actual, expected, scores)
        compare.ties(dim)(actual[1], expected[1], scores=scores)
        worst = scores.sort(dim).indices.narrow(dim, 0, k)
        with pytest.raises(AssertionError, match="the scores at"):
            compare.ties(dim)((actual[0], worst), expected, scores)
        with pytest.raises(AssertionError, match=r"output\[0\]"):
            compare.ties(dim)((actual[0] + 1, actual[1]), expected, scores)


def test_an_argmax_along_an_axis_or_over_all():
    scores = torch.tensor([[3.0, 1, 3], [0, 3, 3]])
    compare.ties()(torch.tensor([2, 2]), scores.argmax(-1), scores)
    compare.ties(None)(torch.tensor(4), scores.argmax(), scores)
    with pytest.raises(AssertionError):
        compare.ties(None)(torch.tensor(3), scores.argmax(), scores)


@pytest.mark.parametrize(("indices", "words"), [([0, 0], "twice"), ([0, 4], "4"), ([-1, 0], "-1")])
def test_an_index_that_is_not_valid(indices, words):
    with pytest.raises(AssertionError, match=words):
        compare.ties()(torch.tensor(indices), torch.tensor([0, 1]), torch.ones(4))


def test_order_and_computed_scores():
    x = torch.randn(16, 50)
    expected = tuple(x.abs().topk(5))
    backward = tuple(part.flip(-1) for part in expected)
    compare.ties(scores=torch.abs, ordered=False)(backward, expected, x)
    with pytest.raises(AssertionError):
        compare.ties(scores=torch.abs)(backward, expected, x)
    with pytest.raises(SetupError, match="scores="):
        compare.ties()(expected, expected, x.T)


def quantise(x, dtype, rounding=torch.round, block=32):
    top = 448 if dtype == FP8 else 127
    scales = x.unflatten(1, (-1, block)).abs().amax(-1) / top
    steps = (x / scales.repeat_interleave(block, 1)).clamp(-top, top)
    return (steps if dtype == FP8 else rounding(steps)).to(dtype), scales


@pytest.mark.parametrize("dtype", [torch.int8, FP8], ids=str)
def test_codes_of_inputs_that_were_rounded_pass(dtype):
    for size in (1, 4, 64):
        x = torch.randn(size, 256)
        actual, expected = quantise(x.bfloat16().float(), dtype), quantise(x, dtype)
        compare.quantised()(actual, expected)
        compare.quantised()(actual[::-1], expected[::-1])


def test_codes_and_scales_that_are_wrong():
    x = torch.randn(16, 256)
    codes, scales = expected = quantise(x, torch.int8)
    one_code = codes.clone()
    one_code[3, 7] = -codes[3, 7].sign() * 5
    for actual, words in [
        (quantise(x, torch.int8, torch.trunc), "nearer to zero"),
        (quantise(x, torch.int8, torch.floor), "lower"),
        ((codes, scales * 1.02), r"output\[1\]"),
        ((codes, scales * 1.015), "further out|off by"),
        (
            (
                (x / scales.repeat_interleave(32, 1) / 2).round().mul(2).clamp(-127, 127).char(),
                scales,
            ),
            "a bit were lost",
        ),
        ((one_code, scales), r"at \[3, 7\]"),
    ]:
        with pytest.raises(AssertionError, match=words):
            compare.quantised()(actual, expected)
    fp8, _ = quantise(x, FP8)
    with_nan = fp8.float().where(fp8.float() != 448, torch.nan).to(FP8)
    with pytest.raises(AssertionError, match="more than a step"):
        compare.quantised()(with_nan, fp8)


def test_fp4_with_scales_of_one_byte():
    def packed(codes):
        return (codes[:, ::2] | codes[:, 1::2] << 4).view(torch.float4_e2m1fn_x2)

    codes, scales = torch.randint(1, 7, (8, 64), dtype=torch.uint8), torch.full((8, 2), 127).byte()
    other, tipped = codes.clone(), scales.clone()
    other[0, 0] += 1
    # These codes stand for half as much as the reference's, to within a step.
    other[5, 32:] = torch.tensor([0, 1, 1, 2, 2, 3, 4], dtype=torch.uint8)[codes[5, 32:].long()]
    expected = packed(codes), scales
    with pytest.raises(AssertionError, match="more than a step"):
        compare.quantised()((packed(other), scales), expected)
    tipped[5, 1] += 1
    compare.quantised()((packed(other), tipped), expected)
    with pytest.raises(AssertionError, match="more than a step"):
        compare.quantised()((packed(codes), tipped), expected)
    with pytest.raises(AssertionError, match="16 of 16 scales"):
        compare.quantised()((packed(codes), scales + 1), expected)


def test_a_share_of_matching_elements():
    expected = torch.randn(1000)
    actual = torch.cat([expected[:990], expected[990:] + 1])
    compare.matching(0.99)(actual, expected)
    compare.matching(1, atol=1.1)(actual, expected)
    with pytest.raises(AssertionError, match="10 of 1,000"):
        compare.matching(0.991)(actual, expected)
    with pytest.raises(AssertionError, match="NaN"):
        compare.matching(0.5)(actual.index_fill(0, torch.tensor(0), torch.nan), expected)


RANDOM = {
    "dropout": lambda x: F.dropout(x, 0.1),
    "dropout in bfloat16": lambda x: F.dropout(x.bfloat16(), 0.5),
    "dropout and a residual": lambda x: x + F.dropout(x.tanh(), 0.2),
    "dropout before a norm": lambda x: F.layer_norm(x.cos() + F.dropout(x, 0.1), (64,)),
    "dropout before a product": lambda x: F.dropout(x.softmax(-1), 0.1) @ x.new_ones(64, 64).tril(),
    "dropout with its mask": lambda x: torch.native_dropout(x, 0.2, True),
    "noise": lambda x: x + torch.randn_like(x),
    "a mask": lambda x: torch.rand_like(x) < 0.9,
    "tokens": lambda x: torch.multinomial((2 * x).softmax(-1), 1),
}


@pytest.mark.parametrize("name", RANDOM)
def test_two_draws_of_one_distribution_pass(name):
    for rows in (1 if "before" not in name else 8, 10, 30, 300) * 3:
        x = torch.randn(rows, 64)
        compare.distribution()(RANDOM[name](x), RANDOM[name](x), x)


@pytest.mark.parametrize(
    ("name", "wrong"),
    [
        ("dropout", lambda x: F.dropout(x, 0.1) * 0.99),
        ("dropout", lambda x: F.dropout(x, 0.15) * 0.85 / 0.9),
        ("dropout", lambda x: F.dropout(x, 0.1).flip(0)),
        ("dropout", lambda x: x / 0.9),
        ("dropout", lambda x: x * F.dropout(torch.ones(64), 0.1)),
        ("dropout", lambda x: F.dropout(x, 0.1) * (torch.arange(64) < 63)),
        (
            "dropout",
            lambda x: F.dropout(x, 0.1).index_put((torch.tensor(0),) * 2, torch.tensor(1e30)),
        ),
        ("dropout with its mask", lambda x: (F.dropout(x, 0.2), torch.rand_like(x) > 0.2)),
        ("tokens", lambda x: RANDOM["tokens"](x).index_fill(0, torch.tensor(5), 64)),
        ("noise", lambda x: x + 1.3 * torch.randn_like(x)),
        ("tokens", lambda x: torch.multinomial(x.softmax(-1), 1)),
        ("tokens", lambda x: x.argmax(-1, keepdim=True)),
    ],
)
def test_another_distribution_fails(name, wrong):
    x = torch.randn(1000, 64)
    with pytest.raises(AssertionError, match="not distributed"):
        compare.distribution()(wrong(x), RANDOM[name](x), x)


def test_elements_that_share_their_draws():
    x = torch.randn(4, 16, 32, 32)
    for _ in range(5):
        compare.distribution(draws=64)(F.dropout2d(x), F.dropout2d(x), x)


@pytest.mark.parametrize(
    "make",
    [
        lambda: compare.matching(99),
        lambda: compare.distribution(draws=0),
        lambda: compare.ties("x"),
    ],
)
def test_a_bad_argument_is_named(make):
    with pytest.raises(SetupError, match=r"^(share|draws|dim) is"):
        make()
