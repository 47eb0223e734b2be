tests:
  - {n: 192}
benchmarks:
  - {n: 6144}
