// Doubling on the caller's stream. Specimen 1 launches on the default stream, and 2 clears there.

#include <cuda_runtime.h>

__global__ void add_twice(const float* x, float* y, int n) {
  size_t i = size_t(blockIdx.x) * blockDim.x + threadIdx.x;
  if (i < n) y[i] += 2 * x[i];
}

extern "C" void solve(const float* x, float* y, int n, int specimen, cudaStream_t stream) {
  cudaMemsetAsync(y, 0, n * sizeof(float), specimen == 2 ? nullptr : stream);
  add_twice<<<(n + 255) / 256, 256, 0, specimen == 1 ? nullptr : stream>>>(x, y, n);
}
