tests:
  - {rows: 3, columns: 333}
benchmarks:
  - {rows: 8192, columns: 8192}
