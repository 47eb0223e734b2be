"""Llama's RMSNorm in Triton, as a candidate for the problem that is captured from train.py."""

import torch
import triton
import triton.language as tl

ROWS = 32


@triton.jit
def normalise(x, weight, y, scales, columns, epsilon, BLOCK: tl.constexpr):
    row, at = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    values = tl.load(x + row * columns + at, at < columns, 0.0).to(tl.float32)
    scale = tl.rsqrt(tl.sum(values * values) / columns + epsilon)
    tl.store(scales + row, scale)
    weights = tl.load(weight + at, at < columns, 0.0)
    tl.store(y + row * columns + at, values * scale * weights, at < columns)


@triton.jit
def differentiate(
    x, weight, scales, dy, dx, shares, rows, columns, ROWS: tl.constexpr, BLOCK: tl.constexpr
):
    program, at = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    weights = tl.load(weight + at, at < columns, 0.0).to(tl.float32)
    share = tl.zeros((BLOCK,), tl.float32)
    for row in range(program * ROWS, tl.minimum(rows, program * ROWS + ROWS)):
        scale, own = tl.load(scales + row), row * columns + at
        normalised = tl.load(x + own, at < columns, 0.0).to(tl.float32) * scale
        incoming = tl.load(dy + own, at < columns, 0.0).to(tl.float32)
        share += incoming * normalised
        along = tl.sum(incoming * weights * normalised) / columns
        tl.store(dx + own, (incoming * weights - along * normalised) * scale, at < columns)
    tl.store(shares + program * columns + at, share, at < columns)


class Normalise(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight, epsilon):
        x, columns = x.contiguous(), len(weight)
        y, scales = torch.empty_like(x), x.new_empty(x.numel() // columns, dtype=torch.float32)
        block = triton.next_power_of_2(columns)
        normalise[(len(scales),)](x, weight, y, scales, columns, epsilon, block)
        ctx.save_for_backward(x, weight, scales)
        return y

    @staticmethod
    def backward(ctx, dy):
        x, weight, scales = ctx.saved_tensors
        rows, columns = len(scales), len(weight)
        dx, shares = torch.empty_like(x), scales.new_empty(triton.cdiv(rows, ROWS), columns)
        tensors, block = (x, weight, scales, dy.contiguous(), dx), triton.next_power_of_2(columns)
        differentiate[(len(shares),)](*tensors, shares, rows, columns, ROWS, block)
        return dx, shares.sum(0).to(weight.dtype), None


class LlamaRMSNorm(torch.nn.Module):
    def forward(self, hidden_states):
        return Normalise.apply(hidden_states, self.weight, self.variance_epsilon)
