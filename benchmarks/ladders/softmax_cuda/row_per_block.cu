// A block walks a row three times.
#include "block.cuh"

constexpr int kThreads = 128;
constexpr int kWidth = 1;
using Part = Floats<kWidth>;

__global__ void softmax(const Part* x, Part* y, int parts) {
  x += blockIdx.x * parts, y += blockIdx.x * parts;
  float largest = -INFINITY, total = 0;
  for (int i = threadIdx.x; i < parts; i += kThreads) {
    Part part = x[i];
    for (float value : part.at) largest = fmaxf(largest, value);
  }
  largest = over_block<true>(largest);
  for (int i = threadIdx.x; i < parts; i += kThreads) {
    Part part = x[i];
    for (float value : part.at) total += __expf(value - largest);
  }
  float scale = 1 / over_block<false>(total);
  for (int i = threadIdx.x; i < parts; i += kThreads) {
    Part part = x[i];
    for (float& value : part.at) value = __expf(value - largest) * scale;
    y[i] = part;
  }
}

extern "C" void solve(const float* x, float* y, int rows, int columns) {
  softmax<<<rows, kThreads>>>((const Part*)x, (Part*)y, columns / kWidth);
}
