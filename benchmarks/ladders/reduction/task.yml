tests:
  - {n: 5004}
benchmarks:
  - {n: 67108864}
