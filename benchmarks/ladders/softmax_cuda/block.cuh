#pragma once

template <int kWidth>
struct alignas(4 * kWidth) Floats {
  float at[kWidth];
};

// Returns the maximum, or else the sum, of the block's values.
template <bool kIsMax>
__device__ float over_block(float value) {
  __shared__ float of_warps[32];
  auto over_warp = [](float own) {
    for (int step = 16; step; step /= 2) {
      float other = __shfl_xor_sync(~0u, own, step);
      own = kIsMax ? fmaxf(own, other) : own + other;
    }
    return own;
  };
  value = over_warp(value);
  unsigned lane = threadIdx.x % 32;
  if (lane == 0) of_warps[threadIdx.x / 32] = value;
  __syncthreads();
  return over_warp(lane < blockDim.x / 32 ? of_warps[lane] : kIsMax ? -INFINITY : 0.0f);
}
