// A thread moves one value. A warp's threads are neighbours in the input, or else in the output.
constexpr int kAlongOutput = 0;

__global__ void transpose(const float* x, float* y, int n) {
  int across = blockIdx.x * 32 + threadIdx.x, down = blockIdx.y * 8 + threadIdx.y;
  int row = kAlongOutput ? across : down, column = kAlongOutput ? down : across;
  y[column * n + row] = x[row * n + column];
}

extern "C" void solve(const float* x, float* y, int n) {
  transpose<<<dim3(n / 32, n / 8), dim3(32, 8)>>>(x, y, n);
}
