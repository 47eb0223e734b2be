// For the one whole report in tests/data. It includes no header, so the report holds only this file.
template <int PAD> __global__ void transpose(const float* x, float* y, int n) {
    __shared__ float tile[32][32 + PAD];
    int row = blockIdx.y * 32, column = blockIdx.x * 32;
    for (int i = threadIdx.y; i < 32; i += 8)
        tile[i][threadIdx.x] = x[(row + i) * n + column + threadIdx.x];
    __syncthreads();
    for (int i = threadIdx.y; i < 32; i += 8)
        y[(column + i) * n + row + threadIdx.x] = tile[threadIdx.x][i];
}

__global__ void clear(float* y) { y[threadIdx.x] = 0; }

int main() {
    const int n = 8192;
    float *x, *y;
    cudaMalloc(&x, 4 * n * n), cudaMalloc(&y, 4 * n * n);
    cudaStream_t side;
    cudaStreamCreate(&side);
    const dim3 grid(n / 32, n / 32), block(32, 8);
    transpose<1><<<grid, block>>>(x, y, n);
    clear<<<1, 32, 0, side>>>(y);
    transpose<0><<<grid, block>>>(x, y, n);
    return cudaDeviceSynchronize();
}
