import ctypes

import torch
from torch.utils.cpp_extension import load_inline

SOURCE = """
__global__ void twice(const float* x, float* y) {
    int i = blockIdx.x * 128 + threadIdx.x;
    y[i] = 2 * x[i];  // HERE
}
extern "C" void launch(const float* x, float* y, int n) { twice<<<n / 128, 128>>>(x, y); }
"""
# Without torch's headers it builds in seconds.
parts = ["#include <cuda_runtime.h>", SOURCE]
built = load_inline("twice", "", parts, is_python_module=False, no_implicit_headers=True)
library = ctypes.CDLL(built)


def custom_kernel(data):
    y = torch.empty_like(data)
    library.launch(ctypes.c_void_p(data.data_ptr()), ctypes.c_void_p(y.data_ptr()), len(data))
    return y
