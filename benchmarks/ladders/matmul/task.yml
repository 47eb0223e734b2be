tests:
  - {M: 72, N: 56, K: 40}
benchmarks:
  - {M: 4096, N: 4096, K: 4096}
