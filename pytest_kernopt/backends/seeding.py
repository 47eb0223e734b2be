"""Seeding torch."""

from __future__ import annotations

import torch


def seed_torch(seed: int) -> None:
    """As torch.manual_seed, which takes milliseconds to note its stack for each absent device."""
    if torch.cuda.is_initialized():
        torch.cuda.manual_seed_all(seed)
    torch.default_generator.manual_seed(seed)
