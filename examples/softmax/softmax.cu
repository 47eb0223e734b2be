// A block for each row, which it keeps in registers: one 16-byte read and write for four values.

#include <cmath>
#include <cstdint>

#include <cute/tensor.hpp>
#include <cutlass/functional.h>

constexpr int kPacks = 4;  // tune: 2, 4, 8
constexpr int kMostThreads = 1024;

// Every thread gets the result.
template <class Combine>
__device__ float reduce_block(float value, float neutral, Combine combine) {
  __shared__ float of_warp[32];
  auto reduce_warp = [&](float own) {
    for (int distance = 16; distance > 0; distance /= 2) {
      own = combine(own, __shfl_xor_sync(0xffffffff, own, distance));
    }
    return own;
  };
  const int lane = threadIdx.x % 32;
  value = reduce_warp(value);
  if (lane == 0) of_warp[threadIdx.x / 32] = value;
  __syncthreads();
  return reduce_warp(lane < blockDim.x / 32 ? of_warp[lane] : neutral);
}

// x and y are matrices of packs, of which a thread holds up to kPacks.
template <class Input, class Output>
__global__ void __launch_bounds__(kMostThreads) softmax_held(Input x, Output y) {
  using Pack = typename Output::value_type;
  auto in = x(blockIdx.x, cute::_);
  auto out = y(blockIdx.x, cute::_);
  auto packs = cute::make_tensor<Pack>(cute::Int<kPacks>{});
  auto values = cute::recast<float>(packs);

  cute::fill(values, -INFINITY);
  CUTE_UNROLL
  for (int i = 0; i < kPacks; ++i) {
    const int column = threadIdx.x + i * blockDim.x;
    if (column < cute::size(in)) packs(i) = in(column);
  }

  float largest = -INFINITY;
  cute::for_each(values, [&](float value) { largest = fmaxf(largest, value); });
  largest = reduce_block(largest, -INFINITY, cutlass::maximum<float>());

  float sum = 0.0f;
  cute::for_each(values, [&](float& value) { sum += value = __expf(value - largest); });
  const float scale = 1.0f / reduce_block(sum, 0.0f, cutlass::plus<float>());
  cute::for_each(values, [&](float& value) { value *= scale; });

  CUTE_UNROLL
  for (int i = 0; i < kPacks; ++i) {
    const int column = threadIdx.x + i * blockDim.x;
    if (column < cute::size(out)) out(column) = packs(i);
  }
}

// For a row that is too long to hold.
template <class Input, class Output>
__global__ void softmax_reread(Input x, Output y) {
  auto in = x(blockIdx.x, cute::_);
  auto out = y(blockIdx.x, cute::_);
  const int cols = cute::size(in);

  float largest = -INFINITY;
  for (int i = threadIdx.x; i < cols; i += blockDim.x) largest = fmaxf(largest, in(i));
  largest = reduce_block(largest, -INFINITY, cutlass::maximum<float>());

  float sum = 0.0f;
  for (int i = threadIdx.x; i < cols; i += blockDim.x) sum += __expf(in(i) - largest);
  const float scale = 1.0f / reduce_block(sum, 0.0f, cutlass::plus<float>());

  for (int i = threadIdx.x; i < cols; i += blockDim.x) out(i) = __expf(in(i) - largest) * scale;
}

template <class Element>
auto matrix(Element* first, int rows, int cols) {
  auto stride = cute::make_stride(int64_t(cols), cute::_1{});
  return cute::make_tensor(cute::make_gmem_ptr(first), cute::make_shape(rows, cols), stride);
}

// False if the rows cannot be read in such packs, or are too long.
template <class Pack>
bool launch_held(const float* x, float* y, int rows, int cols) {
  constexpr int kWidth = sizeof(Pack) / sizeof(float);
  const int packs = cols / kWidth, threads = 32 * cute::ceil_div(packs, 32 * kPacks);
  const bool aligned = (uintptr_t(x) | uintptr_t(y)) % sizeof(Pack) == 0 && cols % kWidth == 0;
  if (!aligned || threads > kMostThreads) return false;
  softmax_held<<<rows, threads>>>(matrix(reinterpret_cast<const Pack*>(x), rows, packs),
                                  matrix(reinterpret_cast<Pack*>(y), rows, packs));
  return true;
}

extern "C" void solve(const float* x, float* y, int rows, int cols) {
  if (launch_held<float4>(x, y, rows, cols) || launch_held<float>(x, y, rows, cols)) return;
  softmax_reread<<<rows, kMostThreads>>>(matrix(x, rows, cols), matrix(y, rows, cols));
}
