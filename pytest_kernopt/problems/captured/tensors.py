"""A captured tensor's values: what is stored of them, and drawing them again."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file

from pytest_kernopt.core.errors import SetupError
from pytest_kernopt.core.files import path_within
from pytest_kernopt.harness.tensors.bits import varies, without_repeats
from pytest_kernopt.problems.captured.calls import CALLS

_NOISE = 0.25


def can_be_drawn(name: str, tensor: torch.Tensor) -> bool:
    """Return whether other values would be valid. Indices, codes and masks must be kept."""
    if not tensor.is_floating_point() or tensor.itemsize == 1 or not tensor.numel():
        return False
    low, high = tensor.min(), tensor.max()
    has_two_values = bool(((tensor == low) | (tensor == high)).all()) and bool(low != high)
    is_a_mask = "mask" in name.lower() or (has_two_values and 0 in (float(low), float(high)))
    return not is_a_mask and bool(low.isfinite() & high.isfinite())


def to_store(tensor: torch.Tensor) -> torch.Tensor:
    """Return a copy on the host that safetensors takes, without a broadcast's repeats."""
    values = without_repeats(tensor.detach().resolve_conj().resolve_neg())
    values = values.to("cpu", copy=True).contiguous()
    return torch.view_as_real(values) if values.is_complex() else values


def statistics_of(tensor: torch.Tensor) -> list[float]:
    """Return the mean, the deviation, the least and the most, to stand in for the values."""
    deviation, mean = torch.std_mean(tensor.detach(), correction=0)
    return [float(one) for one in (mean, deviation, tensor.detach().min(), tensor.detach().max())]


@dataclass
class TensorMaker:
    """The maker of one sample's tensors.

    With `draws`, each value is scaled at random, which keeps its sign and its range.
    """

    folder: Path
    file: str | None
    # Tensors that were on the first go to the second, and the others to the host.
    devices: tuple[str, torch.device]
    draws: bool
    with_grad: bool
    # These parameters held one value, and got noise.
    constant: list[str] = field(default_factory=list)

    def __post_init__(self) -> None:
        self._stored: dict[str, torch.Tensor] = {}
        if self.file is not None:
            path = path_within(self.folder, self.file, self.folder / CALLS)
            try:
                self._stored = load_file(path)
            except (SafetensorError, OSError) as error:
                raise SetupError(f"{path} cannot be read: {error}. Capture it again.") from None

    def __call__(self, about: Mapping[str, Any]) -> torch.Tensor:
        dtype, key = getattr(torch, about["dtype"]), about["key"]
        device = self.devices[1] if about["device"] == self.devices[0] else "cpu"
        tensor = torch.empty_strided(about["shape"], about["strides"], dtype=dtype, device=device)
        values = without_repeats(tensor)
        if "statistics" in about:
            mean, deviation, low, high = about["statistics"]
            values.copy_((torch.randn_like(values) * deviation + mean).clamp(low, high))
        else:
            stored = self._stored[key]
            values.copy_(torch.view_as_complex(stored) if dtype.is_complex else stored)
        if can_be_drawn(key, values):
            if about["is_parameter"] and values.numel() > 1 and not varies(values):
                self.constant.append(key)
                values += _NOISE * torch.rand_like(values)
            elif self.draws:
                values *= torch.empty_like(values).uniform_(0.5, 1)
        requires_grad = about["requires_grad"] and self.with_grad
        if about["is_parameter"]:
            return torch.nn.Parameter(tensor, requires_grad)
        return tensor.requires_grad_(requires_grad)
