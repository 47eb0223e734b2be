"""The problem: its inputs, its right answer and its tolerance."""

import torch

atol = 1e-6
rtol = 1e-6


def generate_input(size: int, seed: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Gets a shape from task.yml. With no GPU, "cuda" stands for the CPU."""
    generator = torch.Generator("cuda").manual_seed(seed)
    x = torch.randn(size, device="cuda", generator=generator)
    y = torch.randn(size, device="cuda", generator=generator)
    return x, y


def ref_kernel(data: tuple[torch.Tensor, torch.Tensor]) -> torch.Tensor:
    x, y = data
    return x + y
