// The candidate: the sum of two vectors, tiled with CuTe.

#include <cute/tensor.hpp>

using Tile = cute::Shape<cute::_1024>;
using Threads = cute::Layout<cute::Shape<cute::_256>>;

// This thread's elements of this block's tile.
template <class Tensor>
__device__ auto own_part(Tensor whole) {
  auto tile = cute::local_tile(whole, Tile{}, cute::make_coord(blockIdx.x));
  return cute::local_partition(tile, Threads{}, threadIdx.x);
}

__global__ void add(const float* x, const float* y, float* out, int size) {
  auto shape = cute::make_shape(size);
  auto own_x = own_part(cute::make_tensor(cute::make_gmem_ptr(x), shape));
  auto own_y = own_part(cute::make_tensor(cute::make_gmem_ptr(y), shape));
  auto own_out = own_part(cute::make_tensor(cute::make_gmem_ptr(out), shape));
  auto positions = own_part(cute::make_identity_tensor(shape));
  for (int i = 0; i < cute::size(own_out); ++i) {
    if (cute::elem_less(positions(i), shape)) own_out(i) = own_x(i) + own_y(i);
  }
}

// Pointers to const are inputs, other pointers are outputs, and scalars come from the shape.
extern "C" void solve(const float* x, const float* y, float* out, int size) {
  const int blocks = cute::ceil_div(size, cute::size(Tile{})), threads = cute::size(Threads{});
  add<<<blocks, threads>>>(x, y, out, size);
}
