# Shapes that are checked. Keep them small: with no GPU, Triton's interpreter runs them.
tests:
  - {size: 1, seed: 1}
  - {size: 1023, seed: 2}
  - {size: 4097, seed: 3}

# Shapes that are checked and timed.
benchmarks:
  - {size: 1_048_576, seed: 4}
  - {size: 33_554_432, seed: 5}
