description: The sum of a float32 vector.

tests:
  - {size: 1023, seed: 1}
  - {size: 1024, seed: 2}
  - {size: 1025, seed: 3}
  - {size: 32768, seed: 4}
  - {size: 32769, seed: 5}

benchmarks:
  - {size: 1638400, seed: 6}
  - {size: 3276800, seed: 7}
  - {size: 6553600, seed: 8}
  - {size: 13107200, seed: 9}
  - {size: 26214400, seed: 10}
  - {size: 52428800, seed: 11}
