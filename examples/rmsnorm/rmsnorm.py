"""RMSNorm for training. The backward pass reads each tensor once, and uses no atomics."""

from typing import Any

import torch
import triton
import triton.language as tl

EPSILON = 1e-6
# A row must fit in one program's registers.
MOST_COLUMNS = 16384
PROGRAMS_PER_SM = 2  # tune: 1, 2, 4
BACKWARD_WARPS = 8  # tune: 4, 8, 16
STAGES = 3  # tune: 1, 3


@triton.jit
def normalise(x, weight, y, scales, columns, epsilon, BLOCK: tl.constexpr):
    row = tl.program_id(0).to(tl.int64)
    at = tl.arange(0, BLOCK)
    inside = at < columns
    values = tl.load(x + row * columns + at, inside, 0.0).to(tl.float32)
    weights = tl.load(weight + at, inside, 0.0).to(tl.float32)
    scale = tl.rsqrt(tl.sum(values * values) / columns + epsilon)
    tl.store(scales + row, scale)
    tl.store(y + row * columns + at, values * scale * weights, inside)


@triton.jit
def differentiate(
    x,
    weight,
    scales,
    dy,
    dx,
    partial_sums,
    rows,
    columns,
    BLOCK: tl.constexpr,
    STAGES: tl.constexpr,
):
    """Each program takes every n-th row, and keeps its share of the weight's gradient."""
    program = tl.program_id(0).to(tl.int64)
    at = tl.arange(0, BLOCK)
    inside = at < columns
    weights = tl.load(weight + at, inside, 0.0).to(tl.float32)
    sums = tl.zeros((BLOCK,), tl.float32)
    for row in tl.range(program, rows, tl.num_programs(0), num_stages=STAGES):
        scale = tl.load(scales + row)
        normalised = tl.load(x + row * columns + at, inside, 0.0).to(tl.float32) * scale
        incoming = tl.load(dy + row * columns + at, inside, 0.0).to(tl.float32)
        sums += incoming * normalised
        weighted = incoming * weights
        along = tl.sum(weighted * normalised) / columns
        tl.store(dx + row * columns + at, (weighted - along * normalised) * scale, inside)
    tl.store(partial_sums + program * columns + at, sums, inside)


@triton.jit
def add_up(partial_sums, dweight, programs, columns, PROGRAMS: tl.constexpr, WIDTH: tl.constexpr):
    at = tl.program_id(0) * WIDTH + tl.arange(0, WIDTH)
    program = tl.arange(0, PROGRAMS)[:, None]
    inside = (program < programs) & (at < columns)
    sums = tl.load(partial_sums + program * columns + at, inside, 0.0)
    tl.store(dweight + at, tl.sum(sums, 0), at < columns)


class RmsNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
        x, weight, columns = x.contiguous(), weight.contiguous(), x.shape[-1]
        if columns > MOST_COLUMNS:
            raise ValueError(f"rows of over {MOST_COLUMNS} columns are not supported")
        y, scales = torch.empty_like(x), x.new_empty(x.numel() // columns, dtype=torch.float32)
        block = triton.next_power_of_2(columns)
        normalise[(len(scales),)](x, weight, y, scales, columns, EPSILON, block, num_warps=8)
        ctx.save_for_backward(x, weight, scales)
        return y

    @staticmethod
    def backward(ctx: Any, dy: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        x, weight, scales = ctx.saved_tensors
        rows, columns = len(scales), len(weight)
        on_gpu = x.device.type == "cuda"
        sms = torch.cuda.get_device_properties(x.device).multi_processor_count if on_gpu else 1
        programs = min(rows, PROGRAMS_PER_SM * sms)
        dx, dweight = torch.empty_like(x), torch.empty_like(weight)
        partial_sums = scales.new_empty(programs, columns)
        block = triton.next_power_of_2(columns)
        # Each stage holds a row of both tensors in shared memory, which wide rows would fill.
        stages = STAGES if block * x.itemsize <= 16384 else 1
        tensors = x, weight, scales, dy.contiguous(), dx, partial_sums
        differentiate[(programs,)](*tensors, rows, columns, block, stages, num_warps=BACKWARD_WARPS)
        width = 32 if on_gpu else block
        add_up[(triton.cdiv(columns, width),)](
            partial_sums,
            dweight,
            programs,
            columns,
            triton.next_power_of_2(programs),
            width,
            num_warps=8,
        )
        return dx, dweight


class ModelNew(torch.nn.Module):
    def __init__(self, columns: int) -> None:
        super().__init__()
        self.weight = torch.nn.Parameter((torch.rand(columns) + 0.5).bfloat16())

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return RmsNorm.apply(x, self.weight)
