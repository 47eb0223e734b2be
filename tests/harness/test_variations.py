"""What the variations of the `values` check change, and what they must keep."""

import pytest
import torch

from pytest_kernopt.backends.torch.device_asserts import AssertsOnHost
from pytest_kernopt.harness.arguments import Arguments
from pytest_kernopt.harness.checks.values import masks, numbers
from pytest_kernopt.harness.checks.values.variation import Input
from pytest_kernopt.harness.spec import Inputs
from pytest_kernopt.harness.tensors.bits import same_bits, without_repeats


@pytest.fixture(autouse=True)
def seeded():
    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        yield


def varied(*tensors):
    """Return each variation's words, and its tensors."""
    arguments = Arguments(Inputs(tensors), ("a", "b", "c"))
    before = arguments.copy()
    named = enumerate(arguments.tensors.items(), 1)
    inputs = [Input(name, number, without_repeats(tensor)) for number, (name, tensor) in named]
    variations = [
        *numbers.cheap(inputs),
        *masks.at_their_edges(inputs),
        *numbers.further(inputs, is_read=lambda name: True),
    ]
    made = {variation.words: variation.make(arguments).inputs.args for variation in variations}
    assert len(made) == len(variations) == len({variation.key for variation in variations})
    assert not arguments.changed_from(before)
    return made


@pytest.mark.parametrize("dtype", [torch.float64, torch.half, torch.bfloat16, torch.float8_e4m3fn])
@pytest.mark.parametrize("size", [1e-2, 1, 50])
def test_each_changes_something_and_stays_finite_in_its_layout(dtype, size):
    matrix, row = (size * torch.randn(shape) for shape in ((33, 20), (1, 33)))
    originals = matrix.to(dtype).T, row.abs().to(dtype).expand(20, 33)
    made = varied(*originals)
    assert len(made) > 10
    for words, tensors in made.items():
        assert not all(map(same_bits, tensors, originals)), words
        for tensor, original in zip(tensors, originals, strict=True):
            assert (tensor.stride(), tensor.dtype) == (original.stride(), original.dtype)
            assert tensor.float().isfinite().all(), words


def test_structure_is_kept():
    square, half = torch.randn(24, 24), torch.randn(5, 8)
    for words, (lower, symmetric, table) in varied(
        square.tril(), square + square.T, half.repeat(1, 2)
    ).items():
        assert not lower.triu(1).any(), words
        assert torch.equal(symmetric, symmetric.T), words
        assert torch.equal(*table.chunk(2, 1)), words


@pytest.mark.parametrize("fill", [-torch.inf, -1e9])
def test_a_fill_stays_and_is_moved_to_its_edges(fill):
    scores = torch.randn(6, 40).masked_fill(torch.rand(6, 40) < 0.3, fill)
    made = varied(scores)
    (first_half,) = made.pop("the first half of each row masked in a")
    (one_left,) = made.pop("all but one of each row masked in a")
    assert (first_half[:, :20] == fill).all()
    assert (first_half != fill).any(-1).all()
    assert (one_left != fill).sum(-1).tolist() == [1] * 6
    for words, (tensor,) in made.items():
        assert torch.equal(tensor == fill, scores == fill), words


def test_indices_stay_valid():
    for _ in range(10):
        table, lengths = torch.randn(50, 4), torch.randint(2, 9, (5,))
        offsets = torch.cat([lengths.new_zeros(1), lengths.cumsum(0)])
        for words, (_, slots, starts) in varied(table, torch.randperm(50)[:6], offsets).items():
            assert len(slots.unique()) == 6, words
            assert 0 <= slots.min() <= slots.max() < 50, words
            assert starts[[0, -1]].tolist() == [0, lengths.sum()], words
            assert 1 <= starts.diff().min() <= starts.diff().max() <= lengths.max(), words


def test_sizes_that_add_up_and_labels_are_left_alone():
    originals = torch.randn(12, 5), torch.tensor([3, 4, 5]), torch.randint(9, (12,)).float()
    for words, tensors in varied(*originals).items():
        assert all(map(torch.equal, tensors[1:], originals[1:])), words


X, AT, PAST = torch.rand(4, 3), torch.tensor([2, 0]), torch.tensor([4, 0])


@pytest.mark.parametrize(
    ("op", "good", "bad"),
    [
        (lambda at: X[at], AT - 2, PAST),
        (lambda at: X[X[:, 0] > -1][:, at], AT, PAST - 1),
        (lambda at: X.clone().index_put_((at,), X[:2]), AT, PAST),
        (lambda at: X.gather(1, at[None]), AT, AT - 1),
        (lambda at: X.index_add(0, at, X[:2]), AT, PAST),
        (lambda at: torch.nn.functional.embedding(at, X), AT, PAST),
        (lambda at: torch.nn.functional.cross_entropy(X[:2], at), torch.tensor([2, -100]), PAST),
        (lambda p: torch.nn.functional.binary_cross_entropy(p, X), X, -X),
        (lambda p: torch.multinomial(p, 1, replacement=True), X, 0 * X),
        (lambda p: torch.empty(4, 3).bernoulli_(p), X, X + 1),
    ],
)
def test_what_a_gpu_would_assert_is_raised_on_the_host(op, good, bad):
    with AssertsOnHost():
        op(good)
        with pytest.raises(ValueError, match="does not take"):
            op(bad)
