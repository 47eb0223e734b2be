tests:
  - {rows: 1, cols: 3}
  - {rows: 5, cols: 260}
  - {rows: 3, cols: 255}
  - {rows: 65, cols: 1025}
  - {rows: 7, cols: 20_000}

benchmarks:
  - {rows: 4096, cols: 1024}
  - {rows: 8192, cols: 8192}
