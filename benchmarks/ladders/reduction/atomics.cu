// Each thread adds its value to the total.
__global__ void sum(const int* x, int* total, int n) {
  int i = blockIdx.x * 256 + threadIdx.x;
  if (i < n) atomicAdd(total, x[i]);
}

extern "C" void solve(const int* x, int* total, int n) {
  cudaMemsetAsync(total, 0, sizeof(int));
  sum<<<(n + 255) / 256, 256>>>(x, total, n);
}
