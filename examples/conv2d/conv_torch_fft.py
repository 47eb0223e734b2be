"""Overlap-save in plain torch: the FFT of each tile, a matrix product per frequency, and back."""

import torch


def custom_kernel(data: tuple[torch.Tensor, torch.Tensor, torch.Tensor]) -> torch.Tensor:
    image, weight, output = data
    batch, channels, out_size, _ = output.shape
    kernelsize = weight.shape[-1]
    tile = max(32, 2 * kernelsize)
    step = tile - kernelsize + 1
    across = -(-out_size // step)

    margin = across * step - out_size
    padded = torch.nn.functional.pad(image, (0, margin, 0, margin))
    tiles = torch.fft.rfft2(padded.unfold(2, tile, step).unfold(3, tile, step))
    filters = torch.fft.rfft2(weight, s=(tile, tile))
    mixed = torch.einsum("bcijuv,ocuv->boijuv", tiles, filters.conj())
    valid = torch.fft.irfft2(mixed, s=(tile, tile))[..., :step, :step]
    planes = valid.transpose(3, 4).reshape(batch, channels, across * step, across * step)
    return output.copy_(planes[..., :out_size, :out_size])
