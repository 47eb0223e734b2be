"""Storing a call's values, sharing out a trace's time, and cutting definitions from a script."""

import collections
import json
import math
import random
import threading
import types

import pytest
import torch
from safetensors.torch import save_file

from pytest_kernopt.backends.torch.spans import ProgramTrace, Span
from pytest_kernopt.capture.attribution import attribute
from pytest_kernopt.capture.script import definitions_for
from pytest_kernopt.problems.captured.tensors import TensorMaker, to_store
from pytest_kernopt.problems.captured.values import Decoder, Encoder, NotStorable

CPU = torch.device("cpu")
Pair = collections.namedtuple("Pair", "left right")


def stored_and_made(folder, value, draws=False):
    encoder = Encoder()
    encoded = json.loads(json.dumps(encoder.encode(value, "x")))
    save_file({key: to_store(one) for key, one in encoder.tensors.items()}, folder / "values")
    return Decoder(TensorMaker(folder, "values", ("cpu", CPU), draws, True), CPU).decode(encoded)


def test_any_layout_and_dtype_comes_back(tmp_path):
    rng, dtypes = random.Random(0), [torch.bfloat16, torch.int32, torch.bool, torch.complex64]
    for _ in range(100):
        whole = torch.randn(4, 5, 6).to(rng.choice([*dtypes, torch.float8_e4m3fn]))
        view = whole.permute(rng.sample(range(3), 3))[rng.randrange(5) :, :: rng.randint(1, 2)]
        view = view[..., :1].expand(-1, -1, 3) if rng.random() < 0.3 else view
        made = stored_and_made(tmp_path, view)
        assert (made.dtype, made.stride(), made.tolist()) == (
            view.dtype,
            view.stride(),
            view.tolist(),
        )


def test_other_arguments_come_back(tmp_path):
    plain = [
        None,
        1,
        -math.inf,
        "a",
        (1, [2]),
        {3: {4}},
        slice(1, None),
        Pair(1, 2),
        torch.Size([2]),
    ]
    values = [*plain, torch.float16, CPU, torch.nn.functional.gelu, torch.nn.attention.SDPBackend]
    assert stored_and_made(tmp_path, values) == values
    x = torch.ones(2)
    one, other = stored_and_made(tmp_path, (x, x))
    assert one is other


def test_a_module_comes_back_without_what_cannot_be_stored(tmp_path):
    module = torch.nn.Sequential(torch.nn.Linear(3, 3), torch.nn.Dropout()).eval()
    module.lock = threading.Lock()
    module.register_forward_hook(lambda *_: None)
    made, x = stored_and_made(tmp_path, module), torch.randn(3)
    assert torch.equal(made(x), module(x))
    assert not hasattr(made, "lock")


@pytest.mark.parametrize("value", [lambda: 0, torch.eye(2).to_sparse(), types.SimpleNamespace()])
def test_what_cannot_be_stored_is_named(value):
    with pytest.raises(NotStorable, match=r"^x\.1 is a "):
        Encoder().encode([0, value], "x")


def test_drawing_again_keeps_indices_masks_and_signs(tmp_path):
    kept = {
        "offsets": torch.tensor([0, 3, 9]),
        "allowed": torch.tensor([True, False]),
        "bias": torch.tensor([0.0, -math.inf, 0.5]),
        "padding": torch.tensor([0.0, 1.0, 1.0]),
        "mask": torch.ones(3),
    }
    chances = torch.rand(100)
    made = stored_and_made(tmp_path, kept | {"chances": chances}, draws=True)
    assert all(torch.equal(made[name], kept[name]) for name in kept)
    assert ((made["chances"] > 0) & (made["chances"] < chances)).all()


def span(kind, name, start, end, thread=1, node=-1):
    return Span(kind, name, start, end, end - start, thread, (1, node))


def kernel(name, launched, time_us):
    return Span("kernel", name, launched, launched, time_us)


def test_a_backward_pass_counts_for_its_forward_op_and_modules():
    spans = [
        span("range", "kernopt:model", 0, 100),
        span("op", "aten::view", 1, 2, node=7),
        span("range", "kernopt:norm", 10, 50),
        span("op", "aten::linear", 11, 30, node=7),
        span("op", "aten::mm", 12, 20),
        kernel("gemm", 13, 5),
        kernel("in_triton", 40, 3),
        span("range", "Optimizer.step", 190, 400),
        span("backward", "MmBackward", 200, 250, thread=2, node=7),
        span("op", "aten::mm", 201, 240, thread=2),
        kernel("gemm", 210, 10),
        kernel("copy", 300, 1),
    ]
    random.Random(0).shuffle(spans)
    rows, total = attribute(spans, on_gpu=True)
    times = {key[0]: row.time_us for key, row in rows.items() if row.time_us}
    wanted = {
        "kernopt:model": 18,
        "kernopt:norm": 18,
        "aten::linear": 15,
        "in_triton": 3,
        "copy": 1,
    }
    assert (times, total) == (wanted, 19)
    rows, total = attribute([one for one in spans if one.kind != "kernel"], on_gpu=False)
    assert (rows["kernopt:norm", (), ()].time_us, total) == (90, 150)


def test_fused_attentions_products_count_forward_and_backward():
    q = torch.randn(2, 3, 16, 8, requires_grad=True)
    trace = ProgramTrace(on_gpu=False)
    torch.nn.functional.scaled_dot_product_attention(q, q, q).sum().backward()
    trace.stop()
    flops = [span.flops for span in trace.spans() if "attention" in span.name and span.flops]
    assert flops == [forward := 2 * 3 * 16 * 16 * 8 * 2, 2 * forward]


def test_only_what_a_name_needs_is_taken_from_a_script():
    script = """
from __future__ import annotations
import math, os.path
try:
    from json import loads
except ImportError:
    loads = None
x = exit(1)
FACTOR = 2
def helper(x): return math.sqrt(x) * FACTOR * loads("1")
@staticmethod
def wanted(x: Missing): return helper(x) + OFFSET  # It stays.
exit(2)
if __name__ == "__main__":
    OFFSET = 1
    result = exit(3)
"""
    exec(source := definitions_for(script.encode(), ["wanted"]), names := {})
    assert (names["wanted"](4), "# It stays." in source) == (5, True)
