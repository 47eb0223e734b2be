"""The `strided`, `offset` and `huge-stride` checks: the same inputs, laid out in other ways."""

from __future__ import annotations

from collections.abc import Callable, Iterator

import torch

from pytest_kernopt.backends.torch import memory
from pytest_kernopt.core.errors import SetupError, describe_error
from pytest_kernopt.core.settings import Check
from pytest_kernopt.harness.check import Violation, is_refusal
from pytest_kernopt.harness.sequence import Examination
from pytest_kernopt.harness.tensors import poison
from pytest_kernopt.harness.tensors.bits import is_inexact, is_plain, writable

__tracebackhide__ = True

_FIXES: dict[Check, str] = {
    "strided": "pass the tensor's strides to the kernel, or call .contiguous()",
    "offset": "assume no alignment, or test the pointer before using wide loads",
    "huge-stride": "compute offsets in 64 bits",
}


def check_layouts(examination: Examination) -> None:
    """One tensor at a time, with the same values, so the reference's answer still holds."""
    trials, first = examination.trials, examination.first
    for check, lay_out in _LAYOUTS.items():
        if check not in trials.checks:
            continue
        if check != "offset" and trials.reference.spec.build is not None:
            trials.remarks.not_checked(check, "solve is given no strides")
            continue
        for name, tensor in first.arguments.tensors.items():
            if is_plain(tensor) and tensor.numel():
                with examination.optional(check, f"a {check} {name}"):
                    for words, variant in lay_out(tensor):
                        _try_layout(examination, check, name, words, variant)


def _try_layout(
    examination: Examination, check: Check, name: str, words: str, variant: torch.Tensor
) -> None:
    trials, first = examination.trials, examination.first
    original = first.arguments.tensors[name]
    writable(variant).copy_(writable(original.contiguous()))
    arguments = first.arguments.copy({name: variant.requires_grad_(original.requires_grad)})
    why = f"it fails when {name} {words}, with strides {list(variant.stride())}"
    try:
        with memory.shortage_as_too_large(f"a call where {name} {words}"):
            called = trials.caller.call(arguments, poison.NAN, trials.buffers)
            if trials.judges_values:
                trials.verify(first, called.returned, arguments, is_extra=True)
    except Violation as violation:
        raise violation.explained_by(check, why, _FIXES[check]) from None
    except SetupError:
        raise
    except Exception as error:
        if not is_refusal(error):
            raise Violation(check, f"{why}: {describe_error(error)}", _FIXES[check]) from None
        trials.remarks.not_checked(check, f"the candidate refuses such a {name}")


def _poisoned(like: torch.Tensor, *shape: int) -> torch.Tensor:
    tensor = torch.empty(shape, dtype=like.dtype, device=like.device)
    poison.fill(tensor, poison.NAN if is_inexact(like) else poison.ZERO)
    return tensor


def _strided(tensor: torch.Tensor) -> Iterator[tuple[str, torch.Tensor]]:
    if tensor.ndim:
        *outer, last = tensor.shape
        yield "has gaps between its elements", _poisoned(tensor, *outer, 2 * last)[..., ::2]
    if tensor.ndim > 1:
        yield "is transposed", _poisoned(tensor, *outer[:-1], last, outer[-1]).mT


def _offset(tensor: torch.Tensor) -> Iterator[tuple[str, torch.Tensor]]:
    shifted = _poisoned(tensor, tensor.numel() + 1)[1:].view(tensor.shape)
    yield "starts one element into its memory", shifted


def _huge_stride(tensor: torch.Tensor) -> Iterator[tuple[str, torch.Tensor]]:
    """A stride that fits in 32 bits, and offsets that do not. The gaps are never touched."""
    if tensor.ndim > 1 and len(tensor) > 2:
        inner = tensor[0].contiguous()
        step = max(inner.numel(), (2**31 // (len(tensor) - 1) // 16 + 1) * 16)
        spread = tensor.new_empty_strided(tensor.shape, (step, *inner.stride()))
        yield "spans more than 2**31 elements", spread


_LAYOUTS: dict[Check, Callable[[torch.Tensor], Iterator[tuple[str, torch.Tensor]]]] = {
    "strided": _strided,
    "offset": _offset,
    "huge-stride": _huge_stride,
}
