"""The softmax of each row of a float32 matrix."""

import torch


def generate_input(rows, columns):
    return torch.randn(rows, columns, device="cuda")


def ref_kernel(data):
    return torch.softmax(data, 1)
