"""The product of two float16 matrices."""

import torch


def generate_input(M, N, K):
    return tuple(torch.randn(shape, device="cuda").half() for shape in ((M, K), (K, N)))


def ref_kernel(data):
    return data[0] @ data[1]
