import cupy
import torch

SOURCE = r"""
extern "C" __global__ void twice(const float* x, float* y) {
    int i = blockIdx.x * 128 + threadIdx.x;
    y[i] = 2 * x[i];  // HERE
}
"""
twice = cupy.RawKernel(SOURCE, "twice")


def custom_kernel(data):
    y = torch.empty_like(data)
    twice((len(data) // 128,), (128,), (data.data_ptr(), y.data_ptr()))
    return y
