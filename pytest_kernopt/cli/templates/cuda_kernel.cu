// The candidate: the sum of two vectors.

constexpr int kThreads = 256;  // tune: 32, 64, 128, 256, 512, 1024

__global__ void add(const float* x, const float* y, float* out, int size) {
  size_t i = size_t(blockIdx.x) * kThreads + threadIdx.x;
  if (i < size) out[i] = x[i] + y[i];
}

// Pointers to const are inputs, other pointers are outputs, and scalars come from the shape.
extern "C" void solve(const float* x, const float* y, float* out, int size) {
  add<<<(size - 1) / kThreads + 1, kThreads>>>(x, y, out, size);
}
