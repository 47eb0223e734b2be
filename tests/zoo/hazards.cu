// Versions of y = 2x whose results are right, so that only compute-sanitizer can fault them.

__global__ void twice(const float* x, float* y, float* unwritten, int n, int specimen) {
  __shared__ volatile float shared[256];
  const int i = threadIdx.x;
  shared[i] = 0;
  if (specimen != 2) __syncthreads();
  float nothing = shared[255 - i];
  if (specimen == 2) nothing = 0;
  if (specimen == 1 && i == 0) (void)((const volatile float*)x)[n];
  if (specimen == 3) (void)((volatile float*)unwritten)[0];
  if (specimen == 4) {  // Each half of the block waits at a barrier of its own.
    volatile float* z = y;
    if (i < 128) {
      z[i] = 1;
      asm volatile("bar.sync 0;");
      z[i] = 2;
    } else {
      asm volatile("bar.sync 0;");
      z[min(i, n - 1)] = 3;
      z[min(i, n - 1)] = 5;
    }
    __syncthreads();
  }
  if (i < n) y[i] = 2 * x[i] + nothing;
}

extern "C" void solve(const float* x, float* y, int n, int specimen) {
  float* unwritten;
  cudaMalloc(&unwritten, sizeof(float));
  twice<<<1, 256>>>(x, y, unwritten, n, specimen);
  cudaFree(unwritten);
}
