"""Overlap-save, with the Fourier transforms as matrix products on the tensor cores.

Each pass writes its result with the channels innermost, as the next one wants it, so nothing is
padded or transposed in between. The frequencies lie half a step off the usual ones: a real row then
has exactly TILE / 2 complex coefficients, and what wraps round still lands in discarded outputs.
"""

import functools
import math

import torch
import triton
import triton.language as tl

TILES = (32, 64)
# Beyond it, a tile has so few valid outputs that the spectra take gigabytes.
MAX_KERNELSIZE = 48
LINES = 64  # tune: 64, 128
MIX_TILES = 64
MIX_OUTPUTS = 64  # tune: 32, 64
MIX_INPUTS = 32  # tune: 16, 32
MIX_STAGES = 3  # tune: 1, 2, 3
# Six bfloat16 products together keep float32's precision. The interpreter has only float32.
PRECISION = tl.constexpr("ieee" if triton.knobs.runtime.interpret else "bf16x6")


@triton.jit
def dot(left, right, total=None):
    return tl.dot(left, right, total, input_precision=PRECISION)


@triton.jit
def span(axis: tl.constexpr, LENGTH: tl.constexpr):
    return tl.program_id(axis) * LENGTH + tl.arange(0, LENGTH)


@triton.jit
def locate(line, planes, size, across, step):
    """Line (y, tile, plane) is a tile's part of row y. Gives its row's offset, and its first x."""
    plane, tile, y = line % planes, line // planes % across, line // (planes * across)
    return (plane.to(tl.int64) * size + y) * size, tile * step


@triton.jit
def transform_rows(
    source, waves, rows, lines, planes, size, across, step,
    TILE: tl.constexpr, WIDTH: tl.constexpr, LINES: tl.constexpr,
):  # fmt: skip
    """source[plane, y, x] to rows[part, v, line]."""
    line, x, wave = span(0, LINES)[:, None], tl.arange(0, WIDTH), tl.arange(0, TILE)[None, :]
    row, left = locate(line, planes, size, across, step)
    column = left + x[None, :]
    pixels = tl.load(source + row + column, (line < lines) & (column < size), 0.0)
    result = dot(pixels, tl.load(waves + wave * TILE + x[:, None]))
    tl.store(rows + wave.to(tl.int64) * lines + line, result, line < lines)


@triton.jit
def transform_columns(
    rows, waves, spectra, inner, size, step,
    TILE: tl.constexpr, HEIGHT: tl.constexpr, LINES: tl.constexpr,
):  # fmt: skip
    """rows[part, v, y, inner] to spectra[v, u, sign of u, part, tile down, inner]."""
    HALF: tl.constexpr = TILE // 2
    index, y, u = span(0, LINES)[:, None], tl.arange(0, HEIGHT), tl.arange(0, HALF)[None, :]
    down, v, width = tl.program_id(1), tl.program_id(2), tl.cast(inner, tl.int64)
    cos = tl.load(waves + u * TILE + y[:, None])
    sin = tl.load(waves + (HALF + u) * TILE + y[:, None])

    row = down * step + y[None, :]
    rows += (v * size + row) * width + index
    present = (index < inner) & (row < size)
    real, imag = tl.load(rows, present, 0.0), tl.load(rows + HALF * size * width, present, 0.0)

    part = tl.num_programs(1) * width
    spectra += (v * HALF + u) * 4 * part + down * width + index
    even, odd = dot(real, cos), dot(imag, sin)
    tl.store(spectra, even - odd, index < inner)
    tl.store(spectra + 2 * part, even + odd, index < inner)
    even, odd = dot(imag, cos), dot(real, sin)
    tl.store(spectra + part, even + odd, index < inner)
    tl.store(spectra + 3 * part, even - odd, index < inner)


@triton.jit
def mix_channels(
    spectra, filters, mixed, tiles, channels,
    TILES: tl.constexpr, OUTPUTS: tl.constexpr, INPUTS: tl.constexpr,
):  # fmt: skip
    """For one frequency, spectra[part, tile, in] times the conjugate of filters[part, out, in]."""
    out, tile = span(0, OUTPUTS)[None, :], span(1, TILES)[:, None]
    frequency = tl.program_id(2).to(tl.int64)
    start = (frequency * 2 * tiles + tile) * channels
    filters += (frequency * 2 * channels + out) * channels

    real, imag = tl.zeros((TILES, OUTPUTS), tl.float32), tl.zeros((TILES, OUTPUTS), tl.float32)
    for first in range(0, channels, INPUTS):
        channel = first + tl.arange(0, INPUTS)
        x_at, w_at = spectra + start + channel[None, :], filters + channel[:, None]
        x_in = (tile < tiles) & (channel[None, :] < channels)
        w_in = (out < channels) & (channel[:, None] < channels)
        x_real, x_imag = tl.load(x_at, x_in, 0.0), tl.load(x_at + tiles * channels, x_in, 0.0)
        w_real, w_imag = tl.load(w_at, w_in, 0.0), tl.load(w_at + channels * channels, w_in, 0.0)
        real = dot(x_imag, w_imag, dot(x_real, w_real, real))
        imag = dot(-x_real, w_imag, dot(x_imag, w_real, imag))

    inside = (tile < tiles) & (out < channels)
    tl.store(mixed + start + out, real, inside)
    tl.store(mixed + start + out + tiles * channels, imag, inside)


@triton.jit
def restore_columns(mixed, waves, rows, inner, size, step, TILE: tl.constexpr, LINES: tl.constexpr):
    """The way back from transform_columns, for the `step` rows of a tile that are valid."""
    HALF: tl.constexpr = TILE // 2
    index, y, u = span(0, LINES)[:, None], tl.arange(0, TILE)[None, :], tl.arange(0, HALF)
    down, v, width = tl.program_id(1), tl.program_id(2), tl.cast(inner, tl.int64)
    cos = tl.load(waves + u[:, None] * TILE + y)
    sin = tl.load(waves + (HALF + u[:, None]) * TILE + y)

    part = tl.num_programs(1) * width
    mixed += (v * HALF + u[None, :]) * 4 * part + down * width + index
    plus_real = tl.load(mixed, index < inner, 0.0)
    plus_imag = tl.load(mixed + part, index < inner, 0.0)
    minus_real = tl.load(mixed + 2 * part, index < inner, 0.0)
    minus_imag = tl.load(mixed + 3 * part, index < inner, 0.0)

    row = down * step + y
    rows += (v * size + row) * width + index
    valid = (index < inner) & (y < step) & (row < size)
    tl.store(rows, dot(plus_imag - minus_imag, sin, dot(plus_real + minus_real, cos)), valid)
    rows += HALF * size * width
    tl.store(rows, dot(minus_real - plus_real, sin, dot(plus_imag + minus_imag, cos)), valid)


@triton.jit
def restore_rows(
    rows, waves, output, lines, planes, size, across, step, TILE: tl.constexpr, LINES: tl.constexpr
):
    """The way back from transform_rows, for the `step` columns of a tile that are valid."""
    line, x, wave = span(0, LINES)[:, None], tl.arange(0, TILE)[None, :], tl.arange(0, TILE)
    coefficients = tl.load(rows + wave[None, :].to(tl.int64) * lines + line, line < lines, 0.0)
    pixels = dot(coefficients, tl.load(waves + wave[:, None] * TILE + x)) * (2 / TILE**2)
    row, left = locate(line, planes, size, across, step)
    tl.store(output + row + left + x, pixels, (line < lines) & (x < step) & (left + x < size))


@functools.cache
def make_waves(tile: int, device: torch.device) -> torch.Tensor:
    """A row of cosines for each frequency, then a row of sines for each."""
    position = torch.arange(tile, dtype=torch.float64)
    angles = torch.outer(position[: tile // 2] + 0.5, position) * (2 * math.pi / tile)
    return torch.cat([angles.cos(), angles.sin()]).float().to(device)


def choose_tile(batch: int, channels: int, out_size: int, kernelsize: int) -> int:
    def traffic(tile: int) -> int:
        tiles = batch * triton.cdiv(out_size, tile - kernelsize + 1) ** 2
        return tile**2 * (2 * tiles + channels)

    if kernelsize > MAX_KERNELSIZE:
        raise ValueError(f"kernelsize is {kernelsize}, and the limit is {MAX_KERNELSIZE}")
    return min((tile for tile in TILES if tile >= kernelsize), key=traffic)


def transform(source: torch.Tensor, waves: torch.Tensor, across: int, step: int) -> torch.Tensor:
    """The spectra of `across` x `across` tiles of each plane, which start `step` apart."""
    batch, channels, size, _ = source.shape
    tile, planes = len(waves), batch * channels
    inner, filled = across * planes, min(tile, max(16, triton.next_power_of_2(size)))
    rows = source.new_empty(tile, size * inner)
    spectra = source.new_empty(tile * tile // 2, 2, across * across * batch, channels)
    transform_rows[(triton.cdiv(size * inner, LINES),)](
        source, waves, rows, size * inner, planes, size, across, step, tile, filled, LINES
    )
    transform_columns[(triton.cdiv(inner, LINES), across, tile // 2)](
        rows, waves, spectra, inner, size, step, tile, filled, LINES
    )
    return spectra


def mix(spectra: torch.Tensor, filters: torch.Tensor) -> torch.Tensor:
    frequencies, _, tiles, channels = spectra.shape
    mixed = torch.empty_like(spectra)
    grid = (triton.cdiv(channels, MIX_OUTPUTS), triton.cdiv(tiles, MIX_TILES), frequencies)
    blocks = (MIX_TILES, MIX_OUTPUTS, MIX_INPUTS)
    mix_channels[grid](spectra, filters, mixed, tiles, channels, *blocks, num_stages=MIX_STAGES)
    return mixed


def restore(
    mixed: torch.Tensor, waves: torch.Tensor, across: int, step: int, output: torch.Tensor
) -> None:
    batch, channels, size, _ = output.shape
    tile, planes = len(waves), batch * channels
    inner = across * planes
    rows = mixed.new_empty(tile, size * inner)
    restore_columns[(triton.cdiv(inner, LINES), across, tile // 2)](
        mixed, waves, rows, inner, size, step, tile, LINES
    )
    restore_rows[(triton.cdiv(size * inner, LINES),)](
        rows, waves, output, size * inner, planes, size, across, step, tile, LINES
    )


def custom_kernel(data: tuple[torch.Tensor, torch.Tensor, torch.Tensor]) -> torch.Tensor:
    image, weight, output = data
    batch, channels, out_size, _ = output.shape
    kernelsize = weight.shape[-1]
    tile = choose_tile(batch, channels, out_size, kernelsize)
    waves, step = make_waves(tile, image.device), tile - kernelsize + 1
    across = triton.cdiv(out_size, step)
    mixed = mix(transform(image, waves, across, step), transform(weight, waves, 1, step))
    restore(mixed, waves, across, step, output)
    return output
