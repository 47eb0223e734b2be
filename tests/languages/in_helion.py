import helion
import helion.language as hl
import torch


@helion.kernel(config=helion.Config(block_sizes=[128], num_warps=4))
def double(x):
    y = torch.empty_like(x)
    for tile in hl.tile(x.size(0)):
        y[tile] = x[tile] * 2  # HERE
    return y


def custom_kernel(data):
    return double(data)
