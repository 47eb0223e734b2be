// The same product through the 2.x API, which uses Ampere's instructions.
#include <cutlass/gemm/device/gemm.h>

using Half = cutlass::half_t;
using Rows = cutlass::layout::RowMajor;
using Gemm = cutlass::gemm::device::Gemm<Half, Rows, Half, cutlass::layout::ColumnMajor, Half, Rows,
                                         float, cutlass::arch::OpClassTensorOp, cutlass::arch::Sm80>;

extern "C" int run(const Half* a, const Half* b, Half* c, void*, int M, int N, int K) {
  return int(Gemm()({{M, N, K}, {a, K}, {b, K}, {c, N}, {c, N}, {1.0f, 0.0f}}));
}
