"""The device that kernels run on, and what torch, Triton and the driver offer for it."""
