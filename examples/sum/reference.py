"""The sum of a float32 vector. `data` is (values, output)."""

import torch

atol = 0.0
rtol = 1e-5

Data = tuple[torch.Tensor, torch.Tensor]


def generate_input(size: int, seed: int) -> Data:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    generator = torch.Generator(device).manual_seed(seed)
    # Values from 0.5 to 1.5 do not cancel, so on the test shapes a single lost one shows.
    values = torch.rand(size, device=device, generator=generator) + 0.5
    return values, torch.zeros((), device=device)


def ref_kernel(data: Data) -> torch.Tensor:
    values, _ = data
    return values.sum(dtype=torch.float64).float()


# The reference is written to be exact. This is what a program would call.
baselines = {"torch.sum": lambda data: data[0].sum()}
