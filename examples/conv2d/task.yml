description: conv2d in float32, NCHW, with no padding, stride 1, and as many channels out as in.

# Small enough for Triton's interpreter, and ragged against every tile.
tests:
  - {size: 8, kernelsize: 3, channels: 2, batch: 1, seed: 1}
  - {size: 13, kernelsize: 4, channels: 3, batch: 2, seed: 2}
  - {size: 131, kernelsize: 2, channels: 1, batch: 1, seed: 3}

benchmarks:
  - {size: 128, kernelsize: 8, channels: 64, batch: 4, seed: 4}
  - {size: 128, kernelsize: 16, channels: 64, batch: 4, seed: 5}
  - {size: 256, kernelsize: 16, channels: 128, batch: 2, seed: 6}
  - {size: 256, kernelsize: 32, channels: 128, batch: 1, seed: 7}
