// A thread sums its loads, a warp and then the block sum those, and one thread adds the result.
constexpr int kLoads = 1;
constexpr int kWidth = 1;
constexpr int kThreads = 256;

struct alignas(4 * kWidth) Part {
  int at[kWidth];
};

__device__ int over_warp(int value) {
  for (int step = 16; step; step /= 2) value += __shfl_xor_sync(~0u, value, step);
  return value;
}

__global__ void sum(const Part* x, int* total, int parts) {
  __shared__ int of_warps[32];
  Part held[kLoads] = {};
  int own = 0;
#pragma unroll
  for (int n = 0; n < kLoads; ++n)
    if (int i = (blockIdx.x * kLoads + n) * kThreads + threadIdx.x; i < parts) held[n] = x[i];
#pragma unroll
  for (Part& part : held)
    for (int value : part.at) own += value;
  own = over_warp(own);
  if (threadIdx.x % 32 == 0) of_warps[threadIdx.x / 32] = own;
  __syncthreads();
  if (threadIdx.x >= 32) return;
  own = over_warp(threadIdx.x < kThreads / 32 ? of_warps[threadIdx.x] : 0);
  if (threadIdx.x == 0) atomicAdd(total, own);
}

extern "C" void solve(const int* x, int* total, int n) {
  int parts = n / kWidth, each = kLoads * kThreads;
  cudaMemsetAsync(total, 0, sizeof(int));
  sum<<<(parts + each - 1) / each, kThreads>>>((const Part*)x, total, parts);
}
