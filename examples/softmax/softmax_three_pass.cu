// A block for each row, and three passes over it: the maximum, the sum, the quotients.

#include <cmath>

#include <cute/tensor.hpp>
#include <cutlass/functional.h>

constexpr int kThreads = 256;
constexpr int kWarps = kThreads / 32;

// Every thread gets the result.
template <class Combine>
__device__ float reduce_block(float value, Combine combine) {
  __shared__ float of_warp[kWarps];
  for (int distance = 16; distance > 0; distance /= 2) {
    value = combine(value, __shfl_xor_sync(0xffffffff, value, distance));
  }
  if (threadIdx.x % 32 == 0) of_warp[threadIdx.x / 32] = value;
  __syncthreads();
  value = of_warp[0];
  for (int warp = 1; warp < kWarps; ++warp) value = combine(value, of_warp[warp]);
  return value;
}

template <class Input, class Output>
__global__ void softmax_rows(Input x, Output y) {
  auto in = x(blockIdx.x, cute::_);
  auto out = y(blockIdx.x, cute::_);
  const int cols = cute::size(in);

  float largest = -INFINITY;
  for (int i = threadIdx.x; i < cols; i += kThreads) largest = fmaxf(largest, in(i));
  largest = reduce_block(largest, cutlass::maximum<float>());

  float sum = 0.0f;
  for (int i = threadIdx.x; i < cols; i += kThreads) sum += expf(in(i) - largest);
  sum = reduce_block(sum, cutlass::plus<float>());

  for (int i = threadIdx.x; i < cols; i += kThreads) out(i) = expf(in(i) - largest) / sum;
}

extern "C" void solve(const float* x, float* y, int rows, int cols) {
  auto stride = cute::make_stride(int64_t(cols), cute::_1{});
  auto layout = cute::make_layout(cute::make_shape(rows, cols), stride);
  softmax_rows<<<rows, kThreads>>>(cute::make_tensor(cute::make_gmem_ptr(x), layout),
                                   cute::make_tensor(cute::make_gmem_ptr(y), layout));
}
