tests:
  - {rows: 3, columns: 333}
benchmarks:
  - {rows: 4096, columns: 8192}
