"""The running sums along each row of a float32 matrix."""

import torch


def generate_input(rows, columns):
    # Sums of small whole numbers are exact in any order.
    return torch.randint(-8, 9, (rows, columns), device="cuda").float()


def ref_kernel(data):
    return torch.cumsum(data, 1)
