description: RMSNorm in bfloat16, forward and backward.

tests:
  - {rows: 1, columns: 64, seed: 1}
  - {rows: 7, columns: 1000, seed: 2}

benchmarks:
  - {rows: 16384, columns: 4096, seed: 3}
