"""The sum of small integers, which is exact in any order. Their number is a multiple of 4."""

import torch


def buffers(n):
    return {"x": torch.randint(-8, 9, (n,), dtype=torch.int32, device="cuda"), "total": 1}


def reference(x, total):
    total.copy_(x.sum(dtype=torch.int32))
