// The CUDA entries' examples, and the plain kernel that each replaces.
// VERSION

__global__ void softmax_in_three_passes(const float* x, float* y) {
  x += blockIdx.x * size_t(8192), y += blockIdx.x * size_t(8192);
  float largest = -INFINITY, total = 0;
  for (int i = threadIdx.x; i < 8192; i += 256) largest = fmaxf(largest, x[i]);
  largest = over_block(largest, true);
  for (int i = threadIdx.x; i < 8192; i += 256) total += __expf(x[i] - largest);
  float scale = 1 / over_block(total, false);
  for (int i = threadIdx.x; i < 8192; i += 256) y[i] = __expf(x[i] - largest) * scale;
}

__global__ void unit_rows_in_two_passes(const float4* x, float4* y) {
  x += blockIdx.x * size_t(16384), y += blockIdx.x * size_t(16384);
  float squares = 0;
  for (int i = threadIdx.x; i < 16384; i += 256) {
    float4 v = x[i];
    squares += v.x * v.x + v.y * v.y + v.z * v.z + v.w * v.w;
  }
  float scale = rsqrtf(over_block(squares, false));
  for (int i = threadIdx.x; i < 16384; i += 256) {
    float4 v = x[i];
    y[i] = {v.x * scale, v.y * scale, v.z * scale, v.w * scale};
  }
}

__global__ void reverse_rows_by_threads(const float* x, float* y) {
  __shared__ float row[4096];
  size_t first = blockIdx.x * size_t(4096);
  for (int i = threadIdx.x; i < 4096; i += blockDim.x) row[i] = x[first + i];
  __syncthreads();
  for (int i = threadIdx.x; i < 4096; i += blockDim.x) y[first + i] = row[4095 - i];
}

__global__ void running_sums_in_shared_memory(const float* x, float* y) {
  __shared__ float sums[1024];
  size_t at = blockIdx.x * size_t(1024) + threadIdx.x;
  sums[threadIdx.x] = x[at];
  for (int step = 1; step < 1024; step *= 2) {
    __syncthreads();
    float earlier = threadIdx.x >= step ? sums[threadIdx.x - step] : 0;
    __syncthreads();
    sums[threadIdx.x] += earlier;
  }
  y[at] = sums[threadIdx.x];
}

#define LAUNCHER(kernel, Value, values_a_block, threads)            \
  extern "C" int run_##kernel(const Value* x, Value* y, int count) { \
    kernel<<<count / values_a_block, threads>>>(x, y);               \
    return cudaGetLastError();                                       \
  }
LAUNCHER(softmax, float, 8192, 256)
LAUNCHER(softmax_in_three_passes, float, 8192, 256)
LAUNCHER(unit_rows, float, 8192, 256)
LAUNCHER(unit_rows_in_two_passes, float4, 65536, 256)
LAUNCHER(reverse_rows, float, 4096, 256)
LAUNCHER(reverse_rows_by_threads, float, 4096, 256)
LAUNCHER(running_sums, float4, 1024, 256)
LAUNCHER(running_sums_in_shared_memory, float, 1024, 1024)
