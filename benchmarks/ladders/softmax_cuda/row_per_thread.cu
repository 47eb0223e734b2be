// A thread walks a whole row three times.
constexpr int kThreads = 128;

__global__ void softmax(const float* x, float* y, int rows, int columns) {
  int row = blockIdx.x * kThreads + threadIdx.x;
  if (row >= rows) return;
  x += row * columns, y += row * columns;
  float largest = -INFINITY, total = 0;
  for (int i = 0; i < columns; ++i) largest = fmaxf(largest, x[i]);
  for (int i = 0; i < columns; ++i) total += __expf(x[i] - largest);
  for (int i = 0; i < columns; ++i) y[i] = __expf(x[i] - largest) / total;
}

extern "C" void solve(const float* x, float* y, int rows, int columns) {
  softmax<<<(rows + kThreads - 1) / kThreads, kThreads>>>(x, y, rows, columns);
}
