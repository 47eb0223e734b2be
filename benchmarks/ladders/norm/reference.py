"""Layer norm over the rows of a float16 matrix."""

import torch


def generate_input(rows, columns):
    shapes = (rows, columns), (columns,), (columns,)
    return tuple(torch.randn(shape, device="cuda").half() for shape in shapes)


def ref_kernel(data):
    x, weight, bias = data
    return torch.nn.functional.layer_norm(x, weight.shape, weight, bias)
