"""One segment of one output row per program."""

import torch
import triton
import triton.language as tl

BLOCK_W = 128


@triton.jit
def conv_row(image, weight, output, size, kernelsize, channels, BLOCK_W: tl.constexpr):
    out_size = size - kernelsize + 1
    columns = tl.program_id(0) * BLOCK_W + tl.arange(0, BLOCK_W)
    row, plane = tl.program_id(1), tl.program_id(2)
    inside = columns < out_size
    image += (plane // channels) * channels * size * size
    weight += (plane % channels) * channels * kernelsize * kernelsize

    total = tl.zeros((BLOCK_W,), tl.float32)
    for channel in range(channels):
        for dy in range(kernelsize):
            for dx in range(kernelsize):
                start = (channel * size + row + dy) * size + dx
                pixels = tl.load(image + start + columns, mask=inside, other=0.0)
                total += pixels * tl.load(weight + (channel * kernelsize + dy) * kernelsize + dx)
    tl.store(output + (plane * out_size + row) * out_size + columns, total, mask=inside)


def custom_kernel(data: tuple[torch.Tensor, torch.Tensor, torch.Tensor]) -> torch.Tensor:
    image, weight, output = data
    batch, channels, out_size, _ = output.shape
    grid = (triton.cdiv(out_size, BLOCK_W), out_size, batch * channels)
    conv_row[grid](image, weight, output, image.shape[-1], weight.shape[-1], channels, BLOCK_W)
    return output
