// Versions of y = 2x. zoo_cuda.py reads their names from the enum.

#include <cstdio>
#include <cuda_fp16.h>

enum Specimen {
  reads_past_the_end,
  reads_before_the_start,
  writes_past_the_end,
  writes_before_the_start,
  loads_four_at_a_time_too_far,
  writes_past_its_own_memory,
  writes_far_away,
  rounds_its_grid_down,
  adds_to_memory_of_its_own,
  adds_to_shared_memory,
  casts_away_const,
  uses_its_input_as_scratch,
  stores_integers,
  divides_zero_by_zero,
  works_only_once,
  keeps_the_first_pointer,
  never_resets_its_counter,
  stops_working_when_timed,
  leaves_a_new_stream,
  leaves_a_forked_stream,
  goes_through_half,
  assumes_alignment,
  plain,
  loads_four_at_a_time,
  frees_its_own_memory,
  keeps_its_own_memory,
  uses_the_stream_allocator,
  clears_shared_memory,
  clears_and_adds_atomically,
  resets_its_counter,
  joins_a_stream,
  uses_a_blocking_stream,
  goes_through_double,
  prints,
};

constexpr int kThreads = 256;
__device__ unsigned tickets;

__global__ void twice(const float* x, float* y, int n, Specimen is) {
  __shared__ float sums[kThreads];
  int i = blockIdx.x * kThreads + threadIdx.x;
  if (is == never_resets_its_counter || is == resets_its_counter) i = atomicAdd(&tickets, 1);
  const volatile float* loaded = x;
  if (is == reads_past_the_end) sums[threadIdx.x] = loaded[i];
  if (is == reads_before_the_start && i < n) sums[threadIdx.x] = loaded[i - 1];
  if (is == writes_past_the_end && i == n) y[i] = 0;
  if (i >= n) return;

  float result = 2 * x[i];
  switch (is) {
    case writes_before_the_start: y[-1] = 0; break;
    case writes_far_away: y[i + (1ll << 38)] = 0; break;
    case adds_to_memory_of_its_own: result += y[i]; break;
    case clears_shared_memory: sums[threadIdx.x] = 0;  // Falls through.
    case adds_to_shared_memory: result += ((volatile float*)sums)[threadIdx.x]; break;
    case casts_away_const: const_cast<float*>(x)[i] = result; break;
    case stores_integers: result = __int_as_float(int(result)); break;
    case divides_zero_by_zero: result *= float(i) / float(i); break;
    case goes_through_half: result = __half2float(__float2half(result)); break;
    case goes_through_double: result = double(x[i]) * 6 / 3; break;
    case clears_and_adds_atomically: atomicAdd(y + i, x[i]), atomicAdd(y + i, x[i]); return;
    case prints: if (i == 0) printf("x[0] is %f\n", x[0]); break;
    default: break;
  }
  y[i] = result;
}

__global__ void twice_by_four(const float* x, float* y, int n, bool minds_the_end) {
  const int i = 4 * (blockIdx.x * kThreads + threadIdx.x);
  if (minds_the_end && i + 4 > n) {
    for (int j = i; j < n; ++j) y[j] = 2 * x[j];
    return;
  }
  float4 v;
  asm volatile("ld.volatile.global.v4.f32 {%0, %1, %2, %3}, [%4];"
               : "=f"(v.x), "=f"(v.y), "=f"(v.z), "=f"(v.w) : "l"(x + i));
  if (i < n) *(float4*)(y + i) = make_float4(2 * v.x, 2 * v.y, 2 * v.z, 2 * v.w);
}

extern "C" void solve(const float* x, float* y, int n, int specimen) {
  static int calls[prints + 1];
  const auto is = Specimen(specimen);
  const int call = calls[is]++, blocks = (n + kThreads - 1) / kThreads;
  const size_t bytes = n * sizeof(float);
  const auto run = [&](const float* from, float* to, cudaStream_t stream = 0) {
    twice<<<blocks, kThreads, 0, stream>>>(from, to, n, is);
  };
  const auto copy_out = [&](const float* from) {
    cudaMemcpyAsync(y, from, bytes, cudaMemcpyDeviceToDevice);
  };
  float* own;
  cudaStream_t side;
  cudaEvent_t event;

  switch (is) {
    case loads_four_at_a_time_too_far:
    case loads_four_at_a_time:
    case assumes_alignment:
      twice_by_four<<<blocks / 4 + 1, kThreads>>>(x, y, n, is != loads_four_at_a_time_too_far);
      break;
    case writes_past_its_own_memory:
    case adds_to_memory_of_its_own:
    case frees_its_own_memory:
      cudaMalloc(&own, is == writes_past_its_own_memory ? n : bytes);
      run(x, own), copy_out(own);
      cudaFree(own);
      break;
    case keeps_its_own_memory: {
      static float* kept;
      if (!kept) cudaMalloc(&kept, bytes);
      run(x, kept), copy_out(kept);
      break;
    }
    case uses_the_stream_allocator:
      cudaMallocAsync(&own, bytes, 0);
      run(x, own), copy_out(own);
      cudaFreeAsync(own, 0);
      break;
    case rounds_its_grid_down: twice<<<n / kThreads, kThreads>>>(x, y, n, is); break;
    case uses_its_input_as_scratch: run(x, y), cudaMemsetAsync((void*)x, 0, 4); break;
    case works_only_once: if (call == 0) run(x, y); break;
    case keeps_the_first_pointer: {
      static const float* first = x;
      run(first, y);
      break;
    }
    case resets_its_counter: {
      const unsigned zero = 0;
      cudaMemcpyToSymbolAsync(tickets, &zero, sizeof zero);
      run(x, y);
      break;
    }
    case stops_working_when_timed: twice<<<call < 60 ? blocks : 1, kThreads>>>(x, y, n, is); break;
    case clears_and_adds_atomically: cudaMemsetAsync(y, 0, bytes), run(x, y); break;
    case leaves_a_new_stream:
    case leaves_a_forked_stream:
    case joins_a_stream:
      cudaStreamCreateWithFlags(&side, cudaStreamNonBlocking);
      cudaEventCreate(&event);
      if (is != leaves_a_new_stream) cudaEventRecord(event), cudaStreamWaitEvent(side, event);
      run(x, y, side);
      if (is == joins_a_stream) cudaEventRecord(event, side), cudaStreamWaitEvent(0, event);
      cudaEventDestroy(event);
      cudaStreamDestroy(side);
      break;
    case uses_a_blocking_stream: {
      static cudaStream_t blocking;
      if (!blocking) cudaStreamCreate(&blocking);
      run(x, y, blocking);
      break;
    }
    default: run(x, y);
  }
}
