# What to try, best first: a table, then a finding or finding/kind, then a strategy's tag.
# "TAG if A !B" holds only for code that is known to have the trait A, and not known to have B.
# code.py has the traits, and the figures that a text may quote. Of one tag, the first that holds is given.
# For a Triton kernel whose settings are known, triton_settings.py comes before this file.
cuda:
  dram_bound/at_limit:
    move_fewer_bytes: stop here, or move fewer bytes by fusing with a neighbour or a narrower type
  dram_bound/saturated:
    move_fewer_bytes: see in a full profile whether all of its bytes are needed, and move fewer
  cache_bound/stores:
    move_fewer_bytes: write less, by fusing it with the kernel that reads its output
  redundant_traffic/passes:
    single_pass: read each row once, and keep it in registers from one pass to the next
    clusters if has_tma: if a block cannot hold a row, let a cluster of blocks share it
  redundant_traffic:
    shared_memory_tiles if !fills_shared_memory !async_copy: load a tile once a block, and reuse it from shared memory
    register_tiles: compute more outputs a thread, so that a loaded value is used more often
  unfused/intermediates:
    move_fewer_bytes: do the steps in one kernel, and keep what lies between them in registers
  unfused:
    fewer_launches: fuse the kernels, or give one launch a batch of the work
  dram_bound: &more_in_flight
    vector_loads if !wide_loads: "it makes {load_bytes}-byte loads: load 16 bytes, as a float4 or an int4"
    vector_loads if !known_code: load 16 bytes a thread, as a float4 or an int4
    hide_stalls if few_loads: "a thread has too few loads in flight ({loads}): give it 4 or more, and issue all before using any"
    hide_stalls: issue several independent loads before using any
    tma if has_tma fills_shared_memory !shuffle !async_copy: fill shared memory with one TMA copy
  memory_latency: *more_in_flight
  compute_bound/at_limit:
    fewer_instructions: stop here, or do less arithmetic, by a cheaper algorithm or type
  compute_bound/tensor: &product
    hide_stalls if !async_copy: fetch the next tile with cp.async or TMA while this one is multiplied
    register_tiles: give each warp a larger tile, so that a fragment is used more often
    tensor_cores if hopper mma_sync: "it uses mma.sync: Hopper's peak takes wgmma, as in CUTLASS's 3.x kernels"
  instruction_latency/tensor: *product
  compute_bound:
    vector_loads if few_loads !wide_loads: &shared_work "it makes {load_bytes}-byte loads: load 16 bytes, and share its other instructions among them"
    fewer_instructions if integer_division: it divides whole numbers; use shifts, constants or a 2-D grid
    vector_loads if mostly_addresses !wide_loads: *shared_work
    fewer_instructions: hoist what a loop does not change, and use intrinsics or half2
    hide_stalls: keep several independent accumulators
  cache_bound/l1:
    vector_loads if few_loads !wide_loads: "it makes {load_bytes}-byte loads: load 16 bytes, as a float4 or an int4"
    register_tiles: compute several outputs a thread, so that a loaded value is used more often
    vector_loads if !wide_loads: read memory 16 bytes at a time
  cache_bound/l2:
    shared_memory_tiles if fills_shared_memory: use a larger tile, so that fewer blocks fetch the same data
    shared_memory_tiles: load a tile once a block, and reuse it from shared memory
  uncoalesced_access/one_side:
    shared_memory_tiles: only its loads or only its stores are strided; turn a tile in shared memory
    coalescing: or see whether another order of the threads suits both
  uncoalesced_access:
    coalescing: let threadIdx.x run along the dimension with stride 1, as by giving a row to a block
    shared_memory_tiles: if one side must be strided, turn the tile in shared memory
  bank_conflicts:
    shared_memory_padding: pad each row of the tile by one word, or XOR the column with the row
  local_memory:
    avoid_local_memory: unroll so that array indices are constants; for spills, loosen
      __launch_bounds__ or hold less a thread
  small_grid:
    more_blocks: cut the work into {enough_blocks} blocks or more, splitting long rows or sums
  load_imbalance:
    more_blocks: use more and shorter blocks, and split the longest
  low_occupancy/registers:
    hide_stalls: give each warp more independent loads and sums
    occupancy: "or spread a block's values over more threads, so that each needs fewer registers"
  low_occupancy/shared_memory:
    occupancy: take less shared memory a block, or let more threads share it
    hide_stalls: or give each warp more independent loads and sums
  low_occupancy/block_size:
    vector_loads if few_loads !wide_loads: "a thread makes a few {load_bytes}-byte loads and ends: load 16 bytes, in fewer blocks"
    occupancy: use blocks of 128 to 512 threads, with even work for their warps
    vector_loads if !wide_loads: give each thread more work, 16 bytes at a time
  atomic_contention/shared:
    reduce_before_atomics: keep a copy of the counters for each thread of a warp, in a bank of its own
  atomic_contention:
    reduce_before_atomics if shared_memory !few_blocks: give each block many times the input, so that fewer blocks add their results
    reduce_before_atomics if shared_memory !large_blocks: use blocks of 1,024 threads, so that fewer blocks add their results and the SMs stay full
    reduce_before_atomics if shared_memory: let the blocks add to several copies of the result, and sum those afterwards
    reduce_before_atomics: sum in the thread and the block first, or count in a copy in shared memory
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
    fewer_barriers if !shuffle !turns_a_tile: spread serial steps over the block, and reduce or scan by warp shuffles
    vector_loads if few_loads !wide_loads: "it makes {load_bytes}-byte loads: load 16 bytes, so that a barrier serves more values"
    fewer_barriers: do more work between barriers, or use smaller blocks
    scan if !shuffle !turns_a_tile shared_memory: for a running sum, scan within each warp first
  instruction_latency/replays:
    shared_memory_tiles: copy the table to shared memory, which serves 32 addresses at once
  instruction_latency:
    vector_loads if few_loads !wide_loads: *shared_work
    hide_stalls: unroll, and keep several independent accumulators
  launch_bound:
    fewer_launches: fuse it with a neighbour or batch the work; no tuning removes this part
triton:
  dram_bound/at_limit:
    fusion: stop here, or move fewer bytes by fusing with a neighbour or a narrower type
  dram_bound/saturated:
    fusion: see in a full profile whether all of its bytes are needed, and move fewer
  cache_bound/stores:
    fusion: write less, by fusing it with the kernel that reads its output
  redundant_traffic/passes:
    single_pass: make the block as wide as the row, load it once, and keep it from one pass to the next
    online_softmax if exp: if a row is too long for that, find its maximum and its sum in one pass
  redundant_traffic/product:
    grouped_order: group the tiles, so that L2 serves their operands
  redundant_traffic:
    block_size: use larger tiles, so that fewer programs fetch the same data
  unfused/intermediates:
    flash_attention if attention: walk the keys with an online softmax, so that the scores stay on the chip
    fusion: do the steps in one kernel, and keep what lies between them in registers
  unfused:
    fusion: fuse the kernels, with the torch calls round them, or batch the work
  dram_bound:
    block_size if !known_settings: keep more bytes in flight, with 32 to 64 bytes of the block a thread
    grouped_order if product: group the tiles, so that L2 serves their operands
    autotune: search the block and num_warps
  compute_bound/at_limit:
    fewer_instructions: stop here, or do less arithmetic, by a cheaper algorithm or type
    fp8 if product: if the operands can bear it, multiply in fp8
  compute_bound/tensor: &triton_product
    num_stages if !known_settings: try 3 stages or more, so that loads overlap tl.dot
    block_size if !known_settings: try tiles of 128 by 128, 64 deep, with 8 warps
    fewer_instructions if exp_in_loop: use tl.exp2, with log2(e) in the scale
    # On Hopper, attention waits for its softmax and not for its loads.
    tensor_descriptors if has_tma known_settings !tma !several_products: &descriptors load and store the tiles through tensor descriptors
    tensor_descriptors if has_tma known_settings !tma !hopper: *descriptors
    persistent_matmul if tma !several_products: keep one program on each SM, and loop over the tiles
    warp_specialisation if tma !hopper: give loading and multiplying to different warps
    autotune: search the tile, num_warps and num_stages together
  instruction_latency/tensor: *triton_product
  compute_bound:
    fewer_instructions if reduction_in_loop !product: accumulate element by element, and reduce once after the loop
    fewer_instructions if division_in_loop: take the % and // of whole blocks out of the loop
    fewer_instructions if division: avoid % and // on whole blocks, as with a 2-D grid
    fewer_instructions if mask_in_loop: hoist offsets and masks out of the loop
    autotune: search block sizes and num_warps
  cache_bound/l1:
    block_size if !known_settings: use larger tiles, so that a loaded value is used more often
    fewer_instructions if reduction_in_loop !product: take the reduction, which goes through shared memory, out of the loop
    coalescing if transpose !product: load the tile in the order in which it is used, to save the transpose
    autotune: search block sizes and num_warps
  cache_bound/l2:
    block_size if !known_settings: use larger tiles, so that fewer programs fetch the same data
    autotune: search block sizes and num_warps
  uncoalesced_access:
    coalescing: use a 2-D block that runs along each tensor's dimension with stride 1
    scan if load_in_loop !product: if each step needs the one before, scan a block of steps at a time
  bank_conflicts:
    autotune: Triton lays out shared memory itself; try other block shapes and num_warps
    coalescing if transpose: load the tile in the order in which it is used, to save the transpose
  local_memory:
    num_warps if !known_settings: raise num_warps, so that each thread holds less of the block
    block_size: use smaller blocks, and loop over them if a program needs them all
  small_grid:
    coalescing if strided load_in_loop: give each program a few rows, and a 2-D block that runs along them
    block_size if !loop: use smaller blocks, for {enough_blocks} programs or more
    stream_k if product !several_products: share the steps along K among the SMs
    split_k: if there are few outputs, split the sum over programs
  load_imbalance:
    stream_k if product !several_products: share the last wave's steps along K among the SMs
    block_size: use smaller blocks, so that the last wave matters less
    split_k if loop: split the longest sums over programs
  low_occupancy/registers:
    num_warps if !known_settings: raise num_warps, so that each thread holds less
    block_size: use a smaller block
  low_occupancy/shared_memory:
    num_stages if async_copy: use fewer stages
    block_size: use smaller tiles
  low_occupancy/block_size:
    block_size: give each program a larger block, and 4 or 8 warps
    persistent_kernel if !loop: or let a few programs on each SM loop over the tiles
  atomic_contention:
    reduce_before_atomics: reduce a large block with tl.sum first, and pass sem="relaxed"
    persistent_kernel: carry the sum over many tiles, for one atomic a program
    norm_backward if reduction atomic: in a norm's backward pass, keep a share of the weights' gradient in each program
  fp64_math:
    single_precision: convert with .to(tl.float32) after the load
  tensor_cores_idle:
    tensor_cores: use tl.dot on halves, or input_precision="tf32" or "tf32x3", if accurate enough
  divergence:
    num_warps: use no more threads than the block has elements
    fewer_instructions if mask: fit the block to the data, so that masks leave few lanes idle
  barrier_stalls:
    fewer_instructions if reduction_in_loop !product: accumulate element by element, and reduce once after the loop
    num_warps if !known_settings: use fewer warps; one needs no barrier
    autotune: search block sizes and num_warps
  memory_latency:
    block_size if !known_settings: use a larger block, so that each thread loads 16 bytes or more at once
    coalescing if known_code !wide_loads !tma: "it makes {load_bytes}-byte loads: pad the rows to 16 bytes, or declare that with tl.multiple_of"
    num_stages if load_in_loop !product !async_copy: pipeline the loop with tl.range(..., num_stages=3)
    autotune: search block sizes and num_warps
  instruction_latency:
    fewer_instructions if reduction_in_loop !product: accumulate element by element, and reduce once after the loop
    autotune: search block sizes and num_warps, for more elements a thread
  launch_bound:
    fusion: fuse it with a neighbour or batch the work; no tuning removes this part
cutlass:
  dram_bound/at_limit:
    move_fewer_bytes: stop here, or move fewer bytes, by fewer passes or a narrower type
    epilogue_fusion: if it follows a product, do its work in that product's epilogue
  unfused/intermediates:
    epilogue_fusion: do the work that follows a product in that product's epilogue
  compute_bound/at_limit:
    fewer_instructions: stop here, or do less arithmetic, by a cheaper algorithm or type
    fp8 if product has_tma: if the operands can bear it, multiply in fp8
  compute_bound/tensor:
    wgmma if hopper mma_sync: "it uses mma.sync: take the 3.x builder's kernels, which use wgmma"
    tile_shape: try tiles of 128 by 128 or 128 by 256
    warp_specialisation if tma: try the cooperative and the ping-pong schedule
    stage_count: use as many stages as fit
  cache_bound/l2:
    clusters if tma: use a cluster of two, whose blocks share a load
    tile_shape: use a larger tile, so that fewer blocks fetch the same data
  uncoalesced_access:
    coalescing: lay the threads of the tiled copy along the mode with stride 1
    collective_builder if product: declare 16-byte alignment, and let the builder choose the copies
  bank_conflicts:
    shared_memory_padding: compose the shared layout with a Swizzle, or pad its rows by 16 bytes
    collective_builder if product: or let the builder choose the layout
  local_memory:
    tile_shape: use a smaller tile, or more warps for it
    avoid_local_memory: index register tensors only by constants, in unrolled loops
  small_grid:
    tile_shape: use smaller tiles, for at least one on each SM
    stream_k if product: if K is long, share the tiles along K
  load_imbalance:
    stream_k if product: share the last wave's tiles along K
    tile_shape: choose a tile whose count fills whole waves
  low_occupancy/shared_memory:
    stage_count if async_copy: use fewer stages
    tile_shape: use a smaller tile
  tensor_cores_idle:
    collective_builder: use OpClassTensorOp, if half, bfloat16 or TF32 is accurate enough
  memory_latency:
    stage_count if product: use more stages
    vector_loads if !wide_loads !tma: copy 128 bits a thread
  launch_bound:
    epilogue_fusion: do its work in the epilogue of the product before it
    fewer_launches: or batch the work; no tuning removes this part
# These name no language's constructs, and have no entries in the knowledge base.
general:
  dram_bound/at_limit: &stop_for_memory
    fusion: stop here, or move fewer bytes by fusing with a neighbour or a narrower type
  compute_bound/at_limit: &stop_for_arithmetic
    fewer_instructions: stop here, or do less arithmetic, by a cheaper algorithm or type
  dram_bound: &wider
    vector_loads if !wide_loads: "it makes {load_bytes}-byte loads: give a thread neighbouring values, 16 bytes or more"
    hide_stalls: give each thread several independent loads
  memory_latency: *wider
  redundant_traffic/passes:
    single_pass: read each value once, and keep it on the chip from one pass to the next
  redundant_traffic: &larger_tiles
    block_size: use larger tiles, so that a loaded value is used more often
  cache_bound: *larger_tiles
  unfused:
    fusion: do the steps in one kernel
  compute_bound/tensor: &overlap
    num_stages if !async_copy: load the next tiles while these are multiplied
    block_size: try other tiles, of about 128 by 128
  instruction_latency/tensor: *overlap
  compute_bound:
    fewer_instructions: do less arithmetic for each value, above all on indices
  instruction_latency:
    hide_stalls: give each thread several independent values to work on
  uncoalesced_access:
    coalescing: have neighbouring threads access neighbouring addresses
  bank_conflicts:
    shared_memory_padding: pad or swizzle the tile in shared memory
  local_memory:
    block_size: give each thread fewer values to hold
  small_grid:
    more_blocks: cut the work into {enough_blocks} blocks or more
  load_imbalance:
    more_blocks: use more and shorter blocks, and split the longest
  low_occupancy/block_size:
    block_size: give each block more work, and 128 to 512 threads
  low_occupancy:
    block_size: use smaller tiles, so that more blocks fit on an SM
  atomic_contention:
    reduce_before_atomics: sum within a block first, and add to memory once
  fp64_math:
    single_precision: make constants and intermediates float32
  tensor_cores_idle:
    tensor_cores: multiply on the tensor cores, if half, bfloat16 or TF32 is accurate enough
  divergence:
    uniform_branches: group the work so that a warp's threads take one path
  barrier_stalls:
    fewer_barriers: do more work between the steps that the whole block waits for
  launch_bound: &fuse_it
    fusion: fuse it with a neighbour or batch the work; no tuning removes this part
helion:
  dram_bound: &helion_blocks
    block_size if !wide_loads: "it makes {load_bytes}-byte loads: raise block_sizes in its helion.Config"
    autotune: or give no config, so that Helion searches for one
  memory_latency: *helion_blocks
  low_occupancy/block_size: *helion_blocks
  compute_bound/tensor: &helion_product
    num_stages if !async_copy: set num_stages=3 in its helion.Config
    autotune: give no config, so that Helion searches for one
  instruction_latency/tensor: *helion_product
  local_memory:
    num_warps: raise num_warps in its helion.Config, or lower block_sizes
  small_grid:
    block_size: lower block_sizes in its helion.Config, for {enough_blocks} programs or more
torch:
  dram_bound/at_limit: *stop_for_memory
  compute_bound/at_limit: *stop_for_arithmetic
  launch_bound: *fuse_it
  unfused:
    fusion: put the steps under one torch.compile with fullgraph=True, or write one kernel for them
  "*":
    autotune: compile with mode="max-autotune-no-cudagraphs"
    own_kernel: or write this step as a kernel of your own
library:
  dram_bound/at_limit: *stop_for_memory
  compute_bound/at_limit: *stop_for_arithmetic
  uncoalesced_access:
    coalescing: "it is a library's kernel: give it tensors that are contiguous in the order that it walks them"
  "*":
    fusion: "it is a library's kernel: change the call, or fuse its work into your own"
