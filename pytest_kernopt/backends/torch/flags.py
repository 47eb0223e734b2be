"""torch's switches that trade precision for speed, or choose among its kernels."""

import contextlib
import functools
import warnings
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import torch

Flags = Mapping[str, Any]

# These are torch's defaults, but for cuDNN, which rounds float32 to TF32 unless it is told not to.
_PINNED: Flags = {
    "float32_matmul_precision": "highest",
    "cudnn.allow_tf32": False,
    "allow_fp16_reduced_precision_reduction": True,
    "allow_bf16_reduced_precision_reduction": True,
    "allow_fp16_accumulation": False,
}
_BACKENDS: Any = torch.backends
_MATMUL = _BACKENDS.cuda.matmul


class _Switch(NamedTuple):
    read: Callable[[], Any]
    write: Callable[[Any], object]


# TF32 has two interfaces. Reading the older raises once both were used; writing it sets both.
def _matmul_precision() -> str:
    if _BACKENDS.mkldnn.matmul.fp32_precision == "bf16":
        return "medium"
    return "high" if _MATMUL.fp32_precision == "tf32" else "highest"


def _set_cudnn_tf32(is_allowed: bool) -> None:
    _BACKENDS.set_flags("none")
    _BACKENDS.cudnn.set_flags(_allow_tf32=is_allowed)


def _attribute(owner: object, name: str) -> _Switch:
    return _Switch(functools.partial(getattr, owner, name), functools.partial(setattr, owner, name))


if hasattr(_BACKENDS.cudnn, "conv"):
    _CUDNN_TF32 = _Switch(lambda: _BACKENDS.cudnn.conv.fp32_precision == "tf32", _set_cudnn_tf32)
    _PRECISION = _Switch(_matmul_precision, torch.set_float32_matmul_precision)
else:  # torch 2.8 has only the older interface.
    _CUDNN_TF32 = _attribute(_BACKENDS.cudnn, "allow_tf32")
    _PRECISION = _Switch(torch.get_float32_matmul_precision, torch.set_float32_matmul_precision)

_SWITCHES = {
    "cudnn.allow_tf32": _CUDNN_TF32,
    "float32_matmul_precision": _PRECISION,
    **{name: _attribute(_MATMUL, name) for name in _PINNED if name.startswith("allow_")},
    # The rest are kept as the test has them, and only stopped from leaking between the sides.
    "default_dtype": _Switch(
        lambda: str(torch.get_default_dtype()).removeprefix("torch."),
        lambda name: torch.set_default_dtype(getattr(torch, name)),
    ),
    **{f"cudnn.{name}": _attribute(_BACKENDS.cudnn, name) for name in ("enabled", "benchmark")},
    **{
        f"autocast.{kind}": _Switch(
            functools.partial(torch.is_autocast_enabled, kind),
            functools.partial(torch.set_autocast_enabled, kind),
        )
        for kind in ("cuda", "cpu")
    },
    **{
        f"{kind}_sdp": _Switch(
            getattr(_BACKENDS.cuda, f"{kind}_sdp_enabled"),
            getattr(_BACKENDS.cuda, f"enable_{kind}_sdp"),
        )
        for kind in ("flash", "mem_efficient", "cudnn", "math")
    },
}


def read() -> dict[str, Any]:
    """Return the current value of every flag."""
    return {name: switch.read() for name, switch in _SWITCHES.items()}


def pinned(found: Flags | None = None) -> dict[str, Any]:
    """Return the `found` flags, or the current ones, with the precision flags at fixed values."""
    return {**(found or read()), **_PINNED}


@contextlib.contextmanager
def set_to(flags: Flags) -> Iterator[dict[str, Any]]:
    """Set the flags for a block, and yield a dict that afterwards has those that it changed."""
    before, changes = read(), dict[str, Any]()
    _write(flags)
    try:
        yield changes
    finally:
        changes.update({name: value for name, value in read().items() if value != flags[name]})
        _write(before)


def describe(flags: Flags) -> str:
    return ", ".join(f"{name}={value}" for name, value in flags.items())


def _write(flags: Flags) -> None:
    for name, switch in _SWITCHES.items():
        if switch.read() != flags[name]:
            with warnings.catch_warnings():  # torch 2.9 warns of the older interface.
                warnings.filterwarnings("ignore", "Please use the new API settings")
                switch.write(flags[name])
