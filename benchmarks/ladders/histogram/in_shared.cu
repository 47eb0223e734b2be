// A block counts in shared memory. With 32 copies, each thread of a warp has a bank to itself.
constexpr int kLoads = 1;
constexpr int kWidth = 1;
constexpr int kCopies = 1;
constexpr int kThreads = 256;

struct alignas(kWidth) Part {
  unsigned char at[kWidth];
};

__global__ void count(const Part* __restrict__ x, int* counts, int parts) {
  __shared__ int bins[256 * kCopies];
  for (int i = threadIdx.x; i < 256 * kCopies; i += kThreads) bins[i] = 0;
  __syncthreads();
  for (int n = 0; n < kLoads; ++n) {
    int i = (blockIdx.x * kLoads + n) * kThreads + threadIdx.x;
    if (i >= parts) break;
    Part part = x[i];
#pragma unroll
    for (unsigned char value : part.at) atomicAdd(&bins[value * kCopies + threadIdx.x % kCopies], 1);
  }
  __syncthreads();
  if (threadIdx.x >= 256) return;
  int own = 0;
  for (int copy = 0; copy < kCopies; ++copy)
    own += bins[threadIdx.x * kCopies + (copy + threadIdx.x) % kCopies];
  if (own) atomicAdd(&counts[threadIdx.x], own);
}

extern "C" void solve(const unsigned char* x, int* counts, int n) {
  int parts = n / kWidth, each = kLoads * kThreads;
  cudaMemsetAsync(counts, 0, 256 * sizeof(int));
  count<<<(parts + each - 1) / each, kThreads>>>((const Part*)x, counts, parts);
}
