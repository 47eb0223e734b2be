tests:
  - {heads: 1, length: 256, width: 32}
benchmarks:
  - {heads: 32, length: 2048, width: 128}
