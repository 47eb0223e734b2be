// A product of a row-major and a column-major matrix. A version's aliases hide the defaults.
#include <cutlass/epilogue/collective/collective_builder.hpp>
#include <cutlass/gemm/collective/collective_builder.hpp>
#include <cutlass/gemm/device/gemm_universal_adapter.h>
#include <cutlass/gemm/kernel/gemm_universal.hpp>

using Half = cutlass::half_t;
using Element = Half;
using TileShape = cute::Shape<cute::_128, cute::_256, cute::_64>;
using ClusterShape = cute::Shape<cute::_1, cute::_1, cute::_1>;
using Schedule = cutlass::gemm::KernelTmaWarpSpecializedCooperative;
using EpilogueSchedule = cutlass::epilogue::TmaWarpSpecializedCooperative;
template <class Mainloop, class Epilogue>
using Kernel =
    cutlass::gemm::kernel::GemmUniversal<cute::Shape<int, int, int, int>, Mainloop, Epilogue>;

namespace version {
// VERSION

using Rows = cutlass::layout::RowMajor;
using Epilogue = cutlass::epilogue::collective::CollectiveBuilder<
    cutlass::arch::Sm90, cutlass::arch::OpClassTensorOp, TileShape, ClusterShape,
    cutlass::epilogue::collective::EpilogueTileAuto, float, float, void, Rows, 8, Half, Rows, 8,
    EpilogueSchedule>::CollectiveOp;
using Mainloop = cutlass::gemm::collective::CollectiveBuilder<
    cutlass::arch::Sm90, cutlass::arch::OpClassTensorOp, Element, Rows, 16 / sizeof(Element),
    Element, cutlass::layout::ColumnMajor, 16 / sizeof(Element), float, TileShape, ClusterShape,
    cutlass::gemm::collective::StageCountAutoCarveout<int(sizeof(Epilogue::SharedStorage))>,
    Schedule>::CollectiveOp;
using Gemm = cutlass::gemm::device::GemmUniversalAdapter<Kernel<Mainloop, Epilogue>>;

extern "C" int run(const Element* a, const Element* b, Half* c, void* workspace, int M, int N,
                   int K) {
  auto stride = [](int length) { return cute::make_stride(int64_t(length), cute::_1{}, 0l); };
  Gemm::Arguments arguments{cutlass::gemm::GemmUniversalMode::kGemm,
                            {M, N, K, 1},
                            {a, stride(K), b, stride(K)},
                            {{}, nullptr, stride(N), c, stride(N)}};
  return int(Gemm().run(arguments, workspace));
}
}  // namespace version
