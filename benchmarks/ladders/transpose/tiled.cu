// A block turns a tile in shared memory, so that it reads and writes along rows.
constexpr int kTile = 32;
constexpr int kPadding = 0;
constexpr int kWidth = 1;
constexpr int kThreads = 1024;

constexpr int kAcross = kTile / kWidth, kDown = kThreads / kAcross;
static_assert(kTile % kDown == 0, "the threads must cover the tile in whole steps");
struct alignas(4 * kWidth) Part {
  float at[kWidth];
};

__global__ void transpose(const float* x, float* y, int n) {
  __shared__ float tile[kTile][kTile + kPadding];
  int across = threadIdx.x % kAcross * kWidth, first = threadIdx.x / kAcross;
  int row = blockIdx.y * kTile, column = blockIdx.x * kTile;
#pragma unroll
  for (int step = 0; step < kTile; step += kDown) {
    Part part = *(const Part*)&x[(row + first + step) * n + column + across];
    for (int i = 0; i < kWidth; ++i) tile[first + step][across + i] = part.at[i];
  }
  __syncthreads();
#pragma unroll
  for (int step = 0; step < kTile; step += kDown) {
    Part part;
    for (int i = 0; i < kWidth; ++i) part.at[i] = tile[across + i][first + step];
    *(Part*)&y[(column + first + step) * n + row + across] = part;
  }
}

extern "C" void solve(const float* x, float* y, int n) {
  transpose<<<dim3(n / kTile, n / kTile), kThreads>>>(x, y, n);
}
