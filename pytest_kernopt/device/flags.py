"""torch's switches that trade precision for speed."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

import torch

Flags = Mapping[str, Any]

__tracebackhide__ = True

# torch's defaults, but for cuDNN, which rounds float32 to TF32 unless it is told not to.
PINNED: Flags = {
    "float32_matmul_precision": "highest",
    "cudnn.allow_tf32": False,
    "allow_fp16_reduced_precision_reduction": True,
    "allow_bf16_reduced_precision_reduction": True,
    "allow_fp16_accumulation": False,
}
_OF_MATMUL = [name for name in PINNED if name.startswith("allow_")]
_BACKENDS: Any = torch.backends


def read() -> dict[str, Any]:
    """Through the newer of torch's two interfaces, as the older raises once both were used."""
    matmul = "high" if _BACKENDS.cuda.matmul.fp32_precision == "tf32" else "highest"
    is_medium = _BACKENDS.mkldnn.matmul.fp32_precision == "bf16"
    return {
        "float32_matmul_precision": "medium" if is_medium else matmul,
        "cudnn.allow_tf32": _BACKENDS.cudnn.conv.fp32_precision == "tf32",
        **{name: getattr(_BACKENDS.cuda.matmul, name) for name in _OF_MATMUL},
    }


@contextlib.contextmanager
def set_to(flags: Flags) -> Iterator[dict[str, Any]]:
    """Yields a dict that afterwards holds the flags which the block itself changed."""
    before, changes = read(), dict[str, Any]()
    _write(flags, before)
    try:
        yield changes
    finally:
        after = read()
        changes.update({name: after[name] for name in after if after[name] != flags[name]})
        _write(before, after)


def describe(flags: Flags) -> str:
    return ", ".join(f"{name}={value}" for name, value in flags.items())


def _write(flags: Flags, current: Flags) -> None:
    """Through the older interface, which keeps the two in agreement."""
    if flags == current:
        return
    _BACKENDS.set_flags("none")
    _BACKENDS.cudnn.set_flags(_allow_tf32=flags["cudnn.allow_tf32"])
    if read()["float32_matmul_precision"] != flags["float32_matmul_precision"]:
        torch.set_float32_matmul_precision(flags["float32_matmul_precision"])
    for name in _OF_MATMUL:
        setattr(_BACKENDS.cuda.matmul, name, flags[name])
