"""RMSNorm for training, with a program for each row and atomics for the weight's gradient."""

from typing import Any

import torch
import triton
import triton.language as tl


@triton.jit
def load_row(tensor, row, columns, BLOCK: tl.constexpr):
    at = tl.arange(0, BLOCK)
    return tl.load(tensor + row * columns + at, at < columns, 0.0).to(tl.float32)


@triton.jit
def forward_row(x, weight, y, columns, BLOCK: tl.constexpr):
    row, at = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    values = load_row(x, row, columns, BLOCK)
    values *= tl.rsqrt(tl.sum(values * values) / columns + 1e-6)
    tl.store(y + row * columns + at, values * load_row(weight, 0, columns, BLOCK), at < columns)


@triton.jit
def backward_row(x, weight, dy, dx, dweight, columns, BLOCK: tl.constexpr):
    row, at = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    values, incoming = load_row(x, row, columns, BLOCK), load_row(dy, row, columns, BLOCK)
    scale = tl.rsqrt(tl.sum(values * values) / columns + 1e-6)
    values *= scale
    weighted = incoming * load_row(weight, 0, columns, BLOCK)
    along = tl.sum(weighted * values) / columns
    tl.store(dx + row * columns + at, (weighted - along * values) * scale, at < columns)
    tl.atomic_add(dweight + at, incoming * values, at < columns, sem="relaxed")


class RmsNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
        x, columns = x.contiguous(), len(weight)
        y = torch.empty_like(x)
        forward_row[(x.numel() // columns,)](x, weight, y, columns, triton.next_power_of_2(columns))
        ctx.save_for_backward(x, weight)
        return y

    @staticmethod
    def backward(ctx: Any, dy: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        x, weight = ctx.saved_tensors
        dx, dweight = torch.empty_like(x), torch.zeros_like(weight, dtype=torch.float32)
        columns, tensors = len(weight), (x, weight, dy.contiguous(), dx, dweight)
        backward_row[(x.numel() // columns,)](*tensors, columns, triton.next_power_of_2(columns))
        return dx, dweight.to(weight.dtype)


class ModelNew(torch.nn.Module):
    def __init__(self, columns: int) -> None:
        super().__init__()
        self.weight = torch.nn.Parameter((torch.rand(columns) + 0.5).bfloat16())

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return RmsNorm.apply(x, self.weight)
