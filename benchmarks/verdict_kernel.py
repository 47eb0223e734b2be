"""A candidate whose work is known to the percent. Half of its shapes stream, and half compute."""

import torch
import triton
import triton.language as tl

MOST_WORK = 102
WORK = 102


@triton.jit
def stream(x, y):
    offsets = tl.program_id(0) * 1024 + tl.arange(0, 1024)
    tl.store(y + offsets, 2 * tl.load(x + offsets))


@triton.jit
def compute(x, y, steps):
    offsets = tl.program_id(0) * 1024 + tl.arange(0, 1024)
    value = tl.load(x + offsets)
    for _ in range(steps):
        for _ in tl.static_range(16):
            value = value * 0.5 + 1
    tl.store(y + offsets, value)


def generate_input(kind: str, scale: int) -> tuple:
    x = torch.rand(1024 * (MOST_WORK * scale if kind == "stream" else 1024), device="cuda")
    return x, torch.zeros_like(x), kind, scale


def custom_kernel(data: tuple) -> torch.Tensor:
    x, y, kind, scale = data
    if kind == "stream":
        stream[(WORK * scale,)](x, y)
    else:
        compute[(1024,)](x, y, WORK * (1 + scale % 3))
    return y
