tests:
  - {n: 5008}
benchmarks:
  - {n: 67108864}
