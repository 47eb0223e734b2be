import numpy
import torch
from numba import cuda, float32

# numba-cuda 0.30 still needs this name, which NumPy 2.5 has dropped.
vars(numpy).setdefault("row_stack", numpy.vstack)


@cuda.jit
def double(x, y):
    i = cuda.grid(1)
    y[i] = float32(2) * x[i]  # HERE


def custom_kernel(data):
    y = torch.empty_like(data)
    double[len(data) // 128, 128](cuda.as_cuda_array(data), cuda.as_cuda_array(y))
    return y
