"""How often each value of a byte occurs. The number of bytes is a multiple of 16."""

import torch


def buffers(n):
    return {"x": n, "counts": 256}


def reference(x, counts):
    counts.copy_(torch.bincount(x, minlength=256))
