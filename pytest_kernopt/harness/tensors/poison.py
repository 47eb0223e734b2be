"""The bytes that are put into memory which a candidate must write before it reads it."""

import torch

from pytest_kernopt.harness.tensors.bits import as_integers, chunks, writable

# Each is one byte, repeated. NaN spreads through sums; the other two get through a max and a min.
NAN, HUGE, HUGE_NEGATIVE = 0xFF, 0x7B, 0xFB
POISONS = (NAN, HUGE, HUGE_NEGATIVE)
# Fresh memory usually holds this, so a faulty kernel gets away with it.
ZERO = 0x00


def fill(tensor: torch.Tensor, poison: int) -> None:
    """Set every byte of a tensor to the poison. A boolean takes its top bit."""
    writable(tensor).fill_(_value(tensor, poison))


def count(tensor: torch.Tensor, poison: int) -> int:
    """Count the elements that hold the poison."""
    value = _value(tensor, poison)
    found = sum(int((part == value).count_nonzero()) for (part,) in chunks(as_integers(tensor)))
    return found // (2 if tensor.is_complex() else 1)


def _value(tensor: torch.Tensor, poison: int) -> int:
    if tensor.dtype == torch.bool:
        return poison >> 7
    width = tensor.itemsize // (2 if tensor.is_complex() else 1)
    return int.from_bytes(bytes([poison]) * width, "little", signed=width > 1)
