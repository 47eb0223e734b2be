# What to try, best first: backend, then finding or finding/kind, then an entry's tag.
# Where cutlass has nothing for a finding, cuda's advice holds; its tags may name cuda's entries.
cuda:
  dram_bound/at_limit:
    move_fewer_bytes: stop here, or move fewer bytes by fusing with a neighbour or a narrower type
    vector_loads: for the last few percent, sweep the loads a thread and the grid's size
  dram_bound/saturated:
    move_fewer_bytes: see in a full profile whether all of its bytes are needed, and move fewer
  cache_bound/stores:
    move_fewer_bytes: write less, by fusing it with the kernel that reads its output
  dram_bound:
    vector_loads: keep more bytes in flight, with 16-byte loads and several of them a thread
    move_fewer_bytes: read each value once, by fusing passes or kernels
  compute_bound/at_limit:
    fewer_instructions: stop here, or do less arithmetic, by a cheaper algorithm or type
  compute_bound/tensor:
    hide_stalls: fetch the next tile with cp.async or TMA while this one is multiplied
    register_tiles: give each warp a larger tile, so that a fragment is used more often
  compute_bound:
    fewer_instructions: hoist index arithmetic, avoid division, and use intrinsics or half2
    hide_stalls: keep several independent accumulators
  cache_bound/l1:
    register_tiles: compute several outputs a thread, so that a loaded value is used more often
    vector_loads: read shared and global memory 16 bytes at a time
  cache_bound/l2:
    shared_memory_tiles: load a larger tile once a block, and reuse it from shared memory
  uncoalesced_access:
    coalescing: let threadIdx.x run along the dimension with stride 1
    shared_memory_tiles: if one side must be strided, turn the tile in shared memory
  bank_conflicts:
    shared_memory_padding: pad each row of the tile by one word, or XOR the column with the row
  local_memory:
    avoid_local_memory: unroll so that array indices are constants; for spills, loosen
      __launch_bounds__ or hold less a thread
  small_grid:
    more_blocks: cut the work into several blocks for each SM, splitting long rows or sums
  load_imbalance:
    more_blocks: use more and shorter blocks, and split the longest
  low_occupancy/registers:
    occupancy: cap registers with __launch_bounds__(threads, blocks), short of spilling
    hide_stalls: or give each warp more independent loads and sums
  low_occupancy/shared_memory:
    occupancy: take less shared memory a block, or let more threads share it
    hide_stalls: or give each warp more independent loads and sums
  low_occupancy/block_size:
    occupancy: use blocks of 128 to 512 threads, with even work for their warps
    vector_loads: give each thread more work, 16 bytes at a time
  atomic_contention:
    reduce_before_atomics: sum in the thread and the warp first, or count in private copies
  fp64_math:
    single_precision: write literals as 0.5f, and use float variables and functions
  tensor_cores_idle:
    tensor_cores: use wmma, CUTLASS or cuBLAS, if half, bfloat16 or TF32 is accurate enough
    register_tiles: if it must stay in float32, compute a tile of outputs a thread
  divergence/partial_warps:
    occupancy: launch blocks of a multiple of 32 threads
  divergence:
    uniform_branches: group the work so that a warp's threads take one path, for as many steps
  barrier_stalls:
    fewer_barriers: spread serial steps over the block, and reduce by warp shuffles
  memory_latency:
    vector_loads: load 16 bytes a thread
    hide_stalls: issue several independent loads before using any
  instruction_latency/replays:
    shared_memory_tiles: copy the table to shared memory, which serves 32 addresses at once
  instruction_latency/tensor:
    hide_stalls: fetch the next tile with cp.async or TMA while this one is multiplied
  instruction_latency:
    hide_stalls: unroll, and keep several independent accumulators
  launch_bound:
    fewer_launches: fuse it with a neighbour or batch the work; no tuning removes this part
triton:
  dram_bound/at_limit:
    fusion: stop here, or move fewer bytes by fusing with a neighbour or a narrower type
    block_size: for the last few percent, sweep the block, num_warps and the grid's size
  dram_bound/saturated:
    fusion: see in a full profile whether all of its bytes are needed, and move fewer
  cache_bound/stores:
    fusion: write less, by fusing it with the kernel that reads its output
  dram_bound:
    block_size: keep more bytes in flight, with 32 to 64 bytes of the block a thread
    fusion: read each value once, by fusing passes or kernels
    grouped_order: in a tiled product, group the tiles so that L2 serves their operands
  compute_bound/at_limit:
    fewer_instructions: stop here, or do less arithmetic, by a cheaper algorithm or type
  compute_bound/tensor:
    block_size: try tiles of 128 by 128 or 128 by 256, 64 deep, with 8 warps
    num_stages: try 3 to 5 stages, so that loads overlap tl.dot
    autotune: search those together
  compute_bound:
    fewer_instructions: hoist offsets and masks out of the loop, and avoid % and //
    autotune: search block sizes and num_warps
  cache_bound/l1:
    block_size: use larger tiles, so that a loaded value is used more often
    fewer_instructions: take tl.trans and reductions, which go through shared memory, out of the loop
  cache_bound/l2:
    block_size: use larger tiles, so that fewer programs fetch the same data
  uncoalesced_access:
    coalescing: use a 2-D block that runs along each tensor's dimension with stride 1
  bank_conflicts:
    autotune: Triton lays out shared memory itself; try other block shapes and num_warps
    coalescing: load the tile in the order in which it is used, to save a tl.trans or tl.gather
  local_memory:
    num_warps: raise num_warps, so that each thread holds less of the block
    block_size: or loop over smaller blocks
  small_grid:
    block_size: use smaller blocks, for several programs on each SM
    split_k: if there are few outputs, split the sum over programs
  load_imbalance:
    block_size: use smaller blocks, so that the last wave matters less
    split_k: split the longest sums over programs
  low_occupancy/registers:
    num_warps: raise num_warps, so that each thread holds less; under tl.dot, at most 4 for 64 rows
    block_size: or use a smaller block
  low_occupancy/shared_memory:
    num_stages: use fewer stages
    block_size: or smaller tiles
  low_occupancy/block_size:
    block_size: give each program a larger block, and 4 or 8 warps
    persistent_kernel: or let a few programs on each SM loop over the tiles
  atomic_contention:
    reduce_before_atomics: reduce a large block with tl.sum first, and pass sem="relaxed"
    persistent_kernel: carry the sum over many tiles, for one atomic a program
  fp64_math:
    single_precision: convert with .to(tl.float32) after the load
  tensor_cores_idle:
    tensor_cores: use tl.dot on halves, or input_precision="tf32" or "tf32x3", if accurate enough
  divergence:
    fewer_instructions: fit the block to the data, so that masks leave few lanes idle
    num_warps: use no more threads than the block has elements
  barrier_stalls:
    fewer_instructions: accumulate element by element, and reduce once after the loop
    num_warps: use fewer warps; one needs no barrier
  memory_latency:
    block_size: use a larger block, so that each thread loads 16 bytes or more at once
    num_stages: pipeline the loop with tl.range(..., num_stages=3)
  instruction_latency/tensor:
    num_stages: try 3 to 5 stages, so that loads overlap tl.dot
    num_warps: with a tile of 128 rows or more, try 8 warps
    autotune: search those together with the tile
  instruction_latency:
    fewer_instructions: take reductions out of the loop
    autotune: search block sizes and num_warps, for more elements a thread
  launch_bound:
    fusion: fuse it with a neighbour or batch the work; no tuning removes this part
cutlass:
  dram_bound/at_limit:
    move_fewer_bytes: stop here, or move fewer bytes, by fewer passes or a narrower type
    epilogue_fusion: if it follows a product, do its work in that product's epilogue
    vector_loads: for the last few percent, sweep the loads a thread and the grid's size
  compute_bound/tensor:
    tile_shape: try tiles of 128 by 128 or 128 by 256, and a cluster of two
    stage_count: use as many stages as fit
    collective_builder: on Hopper and later, use the 3.x builder's warp-specialised kernels
  cache_bound/l2:
    tile_shape: use a larger tile or a cluster, so that fewer blocks fetch the same data
  uncoalesced_access:
    coalescing: lay the threads of the tiled copy along the mode with stride 1
    collective_builder: in a product, declare 16-byte alignment and let the builder choose the copies
  bank_conflicts:
    shared_memory_padding: compose the shared layout with a Swizzle, or pad its rows by 16 bytes
    collective_builder: in a product, let the builder choose the layout
  local_memory:
    tile_shape: use a smaller tile, or more warps for it
    avoid_local_memory: index register tensors only by constants, in unrolled loops
  small_grid:
    tile_shape: use smaller tiles, for at least one on each SM
    stream_k: if K is long, share the tiles along K
  load_imbalance:
    stream_k: share the last wave's tiles along K
    tile_shape: choose a tile whose count fills whole waves
  low_occupancy/shared_memory:
    stage_count: use fewer stages
    tile_shape: or a smaller tile
  tensor_cores_idle:
    collective_builder: use OpClassTensorOp, if half, bfloat16 or TF32 is accurate enough
  memory_latency:
    vector_loads: copy 128 bits a thread
    stage_count: in a product, use more stages
  launch_bound:
    epilogue_fusion: do its work in the epilogue of the product before it
    fewer_launches: or batch the work; no tuning removes this part
