// CUTLASS's default float32 GEMM, which uses no tensor cores.

#include <cstdio>

#include <cutlass/gemm/device/gemm.h>

using RowMajor = cutlass::layout::RowMajor;
using Gemm = cutlass::gemm::device::Gemm<float, RowMajor, float, RowMajor, float, RowMajor>;

extern "C" void solve(const Gemm::ElementA* A, const Gemm::ElementB* B, Gemm::ElementC* C,
                      int M, int N, int K) {
  const Gemm::Arguments arguments({M, N, K}, {A, K}, {B, N}, {C, N}, {C, N}, {1.0f, 0.0f});
  const cutlass::Status status = Gemm()(arguments);
  if (status != cutlass::Status::kSuccess) puts(cutlassGetStatusString(status));
}
