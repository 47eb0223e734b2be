// Tiles in shared memory. A block has kSide x kSide threads, with kEach x kEach results each.

constexpr int kTile = 64;  // tune: 32, 64, 96, 128
constexpr int kSide = 16;  // tune: 8, 16, 32
constexpr int kDepth = kSide;
constexpr int kEach = kTile / kSide;

__global__ void multiply_tiles(const float* __restrict__ A, const float* __restrict__ B,
                               float* __restrict__ C, int M, int N, int K) {
  __shared__ float a[kTile][kDepth + 1];  // Padded against bank conflicts.
  __shared__ float b[kDepth][kTile];
  const int top = blockIdx.y * kTile, left = blockIdx.x * kTile;
  const int x = threadIdx.x, y = threadIdx.y;
  float sums[kEach][kEach] = {};

  for (int depth = 0; depth < K; depth += kDepth) {
    for (int i = 0; i < kTile; i += kSide) {
      const int row = top + i + y, column = left + i + x;
      a[i + y][x] = row < M && depth + x < K ? A[size_t(row) * K + depth + x] : 0.0f;
      b[y][i + x] = depth + y < K && column < N ? B[size_t(depth + y) * N + column] : 0.0f;
    }
    __syncthreads();
    for (int k = 0; k < kDepth; ++k) {
      for (int i = 0; i < kEach; ++i) {
        for (int j = 0; j < kEach; ++j) sums[i][j] += a[i * kSide + y][k] * b[k][j * kSide + x];
      }
    }
    __syncthreads();
  }

  for (int i = 0; i < kEach; ++i) {
    for (int j = 0; j < kEach; ++j) {
      const int row = top + i * kSide + y, column = left + j * kSide + x;
      if (row < M && column < N) C[size_t(row) * N + column] = sums[i][j];
    }
  }
}

extern "C" void solve(const float* A, const float* B, float* C, int M, int N, int K) {
  const dim3 blocks((N + kTile - 1) / kTile, (M + kTile - 1) / kTile);
  multiply_tiles<<<blocks, dim3(kSide, kSide)>>>(A, B, C, M, N, K);
}
