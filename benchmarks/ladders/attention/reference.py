"""Attention with no mask, in float16. The length is a multiple of 256."""

import torch

atol = 2e-3
rtol = 1e-2


def generate_input(heads, length, width):
    return tuple(torch.randn(1, heads, length, width, device="cuda").half() for _ in "qkv")


def ref_kernel(data):
    return torch.nn.functional.scaled_dot_product_attention(*data)
