tests:
  - {rows: 3, columns: 332}
benchmarks:
  - {rows: 8192, columns: 4096}
