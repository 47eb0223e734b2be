"""An autotuned BLOCK_H x BLOCK_W tile of one output plane per program, with masked loads."""

import torch
import triton
import triton.language as tl

TILES = [(8, 128), (16, 64), (32, 32)]


@triton.autotune(
    [triton.Config({"BLOCK_H": height, "BLOCK_W": width}) for height, width in TILES],
    key=["size", "kernelsize"],
)
@triton.jit
def conv_tile(
    image, weight, output, size, kernelsize, channels, BLOCK_H: tl.constexpr, BLOCK_W: tl.constexpr
):
    out_size = size - kernelsize + 1
    columns = (tl.program_id(0) * BLOCK_W + tl.arange(0, BLOCK_W))[None, :]
    rows = (tl.program_id(1) * BLOCK_H + tl.arange(0, BLOCK_H))[:, None]
    plane = tl.program_id(2)
    inside = (rows < out_size) & (columns < out_size)
    tile = image + (plane // channels) * channels * size * size + rows * size + columns
    weight += (plane % channels) * channels * kernelsize * kernelsize

    total = tl.zeros((BLOCK_H, BLOCK_W), tl.float32)
    for _channel in range(channels):
        for _dy in range(kernelsize):
            for _dx in range(kernelsize):
                total += tl.load(tile, mask=inside, other=0.0) * tl.load(weight)
                tile += 1
                weight += 1
            tile += size - kernelsize
        tile += (size - kernelsize) * size
    tl.store(output + (plane * out_size + rows) * out_size + columns, total, mask=inside)


def custom_kernel(data: tuple[torch.Tensor, torch.Tensor, torch.Tensor]) -> torch.Tensor:
    image, weight, output = data
    batch, channels, out_size, _ = output.shape

    def grid(meta: dict[str, int]) -> tuple[int, int, int]:
        across, down = (triton.cdiv(out_size, meta[side]) for side in ("BLOCK_W", "BLOCK_H"))
        return across, down, batch * channels

    conv_tile[grid](image, weight, output, image.shape[-1], weight.shape[-1], channels)
    return output
