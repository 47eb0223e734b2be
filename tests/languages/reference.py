"""Each candidate here doubles a vector. The line to which its profile must lead ends in HERE."""

import torch


def generate_input(size):
    return torch.randn(size, device="cuda")


def ref_kernel(data):
    return data * 2
