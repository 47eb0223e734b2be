"""conv2d in float32: NCHW, no padding, stride 1. `data` is (image, weight, output).

No tolerance is declared, since a fixed one would have to allow for cuDNN's own error on the largest
shape, and would then be far too loose on the others.
"""

import torch

Data = tuple[torch.Tensor, torch.Tensor, torch.Tensor]


def generate_input(size: int, kernelsize: int, channels: int, batch: int, seed: int) -> Data:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    generator = torch.Generator(device).manual_seed(seed)

    def normal(*shape: int) -> torch.Tensor:
        return torch.randn(shape, device=device, generator=generator)

    out_size = size - kernelsize + 1
    return (
        normal(batch, channels, size, size),
        normal(channels, channels, kernelsize, kernelsize),
        torch.empty(batch, channels, out_size, out_size, device=device),
    )


def ref_kernel(data: Data) -> torch.Tensor:
    image, weight, _ = data
    # cuDNN rounds float32 to TF32 unless told not to.
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        return torch.nn.functional.conv2d(image, weight)
