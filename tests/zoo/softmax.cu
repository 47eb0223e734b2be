// Versions of a row's softmax in half precision: 0 is sound, 1 gives zeros, 2 gives a constant.

#include <cuda_fp16.h>

__global__ void softmax_rows(const half* x, half* y, int n, int specimen) {
  x += blockIdx.x * n, y += blockIdx.x * n;
  float sum = 0;
  for (int i = threadIdx.x; i < n; i += 32) sum += __expf(x[i]);
  for (int lane = 16; lane; lane /= 2) sum += __shfl_xor_sync(~0u, sum, lane);
  for (int i = threadIdx.x; i < n; i += 32) {
    y[i] = specimen == 1 ? 0.0f : specimen == 2 ? 1.0f / n : __expf(x[i]) / sum;
  }
}

extern "C" void solve(const half* x, half* y, int rows, int n, int specimen) {
  softmax_rows<<<rows, 32>>>(x, y, n, specimen);
}
