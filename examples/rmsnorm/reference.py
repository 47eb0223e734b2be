"""RMSNorm over the rows of a bfloat16 matrix, with a weight for each column."""

import torch

rows, columns = 16384, 4096


class Model(torch.nn.Module):
    def __init__(self, columns: int) -> None:
        super().__init__()
        # Weights of 1 would hide a backward pass that leaves them out.
        self.weight = torch.nn.Parameter((torch.rand(columns) + 0.5).bfloat16())

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        wide = x.float()
        scale = torch.rsqrt(wide.square().mean(-1, keepdim=True) + 1e-6)
        return (wide * scale * self.weight).to(x.dtype)


class BuiltIn(Model):
    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return torch.nn.functional.rms_norm(x, self.weight.shape, self.weight, 1e-6)


baselines = {"torch's rms_norm": BuiltIn}


def get_inputs() -> list[torch.Tensor]:
    return [(3 * torch.randn(rows, columns)).bfloat16()]


def get_init_inputs() -> list[int]:
    return [columns]
