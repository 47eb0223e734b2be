// A block reads its row once, and keeps it in registers.
#include "block.cuh"

constexpr int kThreads = 128;
constexpr int kWidth = 1;
constexpr int kLoads = 4096 / kThreads / kWidth;
using Part = Floats<kWidth>;

__global__ void softmax(const Part* x, Part* y, int parts) {
  Part held[kLoads];
  float largest = -INFINITY, total = 0;
#pragma unroll
  for (int n = 0; n < kLoads; ++n) {
    for (float& value : held[n].at) value = -INFINITY;
    if (int i = n * kThreads + threadIdx.x; i < parts) held[n] = x[blockIdx.x * parts + i];
  }
#pragma unroll
  for (Part& part : held)
    for (float value : part.at) largest = fmaxf(largest, value);
  largest = over_block<true>(largest);
#pragma unroll
  for (Part& part : held)
    for (float& value : part.at) total += value = __expf(value - largest);
  float scale = 1 / over_block<false>(total);
#pragma unroll
  for (int n = 0; n < kLoads; ++n) {
    for (float& value : held[n].at) value *= scale;
    if (int i = n * kThreads + threadIdx.x; i < parts) y[blockIdx.x * parts + i] = held[n];
  }
}

extern "C" void solve(const float* x, float* y, int rows, int columns) {
  softmax<<<rows, kThreads>>>((const Part*)x, (Part*)y, columns / kWidth);
}
