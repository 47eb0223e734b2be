import torch


@torch.compile  # HERE
def custom_kernel(data):
    return data + data
