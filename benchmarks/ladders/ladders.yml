# A version is a file and the settings that differ from its own. Each step has the tag of the first
# advice that the version before it got, and the version that follows that advice. The others are
# only timed, to show how much is still to be had.
matmul:
  start: tiles.py
  steps:
    - [block_size, tiles.py TILE_M=128 TILE_N=128 DEPTH=64 WARPS=8]
    - [num_stages, tiles.py TILE_M=128 TILE_N=128 DEPTH=64 WARPS=8 STAGES=3]
    - [block_size, tiles.py TILE_M=128 TILE_N=256 DEPTH=64 WARPS=8 STAGES=3]
    - [tensor_descriptors, descriptors.py TILE_N=256 WARPS=8]
  others: [persistent.py]
norm:
  start: three_passes.py
  steps:
    - [single_pass, one_pass.py]
  others: [one_pass.py WARPS=8, one_pass.py WARPS=16]
transpose:
  start: direct.cu
  steps:
    - [shared_memory_tiles, tiled.cu]
    - [shared_memory_padding, tiled.cu kPadding=1]
    - [vector_loads, tiled.cu kPadding=1 kWidth=4 kThreads=256]
    - [hide_stalls, tiled.cu kPadding=1 kWidth=4 kThreads=256 kTile=64]
attention:
  start: scores_in_memory.py
  steps:
    - [flash_attention, flash.py QUERIES=64 KEYS=64]
    - [num_stages, flash.py QUERIES=64 KEYS=64 STAGES=3]
    - [block_size, flash.py QUERIES=128 KEYS=128 WARPS=8 STAGES=3]
    - [fewer_instructions, flash.py QUERIES=128 KEYS=128 WARPS=8 STAGES=3 BASE_TWO=1]
  others: [descriptors.py]
histogram:
  start: in_global.cu
  steps:
    - [reduce_before_atomics, in_shared.cu]
    - [reduce_before_atomics, in_shared.cu kLoads=16]
    - [reduce_before_atomics, in_shared.cu kLoads=16 kWidth=16]
    - [reduce_before_atomics, in_shared.cu kLoads=16 kWidth=16 kCopies=32]
    - [reduce_before_atomics, in_shared.cu kLoads=16 kWidth=16 kCopies=32 kThreads=1024]
scan:
  start: down_columns.py
  steps:
    - [coalescing, along_rows.py ROWS=4]
    - [block_size, along_rows.py ROWS=4 BLOCK=1024]
    - [autotune, along_rows.py BLOCK=4096]
  others: [along_rows.py ROWS=4 BLOCK=1024 STAGES=3]
softmax:
  start: three_kernels.py WARPS=2
  steps:
    - [fusion, fused.py WARPS=2]
    - [num_warps, fused.py WARPS=8]
reduction:
  start: atomics.cu
  steps:
    - [reduce_before_atomics, shuffles.cu]
    - [reduce_before_atomics, shuffles.cu kLoads=8]
    - [vector_loads, shuffles.cu kLoads=8 kWidth=4]
  others: [shuffles.cu kLoads=4 kWidth=4]
softmax_cuda:
  start: row_per_thread.cu
  steps:
    - [more_blocks, row_per_block.cu]
    - [single_pass, in_registers.cu]
    - [vector_loads, in_registers.cu kWidth=4]
  others: [in_registers.cu kWidth=4 kThreads=256]
