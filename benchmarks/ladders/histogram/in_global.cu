// Each thread counts one byte, in the output itself.
__global__ void count(const unsigned char* x, int* counts, int n) {
  int i = blockIdx.x * 256 + threadIdx.x;
  if (i < n) atomicAdd(&counts[x[i]], 1);
}

extern "C" void solve(const unsigned char* x, int* counts, int n) {
  cudaMemsetAsync(counts, 0, 256 * sizeof(int));
  count<<<(n + 255) / 256, 256>>>(x, counts, n);
}
