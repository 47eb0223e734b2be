tests:
  - {rows: 3, columns: 70}
benchmarks:
  - {rows: 8192, columns: 4096}
