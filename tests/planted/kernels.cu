// Kernels with one planted bottleneck each, named FINDING__VARIANT. main launches each once.
#include <cstdio>
#include <cuda_fp16.h>

#define KERNEL extern "C" __global__ void
#define THREAD (blockIdx.x * blockDim.x + threadIdx.x)
#define THREADS (gridDim.x * blockDim.x)

constexpr int N = 1 << 25;

__device__ __forceinline__ unsigned mix(unsigned x) {
    x = (x ^ (x >> 16)) * 0x45d9f3bu;
    return (x ^ (x >> 16)) * 0x45d9f3bu;
}

template <typename T> __device__ __forceinline__ T chains(T x, int steps) {
    T a = x, b = x + 1, c = x + 2, d = x + 3;
#pragma unroll 32
    for (int i = 0; i < steps; ++i) a = a * x + x, b = b * x + x, c = c * x + x, d = d * x + x;
    return a + b + c + d;
}

template <int PAD> __device__ __forceinline__ void transpose(const float* x, float* y, int n) {
    __shared__ float tile[32][32 + PAD];
    int row = blockIdx.y * 32, column = blockIdx.x * 32;
    for (int i = 0; i < 32; i += 8)
        tile[threadIdx.y + i][threadIdx.x] = x[(row + threadIdx.y + i) * n + column + threadIdx.x];
    __syncthreads();
    for (int i = 0; i < 32; i += 8)
        y[(column + threadIdx.y + i) * n + row + threadIdx.x] = tile[threadIdx.x][threadIdx.y + i];
}

template <int STRIDE> __device__ __forceinline__ void read_shared(const float* x, float* y) {
    __shared__ float table[2048];
    for (int i = threadIdx.x; i < 2048; i += blockDim.x) table[i] = x[i];
    __syncthreads();
    float sum = 0;
#pragma unroll 16
    for (int i = 0; i < 512; ++i) sum += ((volatile float*)table)[threadIdx.x % 32 * STRIDE + i];
    y[THREAD] = sum;
}

KERNEL set_up(float* x, int* next) {
    x[THREAD] = (mix(THREAD) >> 8) / 16777216.f;
    next[THREAD] = (mix(THREAD / 32) % (N / 32)) * 32 + THREAD % 32;
}

KERNEL dram_bound__copy(const float4* x, float4* y) { y[THREAD] = x[THREAD]; }

KERNEL dram_bound__scalar_copy(const float* x, float* y) { y[THREAD] = x[THREAD]; }

KERNEL dram_bound__axpy(const float* x, float* y) {
    for (int i = THREAD; i < N; i += THREADS) y[i] += 2 * x[i];
}

KERNEL dram_bound__padded_transpose(const float* x, float* y) { transpose<1>(x, y, 4096); }

KERNEL dram_bound__sum(const float4* x, float* y) {
    float sum = 0;
    for (int i = THREAD; i < N / 4; i += THREADS) sum += x[i].x + x[i].y + x[i].z + x[i].w;
    for (int lanes = 16; lanes; lanes /= 2) sum += __shfl_down_sync(~0u, sum, lanes);
    if (threadIdx.x % 32 == 0) atomicAdd(y, sum);
}

KERNEL compute_bound__fma(const float* x, float* y) { y[THREAD] = chains(x[THREAD], 1024); }

KERNEL compute_bound__special(const float* x, float* y) {
    float v = x[THREAD];
    for (int i = 0; i < 256; ++i) v = __sinf(v) + __expf(-v);
    y[THREAD] = v;
}

KERNEL compute_bound__hash(const float* x, float* y) {
    unsigned v = __float_as_uint(x[THREAD]);
    for (int i = 0; i < 256; ++i) v = mix(v + i);
    y[THREAD] = v;
}

KERNEL cache_bound__shared(const float* x, float* y) { read_shared<1>(x, y); }

KERNEL cache_bound__l2(const float4* x, float* y) {
    float sum = 0;
    for (int i = 0; i < 64; ++i) {
        float4 v = __ldcg(x + (THREAD + i * 8192) % (1 << 19));
        sum += v.x + v.y + v.z + v.w;
    }
    y[THREAD] = sum;
}

KERNEL uncoalesced_access__stride_2(const float* x, float* y) {
    for (int i = THREAD; i < N / 2; i += THREADS) y[2 * i] = x[2 * i];
}

KERNEL uncoalesced_access__stride_32(const float* x, float* y) {
    y[THREAD] = x[THREAD % (N / 32) * 32 + THREAD / (N / 32)];
}

KERNEL uncoalesced_access__transpose(const float* x, float* y) {
    y[THREAD % 4096 * 4096 + THREAD / 4096] = x[THREAD];
}

KERNEL uncoalesced_access__row_per_thread(const float* x, float* y) {
    float sum = 0;
    for (int i = 0; i < 127; ++i) sum += x[THREAD * 127 + i];
    y[THREAD] = sum;
}

KERNEL uncoalesced_access__gather(const float* x, float* y) { y[THREAD] = x[mix(THREAD) % N]; }

KERNEL bank_conflicts__32_way(const float* x, float* y) { read_shared<32>(x, y); }

KERNEL bank_conflicts__2_way(const float* x, float* y) { read_shared<2>(x, y); }

KERNEL bank_conflicts__transpose(const float* x, float* y) { transpose<0>(x, y, 4096); }

KERNEL local_memory__indexed(const float* x, float* y, int step) {
    float own[64];
    for (int i = 0; i < 64; ++i) own[i] = x[THREAD] + i;
    for (int i = 0; i < 128; ++i) own[i * step % 64] += own[(i + step) % 64];
    y[THREAD] = own[step];
}

KERNEL local_memory__random_index(const float* x, float* y) {
    float own[256];
    for (int i = 0; i < 256; ++i) own[i] = x[THREAD] * i;
    float sum = 0;
    for (int i = 0; i < 64; ++i) sum += own[mix(THREAD + i) % 256];
    y[THREAD] = sum;
}

KERNEL __launch_bounds__(256, 8) local_memory__spills(const float* x, float* y, int steps) {
    float own[64];
#pragma unroll
    for (int i = 0; i < 64; ++i) own[i] = x[THREAD] + i;
    for (int step = 0; step < steps; ++step)
#pragma unroll
        for (int i = 0; i < 64; ++i) own[i] = own[i] * own[(i + 7) % 64] + 1;
    float sum = 0;
#pragma unroll
    for (int i = 0; i < 64; ++i) sum += own[i];
    y[THREAD] = sum;
}

KERNEL small_grid__copy(const float4* x, float4* y) {
    for (int i = THREAD; i < N / 32; i += THREADS) y[i] = x[i];
}

KERNEL small_grid__fma(const float* x, float* y) { y[THREAD] = chains(x[THREAD], 4096); }

KERNEL small_grid__a_warp_per_sm(const float* x, float* y) {
    for (int i = THREAD; i < N / 16; i += THREADS) y[i] = x[i];
}

KERNEL small_grid__one_thread(const float* x, float* y) {
    float sum = 0;
    for (int i = 0; i < 8192; ++i) sum += x[i];
    *y = sum;
}

KERNEL load_imbalance__one_long_block(const float* x, float* y) {
    y[THREAD] = chains(x[THREAD], blockIdx.x == 7 ? 32768 : 32);
}

KERNEL low_occupancy__shared_memory(const float* x, float* y) {
    for (int i = THREAD; i < N / 4; i += THREADS) y[i] = x[i];
}

KERNEL low_occupancy__registers(const float* x, float* y, int steps) {
    float own[180], sum = 0;
#pragma unroll
    for (int i = 0; i < 180; ++i) own[i] = x[threadIdx.x + i * 256];
    for (int step = 0; step < steps; ++step) sum += y[THREAD + step * THREADS] *= own[0];
#pragma unroll
    for (int i = 0; i < 180; ++i) sum = sum * own[i] + 1;
    y[THREAD] = sum;
}

// Multiply-adds on a table that every thread reads, yet no matrix product.
KERNEL low_occupancy__one_chain(const float* x, float* y, int steps) {
    float own[200], v = x[THREAD];
#pragma unroll
    for (int i = 0; i < 200; ++i) own[i] = x[i] + v;
#pragma unroll 1
    for (int step = 0; step < steps; ++step)
#pragma unroll
        for (int i = 0; i < 200; ++i) own[i] = v = (v * own[i] + 0.1f) * 0.25f + 0.2f;
    y[THREAD] = v;
}

KERNEL low_occupancy__tiny_blocks(const float* x, float* y) { y[THREAD] = x[THREAD]; }

KERNEL atomic_contention__one_address(const float* x, float* y) { atomicAdd(y, x[THREAD]); }

KERNEL atomic_contention__histogram(const float* x, int* y) {
    atomicAdd(y + int(x[THREAD] * 16), 1);
}

KERNEL atomic_contention__per_warp(const float* x, float* y) {
    float sum = x[THREAD];
    for (int lanes = 16; lanes; lanes /= 2) sum += __shfl_down_sync(~0u, sum, lanes);
    if (threadIdx.x % 32 == 0) atomicAdd(y, sum);
}

KERNEL atomic_contention__shared(const float* x, float* y) {
    __shared__ float sum;
    if (threadIdx.x == 0) sum = 0;
    __syncthreads();
    atomicAdd(&sum, x[THREAD]);
    __syncthreads();
    if (threadIdx.x == 0) y[blockIdx.x] = sum;
}

KERNEL atomic_contention__shared_integers(const float* x, float* y) {
    __shared__ int bins[32];
    if (threadIdx.x < 32) bins[threadIdx.x] = 0;
    __syncthreads();
    int v = x[THREAD] * 1000;
    for (int i = 0; i < 64; ++i) atomicAdd(bins + (v + i) % 2, v);
    __syncthreads();
    y[THREAD] = bins[threadIdx.x % 32];
}

KERNEL fp64_math__chains(const float* x, float* y) { y[THREAD] = chains<double>(x[THREAD], 512); }

KERNEL fp64_math__literals(const float* x, float* y) {
    float v = x[THREAD];
    for (int i = 0; i < 128; ++i) v = v * 0.999 + 0.001;
    y[THREAD] = v;
}

KERNEL fp64_math__functions(const float* x, float* y) {
    double v = x[THREAD];
    for (int i = 0; i < 16; ++i) v = sin(v) + exp(-v);
    y[THREAD] = v;
}

KERNEL tensor_cores_idle__naive(const __half* a, const __half* b, float* c, int n) {
    int row = blockIdx.y * 32 + threadIdx.y, column = blockIdx.x * 32 + threadIdx.x;
    float sum = 0;
    for (int k = 0; k < n; ++k) sum += float(a[row * n + k]) * float(b[k * n + column]);
    c[row * n + column] = sum;
}

KERNEL tensor_cores_idle__tiled(const float* a, const float* b, float* c, int n) {
    __shared__ float left[32][32], right[32][32];
    int row = blockIdx.y * 32 + threadIdx.y, column = blockIdx.x * 32 + threadIdx.x;
    float sum = 0;
    for (int start = 0; start < n; start += 32) {
        left[threadIdx.y][threadIdx.x] = a[row * n + start + threadIdx.x];
        right[threadIdx.y][threadIdx.x] = b[(start + threadIdx.y) * n + column];
        __syncthreads();
        for (int k = 0; k < 32; ++k) sum += left[threadIdx.y][k] * right[k][threadIdx.x];
        __syncthreads();
    }
    c[row * n + column] = sum;
}

KERNEL divergence__eight_paths(const float* x, float* y) {
    float v = x[THREAD];
#pragma unroll
    for (int path = 0; path < 8; ++path)
        if (threadIdx.x % 8 == path) v = chains(v + path, 64 + path);
    y[THREAD] = v;
}

KERNEL divergence__two_paths(const float* x, float* y) {
    float v = x[THREAD];
    if (threadIdx.x % 2)
        for (int i = 0; i < 256; ++i) v = v * v + 0.1f;
    else
        for (int i = 0; i < 256; ++i) v = v * 0.5f + 0.3f;
    y[THREAD] = v;
}

KERNEL divergence__trip_count(const float* x, float* y) {
    y[THREAD] = chains(x[THREAD], threadIdx.x % 32 ? 32 : 1024);
}

KERNEL barrier_stalls__one_warp_works(const float* x, float* y) {
    __shared__ float result[32];
    float v = x[THREAD];
    for (int round = 0; round < 16; ++round) {
        if (threadIdx.x < 32) result[threadIdx.x] = chains(v, 64);
        __syncthreads();
        v += result[threadIdx.x % 32];
        __syncthreads();
    }
    y[THREAD] = v;
}

KERNEL barrier_stalls__one_thread_works(const float* x, float* y) {
    __shared__ float values[256];
    values[threadIdx.x] = x[THREAD];
    __syncthreads();
    if (threadIdx.x == 0)
        for (int i = 1; i < 256; ++i) values[i] += sqrtf(values[i - 1]);
    __syncthreads();
    y[THREAD] = values[threadIdx.x];
}

KERNEL barrier_stalls__every_step(const float* x, float* y) {
    float v = x[THREAD];
    for (int i = 0; i < 512; ++i) {
        v = v * v + 0.1f;
        __syncthreads();
    }
    y[THREAD] = v;
}

KERNEL barrier_stalls__tree(const float* x, float* y) {
    __shared__ float sums[1024];
    float v = x[THREAD];
    for (int round = 0; round < 16; ++round) {
        sums[threadIdx.x] = v;
        for (int half = 512; half; half /= 2) {
            __syncthreads();
            if (threadIdx.x < half) sums[threadIdx.x] += sums[threadIdx.x + half];
        }
        __syncthreads();
        v -= sums[0] / 1024;
        __syncthreads();
    }
    y[THREAD] = v;
}

KERNEL memory_latency__chase(const int* next, int* y) {
    int at = THREAD;
    for (int i = 0; i < 256; ++i) at = __ldcg(next + (at & ~31));
    y[THREAD] = at;
}

KERNEL memory_latency__bytes(const char* x, char* y) {
#pragma unroll 1
    for (int i = THREAD; i < N; i += THREADS) y[i] = x[i];
}

__constant__ float lookup[512];

KERNEL instruction_latency__constant_table(const float* x, float* y) {
    float sum = x[THREAD];
    for (int i = 0; i < 16; ++i) sum += lookup[threadIdx.x + i];
    y[THREAD] = sum;
}

KERNEL launch_bound__empty() {}

KERNEL launch_bound__tiny(const float* x, float* y) { y[THREAD] = x[THREAD] + 1; }

KERNEL launch_bound__one_wave(const float* x, float* y) { y[THREAD] = x[THREAD] + 1; }

int main() {
    float *x, *y;
    int* next;
    cudaMalloc(&x, N * 4), cudaMalloc(&y, N * 4), cudaMalloc(&next, N * 4);
    cudaMemset(y, 0, N * 4);
    set_up<<<N / 256, 256>>>(x, next);
    int sms;
    cudaDeviceGetAttribute(&sms, cudaDevAttrMultiProcessorCount, 0);
    auto x4 = (float4*)x, y4 = (float4*)y;
    const int full = 8 * sms, many = 32 * sms, shared = 96 << 10;
    const dim3 tiles(128, 128), strip(32, 8), square(32, 32);

    dram_bound__copy<<<N / 1024, 256>>>(x4, y4);
    dram_bound__scalar_copy<<<N / 256, 256>>>(x, y);
    dram_bound__axpy<<<many, 256>>>(x, y);
    dram_bound__padded_transpose<<<tiles, strip>>>(x, y);
    dram_bound__sum<<<full, 256>>>(x4, y);
    compute_bound__fma<<<many, 256>>>(x, y);
    compute_bound__special<<<many, 256>>>(x, y);
    compute_bound__hash<<<many, 256>>>(x, y);
    cache_bound__shared<<<many, 256>>>(x, y);
    cache_bound__l2<<<many, 256>>>(x4, y);
    uncoalesced_access__stride_2<<<many, 256>>>(x, y);
    uncoalesced_access__stride_32<<<N / 1024, 256>>>(x, y);
    uncoalesced_access__transpose<<<N / 512, 256>>>(x, y);
    uncoalesced_access__row_per_thread<<<1024, 256>>>(x, y);
    uncoalesced_access__gather<<<N / 1024, 256>>>(x, y);
    bank_conflicts__32_way<<<full, 256>>>(x, y);
    bank_conflicts__2_way<<<many, 256>>>(x, y);
    bank_conflicts__transpose<<<tiles, strip>>>(x, y);
    local_memory__indexed<<<many, 256>>>(x, y, 7);
    local_memory__random_index<<<full, 256>>>(x, y);
    local_memory__spills<<<many, 256>>>(x, y, 16);
    small_grid__copy<<<8, 256>>>(x4, y4);
    small_grid__fma<<<sms / 4, 1024>>>(x, y);
    small_grid__a_warp_per_sm<<<sms, 32>>>(x, y);
    small_grid__one_thread<<<1, 1>>>(x, y);
    load_imbalance__one_long_block<<<many, 256>>>(x, y);
    cudaFuncSetAttribute(
        low_occupancy__shared_memory, cudaFuncAttributeMaxDynamicSharedMemorySize, shared);
    low_occupancy__shared_memory<<<many, 64, shared>>>(x, y);
    low_occupancy__registers<<<full, 256>>>(x, y, 64);
    low_occupancy__one_chain<<<2 * full, 128>>>(x, y, 32);
    low_occupancy__tiny_blocks<<<N / 128, 32>>>(x, y);
    atomic_contention__one_address<<<full, 256>>>(x, y);
    atomic_contention__histogram<<<many, 256>>>(x, (int*)y);
    atomic_contention__per_warp<<<N / 2048, 256>>>(x, y);
    atomic_contention__shared<<<many, 256>>>(x, y);
    atomic_contention__shared_integers<<<many, 256>>>(x, y);
    fp64_math__chains<<<many, 256>>>(x, y);
    fp64_math__literals<<<many, 256>>>(x, y);
    fp64_math__functions<<<many, 256>>>(x, y);
    tensor_cores_idle__naive<<<square, square>>>((__half*)x, (__half*)x + N, y, 1024);
    tensor_cores_idle__tiled<<<square, square>>>(x, x + N / 2, y, 1024);
    divergence__eight_paths<<<many, 256>>>(x, y);
    divergence__two_paths<<<many, 256>>>(x, y);
    divergence__trip_count<<<many, 256>>>(x, y);
    barrier_stalls__one_warp_works<<<full, 1024>>>(x, y);
    barrier_stalls__one_thread_works<<<many, 256>>>(x, y);
    barrier_stalls__every_step<<<full, 1024>>>(x, y);
    barrier_stalls__tree<<<full, 1024>>>(x, y);
    memory_latency__chase<<<full, 256>>>(next, (int*)y);
    memory_latency__bytes<<<full, 256>>>((char*)x, (char*)y);
    instruction_latency__constant_table<<<many, 256>>>(x, y);
    launch_bound__empty<<<1, 32>>>();
    launch_bound__tiny<<<4, 256>>>(x, y);
    launch_bound__one_wave<<<2 * sms, 256>>>(x, y);

    cudaError_t error = cudaDeviceSynchronize();
    if (error == cudaSuccess) error = cudaGetLastError();
    if (error != cudaSuccess) fprintf(stderr, "%s\n", cudaGetErrorString(error));
    return error != cudaSuccess;
}
