import torch
from numba import cuda, float32


@cuda.jit
def double(x, y):
    i = cuda.grid(1)
    y[i] = float32(2) * x[i]  # HERE


def custom_kernel(data):
    y = torch.empty_like(data)
    double[len(data) // 128, 128](cuda.as_cuda_array(data), cuda.as_cuda_array(y))
    return y
